package conformance

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

type messagePromise struct {
	name string
	test func(*rig.MessageRig)
}

var messagePromises = []messagePromise{
	{"every size keeps its boundary", everySizeKeepsItsBoundary},
	{"parts and batches", partsAndBatches},
	{"concurrent calls move whole messages", concurrentCallsMoveWholeMessages},
	{"a short buffer keeps the message", shortBufferKeepsMessage},
	{"a cancelled Send moves nothing", cancelledSendMovesNothing},
	{"a cancelled Receive loses nothing", cancelledReceiveLosesNothing},
	{"both sides send first", bothSidesSendFirst},
	{"an oversized message is refused", oversizedMessageIsRefused},
	{"bodies go from buffer to buffer", bodiesGoFromBufferToBuffer},
	{"Close delivers messages", closeDeliversMessages},
	{"Close races every message call", closeRacesEveryMessageCall},
}

// commonPromises hold on every medium.
func commonPromises() []messagePromise {
	return append(slices.Concat(messagePromises, bufferPromises, windowPromises, batchPromises, rpcPromises), halfClosePromise)
}

func conformMessages(t *testing.T, m medium) {
	promises := commonPromises()
	if m.pins {
		promises = append(promises, offerPromise)
	}
	for _, promise := range promises {
		t.Run(promise.name, func(t *testing.T) { promise.test(rig.NewMessageRig(m.newRig(t, conn.Config{}), m.pins)) })
	}
}

func TestMessageConformance(t *testing.T) {
	media := commonMedia()
	for _, profile := range simdev.Profiles() {
		if profile.NoRC {
			media[profile.Name] = medium{newRig: func(t *testing.T, cfg conn.Config) *rig.Rig {
				return rig.Simulate(t, profile, cfg).Expecting(rig.TCP)
			}}
		}
	}
	media["TCP"] = medium{newRig: rig.TCPOnly}
	shallow := rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.GrantedQPWR, p.Inline = 4, 0 })
	media["shallow queues"] = medium{newRig: rig.Simulated(shallow), pins: true}
	onEach(t, media, conformMessages)
}

func TestDeviceMessageConformance(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		conformMessages(t, medium{newRig: rig.Requiring(device), pins: true})
	})
}

func TestMessageConformanceWithOneOfferAtATime(t *testing.T) {
	media := map[string]medium{"mlx5": {newRig: rig.Simulated(simdev.MLX5()), pins: true}, "TCP": {newRig: rig.TCPOnly}}
	onEach(t, media, func(t *testing.T, m medium) {
		for _, promise := range slices.Concat(messagePromises, rpcPromises, []messagePromise{{"CloseWrite is refused", closeWriteIsRefused}}) {
			t.Run(promise.name, func(t *testing.T) {
				r := m.newRig(t, conn.Config{})
				r.Server.Lack(wire.QueuedOffers)
				promise.test(rig.NewMessageRig(r, m.pins))
			})
		}
	})
}

func everySizeKeepsItsBoundary(r *rig.MessageRig) {
	a, b := r.Pair()
	sizes := []int{0, 1, 0, 0, 56, 104, 105, 489, 8 * KiB, 48*KiB + 1, 64*KiB - 8, 64*KiB - 7, 600 * KiB}
	sent := rig.Start(func() (err error) {
		for _, n := range slices.Concat(sizes, sizes) {
			err = errors.Join(err, a.Send(r.Ctx, testbed.Bytes(n, n)), a.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, n+1, n)))
		}
		return err
	})
	for _, n := range sizes {
		require.NoError(r, r.Expect(b, n, n), n)
		require.NoError(r, r.Expect(b, n+1, n), n)
	}
	p := make([]byte, MiB)
	for _, n := range sizes {
		for seed := n; seed <= n+1; seed++ {
			got, err := b.ReceiveInto(r.Ctx, p)
			require.NoError(r, err)
			require.NoError(r, rig.CheckBytes(p[:got], seed, n))
		}
	}
	require.NoError(r, sent())
}

func partsAndBatches(r *rig.MessageRig) {
	a, b := r.Pair()
	data := testbed.Bytes(1, 200*KiB)
	require.NoError(r, a.Send(r.Ctx, nil, data[:3], data[3:70000], nil, data[70000:]))
	require.NoError(r, r.Expect(b, 1, len(data)))

	batch := make([]conn.Message, 20)
	for i := range batch {
		batch[i] = conn.Message{Header: testbed.Bytes(i, i%3), Body: [][]byte{data[:i/2], data[i/2 : i]}}
	}
	batch[19].Header = testbed.Bytes(19, conn.MaxHeader)
	sent, err := a.SendBatch(r.Ctx, batch...)
	require.NoError(r, err)
	require.Equal(r, len(batch), sent)
	p := make([]byte, 100)
	for i, m := range batch {
		n, err := b.ReceiveFunc(r.Ctx, func(header []byte, size int) []byte {
			assert.True(r, bytes.Equal(m.Header, header))
			return p[:size]
		})
		require.NoError(r, err)
		require.NoError(r, rig.CheckBytes(p[:n], 1, i))
	}
}

func concurrentCallsMoveWholeMessages(r *rig.MessageRig) {
	a, b := r.Pair()
	const senders, each = 4, 25
	size := func(seed int) int { return seed * seed * 7919 % (90 * KiB) >> (seed % 8) }
	var mu sync.Mutex
	next := make([]int, senders)
	require.NoError(r, rig.All(
		func() error {
			return rig.InParallel(senders, senders, func(s int) (err error) {
				for seed := s * each; seed < (s+1)*each && err == nil; seed++ {
					err = a.SendBuffer(r.Ctx, []byte{byte(seed)}, r.Alloc(r.Client, seed, size(seed)))
				}
				return err
			})
		},
		func() error {
			return rig.InParallel(senders*each, 3, func(int) error {
				var seed int
				got, err := b.ReceiveBuffer(r.Ctx, func(header []byte, _ int) conn.Buffer {
					mu.Lock()
					defer mu.Unlock()
					seed = int(header[0])
					assert.GreaterOrEqual(r, seed%each, next[seed/each], "each sender's order")
					next[seed/each] = seed % each
					return conn.Buffer{}
				})
				return errors.Join(err, rig.CheckBytes(got.Bytes(), seed, size(seed)), got.Release())
			})
		},
	))
}

func shortBufferKeepsMessage(r *rig.MessageRig) {
	a, b := r.Pair()
	for _, n := range []int{10, 600 * KiB} {
		sent := rig.Start(func() error { return a.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, 1, n)) })
		var short *conn.ShortBufferError
		_, err := b.ReceiveInto(r.Ctx, make([]byte, n-1))
		require.ErrorAs(r, err, &short)
		assert.Equal(r, conn.ShortBufferError{Size: n, Room: n - 1}, *short)
		_, err = b.ReceiveBuffer(r.Ctx, func([]byte, int) conn.Buffer { return r.Alloc(r.Server, 2, 5) })
		require.ErrorAs(r, err, &short)
		_, err = b.ReceiveBuffer(r.Ctx, func([]byte, int) conn.Buffer { return r.Server.RegisterReadOnly(make([]byte, n)) })
		require.ErrorIs(r, err, conn.ErrReadOnly)

		require.NoError(r, r.Expect(b, 1, n))
		require.NoError(r, sent())
	}
}

func cancelledSendMovesNothing(r *rig.MessageRig) {
	a, b := r.Pair()
	require.NoError(r, a.Send(r.Ctx, testbed.Bytes(1, 10)))
	body := r.Alloc(r.Client, 2, MiB)
	require.ErrorIs(r, a.SendBuffer(r.Briefly(), []byte("h"), body), context.DeadlineExceeded)
	require.ErrorIs(r, a.Send(r.Briefly(), body.Bytes()), context.DeadlineExceeded)

	sent := rig.Start(func() error { return a.SendBuffer(r.Ctx, nil, body) }) // It is still ours.
	require.NoError(r, r.Expect(b, 1, 10))
	require.NoError(r, r.Expect(b, 2, MiB))
	require.NoError(r, sent())
	_, err := b.Receive(r.Briefly())
	require.ErrorIs(r, err, context.DeadlineExceeded)
}

// Each Receive is cancelled when it has chosen, with most of the body yet to come.
func cancelledReceiveLosesNothing(r *rig.MessageRig) {
	a, b := r.Pair()
	const n = 700 * KiB
	p := make([]byte, n)
	for _, intoBuffer := range []bool{false, true} {
		for _, fromBuffer := range []bool{false, true} {
			sent := rig.Start(func() error {
				if fromBuffer {
					return a.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, 1, n))
				}
				return a.Send(r.Ctx, testbed.Bytes(1, n))
			})
			ctx, cancel := context.WithCancel(r.Ctx)
			giveUp := func() {
				time.Sleep(20 * time.Millisecond) // Part of the body arrives.
				cancel()
			}
			var err error
			if intoBuffer {
				_, err = b.ReceiveBuffer(ctx, func([]byte, int) conn.Buffer { giveUp(); return r.Alloc(r.Server, 2, n) })
			} else {
				_, err = b.ReceiveFunc(ctx, func([]byte, int) []byte { giveUp(); return p })
			}
			require.ErrorIs(r, err, context.Canceled)
			clear(p)

			require.NoError(r, r.Expect(b, 1, n))
			require.NoError(r, sent())
			require.Equal(r, n, bytes.Count(p, []byte{0}), "the slice was the caller's again")
		}
	}
}

func bothSidesSendFirst(r *rig.MessageRig) {
	a, b := r.Pair()
	require.NoError(r, a.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, 1, 128*KiB)))
	require.NoError(r, b.SendBuffer(r.Ctx, nil, r.Alloc(r.Server, 2, 128*KiB)))
	require.NoError(r, r.Expect(a, 2, 128*KiB))
	require.NoError(r, r.Expect(b, 1, 128*KiB))
}

func oversizedMessageIsRefused(r *rig.MessageRig) {
	a, b := r.Pair()
	huge := slices.Repeat([][]byte{make([]byte, MiB)}, 65)
	require.ErrorIs(r, a.Send(r.Ctx, huge...), conn.ErrTooLarge)
	sent, err := a.SendBatch(r.Ctx, conn.Message{}, conn.Message{Header: make([]byte, conn.MaxHeader+1)})
	require.ErrorIs(r, err, conn.ErrTooLarge)
	require.Zero(r, sent)

	require.NoError(r, a.Send(r.Ctx, testbed.Bytes(1, 5)))
	require.NoError(r, r.Expect(b, 1, 5))
}

func bodiesGoFromBufferToBuffer(r *rig.MessageRig) {
	a, b := r.Pair()
	const senders = 8
	n := MiB
	if !r.Pins {
		n /= 16 // Copying may go in frames of 512 bytes.
	}
	source, sink := r.Kept(r.Client, 0, senders*n), r.Kept(r.Server, 0, senders*n)
	sent := rig.Start(func() error {
		return rig.InParallel(senders, senders, func(i int) error {
			part := source.Slice(i*n, (i+1)*n)
			_, _ = testbed.NewStream(i + 1).Read(part.Bytes())
			header := make([]byte, 64)
			binary.LittleEndian.PutUint64(header, uint64(i))
			return a.SendBuffer(r.Ctx, header, part)
		})
	})
	for range senders {
		var i int
		body, err := b.ReceiveBuffer(r.Ctx, func(header []byte, size int) conn.Buffer {
			i = int(binary.LittleEndian.Uint64(header))
			return sink.Slice(i*n, i*n+size)
		})
		require.NoError(r, err)
		assert.Same(r, &sink.Bytes()[i*n], &body.Bytes()[0])
		assert.Zero(r, uintptr(unsafe.Pointer(&body.Bytes()[0]))%4096)
		require.NoError(r, errors.Join(rig.CheckBytes(body.Bytes(), i+1, n), body.Release()))
	}
	require.NoError(r, sent())
	require.NoError(r, source.Wait(r.Ctx))
	require.NoError(r, sink.Wait(r.Ctx))

	copied, direct := senders*n, 0
	if r.Pins {
		copied, direct = direct, copied
	}
	assert.EqualValues(r, direct, a.Stats().Direct.Bytes)
	assert.EqualValues(r, copied, a.Stats().BytesCopied)
	assert.EqualValues(r, copied, b.Stats().BytesCopied)
}

func closeDeliversMessages(r *rig.MessageRig) {
	a, b := r.Pair()
	require.NoError(r, a.Send(r.Ctx, testbed.Bytes(1, 100*KiB)))
	require.NoError(r, a.Send(r.Ctx))
	unfinished := rig.Start(func() error { return a.Send(r.Ctx, make([]byte, 2*MiB)) })
	testbed.Eventually(r, "the third message has begun", func() bool { return b.Stats().BytesCopied > 200*KiB })
	require.NoError(r, a.Close())
	require.ErrorIs(r, unfinished(), net.ErrClosed)

	require.NoError(r, r.Expect(b, 1, 100*KiB))
	require.NoError(r, r.Expect(b, 1, 0))
	for range 2 {
		_, err := b.ReceiveInto(r.Ctx, make([]byte, 2*MiB))
		require.Equal(r, io.EOF, err)
	}
	require.NoError(r, b.Close())
	require.ErrorIs(r, b.Close(), net.ErrClosed)
}

func closeRacesEveryMessageCall(r *rig.MessageRig) {
	for round := range 5 {
		a, b := r.Pair()
		memory, handle := r.Expose(b, 100*KiB, conn.MayGet|conn.MayPut|conn.MayUpdate)
		source := r.Kept(r.Client, 1, 100*KiB)
		keepOnError := func(call func(conn.Buffer) error) func() error {
			return func() error {
				part := rig.Whole(source)
				err := call(part)
				assert.Equal(r, err != nil, part.Release() == nil, "a failed call leaves the buffer with its caller")
				return err
			}
		}
		var calls sync.WaitGroup
		for _, call := range []func() error{
			func() error { return a.Send(r.Ctx, make([]byte, 100)) },
			keepOnError(func(part conn.Buffer) error { return a.SendBuffer(r.Ctx, nil, part) }),
			keepOnError(func(part conn.Buffer) error { return a.PutBuffer(r.Ctx, handle, 0, part) }),
			func() error { return a.Get(r.Ctx, handle, 0, make([]byte, 5000)) },
			func() error { _, err := a.FetchAdd(r.Ctx, handle, 0, 1); return err },
			func() error { got, err := b.Receive(r.Ctx); _ = got.Release(); return err },
		} {
			calls.Go(func() {
				for call() == nil {
					time.Sleep(200 * time.Microsecond)
				}
			})
		}
		time.Sleep(time.Duration(round) * 2 * time.Millisecond)
		first := []*conn.MessageConn{a, b}[round%2]
		_ = first.Close() // Operations in flight have an unknown outcome.
		calls.Wait()
		_, _ = a.Close(), b.Close()
		require.NoError(r, source.Wait(r.Ctx))
		require.NoError(r, memory.Wait(r.Ctx))
	}
}

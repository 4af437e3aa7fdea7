package conn_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/verbs"
)

var bufferPromises = []messagePromise{
	{"the caller's own mappings are used in place", ownMappingsAreUsedInPlace},
	{"memory that cannot be pinned is copied", unpinnableMemoryIsCopied},
}

// mapFile returns a read-only mapping of the start of a stream.
func mapFile(tb testing.TB, seed, n, flags int) []byte {
	name := filepath.Join(tb.TempDir(), "data")
	require.NoError(tb, os.WriteFile(name, testbed.Bytes(seed, n), 0o400))
	file, err := os.Open(name)
	require.NoError(tb, err)
	defer file.Close()
	return mapped(tb, int(file.Fd()), n, syscall.PROT_READ, flags)
}

func mapped(tb testing.TB, fd, n, protection, flags int) []byte {
	mem, err := syscall.Mmap(fd, 0, n, protection, flags)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, syscall.Munmap(mem)) })
	return mem
}

// transfer sends all of source into sink, and leaves both with the caller.
func (r *messageRig) transfer(from, to *conn.MessageConn, source, sink conn.Buffer) error {
	sent := start(func() error { return from.SendBuffer(r.ctx, nil, whole(source)) })
	body, err := to.ReceiveBuffer(r.ctx, func([]byte, int) conn.Buffer { return whole(sink) })
	if err == nil && !bytes.Equal(source.Bytes(), body.Bytes()) {
		err = errors.New("wrong data")
	}
	return errors.Join(err, body.Release(), sent())
}

// moveEveryWay takes source through a message and a window, and then releases both.
func (r *messageRig) moveEveryWay(source, sink conn.Buffer) (client, server conn.ConnStats) {
	a, b := r.pair()
	require.NoError(r, r.transfer(a, b, source, sink))
	clear(sink.Bytes())
	w, h := r.open(a, source, conn.MayGet)
	require.NoError(r, errors.Join(b.GetBuffer(r.ctx, h, 0, whole(sink)), b.Flush(r.ctx), w.Revoke(r.ctx)))
	require.True(r, bytes.Equal(source.Bytes(), sink.Bytes()))
	require.NoError(r, errors.Join(source.Wait(r.ctx), source.Release(), sink.Wait(r.ctx), sink.Release()))
	return a.Stats(), b.Stats()
}

func ownMappingsAreUsedInPlace(r *messageRig) {
	const n = 600*KiB + 1
	sink := mapped(r, -1, n+100, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	// Linux 6.1 cannot pin a mapping that is both read-only and shared.
	client, server := r.moveEveryWay(r.client.RegisterReadOnly(mapFile(r, 1, n, syscall.MAP_PRIVATE)), r.server.Register(sink[100:]))
	require.NoError(r, holds(sink[100:], 1, n), "the mapping outlasts its Buffer")
	assert.Equal(r, make([]byte, 100), sink[:100])
	if r.pins {
		assert.Zero(r, client.BytesCopied+server.BytesCopied)
		assert.EqualValues(r, n, server.OneSided.Bytes)
	}
}

// builtWithCgo says whether Go's memory can be told from other memory. Where it
// cannot, there is no real device to keep it from.
func builtWithCgo() bool {
	_, err := verbs.System()
	return !errors.Is(err, errors.ErrUnsupported)
}

func unpinnableMemoryIsCopied(r *messageRig) {
	const n = 600 * KiB
	client, server := r.moveEveryWay(r.client.Register(testbed.Bytes(1, n)), r.alloc(r.server, 0, n))
	into, _ := r.moveEveryWay(r.alloc(r.client, 1, n), r.server.Register(make([]byte, n)))
	if builtWithCgo() {
		assert.Zero(r, client.Direct.Bytes+server.OneSided.Bytes, "from Go's heap")
		assert.Zero(r, into.Direct.Bytes, "into Go's heap")
	}

	// A real device refuses this one, which was not declared read-only.
	r.moveEveryWay(r.client.Register(mapFile(r, 1, n, syscall.MAP_SHARED)), r.alloc(r.server, 0, n))
}

func TestGoMemoryIsNeverPinned(t *testing.T) {
	if !builtWithCgo() {
		t.Skip("this build has no cgo")
	}
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		r := b.messages()
		client, server := r.pair()
		const n = 8 * MiB // more than a connection borrows for copying
		source, sink := r.client.Register(testbed.Bytes(1, n)), r.server.Register(make([]byte, n))
		_, h := r.open(server, sink, mayAll)
		_, own := r.expose(server, n, conn.MayPut)
		require.NoError(b, errors.Join(
			r.transfer(client, server, source, sink), client.GetBuffer(r.ctx, h, 0, whole(source)),
			client.PutBuffer(r.ctx, own, 0, whole(source)), client.Flush(r.ctx)))
		assert.Less(b, b.client.sim.Live().Pinned, int64(n))
		assert.Less(b, b.server.sim.Live().Pinned, int64(2*n))
		require.NoError(b, errors.Join(source.Release(), sink.Release()))
	})
}

func TestSecondReleaseIsCaughtAndAForgottenOneShows(t *testing.T) {
	p := newParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	first, err := p.Alloc(10)
	require.NoError(t, err)
	forgotten, stale := first.Slice(2, 5), first
	assert.EqualValues(t, 2, p.Stats().Buffers)
	require.NoError(t, first.Release())
	assert.EqualValues(t, 1, p.Stats().Buffers)
	copy(forgotten.Bytes(), "abc")

	next, err := p.Alloc(10) // It may well get the first one's ticket.
	require.NoError(t, err)
	clear(next.Bytes())
	for _, b := range []conn.Buffer{stale, stale.Slice(0, 1), {}} {
		assert.ErrorIs(t, b.Release(), conn.ErrReleased)
		assert.ErrorIs(t, b.Wait(t.Context()), conn.ErrReleased)
		assert.Nil(t, b.Bytes())
	}
	assert.Equal(t, "abc", string(forgotten.Bytes()), "a slice keeps the memory")
	assert.Panics(t, func() { forgotten.Slice(0, 4) })
	require.NoError(t, next.Release())

	require.NoError(t, p.Close())
	assert.Equal(t, "abc", string(forgotten.Bytes()), "even past its Transport")
	assert.EqualValues(t, 1, p.Stats().Buffers)
	require.NoError(t, forgotten.Release())
	assert.Zero(t, p.Stats().Buffers)
}

func TestAllocZeroesMemoryThatItReuses(t *testing.T) {
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		first, err := b.client.Alloc(64 * KiB)
		require.NoError(b, err)
		start := &first.Bytes()[0]
		copy(first.Bytes(), testbed.Bytes(1, 64*KiB))
		require.NoError(b, first.Release())

		second, err := b.client.Alloc(64 * KiB)
		require.NoError(b, err)
		require.Same(b, start, &second.Bytes()[0])
		assert.Equal(b, make([]byte, 64*KiB), second.Bytes())
		require.NoError(b, second.Release())
	})
}

func TestAllocRefusesImpossibleSizes(t *testing.T) {
	p := newParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	for _, n := range []int{-1, math.MaxInt, math.MaxInt / 2, math.MaxInt/2 + 1} {
		_, err := p.Alloc(n)
		assert.Error(t, err, n)
	}
	assert.Zero(t, p.Stats().Buffers)
}

func TestAnnouncementAloneCommitsLittle(t *testing.T) {
	const n = 64 * MiB
	for _, inPlace := range []bool{true, false} {
		inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
			r := b.messages()
			client, server := r.pair()
			body, err := r.client.Alloc(n)
			require.NoError(b, err)
			ctx, cancel := context.WithCancel(r.ctx)
			heap := liveHeap()
			sent := start(func() error {
				if inPlace {
					return client.SendBuffer(ctx, nil, body)
				}
				return client.Send(ctx, body.Bytes())
			})
			time.Sleep(100 * time.Millisecond)
			assert.LessOrEqual(b, server.Stats().BytesReceived, int64(513*KiB), "the window, and its framing")
			assert.Less(b, liveHeap()-heap, int64(4*MiB))

			// Nor does a receiver pin or touch much while it waits for a body that does not come.
			b.client.pause(true)
			resident := testbed.UsageOf(b, os.Getpid()).Resident
			received := start(func() error { _, err := server.Receive(ctx); return err })
			time.Sleep(100 * time.Millisecond)
			assert.Less(b, b.server.sim.Live().Pinned, int64(4*MiB))
			assert.Less(b, testbed.UsageOf(b, os.Getpid()).Resident-resident, int64(n/2))

			cancel()
			require.ErrorIs(b, received(), context.Canceled)
			b.client.pause(false)
			require.ErrorIs(b, sent(), context.Canceled)
			require.NoError(b, body.Release())
		})
	}
}

func TestSteadyStateRegistersNothing(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		inBubble(t, profile, conn.Config{}, func(b *bubble) {
			r := b.messages()
			const n = 64 * KiB
			var rounds []func() error
			var clients []*conn.MessageConn
			for range 2 {
				client, server := r.pair()
				clients = append(clients, client)
				source, sink := r.kept(r.client, 1, n), r.kept(r.server, 0, n)
				_, h := r.expose(server, n, conn.MayGet|conn.MayPut)
				rounds = append(rounds, func() error {
					sent := start(func() error { return client.SendBuffer(r.ctx, nil, r.alloc(r.client, 2, n)) })
					return errors.Join(r.expect(server, 2, n), sent(), r.transfer(client, server, source, sink),
						client.PutBuffer(r.ctx, h, 0, whole(source)), client.GetBuffer(r.ctx, h, 0, whole(source)),
						client.Put(r.ctx, h, 0, source.Bytes()), client.Flush(r.ctx))
				})
			}
			registrations := func(times int) (count int) {
				for range times {
					require.NoError(b, inTurn(rounds...))
					time.Sleep(200 * time.Millisecond) // The sweeps get their turns.
				}
				for _, p := range []*process{b.client, b.server} {
					count += p.sim.Count("Register") + p.sim.Count("Bind Window")
				}
				return count
			}
			assert.Equal(b, registrations(20), registrations(30), profile.Name)
			assert.EqualValues(b, 50*2*n, clients[0].Stats().Direct.Bytes)
		})
	}
}

// A peer keeps its key to a buffer between messages. Here the keys are the device's
// memory windows, and the other connection is on TCP, so that it needs none.
func TestKeyDiesBeforeItsMemoryServesAnother(t *testing.T) {
	const n = 64 * KiB
	type scene struct {
		*messageRig
		own, other *conn.MessageConn
		body       conn.Buffer
	}
	for name, serve := range map[string]func(s scene) error{
		"sent": func(s scene) error { return s.own.SendBuffer(s.ctx, nil, s.body) },
		"exposed": func(s scene) error {
			_, err := s.own.Expose(s.ctx, s.body, conn.MayGet)
			return err
		},
		"put": func(s scene) error {
			w, err := s.other.Expose(s.ctx, s.alloc(s.client, 0, n), conn.MayPut)
			require.NoError(s, err)
			return s.own.PutBuffer(s.ctx, w.Handle(), 0, s.body)
		},
		"received into": func(s scene) error {
			require.NoError(s, s.other.Send(s.ctx, []byte("secret")))
			got, err := s.own.ReceiveBuffer(s.ctx, func([]byte, int) conn.Buffer { return s.body })
			return errors.Join(err, got.Release())
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
				r := b.messages()
				client, server := r.pair()
				second := b.newProcess(conn.Config{Mode: conn.TCPOnly})
				onTCP := *r
				onTCP.rig = &rig{TB: b, client: &party{Transport: second.Transport}, server: r.server}
				other, own := onTCP.pair()

				sink := r.kept(r.server, 0, n)
				require.NoError(b, r.transfer(client, server, r.kept(r.client, 1, n), sink))
				require.Equal(b, 1, b.server.sim.Live().Windows)
				require.NoError(b, serve(scene{&onTCP, own, other, sink.Slice(n/2, n)}))
				assert.Zero(b, b.server.sim.Live().Windows)
			})
		})
	}
}

func TestKeptKeyAndPinsGoWhenIdle(t *testing.T) {
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		r := b.messages()
		client, server := r.pair()
		require.NoError(b, r.transfer(client, server, r.kept(r.client, 1, MiB), r.kept(r.server, 0, MiB)))
		require.Equal(b, 1, b.server.sim.Live().Windows)
		time.Sleep(2 * time.Second)
		assert.Zero(b, b.server.sim.Live().Windows)
		time.Sleep(2 * time.Second)
		assert.Less(b, b.client.sim.Live().Pinned+b.server.sim.Live().Pinned, int64(MiB))
	})
}

// A store fills memory that is larger than its budget, one part after another.
func TestKeptKeysMakeRoomForNewOnes(t *testing.T) {
	inBubble(t, simdev.MLX5(), conn.Config{MaxPinned: 16 * MiB}, func(b *bubble) {
		r := b.messages()
		client, server := r.pair()
		const parts, n = 32, 256 * KiB // Twice what may be lent.
		source, store := r.kept(r.client, 1, n), r.kept(r.server, 0, parts*n)
		for i := range parts {
			part := store.Slice(i*n, (i+1)*n)
			require.NoError(b, errors.Join(r.transfer(client, server, source, part), part.Release()))
			time.Sleep(100 * time.Millisecond)
		}
		assert.EqualValues(b, parts*n, client.Stats().Direct.Bytes)
	})
}

// A body in place is written ahead of the stream's window, and this one ends just
// short of its limit.
func TestOperationBehindABodyKeepsToTheWindow(t *testing.T) {
	inBubble(t, simdev.MLX5(), strict, func(b *bubble) {
		r := b.messages()
		client, server := r.pair()
		b.fabric.SetLink(simdev.Link{Latency: 2 * time.Millisecond})
		const n = 4*MiB - 1000
		_, h := r.expose(server, 512*KiB, conn.MayUpdate)
		source, values := r.kept(r.client, 1, n), make([]uint64, 512*KiB/8)
		for range 3 {
			// This earns the connection slots that are longer than what is left of the window.
			require.NoError(b, errors.Join(conn.Accumulate(r.ctx, client, h, 0, conn.Sum, values), client.Flush(r.ctx)))
			received := start(func() error { return r.expect(server, 1, n) })
			require.NoError(b, errors.Join(client.SendBuffer(r.ctx, nil, whole(source)),
				conn.Accumulate(r.ctx, client, h, 0, conn.Sum, values[:KiB]), received(), client.Flush(r.ctx)))
		}
	})
}

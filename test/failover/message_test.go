package failover

import (
	"errors"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A messageScript sets a connection up, and returns the exchange that is to be broken.
type messageScript func(r *rig.MessageRig, client, server *conn.MessageConn) (play func())

// breakMessagesAtEveryStep is TestBreakAtEveryStepLosesNothing for a script of messages.
func breakMessagesAtEveryStep(t *testing.T, clock *rig.Clock, breakages []namedBreakage, script messageScript) {
	for _, breakage := range breakages {
		t.Run(breakage.name, func(t *testing.T) {
			step, failedOver := 0, 0
			for reached := true; reached && !t.Failed(); {
				step++
				breakage.setting(t, clock, scripted, func(b *rig.Bubble) {
					b.TCPLatency = time.Duration(step%3) * hop
					r := b.Messages()
					client, server := r.Pair()
					require.True(b, client.Info().RDMA)
					play := script(r, client, server)
					paceLink(b)
					wasReached := breakage.arrange(b, step)
					play()
					if reached = wasReached(); server.Stats().Failovers > 0 {
						failedOver++
					}
					require.Less(b, step, 1000, "the exchange should have ended long ago")
				})
			}
			t.Logf("%d steps, %d failovers", step, failedOver)
			require.Greater(t, failedOver, step/4)
		})
	}
}

func TestBreakAtEveryStepKeepsMessagesOnceAndInOrder(t *testing.T) {
	breakMessages(t, rig.VirtualTime, breakages)
}

func breakMessages(t *testing.T, clock *rig.Clock, breakages []namedBreakage) {
	breakMessagesAtEveryStep(t, clock, breakages, func(r *rig.MessageRig, a, b *conn.MessageConn) func() {
		const n = 20 * KiB // above the eager limit
		sink := r.Kept(r.Server, 0, n)
		into := func(seed int, header string) func() error {
			return func() error {
				var seen string
				body, err := b.ReceiveBuffer(r.Ctx, func(header []byte, _ int) conn.Buffer { seen = string(header); return rig.Whole(sink) })
				assert.Equal(r, header, seen)
				return errors.Join(err, rig.CheckBytes(body.Bytes(), seed, n), body.Release())
			}
		}
		return func() {
			served := rig.Start(func() error {
				return rig.InTurn(
					func() error { return r.Expect(b, 1, 64) },
					func() error { return r.Expect(b, 1, 0) },
					into(2, "fresh key"), into(3, "kept key"),
					func() error { return b.SendBuffer(r.Ctx, nil, r.Alloc(r.Server, 5, n)) },
					func() error { return r.Expect(b, 4, n) },
					func() error { return b.Send(r.Ctx, testbed.Bytes(6, 900)) },
					func() error {
						if err := b.Close(); !errors.Is(err, os.ErrDeadlineExceeded) {
							return err
						}
						return nil // A silent path outlasts Close's wait, and delivery goes on.
					},
				)
			})
			err := rig.InTurn(
				func() error { return errors.Join(a.Send(r.Ctx, testbed.Bytes(1, 64)), a.Send(r.Ctx)) },
				func() error { return a.SendBuffer(r.Ctx, []byte("fresh key"), r.Alloc(r.Client, 2, n)) },
				func() error { return a.SendBuffer(r.Ctx, []byte("kept key"), r.Alloc(r.Client, 3, n)) },
				func() error { return a.Send(r.Ctx, testbed.Bytes(4, n)) }, // through staging
				func() error { return r.Expect(a, 5, n) },                  // into a buffer of the library's
				func() error { return r.Expect(a, 6, 900) },
			)
			require.NoError(r, errors.Join(err, served()))
			_, err = a.Receive(r.Ctx)
			require.Equal(r, io.EOF, err)
			require.NoError(r, sink.Wait(r.Ctx))
		}
	})
}

// A body of several WRITEs is finished over TCP from wherever it had got to.
func TestBodyInPlaceIsFinishedAfterABreak(t *testing.T) {
	const n = 2*MiB + 5
	mixed := 0
	for step, reached := 1, true; reached; step++ {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			source := r.Kept(r.Client, 1, n)
			wasReached := atRequest(step%2 == 0)(b, step)
			sent := rig.Start(func() error { return client.SendBuffer(r.Ctx, nil, rig.Whole(source)) })
			require.NoError(b, errors.Join(r.Expect(server, 1, n), sent(), source.Wait(r.Ctx)), "step %d", step)
			if copied := server.Stats().BytesCopied; copied > 0 && copied < n {
				mixed++
			}
			reached = wasReached()
		})
	}
	assert.Positive(t, mixed, "bodies that came partly in place")
}

func TestMessagesAndWindowsFollowTheConnectionThereAndBack(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		followThereAndBack(t, rig.VirtualTime, profile)
	}
}

func followThereAndBack(t *testing.T, clock *rig.Clock, profile simdev.Profile) {
	clock.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		const n = 100 * KiB
		var handles []conn.Handle
		use := func(seed int, onRDMA bool) {
			b.AwaitMessages(onRDMA, client, server)
			_, h := r.Expose(server, n, conn.MayGet|conn.MayPut) // The earlier ones go on working too.
			handles = append(handles, h)
			before, got := client.Stats(), make([]byte, n)
			for i, h := range handles {
				require.NoError(b, errors.Join(client.Put(r.Ctx, h, 0, testbed.Bytes(seed+i, n)), client.Get(r.Ctx, h, 0, got), client.Flush(r.Ctx)))
				require.NoError(b, rig.CheckBytes(got, seed+i, n))
			}
			sent := rig.Start(func() error { return client.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, seed, n)) })
			require.NoError(b, errors.Join(r.Expect(server, seed, n), sent()))

			byDevice := 0
			if onRDMA {
				byDevice = n
			}
			assert.EqualValues(b, 2*len(handles)*byDevice, client.Stats().OneSided.Bytes-before.OneSided.Bytes)
			assert.EqualValues(b, byDevice, client.Stats().Direct.Bytes-before.Direct.Bytes)
		}
		use(10, true)
		for round, p := range []*rig.Process{b.Server, b.Client} {
			p.Sim.Remove(p.Device)
			use(20+round, false)
			p.Sim.Restore(p.Device)
			use(30+round, true)
		}
	})
}

// Unloading a driver waits for every process to let go of its device.
func TestRemovedDeviceIsLetGoWhileBuffersAndWindowsLive(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.IRDMA()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			const n = 600 * KiB
			memory, h := r.Expose(server, n, conn.MayGet|conn.MayPut)
			source, sink := r.Kept(r.Client, 1, n), r.Kept(r.Server, 0, n)
			require.NoError(b, errors.Join(client.PutBuffer(r.Ctx, h, 0, rig.Whole(source)), client.Get(r.Ctx, h, 0, make([]byte, n))))
			sent := rig.Start(func() error {
				return errors.Join(client.SendBuffer(r.Ctx, nil, rig.Whole(source)), client.SendBuffer(r.Ctx, nil, rig.Whole(source)))
			})
			body, err := server.ReceiveBuffer(r.Ctx, func([]byte, int) conn.Buffer { return rig.Whole(sink) })
			require.NoError(b, err)
			time.Sleep(time.Millisecond) // The second message now waits for a place.
			require.Greater(b, b.Client.Sim.Live().Pinned, int64(n))
			require.Greater(b, b.Server.Sim.Live().Pinned, int64(2*n))

			rig.RemoveClientDevice(b)
			rig.RemoveServerDevice(b)
			time.Sleep(5 * time.Second)
			for _, p := range []*rig.Process{b.Client, b.Server} {
				live := p.Sim.Live()
				live.CMs, live.IDs = 0, 0 // A listener's belong to no device.
				assert.Zero(b, live, "held on %v", p.Sim)
			}
			require.NoError(b, errors.Join(rig.CheckBytes(body.Bytes(), 1, n), body.Release(), rig.CheckBytes(memory.Bytes(), 1, n)))
			require.NoError(b, errors.Join(r.Expect(server, 1, n), sent()))
		})
	}
}

package failover

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// Wherever the link breaks, a batch succeeds and leaves what plain copies would.
func TestBreakAtEveryStepKeepsBatchesExact(t *testing.T) { breakBatches(t, rig.VirtualTime, breakages) }

func breakBatches(t *testing.T, clock *rig.Clock, breakages []namedBreakage) {
	const n = 16 * KiB
	// These are more than the send queue takes at once, and the last ones overlap.
	segments := append(rig.Scattered(26, 600), rig.RandomSegments(rand.New(rand.NewPCG(1, 2)), 6, 4*KiB, n)...)
	breakMessagesAtEveryStep(t, clock, breakages, func(r *rig.MessageRig, a, b *conn.MessageConn) func() {
		memory, out, in := r.Kept(r.Server, 1, n), r.Kept(r.Client, 2, n), r.Kept(r.Client, 3, n)
		return func() {
			for _, c := range []*conn.MessageConn{a, b} {
				rig.Start(func() error { return r.Expect(c, 0, 0) }) // With nobody polling, a reply would wait many steps for a sweep.
			}
			_, h := r.Open(b, memory, rig.MayAll)
			require.NoError(r, rig.PutBatch.Checked(r.Ctx, a, h, memory.Bytes(), out, segments))
			clear(memory.Bytes()[:n/2]) // A late or repeated write would undo this.
			want := slices.Clone(memory.Bytes())
			require.NoError(r, rig.GetBatch.Checked(r.Ctx, a, h, memory.Bytes(), in, segments))
			require.NoError(r, a.Flush(r.Ctx), "a batch leaves no loss behind")
			require.True(r, bytes.Equal(want, memory.Bytes()))
			require.NoError(r, errors.Join(out.Wait(r.Ctx), in.Wait(r.Ctx)))
		}
	})
}

// Whichever request is lost, no other writer's Flush can take a batch's result, and
// the batch does not take theirs.
func TestPutBatchHasItsOwnResult(t *testing.T) {
	const count, size = 4, 2 * KiB
	const n = count * size
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		for step := 1; step <= 1+count; step++ {
			rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
				r := b.Messages()
				client, server := r.Pair()
				memory, h := r.Expose(server, n+1, conn.MayPut)
				local := r.Kept(r.Client, 1, n)
				time.Sleep(time.Second)
				paceLink(b)
				b.Fabric.BreakRequest(step, false)

				require.NoError(b, client.Put(r.Ctx, h, n, []byte{1}))
				written := rig.Start(func() error {
					return client.PutBatch(r.Ctx, h, local, []conn.Segment{
						{Local: 3 * size, Remote: 3 * size, Size: size}, {Local: size, Remote: size, Size: size},
						{Size: size}, {Local: 2 * size, Remote: 2 * size, Size: size},
					})
				})
				if step%2 == 1 {
					require.NoError(b, written(), "the batch ends before the Flush")
				}
				flushed := client.Flush(r.Ctx)
				require.NoError(b, errors.Join(written(), rig.CheckBytes(memory.Bytes()[:n], 1, n)))
				require.EqualValues(b, 1, client.Stats().Failovers)
				if step == 1 || flushed != nil {
					require.ErrorIs(b, flushed, conn.ErrUnknownOutcome)
				} else {
					require.EqualValues(b, 1, memory.Bytes()[n])
				}
			})
		}
	}
}

// longBatch returns segments that take 40 ms on a link of 10 Gb/s, within 1 MiB at each end.
func longBatch() []conn.Segment { return slices.Repeat(rig.Scattered(16, 64*KiB), 50) }

var tenGigabits = simdev.Link{Latency: hop, BitsPerSecond: 10e9}

func TestBatchFollowsTheConnectionThereAndBack(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		for _, batch := range rig.Batches {
			rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
				b.TCPLatency = 200 * time.Millisecond // The batch then outlasts the wait for a new link.
				r := b.Messages()
				client, server := r.Pair()
				memory, local := r.Kept(r.Server, 1, MiB), r.Kept(r.Client, 2, MiB)
				_, h := r.Open(server, memory, rig.MayAll)
				time.Sleep(time.Second)
				b.Fabric.SetLink(tenGigabits)
				b.Fabric.BreakRequest(20, true)

				require.NoError(b, batch.Checked(r.Ctx, client, h, memory.Bytes(), local, longBatch()))
				stats := client.Stats()
				assert.EqualValues(b, 1, stats.Failovers)
				assert.Greater(b, server.Stats().BytesCopied, int64(MiB), "some went over TCP")
				assert.Greater(b, stats.OneSided.Bytes, int64(10*MiB), "the new link took the rest")
			})
		}
	}
}

// However a batch is cut short, its call returns soon, and its buffer is then left alone.
func TestBatchThatIsCutShortLeavesItsBufferAlone(t *testing.T) {
	type ends struct {
		*rig.Bubble
		client *conn.MessageConn
		cancel func()
	}
	for _, c := range []struct {
		name      string
		cut       func(ends)
		want      error
		within    time.Duration
		failovers int64
	}{
		{"cancelled", func(e ends) { e.cancel() }, context.Canceled, 3 * time.Millisecond, 0},
		{"cancelled with its peer paused", func(e ends) { e.Server.Pause(true); e.cancel() }, context.Canceled, 3 * time.Millisecond, 0},
		{"cancelled on a silent path", func(e ends) { e.Fabric.Mute(); e.cancel() }, context.Canceled, 400 * time.Millisecond, 1},
		{"cancelled as its device goes", func(e ends) { rig.RemoveClientDevice(e.Bubble); e.cancel() }, context.Canceled, 50 * time.Millisecond, 1},
		{"closed", func(e ends) { rig.Start(e.client.Close) }, net.ErrClosed, 1100 * time.Millisecond, 0},
		{"its peer killed", func(e ends) { e.Server.Kill() }, syscall.ECONNRESET, 50 * time.Millisecond, 0},
	} {
		for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
			for _, batch := range rig.Batches {
				t.Run(c.name+"/"+profile.Name+"/"+batch.Name, func(t *testing.T) {
					rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
						r := b.Messages()
						client, server := r.Pair()
						memory, local := r.Kept(r.Server, 1, MiB), r.Kept(r.Client, 2, MiB)
						_, h := r.Open(server, memory, rig.MayAll)
						time.Sleep(time.Second)
						b.Fabric.SetLink(tenGigabits)
						ctx, cancel := context.WithCancel(r.Ctx)
						defer cancel()
						segments := slices.Repeat(longBatch(), 100)
						done := rig.Start(func() error { return batch.Call(client, ctx, h, local, segments) })
						time.Sleep(5 * time.Millisecond)
						require.Positive(b, client.Stats().OneSided.Bytes)

						began := time.Now()
						c.cut(ends{b, client, cancel})
						require.ErrorIs(b, done(), c.want)
						assert.Less(b, time.Since(began), c.within)
						assert.Equal(b, batch.Puts, errors.Is(done(), conn.ErrUnknownOutcome))

						mark := bytes.Repeat([]byte{0xEE}, MiB)
						copy(local.Bytes(), mark)
						clear(segments)
						b.Fabric.Repair()
						b.Server.Pause(false)
						time.Sleep(10 * time.Second)
						r.RequireSoleOwner(local)
						assert.True(b, bytes.Equal(mark, local.Bytes()), "the buffer was written")
						assert.False(b, bytes.Contains(memory.Bytes(), mark[:16]), "the buffer was read")
						if errors.Is(c.want, context.Canceled) {
							// An iWARP GetBatch bounces, so it need not give up a silent link.
							if bounces := !batch.Puts && client.Info().Protocol == "iWARP"; !bounces {
								assert.Equal(b, c.failovers, client.Stats().Failovers)
							}
							require.NoError(b, batch.Checked(r.Ctx, client, h, memory.Bytes(), local, rig.Scattered(4, 8*KiB)))
						}
					})
				})
			}
		}
	}
}

func TestBatchUnderRequireRDMAFailsWithItsLink(t *testing.T) {
	for _, batch := range rig.Batches {
		rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			_, h := r.Expose(server, MiB, rig.MayAll)
			local := r.Kept(r.Client, 1, MiB)
			time.Sleep(time.Second)
			b.Fabric.BreakRequest(20, false)

			err := batch.Call(client, r.Ctx, h, local, longBatch())
			assert.ErrorContains(b, err, "status 12")
			assert.Equal(b, batch.Puts, errors.Is(err, conn.ErrUnknownOutcome))
			assert.Zero(b, client.Stats().TCP)
			require.NoError(b, local.Wait(r.Ctx))
		})
	}
}

// The device is deleted under a batch, which finishes over TCP.
func TestGuestBatchOutlivesItsDevice(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		link, _ := testbed.LinkOf(device)
		r := rig.NewMessageRig(rig.OnDevice(t, device, conn.Config{}), true)
		until, stop := context.WithCancel(r.Ctx)
		defer stop()
		var clients []*conn.MessageConn
		var loops []func() error
		for _, batch := range rig.Batches {
			client, server := r.Pair()
			memory, local := r.Kept(r.Server, 1, 256*KiB), r.Kept(r.Client, 2, 256*KiB)
			_, h := r.Open(server, memory, rig.MayAll)
			clients = append(clients, client)
			loops = append(loops, rig.Start(func() (err error) {
				for round := 3; err == nil && until.Err() == nil; round++ {
					_, _ = testbed.NewStream(round).Read(local.Bytes())
					err = batch.Checked(r.Ctx, client, h, memory.Bytes(), local, rig.Scattered(32, 8*KiB))
				}
				return err
			}))
			testbed.Eventually(t, "the device is at work", func() bool { return client.Stats().OneSided.Bytes > 0 })
		}

		testbed.Shell(t, link.Remove().Cause)
		defer testbed.Shell(t, link.Remove().Mend)
		for _, c := range clients {
			testbed.Eventually(t, "batches go on over TCP", func() bool { s := c.Stats(); return s.Failovers == 1 && s.TCP.Bytes > 0 })
		}
		stop()
		require.NoError(t, rig.All(loops...))
	})
}

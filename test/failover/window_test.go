package failover

import (
	"context"
	"errors"
	"net"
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

// Wherever the link breaks, atomics happen once, Get gives the right bytes, and a
// Put has either landed or been reported.
func TestBreakAtEveryStepKeepsWindowsExact(t *testing.T) { breakWindows(t, rig.VirtualTime, breakages) }

func breakWindows(t *testing.T, clock *rig.Clock, breakages []namedBreakage) {
	unknown := 0
	breakMessagesAtEveryStep(t, clock, breakages, func(r *rig.MessageRig, a, b *conn.MessageConn) func() {
		const n = 6 * KiB
		memory, back := r.Kept(r.Server, 0, 8+2*n), r.Kept(r.Client, 0, n)
		clear(memory.Bytes())
		add := func(h conn.Handle, want uint64) {
			old, err := a.FetchAdd(r.Ctx, h, 0, 1)
			require.NoError(r, err)
			require.Equal(r, want, old)
		}
		return func() {
			for _, c := range []*conn.MessageConn{a, b} {
				rig.Start(func() error { return r.Expect(c, 0, 0) }) // With nobody polling, a reply would wait many steps for a sweep.
			}
			w, h := r.Open(b, memory, rig.MayAll)
			add(h, 0)
			put := func() error {
				return errors.Join(a.Put(r.Ctx, h, 8, testbed.Bytes(1, n)), a.PutBuffer(r.Ctx, h, 8+n, r.Alloc(r.Client, 2, n)),
					conn.Accumulate(r.Ctx, a, h, 0, conn.Max, []uint64{0}), a.Flush(r.Ctx))
			}
			if err := put(); err != nil {
				require.ErrorIs(r, err, conn.ErrUnknownOutcome)
				unknown++
				require.NoError(r, put())
			}
			require.NoError(r, errors.Join(rig.CheckBytes(memory.Bytes()[8:8+n], 1, n), rig.CheckBytes(memory.Bytes()[8+n:], 2, n)))

			got := make([]byte, n)
			require.NoError(r, errors.Join(a.GetBuffer(r.Ctx, h, 8+n, rig.Whole(back)), a.Get(r.Ctx, h, 8, got),
				conn.Accumulate(r.Ctx, a, h, 0, conn.Sum, []uint64{10}), a.Flush(r.Ctx)))
			require.NoError(r, errors.Join(rig.CheckBytes(got, 1, n), rig.CheckBytes(back.Bytes(), 2, n)))
			add(h, 11)
			require.NoError(r, w.Revoke(r.Ctx))
			require.NoError(r, errors.Join(memory.Wait(r.Ctx), back.Wait(r.Ctx)))
			require.EqualValues(r, 12, rig.Numbers[uint64](memory)[0])
		}
	})
	assert.Greater(t, unknown, len(breakages))
}

// A write that was lost with its link is not made again: it may have landed, and
// the target may since have changed those bytes.
func TestPutInFlightHasAnUnknownOutcome(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		for _, delivered := range []bool{false, true} {
			rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
				r := b.Messages()
				client, server := r.Pair()
				memory, h := r.Expose(server, 8, conn.MayPut)
				time.Sleep(time.Second)
				b.Fabric.BreakRequest(1, delivered)

				require.NoError(b, client.Put(r.Ctx, h, 0, []byte{1}))
				require.ErrorIs(b, client.Flush(r.Ctx), conn.ErrUnknownOutcome)
				require.NoError(b, errors.Join(client.Put(r.Ctx, h, 1, []byte{2}), client.Flush(r.Ctx)), "it is reported once")
				assert.False(b, client.Info().RDMA)
				assert.Equal(b, delivered, memory.Bytes()[0] == 1)
				assert.EqualValues(b, 2, memory.Bytes()[1])
			})
		}
	}
}

func TestGetNoticesASilentPath(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		_, h := r.Open(server, r.Kept(r.Server, 1, MiB), conn.MayGet)
		time.Sleep(time.Minute)
		b.Fabric.Mute()

		got, began := make([]byte, MiB), time.Now()
		require.NoError(b, errors.Join(client.Get(r.Ctx, h, 0, got), rig.CheckBytes(got, 1, MiB)))
		assert.Less(b, time.Since(began), 5*time.Second)
	})
}

func TestAtomicIsUnknownWhenItsContextOrItsConnectionEnds(t *testing.T) {
	for _, c := range []struct {
		cause error
		end   func(b *rig.Bubble, client *conn.MessageConn, cancel func())
	}{
		{context.Canceled, func(_ *rig.Bubble, _ *conn.MessageConn, cancel func()) { cancel() }},
		{net.ErrClosed, func(_ *rig.Bubble, client *conn.MessageConn, _ func()) { client.Close() }},
		{syscall.ECONNRESET, func(b *rig.Bubble, _ *conn.MessageConn, _ func()) { b.Server.Kill() }},
	} {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			_, h := r.Expose(server, 8, rig.MayAll)
			time.Sleep(time.Second)
			b.Server.Pause(true)
			ctx, cancel := context.WithCancel(r.Ctx)
			defer cancel()
			added := rig.Start(func() error { _, err := client.FetchAdd(ctx, h, 0, 5); return err })
			time.Sleep(time.Minute)
			c.end(b, client, cancel)
			require.ErrorIs(b, added(), conn.ErrUnknownOutcome)
			require.ErrorIs(b, added(), c.cause)

			_, err := client.FetchAdd(ctx, h, 0, 100)
			require.ErrorIs(b, err, c.cause)
			require.NotErrorIs(b, err, conn.ErrUnknownOutcome, "one that never left has a known outcome")
			if b.Server.Pause(false); ctx.Err() != nil {
				old, err := client.FetchAdd(r.Ctx, h, 0, 0)
				require.NoError(b, err)
				assert.EqualValues(b, 5, old)
			}
		})
	}
}

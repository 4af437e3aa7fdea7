package memory

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// slowToUndo makes each MiB of a long registration take 100 ms to deregister.
var slowToUndo = simdev.Link{DeregisterPerByte: 100, QuickBytes: 2 * MiB}

// leaveRegistered leaves b with a registration that nobody uses.
func leaveRegistered(r *rig.MessageRig, c *conn.MessageConn, b conn.Buffer) {
	w, _ := r.Open(c, b, conn.MayGet)
	require.True(r, w.OnDevice())
	require.NoError(r, w.Revoke(r.Ctx))
}

// The context ends while Pin is dropping a registration that its own has replaced.
func TestPinThatHasTakenEffectSucceeds(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		_, server := r.Pair()
		store := untouched(r, r.Server, 300*MiB)
		part := store.Slice(0, 8*MiB)
		leaveRegistered(r, server, part)
		require.NoError(b, part.Release())
		b.Fabric.SetLink(slowToUndo)

		began := time.Now()
		assert.NoError(b, b.Server.Pin(r.Briefly(), store))
		assert.LessOrEqual(b, time.Since(began), 50*time.Millisecond)
		time.Sleep(time.Hour)
		assert.InDelta(b, 300*MiB, b.Server.Sim.Live().Pinned, MiB)
		b.Fabric.SetLink(simdev.Link{})
	})
}

// Under this budget loans get 16 MiB, and buffers two thirds of that.
func TestMakingRoomDelaysNoDeadline(t *testing.T) {
	const idle = 10 * MiB
	for name, need := range map[string]func(*rig.MessageRig, context.Context){
		"for a buffer": func(r *rig.MessageRig, ctx context.Context) {
			_, server := r.Pair()
			small := rig.Whole(untouched(r, r.Server, MiB))
			require.ErrorIs(r, server.SendBuffer(ctx, nil, small), context.DeadlineExceeded)
			require.NoError(r, small.Release())
		},
		"for staging": func(r *rig.MessageRig, ctx context.Context) {
			for range 6 {
				client, server := r.Pair()
				sent := rig.Start(func() error { return client.Send(ctx, make([]byte, MiB)) })
				_, err := server.ReceiveInto(ctx, make([]byte, MiB))
				require.NoError(r, errors.Join(err, sent()))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{MaxPinned: 48 * MiB}, func(b *rig.Bubble) {
				r := b.Messages()
				_, server := r.Pair()
				leaveRegistered(r, server, untouched(r, r.Server, idle))
				b.Fabric.SetLink(slowToUndo)

				began := time.Now()
				need(r, r.Briefly())
				assert.LessOrEqual(b, time.Since(began), 50*time.Millisecond)
				time.Sleep(5 * time.Second)
				assert.Less(b, b.Server.Sim.Live().Pinned, int64(idle), "room was made all the same")
				b.Fabric.SetLink(simdev.Link{})
			})
		})
	}
}

func TestOperationsPassABatchWhoseBufferIsBeingRegistered(t *testing.T) {
	for _, batch := range rig.Batches {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			_, h := r.Expose(server, 128*KiB, rig.MayAll)
			local := untouched(r, r.Client, 100*MiB)
			b.Fabric.SetLink(simdev.Link{RegisterPerByte: 10, QuickBytes: 2 * MiB})
			done := rig.Start(func() error { return batch.Call(client, r.Ctx, h, local, []conn.Segment{{Size: 64 * KiB}}) })
			time.Sleep(time.Millisecond)

			assert.NoError(b, putAndGet(r.Briefly(), client, h, 64*KiB))
			require.NoError(b, done())
			assert.Less(b, client.Stats().BytesCopied, int64(64*KiB), "the batch went in place")
		})
	}
}

// Each Receive that gives up leaves behind the registration of a buffer of the library's.
func TestImpatientReceivesPinLittle(t *testing.T) {
	const n = 4 * MiB
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			body := r.Kept(r.Client, 1, n)
			require.NoError(b, b.Client.Pin(r.Ctx, body))
			b.Fabric.SetLink(simdev.Link{RegisterPerByte: 10, QuickBytes: 2 * MiB})
			sent := rig.Start(func() error { return client.SendBuffer(r.Ctx, nil, rig.Whole(body)) })

			var got conn.Buffer
			var most int64
			for err := context.DeadlineExceeded; err != nil; most = max(most, b.Server.Stats().Pinned) {
				require.ErrorIs(b, err, context.DeadlineExceeded)
				ctx, cancel := context.WithTimeout(r.Ctx, 5*time.Millisecond)
				got, err = server.Receive(ctx)
				cancel()
			}
			require.NoError(b, errors.Join(sent(), rig.CheckBytes(got.Bytes(), 1, n), got.Release()))
			assert.Less(b, most, int64(6*n))
		})
	}
}

func TestRemovalDuringARegistrationLeavesTheMemoryPinnable(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		b.Fabric.SetLink(simdev.Link{RegisterPerByte: 10, QuickBytes: 2 * MiB})
		time.AfterFunc(10*time.Millisecond, func() { rig.RemoveServerDevice(b) })
		w, _ := r.Open(server, untouched(r, r.Server, 8*MiB), conn.MayGet)
		time.Sleep(time.Second)
		require.False(b, w.OnDevice())

		b.Server.Sim.Restore(b.Server.Device)
		b.AwaitMessages(true, client, server)
		time.Sleep(time.Second)
		assert.True(b, w.OnDevice())
	})
}

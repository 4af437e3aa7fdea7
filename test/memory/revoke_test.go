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

func TestRevokeHoldsAgainstAFrozenPeer(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE(), simdev.CXGB4()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			memory := r.Kept(r.Server, 1, 8*KiB)
			w, h := r.Open(server, memory, rig.MayAll)
			time.Sleep(time.Second)
			b.Client.Pause(true)

			require.ErrorIs(b, w.Revoke(r.Briefly()), context.DeadlineExceeded)
			require.NoError(b, memory.Wait(r.Briefly()), "the window has let go")
			// The peer's library has not heard, so this goes to the device with the old key.
			require.NoError(b, client.Put(r.Ctx, h, 0, make([]byte, 8*KiB)))
			assert.EqualValues(b, 8*KiB, client.Stats().OneSided.Bytes)
			time.Sleep(time.Second)
			b.Client.Pause(false)

			require.ErrorIs(b, client.Flush(r.Ctx), conn.ErrUnknownOutcome)
			require.NoError(b, errors.Join(server.Send(r.Ctx), r.Expect(client, 0, 0)))
			require.ErrorIs(b, client.Put(r.Ctx, h, 0, []byte{0}), conn.ErrRevoked)
			require.NoError(b, rig.CheckBytes(memory.Bytes(), 1, 8*KiB))
		})
	}
}

func TestRevokeThatGaveUpRefusesWhatIsOnItsWay(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{Mode: conn.TCPOnly}, func(b *rig.Bubble) {
		b.TCPLatency = 200 * time.Millisecond
		r := b.Messages()
		client, server := r.Pair()
		memory := r.Kept(r.Server, 1, 8)
		w, h := r.Open(server, memory, rig.MayAll)
		require.NoError(b, client.Put(r.Ctx, h, 0, make([]byte, 8)))

		require.ErrorIs(b, w.Revoke(r.Briefly()), context.DeadlineExceeded)
		_, err := client.FetchAdd(r.Ctx, h, 0, 1)
		require.ErrorIs(b, err, conn.ErrRevoked)
		require.ErrorIs(b, client.Flush(r.Ctx), conn.ErrRevoked)
		require.NoError(b, rig.CheckBytes(memory.Bytes(), 1, 8))
	})
}

func TestWindowsOfAConnectionAreBounded(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{Mode: conn.TCPOnly}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		memory := r.Kept(r.Server, 0, 8)
		var w *conn.Window
		for range 4096 {
			w, _ = r.Open(server, memory, conn.MayGet)
		}
		_, err := server.Expose(r.Ctx, memory, conn.MayGet)
		require.ErrorIs(b, err, conn.ErrTooManyWindows)

		require.NoError(b, w.Revoke(r.Ctx))
		_, h := r.Open(server, memory, conn.MayGet)
		require.NoError(b, client.Get(r.Ctx, h, 0, make([]byte, 8)))
	})
}

// The peer hears of a Close over TCP, which is the slower link here.
func TestCloseRevokesWindowsBeforeItReturns(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		b.TCPLatency = 10 * time.Millisecond
		r := b.Messages()
		client, server := r.Pair()
		memory := r.Kept(r.Server, 1, 8)
		_, h := r.Open(server, memory, conn.MayPut)

		require.NoError(b, server.Close())
		assert.Error(b, errors.Join(client.Put(r.Ctx, h, 0, make([]byte, 8)), client.Flush(r.Ctx)))
		assert.NoError(b, rig.CheckBytes(memory.Bytes(), 1, 8))
	})
}

func TestTransportCloseWaitsForPuts(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		memory, h := r.Expose(server, MiB, conn.MayPut)
		b.Fabric.SetLink(simdev.Link{Latency: 10 * time.Millisecond})

		require.NoError(b, client.PutBuffer(r.Ctx, h, 0, r.Alloc(r.Client, 1, MiB)))
		require.NoError(b, b.Client.Close())
		require.NoError(b, rig.CheckBytes(memory.Bytes(), 1, MiB))
	})
}

// Its caller has no Window to revoke, and takes the memory for its own again.
func TestExposeThatFailsLeavesNothingOpen(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		memory := r.Kept(r.Server, 0, 8)
		time.Sleep(time.Second)
		b.Client.Pause(true)

		_, err := server.Expose(r.Briefly(), memory, rig.MayAll)
		require.ErrorIs(b, err, context.DeadlineExceeded)
		assert.Zero(b, b.Server.Sim.Live().Windows)
		assert.NoError(b, memory.Wait(r.Briefly()))
		b.Client.Pause(false)
		require.NoError(b, errors.Join(server.Send(r.Ctx), r.Expect(client, 0, 0)))
		assert.True(b, client.Info().RDMA)
	})
}

func TestRevokedWindowsAreForgottenOnTCP(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{Mode: conn.TCPOnly}, func(b *rig.Bubble) {
		r := b.Messages()
		_, server := r.Pair()
		memory, _ := r.Expose(server, 8, conn.MayGet) // This one stays.
		const times = 3000
		time.Sleep(time.Second)
		before := rig.LiveHeap()
		for range times {
			w, err := server.Expose(r.Ctx, rig.Whole(memory), conn.MayGet)
			require.NoError(b, err)
			require.NoError(b, w.Revoke(r.Ctx))
		}
		time.Sleep(time.Second) // The socket's writer holds a large batch until it has finished.
		assert.Less(b, rig.LiveHeap()-before, int64(32*times))
	})
}

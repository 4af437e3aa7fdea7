package liveness

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// oneWay is long enough for a test to act while a frame is on its way.
const oneWay = 10 * time.Millisecond

// overSlowPaths runs test on a message connection whose socket is slower still than its link.
func overSlowPaths(t *testing.T, profile simdev.Profile, test func(r *rig.MessageRig, client, server *conn.MessageConn)) {
	rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
		b.TCPLatency = 10 * oneWay
		r := b.Messages()
		client, server := r.Pair()
		b.Fabric.SetLink(simdev.Link{Latency: oneWay})
		test(r, client, server)
	})
}

// The peer answers a Close by ending the link, and word of that outruns its FinAck.
func TestWriteThatCloseLeavesInDoubtIsBlamedOnClose(t *testing.T) {
	overSlowPaths(t, simdev.CXGB4(), func(r *rig.MessageRig, client, server *conn.MessageConn) {
		_, handle := r.Expose(server, 8, rig.MayAll)
		require.NoError(r, client.Put(r.Ctx, handle, 0, []byte("a")))
		closed := rig.Start(client.Close)
		time.Sleep(3 * oneWay) // Close's own fence is on its way, and does not cover the next write.
		require.NoError(r, client.Put(r.Ctx, handle, 1, []byte("b")))
		require.NoError(r, closed())
		time.Sleep(time.Second)

		err := client.Flush(r.Ctx)
		assert.ErrorIs(r, err, conn.ErrUnknownOutcome)
		assert.ErrorIs(r, err, net.ErrClosed)
		require.NoError(r, server.Close())
	})
}

func TestDiscardThatCloseCutsShortSaysSo(t *testing.T) {
	overSlowPaths(t, simdev.MLX5(), func(r *rig.MessageRig, client, server *conn.MessageConn) {
		sent := rig.Start(func() error { return client.Send(r.Ctx, make([]byte, 4*MiB)) })
		discarded := rig.Start(func() error { return server.Discard(r.Ctx) })
		time.Sleep(2 * oneWay)
		require.NoError(r, server.Close())
		assert.ErrorIs(r, discarded(), net.ErrClosed)
		assert.Error(r, sent())
	})
}

// failAfterAWithdrawal has receive see a message, whose sender gives up before its body is asked for.
func failAfterAWithdrawal(r *rig.MessageRig, client *conn.MessageConn, receive func(context.Context, []byte) (int, error)) {
	ctx, cancel := context.WithTimeout(r.Ctx, oneWay*3/2)
	defer cancel()
	body := r.Alloc(r.Client, 1, MiB)
	sent := rig.Start(func() error { return client.SendBuffer(ctx, nil, body) })
	_, err := receive(r.Briefly(), make([]byte, MiB))
	require.ErrorIs(r, err, context.DeadlineExceeded)
	require.ErrorIs(r, sent(), context.DeadlineExceeded)
	require.NoError(r, errors.Join(body.Release(), client.Send(r.Ctx, testbed.Bytes(2, 20)), client.Send(r.Ctx, testbed.Bytes(3, 20))))
}

func TestDiscardSparesTheMessageBehindOneThatReceiveIntoSaw(t *testing.T) {
	overSlowPaths(t, simdev.MLX5(), func(r *rig.MessageRig, client, server *conn.MessageConn) {
		failAfterAWithdrawal(r, client, server.ReceiveInto)
		require.NoError(r, errors.Join(server.Discard(r.Ctx), r.Expect(server, 2, 20)))
	})
}

func TestDiscardFollowsTheLatestReceive(t *testing.T) {
	overSlowPaths(t, simdev.MLX5(), func(r *rig.MessageRig, client, server *conn.MessageConn) {
		failAfterAWithdrawal(r, client, func(ctx context.Context, p []byte) (int, error) {
			return server.ReceiveFunc(ctx, func([]byte, int) []byte { return p })
		})
		_, err := server.ReceiveInto(r.Ctx, nil)
		require.ErrorAs(r, err, new(*conn.ShortBufferError))
		require.NoError(r, errors.Join(server.Discard(r.Ctx), r.Expect(server, 3, 20)))
	})
}

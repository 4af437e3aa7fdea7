package failover

import (
	"context"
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

// The FIN overtakes the last payload, and frames that return credits follow it.
func TestCloseSucceedsWhateverFollowsTheLastByte(t *testing.T) {
	for ticks := range 40 {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			b.Fabric.SetLink(simdev.Link{Latency: time.Duration(ticks%2) * time.Millisecond})
			client, server := b.Connect(b.Client)
			require.NoError(b, testbed.Send(server, 1, 4*ticks, 4))
			require.NoError(b, testbed.Send(client, 2, 3, 3))
			require.NoError(b, client.Close(), "after %d writes by the server", ticks)
			require.NoError(b, testbed.Expect(server, 2, 3))
		})
	}
}

// A watchedSocket can be half closed, and notes when it is closed.
type watchedSocket struct {
	net.Conn
	closed chan time.Time
}

func (watchedSocket) CloseWrite() error { return nil }

func (s watchedSocket) Close() error {
	s.closed <- time.Now()
	return s.Conn.Close()
}

// A kernel resets a socket that is closed while records are still coming, and drops
// what it had yet to send, such as the acknowledgement that Close is waiting for.
func TestSocketStaysOpenUntilTheCloserHasHungUp(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		const latency = 100 * time.Millisecond
		own, _ := b.Sockets.Dial(latency)
		socket := watchedSocket{own, make(chan time.Time, 8)}
		client, err := b.Client.DialOver(b.Context(), socket)
		require.NoError(b, err)
		closer, err := b.Listener.Accept()
		require.NoError(b, err)
		rig.RequireRDMA(b, client, closer)
		began := time.Now()
		require.NoError(b, closer.Close())
		assert.Equal(b, 3*latency, (<-socket.closed).Sub(began), "the FIN, its acknowledgement, and the end of the socket")
	})
}

func TestHurriedDialIsNotHeldAgainstThePath(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		b.Fabric.SetLink(simdev.Link{Latency: 20 * time.Millisecond})
		ctx, cancel := context.WithTimeout(b.Context(), 40*time.Millisecond)
		defer cancel()
		socket, _ := b.Sockets.Dial(0)
		hurried, err := b.Client.DialOver(ctx, socket)
		require.NoError(b, err)
		require.Equal(b, conn.ReasonOverload, rig.FallbackOf(b, hurried).Reason)
		_, err = b.Listener.Accept()
		require.NoError(b, err)
		b.Connect(b.Client)
	})
}

// The peer stops at each step of a return in turn.
func TestReturnThatWaitsForAVerdictLetsGoOfARemovedDevice(t *testing.T) {
	for after := 700 * time.Millisecond; after < 1800*time.Millisecond; after += 50 * time.Millisecond {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			b.TCPLatency = 100 * time.Millisecond
			client, server := b.Connect(b.Client)
			b.Fabric.BreakAfter(1)
			require.NoError(b, rig.OneWay(client, server, 1))
			time.Sleep(after)
			b.Server.Sockets[0].Pause(true)
			time.Sleep(10 * time.Second)
			rig.RemoveClientDevice(b)
			time.Sleep(5 * time.Second)
			live := b.Client.Sim.Live()
			assert.Equal(b, simdev.Live{CMs: live.CMs}, live, "stopped after %v", after)

			b.Server.Pause(false)
			require.NoError(b, rig.Exchange(client, server, 100, 100))
		})
	}
}

// The listener sees its proof complete, as it would on iWARP even if that were
// lost, but the dialler sees nothing.
func TestReturnThatFailsOneWayDoesNotHoldUpTheStream(t *testing.T) {
	rig.InBubble(t, simdev.IRDMA(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Fabric.BreakAfter(1)
		require.NoError(b, rig.OneWay(client, server, 1))
		b.Await(false, time.Second, client, server)
		b.Client.Gate.Set(true)
		requests := b.Fabric.Requests()
		for range 40 {
			time.Sleep(100 * time.Millisecond)
			began := time.Now()
			require.NoError(b, rig.Exchange(client, server, 100, 100))
			require.Zero(b, time.Since(began))
		}
		assert.Equal(b, requests+2, b.Fabric.Requests(), "both proofs were sent")
	})
}

// Frames lie in its completion queue while its socket's reader runs.
func TestStarvedPeerIsNoSilentPath(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Server.Gate.Set(true)
		time.AfterFunc(time.Minute, func() { b.Server.Gate.Set(false) })
		time.Sleep(time.Second) // The background poller takes over meanwhile.
		require.NoError(b, rig.OneWay(client, server, 100))
		time.Sleep(time.Minute)
		assert.Zero(b, rig.StatsOf(b, client).Failovers)
	})
}

// Two frames are polled together after Close: one too long for the waiting Read,
// and then one that would fit.
func TestReadThatMeetsCloseSkipsNothing(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		got := make([]byte, 100)
		read := rig.Start(func() error {
			n, err := server.Read(got)
			got = got[:n]
			return err
		})
		time.Sleep(time.Second)
		b.Server.Gate.Set(true)
		b.Fabric.Mute()
		require.NoError(t, testbed.Send(client, 1, 250, 200))
		b.Fabric.Repair()
		closed := rig.Start(server.Close)
		time.Sleep(time.Millisecond)
		b.Server.Gate.Set(false)

		assert.ErrorIs(t, read(), net.ErrClosed)
		assert.Empty(t, got)
		require.NoError(t, closed())
	})
}

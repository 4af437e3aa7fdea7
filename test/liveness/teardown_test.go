package liveness

import (
	"context"
	"io"
	"net"
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// hastyWriter takes a mode, a device and an address. It writes 8 MiB and closes,
// and its process exits at once.
var hastyWriter = testbed.NewRole("hasty writer", func(args []string) error {
	cfg := conn.Config{Device: args[1]}
	if err := cfg.Mode.UnmarshalText([]byte(args[0])); err != nil {
		return err
	}
	t, err := conn.NewTransport(cfg)
	if err != nil {
		return err
	}
	c, err := t.DialContext(context.Background(), "tcp", args[2])
	if err != nil {
		return err
	}
	if _, err := c.Write(testbed.Bytes(1, 8*MiB)); err != nil {
		return err
	}
	return c.Close()
})

func exitAfterClose(t *testing.T, cfg conn.Config) {
	l := rig.NewParty(t, nil, cfg).ListenOnLoopback(t)
	child := hastyWriter.Start(t, cfg.Mode.String(), cfg.Device, l.Addr().String())
	c, err := l.Accept()
	require.NoError(t, err)

	// The end of the stream is read only when its sender is gone.
	const tail = 32 * KiB
	check := testbed.NewStream(1)
	_, err = io.CopyN(check, c, 8*MiB-tail)
	require.NoError(t, err)
	require.NoError(t, child.Wait())
	n, err := io.Copy(check, c)
	require.NoError(t, err)
	assert.EqualValues(t, tail, n)
	assert.Equal(t, cfg.Mode == conn.RequireRDMA, rig.InfoOf(t, c).RDMA, "an exit after Close is no failover")
}

func TestExitAfterCloseLosesNothing(t *testing.T) { exitAfterClose(t, conn.Config{Mode: conn.TCPOnly}) }

func TestDeviceExitAfterCloseLosesNothing(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		exitAfterClose(t, conn.Config{Mode: conn.RequireRDMA, Device: device})
	})
}

// leavesNothing ends connections in every order. It does not close the Transports,
// which must let go by themselves.
func leavesNothing(t *testing.T, r *rig.Rig, idle func() bool) {
	use := func() {
		l := r.ListenAfresh()
		for _, end := range []func(a, b net.Conn) error{
			func(a, b net.Conn) error { return rig.All(a.Close, b.Close) },
			func(a, b net.Conn) error { require.NoError(t, a.Close()); return b.Close() },
			func(a, b net.Conn) error {
				require.NoError(t, rig.CloseWrite(a))
				require.NoError(t, b.Close())
				return a.Close()
			},
			func(a, b net.Conn) error { rig.FillUp(r, a, 1); require.NoError(t, a.Close()); return b.Close() },
		} {
			require.NoError(t, end(r.WorkingPair()))
		}
		unaccepted, err := r.Client.Dial(r.Address())
		require.NoError(t, err)
		require.NoError(t, l.Close())
		require.NoError(t, unaccepted.Close())
		testbed.Eventually(t, "no goroutine is left", func() bool { return len(rig.LibraryGoroutines()) == 0 })
		testbed.Eventually(t, "the device is let go", idle)
	}
	use() // librdmacm opens each device on first use, and keeps it.
	runtime.GC()
	before := testbed.UsageOf(t, os.Getpid()).Descriptors
	use()
	assert.Equal(t, before, testbed.UsageOf(t, os.Getpid()).Descriptors)
	assert.Empty(t, r.Client.Conns())
	assert.Empty(t, r.Server.Conns())
}

func TestNothingIsLeftBehind(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	leavesNothing(t, r, func() bool { return r.Client.Sim.Live() == simdev.Live{} && r.Server.Sim.Live() == simdev.Live{} })
}

func TestDeviceNothingIsLeftBehind(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		// Queue pairs and registrations go with the device's descriptor, which is counted.
		leavesNothing(t, rig.OnDevice(t, device, rig.Strict), func() bool { return testbed.UsageOf(t, os.Getpid()).Pinned == 0 })
	})
}

func TestTransportCloseEndsEverything(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	a, b := r.Pair()
	reading := rig.Start(func() error { _, err := b.Read(make([]byte, 1)); return err })
	accepting := rig.Start(func() error { _, err := r.Listener.Accept(); return err })
	require.NoError(t, testbed.Send(b, 1, 100*KiB, 100*KiB))

	require.NoError(t, r.Server.Close())
	assert.Zero(t, r.Server.Sim.Live())
	assert.ErrorIs(t, reading(), net.ErrClosed)
	assert.ErrorIs(t, accepting(), net.ErrClosed)
	_, err := r.Server.Dial(r.Address())
	assert.ErrorIs(t, err, net.ErrClosed)

	n, err := io.Copy(testbed.NewStream(1), a)
	require.NoError(t, err)
	assert.EqualValues(t, 100*KiB, n)
}

// A lateSocket's writer gets the processor a little late.
type lateSocket struct {
	net.Conn
	late *atomic.Bool
}

func (s lateSocket) Write(p []byte) (int, error) {
	if s.late.Load() {
		time.Sleep(100 * time.Microsecond)
	}
	return s.Conn.Write(p)
}

func TestReceiverMayExitRightAfterClose(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		own, _ := b.Sockets.Dial(0)
		var late atomic.Bool
		receiver, err := b.Client.DialOver(b.Context(), lateSocket{own, &late})
		require.NoError(b, err)
		sender, err := b.Listener.Accept()
		require.NoError(b, err)
		rig.RequireRDMA(b, receiver, sender)
		late.Store(true)

		require.NoError(b, testbed.Send(sender, 1, 10, 10))
		closed := rig.Start(sender.Close)
		got, err := io.ReadAll(receiver)
		require.NoError(b, err)
		require.Len(b, got, 10)
		require.NoError(b, receiver.Close())
		own.Close() // The process exits.
		assert.NoError(b, closed())
	})
}

// As on TCP, the client must not take it that the server has read its upload.
func TestUnacceptedConnectionIsReset(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		socket, _ := b.Sockets.Dial(0)
		c, err := b.Client.DialOver(b.Context(), socket)
		require.NoError(b, err)
		rig.RequireRDMA(b, c)
		require.NoError(b, testbed.Send(c, 1, 1000, 1000))
		require.NoError(b, rig.CloseWrite(c))
		synctest.Wait()
		require.NoError(b, b.Listener.Close())
		_, err = io.ReadAll(c)
		assert.ErrorIs(b, err, syscall.ECONNRESET)
	})
}

func TestUnacceptedPlainConnectionIsReset(t *testing.T) {
	p := rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	l := p.ListenOnLoopback(t)
	c, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	testbed.Eventually(t, "the listener has taken its silence for plain TCP", func() bool { return len(p.Conns()) == 1 })
	require.NoError(t, l.Close())
	_, err = io.ReadAll(c)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
}

// The peer's FIN is on its way when the peer freezes, with this side's socket full.
func TestPeersFinDoesNotProlongAStalledClose(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		b.TCPLatency = 200 * time.Millisecond
		client, server := b.Connect(b.Client)
		b.Client.Sim.Remove(b.Client.Device)
		b.Await(false, 5*time.Second, client, server)
		time.Sleep(time.Second)
		rig.Start(server.Close)
		time.Sleep(time.Millisecond)
		b.Server.Pause(true)
		_, err := client.Write(make([]byte, 200*KiB))
		require.NoError(b, err)
		began := time.Now()
		require.NoError(b, client.Close())
		assert.LessOrEqual(b, time.Since(began), time.Second)
	})
}

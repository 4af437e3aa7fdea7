package conn_test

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
	l := newParty(t, nil, cfg).listen(t)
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
	assert.Equal(t, cfg.Mode == conn.RequireRDMA, infoOf(t, c).RDMA, "an exit after Close is no failover")
}

func TestExitAfterCloseLosesNothing(t *testing.T) { exitAfterClose(t, conn.Config{Mode: conn.TCPOnly}) }

func TestDeviceExitAfterCloseLosesNothing(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		exitAfterClose(t, conn.Config{Mode: conn.RequireRDMA, Device: device})
	})
}

// leavesNothing ends connections in every order. It does not close the Transports,
// which must let go by themselves.
func leavesNothing(t *testing.T, r *rig, idle func() bool) {
	use := func() {
		l := r.server.listen(t)
		r.listening.Do(func() {})
		r.listener = l
		for _, end := range []func(a, b net.Conn) error{
			func(a, b net.Conn) error { return all(a.Close, b.Close) },
			func(a, b net.Conn) error { require.NoError(t, a.Close()); return b.Close() },
			func(a, b net.Conn) error {
				require.NoError(t, closeWrite(a))
				require.NoError(t, b.Close())
				return a.Close()
			},
			func(a, b net.Conn) error { fillUp(r, a, 1); require.NoError(t, a.Close()); return b.Close() },
		} {
			require.NoError(t, end(r.working()))
		}
		unaccepted, err := r.client.dial(r.address())
		require.NoError(t, err)
		require.NoError(t, l.Close())
		require.NoError(t, unaccepted.Close())
		testbed.Eventually(t, "no goroutine is left", func() bool { return len(libraryGoroutines()) == 0 })
		testbed.Eventually(t, "the device is let go", idle)
	}
	use() // librdmacm opens each device on first use, and keeps it.
	runtime.GC()
	before := testbed.UsageOf(t, os.Getpid()).Descriptors
	use()
	assert.Equal(t, before, testbed.UsageOf(t, os.Getpid()).Descriptors)
	assert.Empty(t, r.client.Conns())
	assert.Empty(t, r.server.Conns())
}

func TestNothingIsLeftBehind(t *testing.T) {
	r := simulate(t, simdev.MLX5(), strict)
	leavesNothing(t, r, func() bool { return r.client.sim.Live() == simdev.Live{} && r.server.sim.Live() == simdev.Live{} })
}

func TestDeviceNothingIsLeftBehind(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		// Queue pairs and registrations go with the device's descriptor, which is counted.
		leavesNothing(t, onDevice(t, device, strict), func() bool { return testbed.UsageOf(t, os.Getpid()).Pinned == 0 })
	})
}

func TestTransportCloseEndsEverything(t *testing.T) {
	r := simulate(t, simdev.MLX5(), strict)
	a, b := r.pair()
	reading := start(func() error { _, err := b.Read(make([]byte, 1)); return err })
	accepting := start(func() error { _, err := r.listener.Accept(); return err })
	require.NoError(t, testbed.Send(b, 1, 100*KiB, 100*KiB))

	require.NoError(t, r.server.Close())
	assert.Zero(t, r.server.sim.Live())
	assert.ErrorIs(t, reading(), net.ErrClosed)
	assert.ErrorIs(t, accepting(), net.ErrClosed)
	_, err := r.server.dial(r.address())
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
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		own, _ := b.sockets.Dial(0)
		var late atomic.Bool
		receiver, err := b.client.DialOver(b.Context(), lateSocket{own, &late})
		require.NoError(b, err)
		sender, err := b.listener.Accept()
		require.NoError(b, err)
		requireRDMA(b, receiver, sender)
		late.Store(true)

		require.NoError(b, testbed.Send(sender, 1, 10, 10))
		closed := start(sender.Close)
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
	inBubble(t, simdev.MLX5(), strict, func(b *bubble) {
		socket, _ := b.sockets.Dial(0)
		c, err := b.client.DialOver(b.Context(), socket)
		require.NoError(b, err)
		require.NoError(b, testbed.Send(c, 1, 1000, 1000))
		require.NoError(b, closeWrite(c))
		synctest.Wait()
		require.NoError(b, b.listener.Close())
		_, err = io.ReadAll(c)
		assert.ErrorIs(b, err, syscall.ECONNRESET)
	})
}

func TestUnacceptedPlainConnectionIsReset(t *testing.T) {
	p := newParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	l := p.listen(t)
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
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		b.tcpLatency = 200 * time.Millisecond
		client, server := b.connect(b.client)
		b.client.sim.Remove(b.client.device)
		b.await(false, 5*time.Second, client, server)
		time.Sleep(time.Second)
		start(server.Close)
		time.Sleep(time.Millisecond)
		b.server.pause(true)
		_, err := client.Write(make([]byte, 200*KiB))
		require.NoError(b, err)
		began := time.Now()
		require.NoError(b, client.Close())
		assert.LessOrEqual(b, time.Since(began), time.Second)
	})
}

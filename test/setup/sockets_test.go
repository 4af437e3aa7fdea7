package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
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

func TestOwnSockets(t *testing.T)       { onSimulated(t, ownSockets) }
func TestDeviceOwnSockets(t *testing.T) { onEachDevice(t, ownSockets) }

// The listener comes as a descriptor, as it does from systemd.
func ownSockets(t *testing.T, newParty newPartyFunc) {
	original := rig.ListenPlain(t)
	descriptor, err := original.(*net.TCPListener).File()
	require.NoError(t, err)
	inherited, err := net.FileListener(descriptor)
	require.NoError(t, errors.Join(err, descriptor.Close(), original.Close()))
	l, err := newParty(t, rig.Strict).Upgrade(inherited)
	require.NoError(t, err)
	assert.Equal(t, original.Addr().String(), l.Addr().String())

	controlled := 0
	a, err := newParty(t, conn.Config{Mode: conn.RequireRDMA, Dialer: &net.Dialer{
		LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)},
		Control:   func(string, string, syscall.RawConn) error { controlled++; return nil },
	}}).Dial(l.Addr().String())
	require.NoError(t, err)
	b, err := l.Accept()
	require.NoError(t, err)
	rig.RequireRDMA(t, a, b)
	require.NoError(t, rig.Exchange(a, b, 10*KiB, KiB))
	assert.Equal(t, 1, controlled)
	assert.Equal(t, "127.0.0.2", b.RemoteAddr().(*net.TCPAddr).IP.String())

	require.NoError(t, l.Close())
	assert.ErrorIs(t, inherited.Close(), net.ErrClosed, "Upgrade took it over")
	require.NoError(t, rig.Exchange(a, b, 10*KiB, KiB), "connections outlive their listener")
}

func TestDialerMakesTheRedialToo(t *testing.T) {
	l, controlled := rig.ListenPlain(t), 0
	serveEach(t, l, echoBack)
	dialer := &net.Dialer{Control: func(string, string, syscall.RawConn) error { controlled++; return nil }}
	_, err := rig.Simulate(t, simdev.MLX5(), conn.Config{Dialer: dialer}).Client.Dial(l.Addr().String())
	require.NoError(t, err)
	assert.Equal(t, 2, controlled)
}

func TestDialersLimitsCoverTheHandshake(t *testing.T) {
	silent := rig.ListenPlain(t).Addr().String()
	for _, dialer := range []*net.Dialer{{Deadline: time.Now().Add(50 * time.Millisecond), Timeout: time.Hour}, {Timeout: 50 * time.Millisecond}} {
		client := rig.Simulate(t, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, Dialer: dialer}).Client
		_, err := client.DialContext(t.Context(), "tcp", silent)
		var op *net.OpError
		require.ErrorAs(t, err, &op)
		assert.True(t, op.Timeout())
		assert.Empty(t, client.Stats().Refusals, "the handshake's own limit was reached")
	}
}

// TCP would connect at once, so a deadline below the wait for an answer must not fail the dial.
func TestShortDeadlineStillReachesASilentServer(t *testing.T) {
	t.Parallel()
	client := rig.Simulate(t, simdev.MLX5(), conn.Config{Dialer: &net.Dialer{Timeout: 990 * time.Millisecond}}).Client
	l := rig.ListenPlain(t)
	for range 2 {
		c, err := client.DialContext(t.Context(), "tcp", l.Addr().String())
		require.NoError(t, err)
		assert.Equal(t, conn.ReasonPlainPeer, rig.FallbackOf(t, c).Reason)
		require.NoError(t, ask(c, "ping", ""))

		for _, first := range []string{"VERBLINE ", "ping"} {
			accepted, err := l.Accept()
			require.NoError(t, err)
			require.NoError(t, ask(accepted, "", first), "so short a silence must not be remembered")
			accepted.Close()
		}
	}
}

func TestDialAndListenFailAsNetDoes(t *testing.T) {
	p, taken := rig.Simulate(t, simdev.MLX5(), conn.Config{}).Client, rig.ListenPlain(t)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	// A dialler's port is in use, and nothing listens on it.
	refusing := dialPlain(t, taken.Addr().String()).LocalAddr().String()
	for address, ctx := range map[string]context.Context{refusing: t.Context(), "127.0.0.1": t.Context(), taken.Addr().String(): cancelled} {
		_, want := new(net.Dialer).DialContext(ctx, "tcp", address)
		c, got := p.DialContext(ctx, "tcp", address)
		require.Error(t, want)
		assert.Equal(t, want, got)
		assert.True(t, c == nil)
	}
	_, want := net.Listen("tcp", taken.Addr().String())
	_, got := p.Listen("tcp", taken.Addr().String())
	require.ErrorIs(t, got, syscall.EADDRINUSE)
	assert.Equal(t, want, got)

	l := p.ListenOnLoopback(t)
	assert.IsType(t, new(net.TCPAddr), l.Addr())
	blocked := rig.Start(func() error { _, err := l.Accept(); return err })
	require.NoError(t, l.Close())
	for _, err := range []error{blocked(), l.Close()} {
		assert.IsType(t, new(net.OpError), err)
		assert.ErrorIs(t, err, net.ErrClosed)
	}
}

func TestFailedUpgradeLeavesTheListener(t *testing.T) {
	p := rig.NewParty(t, rig.NewFabric(t).NewHost(), rig.Strict)
	tcp := rig.ListenPlain(t)
	_, err := p.Upgrade(tcp)
	assert.Equal(t, conn.ReasonNoDevice, rig.ReasonOf(t, err).Reason)
	assert.NoError(t, tcp.Close())

	unix, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	require.NoError(t, err)
	_, err = p.Upgrade(unix)
	assert.ErrorAs(t, err, new(net.UnknownNetworkError))
	assert.NoError(t, unix.Close())
}

// A falteringListener fails its first Accept.
type falteringListener struct {
	net.Listener
	recovered atomic.Bool
}

func (l *falteringListener) Accept() (net.Conn, error) {
	if !l.recovered.Swap(true) {
		return nil, syscall.EPROTO
	}
	return l.Listener.Accept()
}

func TestAcceptPassesOnTheListenersErrorAndGoesOn(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	l, err := r.Server.Upgrade(&falteringListener{Listener: rig.ListenPlain(t)})
	require.NoError(t, err)
	_, err = l.Accept()
	require.Equal(t, syscall.EPROTO, err)
	_, err = r.Client.Dial(l.Addr().String())
	require.NoError(t, err)
	c, err := l.Accept()
	require.NoError(t, err)
	rig.RequireRDMA(t, c)
}

// A sendOnlyFile can be sent by the kernel, but not read.
type sendOnlyFile struct{ syscall.Conn }

func (sendOnlyFile) Read([]byte) (int, error) { return 0, errors.New("copied through user space") }

func TestConnectionOnTCPKeepsTheKernelsShortcuts(t *testing.T) {
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, testbed.Bytes(1, 10*KiB), 0o600))
	file, err := os.Open(name)
	require.NoError(t, err)
	defer file.Close()

	a, b := rig.RawTCP(t, conn.Config{}).Pair()
	n, err := a.(io.ReaderFrom).ReadFrom(sendOnlyFile{file})
	require.NoError(t, err)
	require.EqualValues(t, 10*KiB, n)
	require.NoError(t, testbed.Expect(b, 1, 10*KiB))
	assert.NoError(t, a.(interface{ SetNoDelay(bool) error }).SetNoDelay(false))
	assert.Implements(t, (*syscall.Conn)(nil), b)
}

func TestVectorIsOneTransfer(t *testing.T) {
	a, b := rig.Simulate(t, simdev.MLX5(), rig.Strict).Pair()
	n, err := conn.WriteBuffers(a, net.Buffers{[]byte("head"), nil, []byte("body"), []byte("tail")})
	require.NoError(t, err)
	assert.EqualValues(t, 12, n)
	require.NoError(t, ask(b, "", "headbodytail"))
	assert.Equal(t, conn.Traffic{Transfers: 1, Bytes: 12}, rig.StatsOf(t, a).Eager)
}

func TestWriteBuffersTakesAnyConnection(t *testing.T) {
	l := rig.ListenPlain(t)
	serveEach(t, l, echoBack)
	c, vector := dialPlain(t, l.Addr().String()), net.Buffers{[]byte("head"), []byte("body")}
	_, err := conn.WriteBuffers(c, vector)
	require.NoError(t, err)
	require.NoError(t, ask(c, "", "headbody"))
	assert.Equal(t, net.Buffers{[]byte("head"), []byte("body")}, vector)
}

// The sharer listens with ReusePort, and answers each byte with its name. Its
// arguments are that name, a mode, a device and an address. When its input ends,
// it stops listening, and then serves its connections to their end.
var sharer = testbed.NewRole("sharer", func(args []string) error {
	cfg := conn.Config{ReusePort: true, Device: args[2]}
	modeErr := cfg.Mode.UnmarshalText([]byte(args[1]))
	transport, err := conn.NewTransport(cfg)
	if err := errors.Join(modeErr, err); err != nil {
		return err
	}
	l, err := transport.Listen("tcp", args[3])
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	go func() {
		_, _ = fmt.Scanln()
		l.Close()
		fmt.Println("stopped")
	}()

	var serving sync.WaitGroup
	for c, err := l.Accept(); err == nil; c, err = l.Accept() {
		serving.Go(func() {
			defer c.Close()
			for _, err := c.Read(make([]byte, 1)); err == nil; _, err = c.Read(make([]byte, 1)) {
				fmt.Fprint(c, args[0])
			}
		})
	}
	serving.Wait()
	return transport.Close()
})

func TestProcessesShareAPort(t *testing.T) {
	t.Parallel()
	processesShareAPort(t, conn.Config{Mode: conn.TCPOnly})
}

func TestDeviceProcessesShareAPort(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		processesShareAPort(t, conn.Config{Mode: conn.RequireRDMA, Device: device})
	})
}

func processesShareAPort(t *testing.T, cfg conn.Config) {
	old := sharer.Start(t, "1", cfg.Mode.String(), cfg.Device, "127.0.0.1:0")
	address := old.Line()
	require.Equal(t, address, sharer.Start(t, "2", cfg.Mode.String(), cfg.Device, address).Line())

	client := rig.NewParty(t, nil, cfg)
	_, err := client.Listen("tcp", address)
	require.ErrorIs(t, err, syscall.EADDRINUSE, "sharing must be asked for")
	call := func() (net.Conn, string) {
		c, err := client.Dial(address)
		require.NoError(t, err)
		require.Equal(t, cfg.Mode == conn.RequireRDMA, rig.InfoOf(t, c).RDMA)
		require.NoError(t, ask(c, "?", ""))
		name := make([]byte, 1)
		_, err = c.Read(name)
		require.NoError(t, err)
		return c, string(name)
	}
	kept := map[string]net.Conn{}
	for dials := 0; len(kept) < 2; dials++ {
		require.Less(t, dials, 64, "one process gets every connection")
		if c, name := call(); kept[name] == nil {
			kept[name] = c
		} else {
			require.NoError(t, c.Close())
		}
	}

	servesOn := func() {
		for range 8 {
			c, name := call()
			require.Equal(t, "2", name)
			require.NoError(t, c.Close())
		}
		require.NoError(t, ask(kept["2"], "?", "2"))
	}
	old.Say("")
	require.Equal(t, "stopped", old.Line())
	servesOn()
	require.NoError(t, ask(kept["1"], "?", "1"))
	require.NoError(t, kept["1"].Close())
	require.NoError(t, old.Wait())
	servesOn()
}

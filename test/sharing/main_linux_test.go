package sharing

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

func TestMain(m *testing.M) { rig.Main(m) }

var sharing = conn.Config{SharedMemory: true}

const KiB, MiB = rig.KiB, rig.MiB

// server prints its address, and serves as its first argument says until its input ends. The
// second names something to do to itself first. It gets its switch from the environment.
var server = testbed.NewRole("server", func(args []string) error {
	if err := errors.Join(os.Setenv("VERBLINE_SHARED_MEMORY", "on"), preludes[args[1]]()); err != nil {
		return err
	}
	address, err := services[args[0]](conn.Default(), args[2:])
	if err != nil {
		return err
	}
	fmt.Println(address)
	_, err = io.Copy(io.Discard, bufio.NewReader(os.Stdin))
	return err
})

var preludes = map[string]func() error{
	"":         func() error { return nil },
	"nobody":   func() error { return errors.Join(syscall.Setgid(65534), syscall.Setuid(65534)) },
	"no memfd": forbidMemfd,
}

type service func(t *conn.Transport, args []string) (net.Addr, error)

var services = map[string]service{
	"echo": eachStream(func(c net.Conn, _ []string) { _, _ = io.Copy(c, c) }),
	"die": eachStream(func(c net.Conn, args []string) {
		n, size := number(args[0]), number(args[1])
		dieUnless(testbed.Send(c, n, n, size))
	}),
	"leave": eachStream(func(c net.Conn, args []string) {
		n := number(args[0])
		dieUnless(errors.Join(testbed.Send(c, n, n, n), c.Close()))
	}),
	"count": eachStream(func(c net.Conn, _ []string) { fmt.Println(io.Copy(testbed.NewStream(1), c)) }),
	"http": func(t *conn.Transport, _ []string) (net.Addr, error) {
		l, err := t.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		go func() { _ = http.Serve(l, http.HandlerFunc(rig.ServePath)) }()
		return l.Addr(), nil
	},
	"echo messages": func(t *conn.Transport, _ []string) (net.Addr, error) {
		l, err := t.ListenMessages("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		go func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				go echoMessages(c)
			}
		}()
		return l.Addr(), nil
	},
	"die after messages": oneMessageConn(func(_ *conn.Transport, c *conn.MessageConn) (err error) {
		for _, n := range lastMessages {
			err = errors.Join(err, c.Send(context.Background(), testbed.Bytes(n, n)))
		}
		dieUnless(err)
		runtime.KeepAlive(c) // The collector would close it cleanly, and the client expects a reset.
		return nil
	}),
	"window": oneMessageConn(func(t *conn.Transport, c *conn.MessageConn) error {
		b, err := t.Alloc(MiB)
		if err != nil {
			return err
		}
		w, err := c.Expose(context.Background(), b, conn.MayPut|conn.MayGet|conn.MayUpdate)
		if err != nil {
			return err
		}
		handle, _ := w.Handle().MarshalBinary()
		if err := c.Send(context.Background(), handle); err != nil {
			return err
		}
		_, _ = c.Receive(context.Background()) // It lasts until the client has gone.
		return w.Revoke(context.Background())
	}),
}

func echoMessages(c *conn.MessageConn) {
	defer c.Close()
	ctx, p := context.Background(), make([]byte, MiB)
	for {
		n, err := c.ReceiveInto(ctx, p)
		if err != nil || c.Send(ctx, p[:n]) != nil {
			return
		}
	}
}

var lastMessages = []int{1, 100, 5 * KiB, 600 * KiB, 40 * KiB, 40 * KiB, 7}

func number(text string) int {
	n, _ := strconv.Atoi(text)
	return n
}

// dieUnless kills the process without warning, or else reports err and exits.
func dieUnless(err error) {
	if err == nil {
		err = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

func eachStream(serve func(net.Conn, []string)) service {
	return func(t *conn.Transport, args []string) (net.Addr, error) {
		l, err := t.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		go func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				go func() {
					defer c.Close()
					serve(c, args)
				}()
			}
		}()
		return l.Addr(), nil
	}
}

func oneMessageConn(serve func(*conn.Transport, *conn.MessageConn) error) service {
	return func(t *conn.Transport, _ []string) (net.Addr, error) {
		l, err := t.ListenMessages("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		go func() {
			c, err := l.Accept()
			if err == nil {
				err = serve(t, c)
			}
			fmt.Println(err)
		}()
		return l.Addr(), nil
	}
}

// A neighbour is a server in another process, and a client of it in this one.
type neighbour struct {
	*testbed.Child
	t       *testing.T
	client  *rig.Party
	address string
}

func startNeighbour(t *testing.T, service, prelude string, args ...string) *neighbour {
	child := server.Start(t, append([]string{service, prelude}, args...)...)
	return &neighbour{child, t, rig.NewParty(t, rig.NewFabric(t).NewHost(), sharing), child.Line()}
}

func (n *neighbour) dial() net.Conn {
	c, err := n.client.Dial(n.address)
	require.NoError(n.t, err)
	requireShared(n.t, rig.InfoOf(n.t, c))
	require.NoError(n.t, c.SetDeadline(time.Now().Add(testbed.Patience)))
	return c
}

func (n *neighbour) dialMessages() *conn.MessageConn {
	c, err := n.client.DialMessages(n.t.Context(), "tcp", n.address)
	require.NoError(n.t, err)
	requireShared(n.t, c.Info())
	return c
}

func requireShared(t *testing.T, info conn.Info) {
	t.Helper()
	require.Equal(t, conn.Info{SharedMemory: true, RailInfo: &conn.RailInfo{}}, info)
}

func echo(c net.Conn, n int) error {
	return rig.All(func() error { return testbed.Send(c, n, n, 100*KiB) }, func() error { return testbed.Expect(c, n, n) })
}

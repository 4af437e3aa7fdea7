//go:build linux

package liveness

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var stopFor = flag.Duration("stop-for", 0, "how long a reader stays stopped after its writer has exited")

// These stand in for the name of a device.
const (
	packageNet = "net"
	tcpLink    = "tcp" // Only messages use the TCP link from the start.
)

// A stack is package net, or verbline on one device.
type stack struct {
	dial   func(ctx context.Context, network, address string) (net.Conn, error)
	listen func(network, address string) (net.Listener, error)
	*conn.Transport
}

func newStack(device string) (stack, error) {
	cfg := conn.Config{Device: device}
	switch device {
	case packageNet:
		return stack{dial: new(net.Dialer).DialContext, listen: net.Listen}, nil
	case tcpLink:
		cfg = conn.Config{Mode: conn.TCPOnly}
	}
	t, err := conn.NewTransport(cfg)
	return stack{listen: t.Listen, Transport: t, dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := t.DialContext(ctx, network, address)
		if info, _ := conn.InfoOf(c); err == nil && !info.RDMA {
			return nil, errors.Join(info.Fallback, c.Close())
		}
		return c, err
	}}, err
}

// stackRole is a role whose first argument is a device.
func stackRole(name string, play func(s stack, args []string) error) testbed.Role {
	return testbed.NewRole(name, func(args []string) error {
		s, err := newStack(args[0])
		if err != nil {
			return err
		}
		return play(s, args[1:])
	})
}

func awaitLine() { bufio.NewScanner(os.Stdin).Scan() }

// stop returns once all of the child's threads have stopped.
func stop(t *testing.T, child *testbed.Child) {
	require.NoError(t, child.Signal(syscall.SIGSTOP))
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, child.Pid, new(unix.Siginfo), unix.WSTOPPED, nil)
	}
	require.NoError(t, err)
}

const tailMessage = 50 * KiB

// lastWriter takes a kind and some sizes. It prints its address, and accepts a connection
// for each size. After a line it writes to each and closes it, and then exits.
var lastWriter = stackRole("last writer", func(s stack, args []string) error {
	accept, err := listenFor(s, args[0])
	if err != nil {
		return err
	}
	conns := make([]io.WriteCloser, len(args[1:]))
	for i := range conns {
		conns[i], err = accept()
		if err != nil {
			return err
		}
		fmt.Println("accepted")
	}
	awaitLine()
	for i, c := range conns {
		size, _ := strconv.Atoi(args[1+i])
		if err := errors.Join(testbed.Send(c, 1, size, tailMessage), c.Close()); err != nil {
			return fmt.Errorf("%d bytes: %w", size, err)
		}
	}
	return nil
})

func listenFor(s stack, kind string) (accept func() (io.WriteCloser, error), _ error) {
	if kind == "stream" {
		l, err := s.listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		fmt.Println(l.Addr())
		return func() (io.WriteCloser, error) { return l.Accept() }, nil
	}
	l, err := s.ListenMessages("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	fmt.Println(l.Addr())
	return func() (io.WriteCloser, error) {
		c, err := l.Accept()
		return messageStream{c}, err
	}, nil
}

// A messageStream sends each write as a message, and copies the messages that it receives.
type messageStream struct{ *conn.MessageConn }

func (m messageStream) Write(p []byte) (int, error) { return len(p), m.Send(context.Background(), p) }

func (m messageStream) Read(p []byte) (int, error) { return m.ReceiveInto(context.Background(), p) }

// lateReader takes a kind, an address and some sizes. For each size it waits for a line, and
// dials. It prints whether all are on RDMA, and after another line reads each to its end.
var lateReader = stackRole("late reader", func(s stack, args []string) error {
	conns, onRDMA := make([]io.Reader, len(args[2:])), true
	for i := range conns {
		awaitLine()
		if args[0] == "stream" {
			c, err := s.dial(context.Background(), "tcp", args[1])
			if err != nil {
				return err
			}
			conns[i], onRDMA = c, s.Transport != nil // The dial has checked.
			continue
		}
		c, err := s.DialMessages(context.Background(), "tcp", args[1])
		if err != nil {
			return err
		}
		conns[i], onRDMA = bufio.NewReaderSize(messageStream{c}, tailMessage), onRDMA && c.Info().RDMA
	}
	fmt.Println(onRDMA)
	awaitLine()
	for i, c := range conns {
		size, _ := strconv.Atoi(args[2+i])
		if err := readToEnd(c, size); err != nil {
			return err
		}
	}
	return nil
})

// writeToAStoppedReader has sizes on both sides of what the reader's kernel takes.
func writeToAStoppedReader(t *testing.T, device, kind string) {
	sizes := []string{"1", "1000", "65536", "200000", "262144"}
	writer := lastWriter.Start(t, append([]string{device, kind}, sizes...)...)
	reader := lateReader.Start(t, append([]string{device, kind, writer.Line()}, sizes...)...)
	for range sizes { // One at a time, they are accepted in the order of the dials.
		reader.Say("")
		writer.Line()
	}
	require.Equal(t, fmt.Sprint(device != packageNet && device != tcpLink), reader.Line(), "on RDMA")
	stop(t, reader)
	require.NoError(t, writer.Wait())
	time.Sleep(*stopFor)
	require.NoError(t, reader.Signal(syscall.SIGCONT))
	require.NoError(t, reader.Wait())
}

func TestStoppedReaderGetsAllAfterItsWriterHasExited(t *testing.T) {
	t.Run("package net", func(t *testing.T) { writeToAStoppedReader(t, packageNet, "stream") })
	t.Run("the TCP link", func(t *testing.T) { writeToAStoppedReader(t, tcpLink, "messages") })
}

func TestDeviceStoppedReaderGetsAllAfterItsWriterHasExited(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		for _, kind := range []string{"stream", "messages"} {
			t.Run(kind, func(t *testing.T) { writeToAStoppedReader(t, device, kind) })
		}
	})
}

// A watchedConn passes on the result of its first Close.
type watchedConn struct {
	net.Conn
	closed chan<- error
}

func (c watchedConn) Close() error {
	err := c.Conn.Close()
	if !errors.Is(err, net.ErrClosed) {
		c.closed <- err
	}
	return err
}

type watchedListener struct {
	net.Listener
	closed chan<- error
}

func (l watchedListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return watchedConn{c, l.closed}, err
}

const stoppedClients = 20

// httpClients takes an address, and makes its requests at once, each on a connection of its own.
var httpClients = stackRole("HTTP clients", func(s stack, args []string) error {
	var oneDial sync.Mutex
	client := http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		oneDial.Lock()
		defer oneDial.Unlock()
		return s.dial(ctx, network, address)
	}}}
	return rig.InParallel(stoppedClients, stoppedClients, func(i int) error {
		path := fmt.Sprint("/", i)
		body, err := rig.BodyOf(client.Get("http://" + args[0] + path))
		if err == nil && body != path {
			err = fmt.Errorf("%q in reply to %s", body, path)
		}
		return err
	})
})

// besideNet runs test on package net, and then on each device.
func besideNet(t *testing.T, test func(t *testing.T, device string, s stack)) {
	for _, device := range append([]string{packageNet}, testbed.Devices(t)...) {
		t.Run(device, func(t *testing.T) {
			s, err := newStack(device)
			require.NoError(t, err)
			if s.Transport != nil {
				defer s.Close()
			}
			test(t, device, s)
		})
	}
}

// A Close that has waited in vain returns an error, so these two tests need no stopwatch.
func TestDeviceShutdownDoesNotWaitForStoppedClients(t *testing.T) {
	besideNet(t, func(t *testing.T, device string, s stack) {
		l, err := s.listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		asked, idle, closed := make(chan bool, stoppedClients), make(chan bool, stoppedClients), make(chan error, stoppedClients)
		reply := make(chan struct{})
		server := http.Server{
			Handler: http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				asked <- true
				<-reply
				rig.ServePath(w, req)
			}),
			ConnState: func(_ net.Conn, state http.ConnState) {
				if state == http.StateIdle {
					idle <- true
				}
			},
		}
		served := rig.Start(func() error { return server.Serve(watchedListener{l, closed}) })
		clients := httpClients.Start(t, device, l.Addr().String())
		for range stoppedClients {
			rig.Within(t, asked)
		}
		stop(t, clients)
		close(reply)
		for range stoppedClients {
			rig.Within(t, idle)
		}

		began := time.Now()
		require.NoError(t, server.Shutdown(t.Context()))
		t.Logf("Shutdown took %v", time.Since(began))
		assert.ErrorIs(t, served(), http.ErrServerClosed)
		for range stoppedClients {
			require.NoError(t, rig.Within(t, closed))
		}
		require.NoError(t, clients.Signal(syscall.SIGCONT))
		require.NoError(t, clients.Wait())
	})
}

// httpServer prints its address, and serves until it is killed.
var httpServer = stackRole("HTTP server", func(s stack, _ []string) error {
	l, err := s.listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	return http.Serve(l, http.HandlerFunc(rig.ServePath))
})

func TestDeviceClientTimeoutDoesNotWaitForAStoppedServer(t *testing.T) {
	besideNet(t, func(t *testing.T, device string, s stack) {
		server := httpServer.Start(t, device)
		url, closed := "http://"+server.Line(), make(chan error, 1)
		client := http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := s.dial(ctx, network, address)
			return watchedConn{c, closed}, err
		}}}
		_, err := rig.BodyOf(client.Get(url))
		require.NoError(t, err)
		stop(t, server)

		client.Timeout = 100 * time.Millisecond
		began := time.Now()
		_, err = rig.BodyOf(client.Get(url))
		t.Logf("the request took %v", time.Since(began))
		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.NoError(t, rig.Within(t, closed))
	})
}

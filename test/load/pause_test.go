package load

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// pauseFor pauses the server after a delay.
func (s *service) pauseFor(after, pause time.Duration) {
	time.AfterFunc(after, func() { s.PauseServer(true) })
	time.AfterFunc(after+pause, func() { s.PauseServer(false) })
}

// The pause begins at each step of some dial's handshake in turn.
func TestDialsOutlastAPausedServer(t *testing.T) {
	for _, pause := range []time.Duration{2 * time.Second, 40 * time.Second} {
		for step := range 8 {
			t.Run(fmt.Sprint(pause, "/", step), func(t *testing.T) {
				t.Parallel()
				inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
					s.pauseFor(100*time.Millisecond+time.Duration(step)*300*time.Microsecond, pause)
					conns := s.dialAll(60, 50*time.Millisecond, time.Second, s.Client)
					s.echoAll(conns)
					s.requireAllOnRDMA(10*time.Second, conns)
					assert.EqualValues(s, len(conns), s.accepted.Load())
					assert.NotContains(s, s.Client.Stats().Fallbacks, conn.ReasonPath)
				})
			})
		}
	}
}

// withPendingStream gives test a stream whose server is known, and paused.
func withPendingStream(t *testing.T, server conn.Config, test func(*service, net.Conn)) {
	inService(t, card, conn.Config{}, server, func(s *service) {
		require.NoError(s, s.dialAll(1, 0, 0, s.Client)[0].Close())
		time.Sleep(time.Second)
		s.PauseServer(true)
		defer s.PauseServer(false)
		c := s.dialAll(1, 0, time.Second, s.Client)[0]
		require.Equal(s, conn.ReasonOverload, rig.FallbackOf(s, c).Reason)
		require.Equal(s, 1, s.Client.Stats().WaitingConns)
		test(s, c)
	})
}

func TestPendingStreamKeepsItsWritesAndHalfClose(t *testing.T) {
	for _, server := range []conn.Config{{}, {Mode: conn.TCPOnly}, {LazyRDMA: true}} {
		for _, size := range []int{1, 64 * KiB, 300 * KiB} {
			withPendingStream(t, server, func(s *service, c net.Conn) {
				began := time.Now()
				s.pauseFor(0, time.Second)
				read := rig.Start(func() error { return testbed.Expect(c, 1, size) })
				require.NoError(s, testbed.Send(c, 1, size, 1000))
				assert.Equal(s, size > 64*KiB, time.Since(began) > 0, "whether the writer had to wait")
				require.NoError(s, rig.CloseWrite(c))
				require.NoError(s, read())
				_, err := c.Read(make([]byte, 1))
				assert.Equal(s, io.EOF, err)
				assert.Len(s, s.Client.Conns(), 1)
				assert.EqualValues(s, size, s.Client.Stats().Total.BytesReceived)
			})
		}
	}
}

func TestPendingStreamKeepsItsDeadlines(t *testing.T) {
	withPendingStream(t, conn.Config{}, func(s *service, c net.Conn) {
		began := time.Now()
		require.NoError(s, c.SetDeadline(began.Add(100*time.Millisecond)))
		_, readErr := c.Read(make([]byte, 1))
		_, writeErr := c.Write([]byte{1})
		assert.Equal(s, 100*time.Millisecond, time.Since(began))
		for _, err := range []error{readErr, writeErr} {
			assert.IsType(s, new(net.OpError), err)
			assert.ErrorIs(s, err, os.ErrDeadlineExceeded)
		}

		require.NoError(s, c.SetDeadline(began.Add(3*time.Second)))
		s.pauseFor(0, time.Second)
		_, err := c.Read(make([]byte, 1))
		assert.ErrorIs(s, err, os.ErrDeadlineExceeded)
		assert.Equal(s, 3*time.Second, time.Since(began), "the deadline passes to the connection that it becomes")
		rig.RequireRDMA(s, c)
	})
}

func TestClosingAPendingStreamDeliversItsBytesWithoutWaiting(t *testing.T) {
	for name, end := range map[string]func(*service, net.Conn) error{
		"Close":           func(_ *service, c net.Conn) error { return c.Close() },
		"Transport.Close": func(s *service, _ net.Conn) error { return s.Client.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			withPendingStream(t, conn.Config{}, func(s *service, c net.Conn) {
				began := time.Now()
				read := rig.Start(func() error { _, err := c.Read(make([]byte, 1)); return err })
				require.NoError(s, testbed.Send(c, 1, 1000, 1000))
				require.NoError(s, end(s, c))
				assert.Zero(s, time.Since(began))
				assert.ErrorIs(s, read(), net.ErrClosed)
				assert.ErrorIs(s, c.Close(), net.ErrClosed)
				assert.Empty(s, s.Client.Conns())

				s.PauseServer(false)
				time.Sleep(time.Second)
				assert.EqualValues(s, 1000, s.Server.Stats().Total.BytesReceived)
				assert.EqualValues(s, 2, s.accepted.Load(), "the first dial's connection, and this one")
			})
		})
	}
}

// A plain server that waits for more bytes looks like a paused one.
func TestKnownServerIsReplacedByASilentPlainOne(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		require.NoError(s, s.dialAll(1, 0, 0, s.Client)[0].Close())
		l := s.Replace()
		defer l.Close()
		go func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				go func() {
					if request, _ := io.ReadAll(io.LimitReader(c, 300)); len(request) == 300 {
						_, _ = c.Write(request)
					}
				}()
			}
		}()

		for _, wait := range []time.Duration{5500 * time.Millisecond, time.Second, 0} {
			deadline := map[bool]time.Duration{true: time.Second}[wait > time.Second]
			began := time.Now()
			c := s.dialAll(1, 0, deadline, s.Client)[0]
			require.NoError(s, echoed(c, 300))
			assert.InDelta(s, wait, time.Since(began), float64(10*time.Millisecond))
			assert.Equal(s, conn.ReasonPlainPeer, rig.FallbackOf(s, c).Reason)
		}
	})
}

func TestHelloThatTheListenerMissedIsSentAgain(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		first := s.dialAll(1, 0, 0, s.Client)
		s.DelayNext(time.Second)
		rig.RequireRDMA(s, append(first, s.dialAll(1, 0, 0, s.Client)...)...)
		assert.Equal(s, 3, s.Network.Sockets())
	})
}

// serveMessages leads the dials to a server that echoes messages.
func (s *service) serveMessages(server *rig.Process) {
	l := s.Replace()
	s.Cleanup(func() { l.Close() })
	echo := func(socket net.Conn) {
		c, err := server.MessageServer(context.Background(), socket)
		if err != nil {
			return
		}
		defer c.Close()
		for b, err := c.Receive(context.Background()); err == nil; b, err = c.Receive(context.Background()) {
			_, _ = c.Send(context.Background(), b.Bytes()), b.Release() // The client sees a failure.
		}
	}
	go func() {
		for socket, err := l.Accept(); err == nil; socket, err = l.Accept() {
			go echo(socket)
		}
	}()
}

// dialMessages dials with a deadline of a second, and sends a message without waiting.
func (s *service) dialMessages(seed int) (*conn.MessageConn, error) {
	ctx, cancel := context.WithTimeout(s.Context(), time.Second)
	defer cancel()
	c, err := s.Client.DialMessages(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	return c, c.Send(ctx, testbed.Bytes(seed, 100*KiB))
}

func TestMessageDialsOutlastAPausedServer(t *testing.T) {
	for step := range 8 {
		inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
			s.serveMessages(s.Server)
			s.pauseFor(100*time.Millisecond+time.Duration(step)*300*time.Microsecond, 20*time.Second)
			r, conns := s.Messages(), make([]*conn.MessageConn, 10)
			require.NoError(s, rig.InParallel(len(conns), len(conns), func(i int) (err error) {
				time.Sleep(time.Duration(i) * 50 * time.Millisecond)
				conns[i], err = s.dialMessages(i)
				if err != nil {
					return err
				}
				return r.Expect(conns[i], i, 100*KiB)
			}))
			s.AwaitMessages(true, conns...)
			time.Sleep(time.Second)
			assert.Equal(s, len(conns), s.Server.Stats().RDMAConns)
		})
	}
}

// withPendingMessages gives test a message connection whose server is paused. It was
// known before, but has since been started with the given Config.
func withPendingMessages(t *testing.T, server conn.Config, test func(*service, *conn.MessageConn)) {
	inService(t, 0, conn.Config{}, conn.Config{}, func(s *service) {
		s.serveMessages(s.Server)
		_, err := s.dialMessages(0)
		require.NoError(s, err)
		s.serveMessages(s.NewProcess(server))
		s.PauseServer(true)
		defer s.PauseServer(false)
		c, err := s.dialMessages(1)
		require.NoError(s, err)
		require.Equal(s, conn.ReasonOverload, rig.ReasonOf(s, c.Info().Fallback).Reason)
		test(s, c)
	})
}

func TestPendingMessagesFailIfTheServersTermsHaveChanged(t *testing.T) {
	for _, server := range []conn.Config{{MaxMessage: 10}, rig.Strict} {
		withPendingMessages(t, server, func(s *service, c *conn.MessageConn) {
			s.PauseServer(false)
			_, err := c.Receive(s.Context())
			assert.ErrorIs(s, err, syscall.ECONNRESET)
			assert.ErrorContains(s, err, "dial again")
			assert.Zero(s, c.Stats().TCP)
		})
	}
}

func TestPendingMessagesDoNotHoldUpTheTransport(t *testing.T) {
	withPendingMessages(t, conn.Config{}, func(s *service, _ *conn.MessageConn) {
		began := time.Now()
		assert.ErrorContains(s, s.Client.Close(), "bytes have not arrived")
		assert.LessOrEqual(s, time.Since(began), 2*time.Second)
	})
}

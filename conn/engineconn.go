package conn

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/engine"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/message"
)

// An engineConn is a net.Conn on an engine. A [MessageConn] uses one for all but moving
// data. A stream of bytes that falls back for good is a plainConn instead.
type engineConn struct {
	engine *engine.Engine
	t      *Transport
	socket net.Conn
	role
	strict     bool           // One end or the other has RequireRDMA.
	fellBack   *FallbackError // It is set for a connection that began on TCP.
	maxMessage int            // Both ends take a body of this size.

	closing sync.Once
	closed  atomic.Bool
	holders atomic.Int32 // The Transport forgets it when the application and the engine are both done.

	started  chan struct{}   // It is closed once engine is set.
	ctx      context.Context // It ends when the engine has let go of its links.
	ended    context.CancelFunc
	rejoiner rejoiner
}

// A role is which end of which kind of connection this is.
type role struct{ dialler, messages bool }

func newEngineConn(t *Transport, socket net.Conn, outcome handshake.Outcome, r role) *engineConn {
	s := &engineConn{
		t: t, socket: socket, role: r, strict: t.side.Strict || outcome.Peer.Strict,
		started: make(chan struct{}),
	}
	s.rejoiner.init(s, outcome)
	s.ctx, s.ended = context.WithCancel(context.Background())
	s.holders.Store(2)
	t.busy.Add(1)
	if outcome.Link != nil {
		t.limitSilence(socket, true)
	} else {
		s.fellBack = fallback(outcome.Refusal)
		t.record(fellBack, s.fellBack, socket.RemoteAddr())
	}

	cfg := engine.Config{
		Socket: socket, Link: outcome.Link, Window: handshake.ByteWindow(r.messages), PeerWindow: outcome.Peer.Window,
		Features: outcome.Features, Strict: s.strict, EagerLimit: t.cfg.EagerLimit, Spin: t.spin, Sweeper: &t.sweeper,
		Owner: (*engineOwner)(s), Vanished: s.vanished, Kernel: kernelUnder(socket), Explain: handshake.Explain, PeerCause: handshake.PeerCause,
	}
	if r.messages {
		s.maxMessage = int(min(int64(t.cfg.MaxMessage), outcome.Peer.MaxMessage))
		cfg.Messages = &message.Config{Pool: t.pool, MaxMessage: t.cfg.MaxMessage, EagerLimit: t.cfg.EagerLimit}
	}
	s.engine = engine.New(cfg)
	close(s.started)
	s.rejoiner.begin(outcome)
	return s
}

func (s *engineConn) Read(p []byte) (int, error) {
	n, err := s.engine.Bytes.Read(p)
	if err != nil {
		err = readError(s, "read", err)
	}
	return n, err
}

func (s *engineConn) Write(p []byte) (int, error) {
	n, err := s.engine.Bytes.Write(p)
	if err != nil {
		err = opError(s, "write", err)
	}
	return n, err
}

func (s *engineConn) writeBuffers(buffers net.Buffers) (int64, error) {
	n, err := s.engine.Bytes.WriteBuffers(buffers)
	return int64(n), opError(s, "writev", err)
}

func (s *engineConn) ReadFrom(r io.Reader) (int64, error) {
	n, readErr, writeErr := s.engine.Bytes.CopyFrom(r)
	if writeErr != nil {
		return n, opError(s, "write", writeErr)
	}
	return n, readErr
}

func (s *engineConn) WriteTo(w io.Writer) (int64, error) {
	n, readErr, writeErr := s.engine.Bytes.CopyTo(w)
	if writeErr != nil {
		return n, writeErr
	}
	return n, opError(s, "read", readErr)
}

func (s *engineConn) CloseWrite() error { return opError(s, "close", s.engine.CloseWrite()) }

func (s *engineConn) Close() error {
	err := net.ErrClosed
	s.closing.Do(func() {
		s.closed.Store(true)
		flushErr := s.flush()
		err = cmp.Or(s.engine.Close(), flushErr)
		s.release()
	})
	return opError(s, "close", err)
}

// flush gives one-sided operations a second, since a FIN would overtake them.
func (s *engineConn) flush() error {
	if !s.messages {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	return s.engine.Messages.Flush(ctx)
}

func (s *engineConn) release() {
	if s.holders.Add(-1) == 0 {
		s.t.forget(s)
	}
}

func (s *engineConn) LocalAddr() net.Addr  { return s.socket.LocalAddr() }
func (s *engineConn) RemoteAddr() net.Addr { return s.socket.RemoteAddr() }

func (s *engineConn) SetDeadline(t time.Time) error {
	if err := s.SetReadDeadline(t); err != nil {
		return err
	}
	return s.SetWriteDeadline(t)
}

func (s *engineConn) SetReadDeadline(t time.Time) error {
	return opError(s, "set", s.engine.Bytes.SetReadDeadline(t))
}

func (s *engineConn) SetWriteDeadline(t time.Time) error {
	return opError(s, "set", s.engine.Bytes.SetWriteDeadline(t))
}

func (s *engineConn) info() Info {
	port, onLink, cause := s.engine.Path()
	if onLink {
		return Info{RDMA: true, Device: port.Device, Port: port.Num, GID: port.GID, Protocol: port.Protocol, MTU: port.MTU}
	}
	if cause != nil {
		return Info{Fallback: fallback(cause)}
	}
	if latest := s.rejoiner.lastFailure(); latest != nil {
		return Info{Fallback: fallback(latest)}
	}
	return Info{Fallback: s.fellBack}
}

func (s *engineConn) awaitsRDMA() bool { return s.rejoiner.wanted.Load() && s.isLive() }

// isLive reports whether the engine still has its socket.
func (s *engineConn) isLive() bool { return s.ctx.Err() == nil }

func (s *engineConn) stats() ConnStats {
	stats := s.engine.Stats()
	return ConnStats{
		Eager: Traffic(stats.Eager), Rendezvous: Traffic(stats.Rendezvous), TCP: Traffic(stats.TCP),
		Direct: Traffic(stats.Direct), OneSided: Traffic(stats.OneSided), BytesCopied: stats.Copied,
		BytesReceived: stats.Received, CreditStalls: stats.CreditStalls, Failovers: stats.Failovers,
		MovesToRDMA: s.rejoiner.moves.Load(),
	}
}

func (s *engineConn) isClosed() bool { return s.closed.Load() }

func (s *engineConn) mayUseTCP() bool { return !s.strict }

func (s *engineConn) abort() { s.engine.Abort() }

// readError is opError, except that it leaves io.EOF bare.
func readError(c net.Conn, op string, err error) error {
	if errors.Is(err, io.EOF) {
		return io.EOF
	}
	return opError(c, op, err)
}

// opError wraps a cause as package net would. It returns nil for nil.
func opError(c net.Conn, op string, err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := err.(syscall.Errno); ok { //nolint:errorlint // Only a bare one lacks its call's name.
		err = os.NewSyscallError(op, errno)
	} else if lost := new(engine.LinkError); errors.As(err, &lost) && !errors.Is(err, ErrUnknownOutcome) {
		err = fallback(err)
	}
	return &net.OpError{Op: op, Net: c.LocalAddr().Network(), Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// An engineOwner is an engineConn as its engine sees it.
type engineOwner engineConn

func (o *engineOwner) Line(line []byte) error { return o.rejoiner.lineArrived(line) }

func (o *engineOwner) FailedOver(cause error) {
	s := (*engineConn)(o)
	<-s.started
	s.t.limitSilence(s.socket, false)
	s.t.record(failedOver, fallback(cause), s.RemoteAddr())
	s.rejoiner.start(afterBackOff)
}

func (o *engineOwner) Ended() {
	s := (*engineConn)(o)
	<-s.started
	s.ended()
	s.release()
	s.t.busy.Done()
}

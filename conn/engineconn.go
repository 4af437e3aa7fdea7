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
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
)

// An engineConn is a net.Conn on an engine. A [MessageConn] uses one for all but moving
// data. A stream of bytes that falls back for good is a plainConn instead.
type engineConn struct {
	engine *engine.Engine
	t      *Transport
	socket net.Conn
	role
	strict     bool // One end or the other has RequireRDMA.
	maxMessage int  // Both ends take a body of this size.

	// A message connection is pending if its dial has returned before the handshake's end.
	pending       atomic.Bool
	stopHandshake func()

	unshared atomic.Pointer[FallbackError] // It is Info.SharedMemoryFallback.

	closing sync.Once
	closed  atomic.Bool
	holders atomic.Int32 // The Transport forgets it when the application and the engine are both done.

	started  chan struct{}   // It is closed once engine is set.
	ctx      context.Context // It ends when the engine has let go of its links.
	ended    context.CancelFunc
	rejoiner rejoiner
	anchor   *handshake.Anchor // It is nil unless both hosts have several ports.
	stripes  *stripes          // It is nil unless further rails were agreed on.
}

// A role is which end of which kind of connection this is.
type role struct {
	dialler, messages bool
	dialStorm
}

func newEngineConn(t *Transport, socket net.Conn, outcome handshake.Outcome, r role) *engineConn {
	s, cfg := prepareEngineConn(t, socket, outcome.Peer, r)
	cfg.Features = outcome.Features
	s.useRails(&cfg)
	s.useStripes(cfg.Features, outcome.Peer)
	cfg.Link = s.linkOf(outcome)
	s.noteHandshake(outcome)
	s.startEngine(cfg)
	s.rejoiner.begin(outcome)
	return s
}

// prepareEngineConn returns a connection, and the Config of the engine that it needs.
func prepareEngineConn(t *Transport, socket net.Conn, peer wire.Terms, r role) (*engineConn, engine.Config) {
	s := &engineConn{t: t, socket: socket, role: r, strict: t.side.Strict || peer.Strict, started: make(chan struct{})}
	s.rejoiner.s, s.rejoiner.inbox = s, handshake.NewInbox(r.dialler)
	s.ctx, s.ended = context.WithCancel(context.Background())
	s.holders.Store(2)
	cfg := engine.Config{
		Socket: socket, Window: handshake.ByteWindow(r.messages), PeerWindow: peer.Window,
		Strict: s.strict, ShareKeys: t.cfg.ShareKeys, EagerLimit: t.cfg.EagerLimit,
		Spin: t.spin, Sweeper: &t.sweeper, Ticker: &t.ticker, Workers: &t.workers,
		Owner: (*engineOwner)(s), PathTimeout: t.side.PathTimeoutWith(peer), Degraded: t.recordDegraded,
		Vanished: s.vanished, Kernel: kernelUnder(socket), Explain: handshake.Explain, PeerCause: handshake.PeerCause,
	}
	if r.dialler {
		cfg.Busy = s.rejoiner.provedBusy
	}
	if r.messages {
		s.maxMessage = int(min(int64(t.cfg.MaxMessage), peer.MaxMessage))
		cfg.Messages = &message.Config{Pool: t.pool, MaxMessage: t.cfg.MaxMessage, EagerLimit: t.cfg.EagerLimit}
	}
	return s, cfg
}

// noteHandshake takes in the first handshake's outcome, before the engine acts on it.
func (s *engineConn) noteHandshake(outcome handshake.Outcome) {
	s.rejoiner.note(outcome)
	if s.anchor != nil {
		s.anchor.Note(outcome.Contacts)
	}
	if outcome.Shared {
		s.t.sharedOpened.Add(1)
		return
	}
	s.unshared.Store(s.t.noteUnshared(s.socket, outcome.Unshared))
	if outcome.Link == nil {
		s.t.record(fellBack, fallback(outcome.Refusal), s.RemoteAddr())
		return
	}
	s.expectLink()
	s.t.rdmaOpened.Add(1)
}

// expectLink readies the socket for payload to go by RDMA. A Close that came first has
// lifted the limit on silence for its tail, and that must stand.
func (s *engineConn) expectLink() {
	s.t.limitSilence(s.socket, true)
	if s.closed.Load() {
		s.t.limitSilence(s.socket, false)
	}
}

func (s *engineConn) startEngine(cfg engine.Config) {
	s.t.busy.Add(1)
	s.engine = engine.New(cfg)
	close(s.started)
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

// flush gives one-sided operations a second, since a FIN would overtake them. Bodies that
// are about to be given a place share that second.
func (s *engineConn) flush() error {
	if !s.messages {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	defer s.engine.Messages.AwaitPlaces(ctx)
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

func (s *engineConn) info() Info { return s.linkInfo().without(s.unshared.Load()) }

func (s *engineConn) linkInfo() Info {
	port, onLink, cause := s.engine.Path()
	if s.engine.Durable() {
		return Info{SharedMemory: true, RailInfo: noRails}
	}
	if onLink {
		rails := []string{ports.ID{Device: port.Device, Num: port.Num}.String()}
		rails = append(rails, s.stripes.further()...)
		return Info{RDMA: true, Device: port.Device, Port: port.Num, GID: port.GID, Protocol: port.Protocol, MTU: port.MTU, RailInfo: railInfo(rails...)}
	}
	if cause == nil {
		cause = s.rejoiner.lastFailure() // It has never had a link.
	}
	return Info{Fallback: fallback(cause), RailInfo: noRails}
}

func (s *engineConn) awaitsRDMA() bool {
	return (s.rejoiner.wanted.Load() || s.pending.Load()) && s.ctx.Err() == nil
}

// isLive reports whether the peer has answered, and the engine still has its socket.
func (s *engineConn) isLive() bool { return !s.pending.Load() && s.ctx.Err() == nil }

func (s *engineConn) stats() ConnStats {
	stats := s.engine.Stats()
	return ConnStats{
		Eager: Traffic(stats.Eager), Rendezvous: Traffic(stats.Rendezvous), TCP: Traffic(stats.TCP),
		Direct: Traffic(stats.Direct), OneSided: Traffic(stats.OneSided), BytesCopied: stats.Copied,
		BytesReceived: stats.Received, CreditStalls: stats.CreditStalls, Failovers: stats.Failovers,
		MovesToRDMA: s.rejoiner.moves.Load(), LibraryWindows: stats.RefusedWindows, SharedMemory: Traffic(stats.SharedMemory),
	}
}

func (s *engineConn) isClosed() bool { return s.closed.Load() }

func (s *engineConn) mayUseTCP() bool { return !s.strict }

func (s *engineConn) abort() {
	s.engine.Abort()
	if s.pending.Load() {
		s.stopHandshake()
	}
}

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
	s.t.limitSilence(s.socket, s.strict)
	why := fallback(cause)
	if s.anchor != nil && (s.strict || why.Reason != ReasonMemory) { // That is no fault of a rail.
		s.leaveRail(why)
		return
	}
	s.t.record(failedOver, why, s.RemoteAddr())
	s.rejoiner.start(afterBackOff)
}

func (o *engineOwner) Ended() {
	s := (*engineConn)(o)
	<-s.started
	s.ended()
	if s.anchor != nil {
		s.anchor.Close()
	}
	s.release()
	s.t.busy.Done()
}

package stream

import (
	"fmt"
	"io"
	"syscall"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// A Consumer takes the incoming bytes, in order. It calls [Stream.Consumed] for
// those that no longer need room in the byte window.
type Consumer interface {
	// Consume takes p, which is the link's again on return. If mayLeave is true it
	// may return the end of p instead of storing it, and is given that again later.
	// For bytes that break the rules it calls [Stream.ProtocolError].
	Consume(p []byte, mayLeave bool) (left []byte)

	// ConsumePlaced takes n bytes that the peer wrote to a place named for them. An
	// error means that there was none.
	ConsumePlaced(n int) error

	// Close discards what has arrived and what will, and reports whether the
	// application left any of it unread.
	Close() (unread bool)
}

// A Stream is both directions of one connection's bytes.
type Stream struct {
	Out      Outbox
	End      Ending
	Consumer Consumer

	window eager.Window
	due    *due.Set
	grown  int // The byte window has taken this much of the process's allowance.

	receivedAtTick uint64
}

// New returns a stream at offset 0, given the size of this side's byte window and
// of the peer's. Its Consumer must be set before anything arrives.
func New(window, peerWindow int, work *due.Set) *Stream {
	s := &Stream{window: eager.NewWindow(window, peerWindow), due: work}
	s.Out = Outbox{window: &s.window, due: work}
	return s
}

// Window returns the offsets, for a link to decide by. Only the stream changes them.
func (s *Stream) Window() *eager.Window { return &s.window }

// Received returns the offset up to which bytes have arrived.
func (s *Stream) Received() uint64 { return s.window.Received() }

// Sendable returns how many bytes a link should send now. A peer that has closed
// would only discard them.
func (s *Stream) Sendable() int {
	if s.End.PeerClosed() {
		return 0
	}
	return s.window.Unsent()
}

// ReportDue says whether a report is worth a frame of its own.
func (s *Stream) ReportDue() bool { return s.window.ReportDue() }

// Report returns what an outgoing frame must say about the stream. The frame's
// payload must already count as sent.
func (s *Stream) Report() (flags wire.Flags, ack, limit uint64) {
	r := s.window.Report()
	return wire.AckNow.If(r.AckNow) | wire.Blocked.If(r.Blocked), r.Ack, r.Limit
}

// Arrived takes in an incoming frame: the number of bytes that it adds to the
// stream, and its report. The link must then deliver those bytes, even if they were
// the last before the peer's Close and the stream has now ended. An error means
// that the peer broke the rules.
func (s *Stream) Arrived(n int, flags wire.Flags, ack, limit uint64) error {
	// A wider byte window helps only if the reader is not what holds the stream up.
	if flags.Has(wire.Blocked) && n > 0 && s.window.Unread() <= s.window.Size()/2 {
		s.growWindow()
	}
	if err := s.window.Receive(n); err != nil {
		return err
	}
	work := due.Transmit
	if n > 0 {
		work |= due.Tick
	}
	if limit > s.window.Limit() {
		work |= due.WakeWriter
	}
	if ack > s.window.Acked() {
		work |= due.WakeWriter | due.WakeAckWaiters
	}
	s.due.Mark(work)
	if err := s.window.Reported(eager.Report{Ack: ack, Limit: limit, AckNow: flags.Has(wire.AckNow)}); err != nil {
		return err
	}
	if c := s.Out.chunks.head; c != nil && c.end() <= ack {
		s.Out.acknowledged(c, ack)
	}
	if s.End.peer != open {
		return s.approachPeersEnd()
	}
	return nil
}

// Deliver hands the consumer bytes that [Stream.Arrived] has counted. If mayLeave is
// true it may return the end of p, which the link must deliver again before any
// later bytes. That lets the next Read copy straight from the link's memory.
func (s *Stream) Deliver(p []byte, mayLeave bool) (left []byte) {
	return s.Consumer.Consume(p, mayLeave)
}

// DeliverPlaced tells the consumer of n bytes that are in their place already. It comes
// before [Stream.Arrived], so that a false claim is never counted. An error means that
// the peer broke the rules.
func (s *Stream) DeliverPlaced(n int) error { return s.Consumer.ConsumePlaced(n) }

// Consumed records that n bytes have left the byte window.
func (s *Stream) Consumed(n int) {
	s.window.Read(n)
	s.due.Mark(due.Transmit)
}

// Tick is called within 10 ms of a [due.Tick]. Bytes that arrived before the last
// tick have now waited long enough for a frame to carry their acknowledgement.
func (s *Stream) Tick() {
	s.Out.drop(s.window.Acked())
	s.window.AckUpTo(s.receivedAtTick)
	s.due.Mark(due.Transmit)
	if s.receivedAtTick < s.window.Received() {
		s.receivedAtTick = s.window.Received()
		s.due.Mark(due.Tick)
	}
}

// SlowTick is called four times a second while the stream is closed.
func (s *Stream) SlowTick() { s.apply(s.End.slowTick()) }

// CloseWrite ends this side's direction.
func (s *Stream) CloseWrite() { s.apply(s.End.closeWrite()) }

// Close ends both directions. Delivery of what was written goes on.
func (s *Stream) Close() { s.apply(s.End.close(s.Consumer.Close())) }

// Fail ends the stream, unless it has ended. Calls then get err, except where a
// Fin explains the end better.
func (s *Stream) Fail(err error) { s.apply(s.End.end(err)) }

// ProtocolError ends the stream because the peer sent what err describes.
func (s *Stream) ProtocolError(err error) {
	s.End.violated = true
	s.Fail(fmt.Errorf("%w: the peer sent %v", syscall.EPROTO, err)) //nolint:errorlint // An io.EOF inside would pass for a clean end.
}

// Drained records that the stream has ended and no link holds any more of its bytes.
func (s *Stream) Drained() { s.apply(s.End.drained()) }

// Release frees what was never acknowledged, once no link can read it.
func (s *Stream) Release() { s.Out.drop(s.window.Written()) }

// FinArrived takes in the peer's Fin. An error means that the peer broke the rules.
func (s *Stream) FinArrived(end uint64, flags wire.Flags) error {
	if err := s.End.finArrived(end, flags, s.Out.Unacked() > 0); err != nil {
		return err
	}
	s.due.Mark(due.WakeAll)
	return s.approachPeersEnd()
}

// approachPeersEnd follows each arrival after the peer's Fin, which may have
// overtaken payload.
func (s *Stream) approachPeersEnd() error {
	work, err := s.End.received(s.window.Received())
	s.apply(work)
	return err
}

// FinAckArrived takes in the peer's FinAck. An error means that the peer broke the rules.
func (s *Stream) FinAckArrived() error {
	work, err := s.End.finAckArrived(s.Out.Unacked() > 0)
	s.apply(work)
	return err
}

// FinWritten records that the kernel has the Fin of Close.
func (s *Stream) FinWritten() { s.apply(s.End.finWritten()) }

func (s *Stream) apply(work due.Work) {
	if work&due.StreamEnded != 0 {
		s.returnGrowth()
	}
	s.due.Mark(work)
}

// EndOfInput returns what a reader gets once it has taken all that has arrived:
// [io.EOF], the stream's failure, or nil while more may come.
func (s *Stream) EndOfInput() error {
	switch {
	case s.End.reachedPeersEnd(s.window.Received()) && s.window.Unread() == 0:
		return io.EOF
	case s.End.phase == finished:
		return s.End.cause
	}
	return nil
}

// DiscardWrite reports whether to drop a write of n bytes that the peer will never
// read, instead of failing it.
func (s *Stream) DiscardWrite(n int) bool { return n <= s.Out.Room() && s.End.discardWrite(n) }

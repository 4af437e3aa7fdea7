package stream

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// lingerTicks is how long delivery goes on after Close, in slow ticks.
const lingerTicks = 120

// A sideState is how far one side has closed.
type sideState uint8

const (
	open         sideState = iota
	writeClosed            // It will write nothing more.
	closed                 // It will not read either.
	closedUnread           // It closed with bytes unread, which on TCP is a reset.
)

// A phase is how far the connection as a whole has ended.
type phase uint8

const (
	live         phase = iota
	lastArrivals       // No more payload is sent, but a link may still hold bytes that arrived.
	finished
)

// A finState is the progress of this side's newest Fin.
type finState uint8

const (
	noFin finState = iota
	finDue
	finTaken
	finWritten // The kernel has the Fin of Close.
)

// A tailState says whose tail is crossing the socket. The tail is what a side that has
// closed does not know to have arrived.
type tailState uint8

const (
	noTail tailState = iota
	takingTail
	sendingTail
	entrusted // The kernel has all of it and the Fin, and will deliver them by itself.
)

// An Ending is the state machine that closes a stream. It is a comparable value,
// whose events return the work that they make due. [Stream] calls them.
type Ending struct {
	local, peer sideState
	phase       phase
	fin         finState
	tail        tailState
	finAckDue   bool
	peerEnd     uint64 // The peer's Fin gave this offset.

	cause    error // It is set when the phase leaves live.
	violated bool  // The peer has broken the protocol, so nothing more of its is believed.

	// Like TCP, we drop one write after the peer closes; later ones fail. TLS counts
	// on that to say goodbye.
	discardedWrite bool

	ticksSinceClose int
}

// Closed reports whether this side has called Close.
func (e *Ending) Closed() bool { return e.local >= closed }

// PeerClosed reports whether the peer has called Close.
func (e *Ending) PeerClosed() bool { return e.peer >= closed }

// Ended reports whether no more payload will be sent. A link may still deliver some.
func (e *Ending) Ended() bool { return e.phase != live }

// Cause returns why the stream ended, cleanly or not, or nil if it has not.
func (e *Ending) Cause() error { return e.cause }

// Violated reports whether the peer has broken the protocol.
func (e *Ending) Violated() bool { return e.violated }

// Appendable reports whether bytes may still be added to the stream.
func (e *Ending) Appendable() bool { return e.local == open && e.phase == live }

// Writable reports whether [Ending.WriteError] is nil.
func (e *Ending) Writable() bool { return e.Appendable() && !e.PeerClosed() }

// WriteError returns why the application may not write, or nil.
func (e *Ending) WriteError() error {
	switch {
	case e.Closed():
		return net.ErrClosed
	case e.local == writeClosed:
		return syscall.EPIPE
	case e.peer == closedUnread:
		return syscall.ECONNRESET
	case e.peer == closed:
		return syscall.EPIPE
	}
	return e.cause
}

// RecordDue reports whether a Fin or a FinAck is waiting to be sent.
func (e *Ending) RecordDue() bool { return e.fin == finDue || e.finAckDue }

// TakeFin reports whether to send a Fin now, and returns its flags.
func (e *Ending) TakeFin() (flags wire.Flags, ok bool) {
	if e.fin != finDue {
		return 0, false
	}
	e.fin = finTaken
	return wire.Closed.If(e.Closed()) | wire.Unread.If(e.local == closedUnread), true
}

// TakeFinAck reports whether to send a FinAck now.
func (e *Ending) TakeFinAck() bool {
	wasDue := e.finAckDue
	e.finAckDue = false
	return wasDue
}

// FinIsWritten reports whether the kernel has the Fin of Close.
func (e *Ending) FinIsWritten() bool { return e.fin == finWritten }

func (e *Ending) closeWrite() due.Work {
	if e.local != open {
		return 0
	}
	e.local = writeClosed
	return e.sendFin()
}

func (e *Ending) close(unread bool) due.Work {
	e.local = closed
	if unread {
		e.local = closedUnread
	}
	work := e.sendFin() | due.Tick
	if e.PeerClosed() {
		work |= e.end(net.ErrClosed)
	}
	return work
}

func (e *Ending) sendFin() due.Work {
	if e.phase != live {
		return due.WakeAll
	}
	e.fin = finDue
	return due.WakeAll | due.WriteSocket
}

func (e *Ending) finWritten() due.Work {
	e.fin = finWritten
	return due.WakeAll
}

func (e *Ending) finArrived(end uint64, flags wire.Flags, unacked bool) error {
	if e.PeerClosed() || e.peer == writeClosed && end != e.peerEnd {
		return fmt.Errorf("a second end of its stream, at offset %d", end)
	}
	switch {
	case !flags.Has(wire.Closed):
		e.peer = writeClosed
	case flags.Has(wire.Unread):
		e.peer = closedUnread
	default:
		e.peer = closed
	}
	e.peerEnd = end
	// On TCP, bytes that crossed the close would already have drawn the reset.
	e.discardedWrite = e.PeerClosed() && unacked
	return nil
}

func (e *Ending) reachedPeersEnd(received uint64) bool {
	return e.peer != open && received == e.peerEnd
}

// received compares what has arrived with the end that the peer's Fin gave.
func (e *Ending) received(offset uint64) (due.Work, error) {
	switch {
	case offset > e.peerEnd:
		return 0, fmt.Errorf("%d bytes in a stream that ends at %d", offset, e.peerEnd)
	case e.phase == live && e.PeerClosed() && e.Closed():
		return e.end(syscall.EPIPE), nil // Neither side wants the other's bytes.
	case e.phase == live && e.PeerClosed() && offset == e.peerEnd:
		// This is the usual end. Reads get the rest and then io.EOF; EPIPE is for writes.
		e.finAckDue = true
		return e.end(syscall.EPIPE), nil
	case offset == e.peerEnd:
		return due.WakeReader, nil
	}
	return 0, nil
}

func (e *Ending) finAckArrived(unacked bool) (due.Work, error) {
	if !e.Closed() || unacked {
		return 0, errors.New("the acknowledgement of an end that it has not reached")
	}
	return e.end(net.ErrClosed), nil
}

func (e *Ending) slowTick() due.Work {
	if !e.Closed() {
		return 0
	}
	e.ticksSinceClose++
	if e.ticksSinceClose > lingerTicks {
		return e.end(syscall.ETIMEDOUT)
	}
	return 0
}

func (e *Ending) end(err error) due.Work {
	if e.phase != live {
		return 0
	}
	e.phase, e.cause = lastArrivals, err
	return due.StreamEnded | due.WakeAll
}

func (e *Ending) drained() due.Work {
	e.phase = finished
	return due.WakeAll
}

func (e *Ending) discardWrite(n int) bool {
	if e.local != open || e.peer != closed || e.discardedWrite {
		return false
	}
	e.discardedWrite = n > 0
	return true
}

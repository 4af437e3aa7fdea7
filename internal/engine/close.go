package engine

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/wire"
)

// Close waits only so long, as net/http closes connections while it holds a lock.
const (
	closeStall = time.Second
	closeTotal = 10 * time.Second
)

// lastWords is how long the socket has to take the records that end it.
const lastWords = time.Second

// ending is how far each direction is from its end.
type ending struct {
	shut       bool // nothing more will be written
	closed     bool // nor read
	leftUnread bool
	finFlushed bool // the kernel has the FIN of Close

	peerFin        bool
	peerEnd        uint64
	peerClosed     bool
	peerLeftUnread bool
	forgave        bool // a write after the peer closed

	over       bool  // nothing more will move
	failure    error // what calls then get, unless a FIN explains it
	distrusted bool
	workers    int // goroutines that hold the socket or a link
}

// CloseWrite ends this side's stream. It does not wait.
func (e *Engine) CloseWrite() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return net.ErrClosed
	}
	if !e.shut {
		e.sendFin()
	}
	return nil
}

func (e *Engine) sendFin() {
	if e.shut = true; !e.over {
		e.finDue = true
		e.kickSocket()
	}
	e.wake()
}

// Close wakes every caller, and returns once the peer's library holds all that
// was written. If that takes too long it returns an error, and delivery goes on
// for a while.
func (e *Engine) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return net.ErrClosed
	}
	e.closed, e.leftUnread = true, e.win.Unread() > 0
	e.in.spilled = queue{}
	if e.m != nil {
		e.leftUnread = e.m.incoming.Len() > 0
		e.tidyMessages()
	}
	e.arm(&e.readBy, time.Time{})
	e.arm(&e.writeBy, time.Time{})
	e.sendFin()
	if e.peerClosed {
		e.finish(net.ErrClosed)
	}
	e.stir()

	began := time.Now()
	for acked := ^uint64(0); !e.over && !e.closeBy.passed && (e.undelivered() > 0 || !e.finFlushed); e.await() {
		if acked != e.win.Acked() {
			acked = e.win.Acked()
			e.arm(&e.closeBy, time.Now().Add(min(closeStall, closeTotal-time.Since(began))))
			if e.closeBy.passed {
				break
			}
		}
	}
	// The program may exit next, and the peer's Close is waiting for the last records.
	for e.over && e.peerClosed && e.flushing && !e.closeBy.passed {
		e.await()
	}
	e.arm(&e.closeBy, time.Time{})
	if e.leave(); e.m != nil {
		e.dropWindows() // Only now, when a late WRITE can cost no message its link.
	}

	switch n := e.undelivered(); {
	case n == 0 || e.peerClosed:
		return nil
	case e.over:
		return fmt.Errorf("%d bytes may not have arrived: %w", n, e.failure)
	default:
		return fmt.Errorf("%d bytes have not arrived yet: %w", n, os.ErrDeadlineExceeded)
	}
}

// Abort ends the connection without delivering anything more.
func (e *Engine) Abort() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.finish(net.ErrClosed)
}

func (e *Engine) undelivered() uint64 { return e.win.Written() - e.win.Acked() }

func (e *Engine) gotAll() bool { return e.peerFin && e.win.Received() == e.peerEnd }

func (e *Engine) finArrived(r *wire.Record) error {
	if e.peerClosed || e.peerFin && r.Offset != e.peerEnd {
		return fmt.Errorf("a second end of its stream, at offset %d", r.Offset)
	}
	e.peerFin, e.peerEnd = true, r.Offset
	e.peerClosed, e.peerLeftUnread = r.Flags.Has(wire.Closed), r.Flags.Has(wire.Unread)
	// On TCP, bytes that crossed the close would have drawn a reset.
	e.forgave = e.peerClosed && e.undelivered() > 0
	return e.reachFin()
}

// reachFin acts on the peer's FIN, which may have overtaken payload.
func (e *Engine) reachFin() error {
	switch {
	case e.win.Received() > e.peerEnd:
		return fmt.Errorf("%d bytes in a stream that ends at %d", e.win.Received(), e.peerEnd)
	case !e.over && e.peerClosed && (e.gotAll() || e.closed):
		e.finAckDue = !e.closed
		e.finish(syscall.EPIPE)
	}
	return nil
}

func (e *Engine) finAckArrived() error {
	if !e.closed || e.undelivered() > 0 {
		return errors.New("the acknowledgement of an end that it has not reached")
	}
	e.finish(net.ErrClosed)
	return nil
}

// distrust ends the connection because the peer sent what err describes.
func (e *Engine) distrust(err error) {
	e.distrusted = true
	e.finish(violation(err))
}

// finish ends the connection, and starts to let go of both links.
func (e *Engine) finish(failure error) {
	if e.over {
		return
	}
	e.over, e.failure = true, failure
	if e.timer != nil {
		e.timer.Stop()
	}
	e.returnGrowth()
	e.stopLink(failure)
	e.wake()

	// The writer sends what is due, such as a FinAck, and closes the socket.
	_ = e.cfg.Socket.SetWriteDeadline(time.Now().Add(lastWords))
	if !e.flushing {
		e.flushing = true
		e.workers++
		go e.socketWriter()
	}
}

// workerDone unlocks the engine. The last worker tells the owner.
func (e *Engine) workerDone() {
	e.workers--
	last := e.workers == 0
	if last {
		e.out.drop(e.win.Written())
		if e.m != nil {
			e.tidyMessages()
		}
	}
	e.mu.Unlock()
	if last {
		_ = e.cfg.Socket.Close() // It is still open if it was only half closed.
		e.cfg.Owner.Ended()
	}
}

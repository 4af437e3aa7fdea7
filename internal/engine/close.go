package engine

import (
	"fmt"
	"net"
	"os"
	"time"
)

// Close waits only so long, as net/http closes connections while it holds a lock.
const (
	closeStall = time.Second // It gives up after this long without an acknowledgement.
	closeTotal = 10 * time.Second

	// closeHandover is added to a stall once, if the connection is moving to another rail.
	closeHandover = 3 * time.Second
)

// lastRecordsWithin is how long the socket has to carry the records that end it.
const lastRecordsWithin = time.Second

// CloseWrite ends this side's stream. It does not wait.
func (e *Engine) CloseWrite() error {
	e.mu.Lock()
	defer e.unlock()
	if e.stream.End.Closed() {
		return net.ErrClosed
	}
	e.stream.CloseWrite()
	return nil
}

// Close wakes every caller, and returns once the peer's library, a durable link or this
// side's kernel holds all that was written, or the peer has closed too. If that takes too long it
// returns an error, and delivery goes on for a while.
func (e *Engine) Close() error {
	e.mu.Lock()
	defer e.unlock()
	end := &e.stream.End
	if end.Closed() {
		return net.ErrClosed
	}
	e.stream.Close()
	if e.Bytes != nil {
		e.Bytes.clearDeadlines()
	} else {
		e.Messages.announceEnd()
	}
	e.awaitDelivery()
	if e.Messages != nil {
		// Any sooner, a WRITE to a revoked key could fail the link with our messages still on it.
		e.Messages.rma.Target.CloseAll()
	}

	switch n := e.undelivered(); {
	case n == 0 || end.PeerClosed() || end.Entrusted():
		return nil
	case end.Ended():
		return fmt.Errorf("%d bytes may not have arrived: %w", n, end.Cause())
	default:
		return fmt.Errorf("%d bytes have not arrived yet: %w", n, os.ErrDeadlineExceeded)
	}
}

// undelivered counts the bytes that calls have sent, and would be lost if this process exited now.
func (e *Engine) undelivered() uint64 {
	if e.Messages == nil {
		return e.atRisk()
	}
	return e.atRisk() + uint64(e.Messages.offers.Owed())
}

// awaitDelivery waits until the program could exit and lose nothing.
func (e *Engine) awaitDelivery() {
	defer e.closeBy.clear()
	end := &e.stream.End
	giveUpAt := time.Now().Add(closeTotal)
	if e.maySendTail() {
		e.sendTailUnlessAcked(giveUpAt)
	}
	delivered := func() bool { return e.atRisk() == 0 && end.FinIsWritten() && e.recordsDelivered() }
	e.awaitAcks(closeStall, closeStall, giveUpAt, delivered)
	if e.closeBy.passed && e.routes != nil && e.routes.handingOver() {
		e.awaitAcks(closeHandover, closeStall, giveUpAt, delivered)
	}

	// If the peer has closed too, its own Close is waiting for our last records.
	e.dispatch()
	for end.Ended() && end.PeerClosed() && e.writingSocket && !e.closeBy.passed {
		e.wait(&e.callers.closer)
	}
}

// recordsDelivered reports false while the socket may have taken records that only a tether can deliver.
func (e *Engine) recordsDelivered() bool { return e.routes == nil || e.routes.delivered() }

// awaitAcks waits until done holds or the stream ends. It gives up if there is no
// acknowledgement within first, or then no other within next, and in any case at giveUpAt.
func (e *Engine) awaitAcks(first, next time.Duration, giveUpAt time.Time, done func() bool) {
	allow := func(d time.Duration) { e.closeBy.set(e, time.Now().Add(min(d, time.Until(giveUpAt)))) }
	allow(first)
	for acked := e.stream.Out.Acked(); !e.stream.End.Ended() && !e.closeBy.passed && !done(); {
		e.wait(&e.callers.closer)
		if e.stream.Out.Acked() != acked && !e.closeBy.passed {
			acked = e.stream.Out.Acked()
			allow(next)
		}
	}
}

// Abort ends the connection without delivering anything more.
func (e *Engine) Abort() {
	e.mu.Lock()
	defer e.unlock()
	e.stream.Fail(net.ErrClosed)
}

// streamEnded starts to let go of both links.
func (e *Engine) streamEnded() {
	if e.timer.Timer != nil {
		e.timer.Stop()
	}
	e.contexts.clear()
	if e.Messages != nil {
		e.Messages.announceEnd()
	}
	e.act(e.path.End(e.stream.End.Closed() || e.stream.End.PeerClosed()))
	if e.polled == nil {
		e.stream.Drained()
	}

	// The writer sends what is due, such as a FinAck, and closes the socket.
	e.tcp.LimitWrites(time.Now().Add(lastRecordsWithin))
	e.startSocketWriter()
	if e.routes != nil {
		e.routes.streamEnded()
	}
}

// startWorker starts a goroutine that must end with endWorker.
func (e *Engine) startWorker(run func()) {
	e.workers++
	e.cfg.Workers.Go(run)
}

// inBackground runs work without the lock, and then done with it.
func (e *Engine) inBackground(work, done func()) {
	e.startWorker(func() {
		work()
		e.mu.Lock()
		done()
		e.endWorker()
	})
}

// endWorker unlocks the engine. The last worker frees what is left, and tells the owner.
func (e *Engine) endWorker() {
	e.dispatch() // That may start others.
	e.workers--
	last := e.workers == 0
	if last {
		e.stream.Release()
		if e.Messages != nil {
			e.Messages.release()
		}
	}
	e.unlock()
	if last {
		e.tcp.Close() // It is still open if it has lingered.
		e.cfg.Owner.Ended()
	}
}

package engine

import "github.com/verbline/verbline/internal/due"

// unlock does the work that is due, sees that somebody will poll, and unlocks.
func (e *Engine) unlock() {
	e.dispatch()
	// Usually the sweeper is watching already, and neither a caller nor payload is waiting.
	if w := e.stream.Window(); !e.poller.Swept() || e.callers.asleep > 0 || w.Sent() != w.Written() {
		e.ensurePoller()
	}
	e.mu.Unlock()
}

// locked is called without the lock, and runs f with it.
func (e *Engine) locked(f func()) {
	e.mu.Lock()
	defer e.unlock()
	f()
}

// dispatch does the work that the layers have marked.
func (e *Engine) dispatch() {
	if e.due.Has(^e.timer.arranged) {
		e.doWork()
	}
}

// endings are followed before transmitting, which may itself cause one.
const endings = due.LinkFailed | due.StreamEnded

func (e *Engine) doWork() {
	for e.due.Has(endings | due.Transmit) {
		if e.due.Has(endings) {
			e.followEndings()
		}
		if e.Messages != nil {
			e.Messages.advance()
		}
		if e.carrier != nil {
			e.carrier.Transmit()
		}
		// What Transmit had to leave waits for an arrival, which will mark it again.
		e.due.Take(due.Transmit)
	}

	work := e.due.Take(^e.timer.arranged)
	if work&due.Tick != 0 {
		e.armAckTimer()
	}
	if work&due.WriteSocket != 0 {
		e.writeRecords()
	}
	if e.callers.waiting > 0 {
		e.wakeCallers(work)
	}
}

func (e *Engine) followEndings() {
	work := e.due.Take(endings)
	if work&due.LinkFailed != 0 && e.polled != nil {
		e.linkFailed()
	}
	if work&due.StreamEnded != 0 {
		e.streamEnded()
	}
}

// wakeCallers wakes those whose condition the work may have changed.
func (e *Engine) wakeCallers(work due.Work) {
	c := &e.callers
	if work&due.WakeAll != 0 {
		c.wakeAll()
		return
	}
	if work&due.WakeReader != 0 {
		c.reader.Wake()
	}
	if work&due.WakeWriter != 0 {
		c.writer.Wake()
	}
	if work&due.WakeAckWaiters != 0 {
		c.closer.Wake()
		c.wakeThrough(&c.ackWaiters, e.stream.Out.Acked())
	}
	if work&due.WakeFlushers != 0 {
		c.wakeThrough(&c.flushers, e.Messages.rma.Initiator.Finished())
	}
}

// transmitAndYield is called between the pieces of a long write. It sends what has been
// copied, which overlaps the copy with the transfer, and lets other calls have the lock.
func (e *Engine) transmitAndYield() {
	e.transmitAndPoll()
	e.dispatch()
	if e.pollable() && !e.callers.resuming {
		e.callers.wakeOne()
	}
	e.mu.Yield()
}

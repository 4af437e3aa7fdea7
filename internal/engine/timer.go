package engine

import (
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/path"
)

// Long waits are counted in slow ticks rather than read off the clock, so
// that a process that was paused does not blame its peer on waking.
const slowTick = link.SlowTickEvery

// inSlowTicks rounds d up.
func inSlowTicks(d time.Duration) int { return int((d + slowTick - 1) / slowTick) }

// timer gives the layers their ticks. It runs only while something is in flight or on loan.
type timer struct {
	*time.Timer // It is for the slow ticks of a connection that has no others.

	// This is due.Tick while the Ticker owes a tick, and otherwise 0.
	// dispatch masks it out, so that a busy connection does not ask again for each frame.
	arranged due.Work

	lastSlowTick time.Time

	// A tick last saw the peer acknowledge more at this time, and up to this offset.
	ackedAt time.Time
	acked   uint64
}

func (e *Engine) armAckTimer() {
	e.timer.arranged = due.Tick
	if !e.stream.End.Ended() {
		e.cfg.Ticker.Add((*tickedEngine)(e))
	}
}

// A tickedEngine is an engine as the Ticker sees it.
type tickedEngine Engine

// Tick implements [progress.Ticked]. A slow tick may unpin memory, so it gets a goroutine,
// as does one that must wait for the lock.
func (t *tickedEngine) Tick() {
	e := (*Engine)(t)
	if e.mu.TryLock() {
		if now := time.Now(); now.Sub(e.timer.lastSlowTick) < slowTick {
			e.tick(now)
			e.unlock()
			return
		}
		e.mu.Unlock()
	}
	go e.lateTicker()
}

func (e *Engine) tickLate() {
	e.mu.Lock()
	defer e.unlock()
	e.tick(time.Now())
}

func (e *Engine) tickIn(d time.Duration) {
	switch {
	case e.stream.End.Ended():
	case e.timer.Timer == nil:
		e.timer.Timer = time.AfterFunc(d, e.timerFired)
	default:
		e.timer.Reset(d)
	}
}

// timerFired is called without the lock.
func (e *Engine) timerFired() {
	e.mu.Lock()
	defer e.unlock()
	if e.timer.arranged == 0 {
		e.tick(time.Now())
	}
}

func (e *Engine) tick(now time.Time) {
	if e.stream.End.Ended() {
		return
	}
	e.timer.arranged = 0
	e.due.Take(due.Tick)
	e.stream.Tick()
	if e.routes != nil {
		e.routes.tick()
	}
	e.announceIfBusy()
	if acked := e.stream.Out.Acked(); acked != e.timer.acked {
		e.timer.acked, e.timer.ackedAt = acked, now
	}
	if !e.writingSocket {
		e.entrustTail()
	}
	if now.Sub(e.timer.lastSlowTick) >= slowTick {
		e.timer.lastSlowTick = now
		e.tickSlowly()
	}
	e.dispatch()
	if e.timer.arranged == 0 && e.needsSlowTicks() {
		e.tickIn(slowTick - now.Sub(e.timer.lastSlowTick))
	}
}

func (e *Engine) needsSlowTicks() bool {
	return e.stream.End.Closed() || e.path.NeedsTicks(e.traffic()) || e.awaitsDevice() ||
		e.carrier != nil && e.carrier.NeedsTicks() || e.routes != nil && e.routes.needsTicks() ||
		e.Messages != nil && e.Messages.rma.Target.NeedsTicks()
}

func (e *Engine) tickSlowly() {
	traffic := e.traffic()
	if e.awaitsDevice() && e.path.Quiet(traffic) && !e.path.Unconfirmed(traffic) {
		// A probe can ask only about frames, so one must go the way that the transfer went.
		e.Messages.conn.Receiver.SendRoom()
	}
	if e.carrier != nil {
		e.carrier.SlowTick()
	}
	if e.Messages != nil {
		e.Messages.rma.Target.SlowTick()
	}
	e.stream.SlowTick()
	e.act(e.path.SlowTick(traffic))
	if e.routes != nil {
		e.routes.slowTick()
	}
}

// awaitsDevice reports whether a one-sided transfer is under way on the active link.
func (e *Engine) awaitsDevice() bool {
	return e.running != nil && e.Messages != nil && e.Messages.rma.Initiator.AwaitsDevice()
}

func (e *Engine) traffic() path.Traffic {
	if e.running == nil {
		return path.Traffic{}
	}
	counts := e.running.Counts()
	if memory, ok := e.running.(link.RemoteMemory); ok && e.awaitsDevice() && !memory.CanOpen() {
		// Transfers have filled the send queue, so no frame can follow them for a probe to ask
		// about. The frame that has to wait counts as sent, and so as missing.
		counts.FramesSent++
	}
	return path.Traffic{FramesSent: counts.FramesSent, Heard: counts.Heard()}
}

// heardOnAnyRail rises with each sign of the peer on the active link.
func (e *Engine) heardOnAnyRail() uint64 {
	if e.running == nil {
		return 0
	}
	counts := e.running.Counts()
	return counts.Heard() + counts.StripedTransfers
}

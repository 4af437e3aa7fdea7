package engine

// progress says who is looking at the completion queue. One goroutine at a time
// is the poller. A blocked caller takes that role if it is free, so that a
// message reaches it with no hand-off. An attendant takes it when no caller has
// for a while, so that credits move whatever the application does.
type progress struct {
	polling   bool
	waiters   int // on changed
	attendant func()
	attending bool
	spinner   spinner

	listed       bool   // with the sweeper
	polls, swept uint32 // how often it was polled, now and at the last sweep

	coming int // what a Write has yet to copy
}

// A pollMode says how long to look for completions.
type pollMode uint8

const (
	glance pollMode = iota
	spinThenPark
	park
)

// await returns when something may have changed.
func (e *Engine) await() {
	if e.pollable() {
		e.drive(spinThenPark)
		return
	}
	e.waiters++
	e.changed.Wait()
	e.waiters--
}

func (e *Engine) pollable() bool { return !e.polling && e.liveLink() != nil }

// wake makes every blocked goroutine look again, after a change that came from
// elsewhere than the completion queue.
func (e *Engine) wake() {
	if e.polling && !e.link.interrupted.Swap(true) {
		e.link.qp.Interrupt()
	}
	e.changed.Broadcast()
}

// yield lets a goroutine that is waiting for the lock have it.
func (e *Engine) yield() {
	e.mu.Unlock()
	e.mu.Lock()
}

// push is pump for a writer, which looks for credits if it has run out.
func (e *Engine) push() {
	if e.pump(); e.win.Unsent() > 0 && !e.attending && e.pollable() {
		e.drive(glance)
	}
}

// drive takes one turn as the poller.
func (e *Engine) drive(mode pollMode) {
	l := e.link
	switch {
	case l.backlog():
	case e.probed:
		e.poll(l, glance)
		e.answerProbe()
	default:
		e.poll(l, mode)
	}
	e.absorb(l)
	e.pump()
	if e.waiters > 0 {
		e.changed.Broadcast()
	}
}

func (e *Engine) poll(l *Link, mode pollMode) {
	e.polling = true
	e.polls++
	e.mu.Unlock()

	var n int
	var err error
	switch {
	case mode == glance:
		n, err = l.qp.Poll(l.polled[:])
	case mode == spinThenPark && e.spins():
		n, err = e.spinThenPark(l)
	default:
		n, err = l.qp.Wait(l.polled[:])
	}

	e.mu.Lock()
	e.polling = false
	if l.interrupted.Load() {
		l.interrupted.Store(false)
		l.qp.Resume()
	}
	if l.next, l.count = 0, n; err != nil {
		e.stopLink(err)
	}
}

// leave sees to it that somebody will poll, now that the caller is going.
func (e *Engine) leave() {
	if !e.listed || e.win.Written() != e.win.Sent() {
		e.findPoller()
	}
}

func (e *Engine) findPoller() {
	switch {
	case e.attending || !e.pollable():
	case e.win.Unsent() > 0 && e.waiters == 0:
		e.startAttendant() // Bytes are waiting for credit, and a sweep is too far off.
	case !e.listed:
		e.listed = true
		e.cfg.Sweeper.add(e)
	}
}

func (e *Engine) startAttendant() {
	if !e.attending {
		e.attending = true
		go e.attendant()
	}
}

// attend runs without the lock, and polls until a caller could do so instead.
func (e *Engine) attend() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for e.pollable() {
		if e.drive(park); e.waiters > 0 {
			break
		}
	}
	e.attending = false
	e.leave()
}

// sweep runs without the lock. It starts an attendant if nobody has polled since
// the last sweep, and reports whether to come again.
func (e *Engine) sweep() bool {
	if !e.mu.TryLock() {
		return true
	}
	defer e.mu.Unlock()
	if e.listed = e.polls != e.swept; !e.listed && e.pollable() {
		e.startAttendant()
	}
	e.swept = e.polls
	return e.listed
}

package engine

import (
	"context"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/progress"
)

// pollable reports whether there is a link to poll, and nobody is polling it.
func (e *Engine) pollable() bool { return e.running != nil && !e.poller.Polling() }

// poll takes one turn as the poller, after a dispatch. It unlocks while it looks for
// arrivals, and then processes them.
func (e *Engine) poll(mode progress.Mode) {
	l, answersProbe := e.running, false
	if !l.Backlog() {
		answersProbe = e.path.WantsPoll()
		if answersProbe {
			mode = progress.Once
		}
		e.poller.Begin(e.source)
		e.mu.Unlock()
		e.poller.Poll(mode, e.cfg.Spin)
		if !e.mu.TryLock() {
			e.mu.Contend()
		}
		e.poller.End()
	}
	l.Process(e.readWaiting())
	e.due.Mark(due.Transmit) // The link may have got credit, or things to answer.
	if e.running == nil {
		e.due.Mark(due.WakeAll) // The link has stopped, and its teardown waits for its poller.
	} else if answersProbe {
		e.act(e.path.Polled())
	}
}

func (e *Engine) readWaiting() bool { return e.Bytes != nil && e.Bytes.reader.Room() > 0 }

// transmitAndPoll is for a writer. If credits have run out it looks once for more,
// which is cheaper than starting the background poller.
func (e *Engine) transmitAndPoll() {
	e.dispatch()
	if e.stream.Out.Unsent() > 0 && e.pollable() && !e.poller.InBackground() {
		e.poll(progress.Once)
	}
}

// ensurePoller sees that somebody will take the role, if it is free.
func (e *Engine) ensurePoller() {
	switch {
	case !e.pollable():
	case e.callers.resuming: // That caller will poll in wait, or come here from unlock.
	case e.callers.asleep > 0:
		e.callers.wakeOne()
	default:
		e.arrangePolling(e.stream.Out.Unsent() > 0)
	}
}

func (e *Engine) arrangePolling(urgent bool) {
	switch e.poller.Unattended(urgent) {
	case progress.StartBackground:
		go e.backgroundPoller()
	case progress.JoinSweep:
		e.cfg.Sweeper.Add((*sweptEngine)(e))
	}
}

// pollInBackground is a goroutine, which polls until a caller could do so instead.
func (e *Engine) pollInBackground() {
	e.mu.Lock()
	defer e.unlock()
	for e.dispatch(); e.pollable(); e.dispatch() {
		e.poll(progress.Park)
		if e.callers.waiting > 0 {
			break
		}
	}
	e.poller.BackgroundDone()
}

// A sweptEngine is an engine as the sweeper sees it.
type sweptEngine Engine

// Sweep implements [progress.Conn].
func (s *sweptEngine) Sweep() (again bool) {
	e := (*Engine)(s)
	if !e.mu.TryLock() {
		return true
	}
	defer e.mu.Unlock() // Nothing has become due.
	polled := e.poller.Sweep()
	if !polled && e.pollable() {
		e.arrangePolling(true)
	}
	return polled
}

// contextWatches interrupt the poller when its caller's context ends. A few are kept
// after use, as callers tend to pass one context again and again, and making a watch
// allocates.
type contextWatches struct {
	watches [4]contextWatch
	oldest  int
}

type contextWatch struct {
	done <-chan struct{}
	stop func() bool
}

func (c *contextWatches) watch(ctx context.Context, e *Engine) {
	done := ctx.Done()
	for _, w := range c.watches {
		if w.done == done {
			return
		}
	}
	w := &c.watches[c.oldest]
	c.oldest = (c.oldest + 1) % len(c.watches)
	if w.stop != nil {
		w.stop()
	}
	w.done, w.stop = done, context.AfterFunc(ctx, func() { e.locked(e.poller.Interrupt) })
}

func (c *contextWatches) clear() {
	for _, w := range c.watches {
		if w.stop != nil {
			w.stop()
		}
	}
	*c = contextWatches{}
}

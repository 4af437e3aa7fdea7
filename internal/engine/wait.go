package engine

import (
	"context"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/progress"
)

// wait blocks until w is woken, and may return sooner. The caller has checked its
// condition since it last took the lock.
func (e *Engine) wait(w *waiter) {
	e.callers.waiting++
	w.state = dispatching
	e.dispatch()
	switch {
	case w.state == woken:
	case !e.pollable():
		w.sleep(&e.mu)
	default:
		if w.ctx != nil {
			e.contexts.watch(w.ctx, e)
		}
		w.state = polling
		e.poll(progress.SpinThenPark)
	}
	w.state = running
	e.callers.waiting--
}

// waitContext is wait that also returns when ctx ends, which the caller has checked too.
func (e *Engine) waitContext(ctx context.Context, w *waiter) {
	if ctx.Done() != nil {
		w.ctx = ctx
	}
	e.wait(w)
	w.ctx = nil
}

type waiterState uint8

const (
	running     waiterState = iota // Its call is not in wait, and will check before it is.
	dispatching                    // It is about to block.
	polling
	asleep
	ready // It has been woken, and sleeps on until it is its turn to resume.
	woken
)

// A waiter is a call that may block.
type waiter struct {
	callers   *callers
	state     waiterState
	signal    chan struct{}   // It is made for the first sleep, as most callers only poll.
	ctx       context.Context // It is set during a wait that a context can end.
	node      fifo.Node[*waiter]
	readyNode fifo.Node[*waiter]
	mark      uint64 // In an ordered list, it waits for a count to reach this.
}

// Wake implements [due.Caller].
func (w *waiter) Wake() {
	switch c := w.callers; w.state {
	case dispatching:
		w.state = woken
	case polling:
		w.state = woken
		c.poller.Interrupt()
	case asleep:
		w.state = ready
		c.asleep--
		c.ready.Push(&w.readyNode)
		c.resumeNext()
	}
}

// resumeNext ends the sleep of the oldest caller that is ready. They resume one at
// a time, since each needs the lock, and thousands in its queue would make every unlock
// a switch of goroutines.
func (c *callers) resumeNext() {
	n := c.ready.Front()
	if n == nil || c.resuming {
		return
	}
	n.Remove()
	c.resuming = true
	n.Value.state = woken
	n.Value.signal <- struct{}{}
}

// sleep unlocks mu until w is woken or its context ends.
func (w *waiter) sleep(mu *mutex) {
	if w.signal == nil {
		w.signal, w.readyNode.Value = make(chan struct{}, 1), w
	}
	w.state = asleep
	w.callers.asleep++
	mu.Unlock()
	signalled := true
	if w.ctx == nil {
		<-w.signal
	} else {
		select {
		case <-w.signal:
		case <-w.ctx.Done():
			signalled = false
		}
	}
	mu.Lock()

	switch c := w.callers; w.state {
	case asleep:
		c.asleep--
	case ready:
		w.readyNode.Remove()
	default:
		if !signalled {
			<-w.signal // It was woken as well, and the next sleep must not see that.
		}
		c.resuming = false
		c.resumeNext()
	}
}

// callers are a connection's calls that may block, by what they wait for. Waking
// takes no longer when there are thousands.
type callers struct {
	// At most one call at a time reads or receives, one writes or sends, and one closes.
	reader, writer, closer waiter

	// These are ordered by their marks, as the offset or count that a call takes for its
	// mark only grows.
	ackWaiters, flushers fifo.List[*waiter]

	queuedReaders fifo.List[*waiter] // Each Read wakes the next.
	others        fifo.List[*waiter] // A layer wakes these by name.
	ready         fifo.List[*waiter] // These are on one of the lists above as well.

	waiting  int // This many are in wait.
	asleep   int
	resuming bool // One has been let out of its sleep, and will soon have the lock.

	spare  []*waiter
	poller *progress.Poller
}

func (c *callers) init(poller *progress.Poller) {
	c.poller = poller
	c.reader.callers, c.writer.callers, c.closer.callers = c, c, c
}

// join returns a waiter at the end of list. The call must end with leave.
func (c *callers) join(list *fifo.List[*waiter]) *waiter {
	var w *waiter
	if last := len(c.spare) - 1; last >= 0 {
		w, c.spare = c.spare[last], c.spare[:last]
	} else {
		w = &waiter{callers: c}
		w.node.Value = w
	}
	list.Push(&w.node)
	return w
}

func (c *callers) leave(w *waiter) {
	w.node.Remove()
	c.spare = append(c.spare, w)
}

// wakeThrough wakes the waiters of an ordered list whose marks count has reached.
// They move to the others, so that the next call does not pass them again.
func (c *callers) wakeThrough(list *fifo.List[*waiter], count uint64) {
	for n := list.Front(); n != nil && n.Value.mark <= count; n = list.Front() {
		c.others.Push(n)
		n.Value.Wake()
	}
}

// all yields every call's waiter. Those that gain most from polling come first.
func (c *callers) all(yield func(*waiter) bool) {
	if !yield(&c.reader) || !yield(&c.writer) || !yield(&c.closer) {
		return
	}
	for _, list := range [...]*fifo.List[*waiter]{&c.others, &c.flushers, &c.ackWaiters, &c.queuedReaders} {
		for n := list.Front(); n != nil; n = n.Next() {
			if !yield(n.Value) {
				return
			}
		}
	}
}

func (c *callers) wakeNextReader() {
	if next := c.queuedReaders.Front(); next != nil {
		next.Value.Wake()
	}
}

func (c *callers) wakeAll() {
	for w := range c.all {
		w.Wake()
	}
}

// wakeOne wakes a caller that is asleep, if there is one, so that it will poll.
func (c *callers) wakeOne() {
	if c.asleep == 0 {
		return
	}
	for w := range c.all {
		if w.state == asleep {
			w.Wake()
			return
		}
	}
}

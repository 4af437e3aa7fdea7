package simdev

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/verbs"
)

type cq struct {
	handle
	d           *device
	tag         uint64
	depth       int
	pinned      int64
	qps         []*qp
	entries     fifo.Queue[entry]
	ready       sync.Cond
	pollers     atomic.Int32 // It is counted outside the lock, which would hide an overlap.
	interrupts  int          // With this count, Wait sees an Interrupt that Resume has already undone.
	interrupted bool
	overrun     bool
}

type entry struct {
	id     uint64
	qp     *qp
	seq    uint64 // Sends are numbered from 1 on each queue pair. A receive has 0.
	status verbs.Status
	size   uint32
}

// garbageLen is the Len of a failed completion, to catch a caller that trusts it.
const garbageLen = 0xdeadbeef

func (d *device) NewCQ(depth int, tag uint64) (verbs.CQ, error) {
	d.f.mu.Lock()
	defer d.f.unlock()
	a := d.a
	if err := d.begin(callNewCQ, a.CQErrno); err != nil {
		return nil, err
	}
	if depth < 1 || depth > a.MaxCQE {
		return nil, syscall.EINVAL
	}
	if depth > cmp.Or(a.GrantedCQE, a.MaxCQE) {
		return nil, a.CQErrno
	}
	bytes := 0
	if a.Rings.cq != nil {
		bytes = a.Rings.cq(depth)
	}
	pinned, ok := d.pinRing(bytes)
	if !ok {
		return nil, a.CQErrno
	}
	c := &cq{handle: handle{f: d.f}, d: d, tag: tag, depth: depth, pinned: pinned}
	c.ready.L = &d.f.mu
	d.children++
	a.host.live.CQs++
	return c, nil
}

func (c *cq) String() string { return fmt.Sprintf("%v CQ tagged %d", c.d, c.tag) }

// add queues a completion. An overrun fails every queue pair of c, so the caller's own
// state must be consistent.
func (c *cq) add(e entry) {
	if c.overrun {
		return
	}
	if c.entries.Len() < c.depth {
		c.entries.Push(e)
		c.ready.Signal()
		return
	}
	c.overrun = true
	c.f.violate(c, fmt.Sprintf("overrun at depth %d", c.depth))
	c.d.raise(verbs.EventCQError, c.tag)
	for _, q := range c.qps {
		q.abort(verbs.EventQPFatal)
	}
}

// scrub drops q's completions.
func (c *cq) scrub(q *qp) {
	for range c.entries.Len() {
		e := c.entries.Pop()
		if e.qp != q {
			c.entries.Push(e)
		}
	}
}

func (c *cq) Poll(out []verbs.Completion) (int, error) { return c.take(callPoll, out) }
func (c *cq) Wait(out []verbs.Completion) (int, error) { return c.take(callWait, out) }

func (c *cq) take(kind call, out []verbs.Completion) (int, error) {
	overlaps := c.pollers.Add(1) > 1
	c.f.mu.Lock()
	defer c.leave()
	if overlaps {
		c.f.violate(c, "overlapping calls of Poll or Wait")
	}
	if kind == callWait && !c.interrupted {
		for seen := c.interrupts; c.entries.Len() == 0 && seen == c.interrupts && !c.overrun && !c.closed; {
			c.ready.Wait()
		}
	}
	if err := c.usable(c, kind.String()); err != nil {
		return 0, err
	}
	n := min(len(out), c.entries.Len())
	if n == 0 {
		if c.overrun {
			return 0, syscall.EOVERFLOW
		}
		return 0, nil
	}
	if err := c.d.a.host.faults.check(kind, syscall.EIO); err != nil {
		return 0, err
	}
	for i := range n {
		out[i] = c.consume(c.entries.Pop())
	}
	return n, nil
}

func (c *cq) leave() {
	c.pollers.Add(-1)
	c.f.unlock()
}

// consume is the only place where queue slots come free.
func (c *cq) consume(e entry) verbs.Completion {
	if e.qp.closed && c.d.a.Leftovers == Dangling {
		c.f.violate(c, "polled a completion of a destroyed queue pair")
	}
	if e.seq == 0 {
		e.qp.recvSlots--
	} else {
		e.qp.freed = e.seq
	}
	if e.status != verbs.Success {
		e.size = garbageLen
	}
	return verbs.Completion{ID: e.id, Status: e.status, Len: e.size}
}

func (c *cq) Interrupt() { c.setInterrupted("Interrupt", true) }
func (c *cq) Resume()    { c.setInterrupted("Resume", false) }

func (c *cq) setInterrupted(method string, on bool) {
	c.f.mu.Lock()
	defer c.f.unlock()
	if c.usable(c, method) != nil {
		return
	}
	c.interrupted = on
	if on {
		c.interrupts++
		c.ready.Broadcast()
	}
}

func (c *cq) Close() error {
	c.f.mu.Lock()
	defer c.f.unlock()
	if err := c.usable(c, "Close"); err != nil {
		return err
	}
	if len(c.qps) > 0 {
		return c.misuse(c, syscall.EBUSY, "closed before its queue pair")
	}
	if c.pollers.Load() > 0 {
		c.f.violate(c, "Close overlaps Poll or Wait")
	}
	c.closed, c.entries = true, fifo.Queue[entry]{}
	c.ready.Broadcast()
	c.d.children--
	c.d.a.host.live.CQs--
	c.d.unpinRing(c.pinned)
	return c.d.teardownError()
}

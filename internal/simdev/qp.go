package simdev

import (
	"cmp"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/verbs"
)

type qp struct {
	handle
	d       *device
	cq      *cq
	tag     uint64
	num     uint32
	posters atomic.Int32 // It is counted outside the lock, which would hide an overlap.
	caps    verbs.QPCaps
	attr    verbs.QPAttr
	pinned  int64
	windows int

	peer            *qp  // It is set once the two are known to point at each other.
	id              *id  // On iWARP, this connection carries the queue pair.
	gotPacket       bool // Something has arrived from the peer.
	waitsForDialler bool // On iWARP, the accepting side may not send before gotPacket.

	recvs     fifo.Queue[receive]
	recvSlots int // This many receives are posted, or have completions that are not yet polled.

	sends         fifo.Queue[request]
	delivered     int    // This many of sends only await their answer.
	posted, freed uint64 // Their difference is the number of send-queue entries in use.

	timer   *time.Timer
	resend  resend
	stalled bool
}

func (d *device) NewQP(on verbs.CQ, want verbs.QPCaps, tag uint64) (verbs.QP, error) {
	time.Sleep(d.f.createTime(d.a))
	d.f.mu.Lock()
	defer d.f.unlock()
	a := d.a
	if err := d.begin(callNewQP, a.QPErrno); err != nil {
		return nil, err
	}
	c, _ := on.(*cq)
	if c == nil || c.closed || c.d != d {
		return nil, d.misuse(d, syscall.EINVAL, "NewQP on a CQ that is closed or another device's")
	}
	if a.NoRC {
		return nil, syscall.EOPNOTSUPP
	}
	caps, buffers, ok := a.actualCaps(want)
	if !ok {
		return nil, a.CapsErrno
	}
	pinned, ok := d.pinRing(buffers...)
	if !ok {
		return nil, a.QPErrno
	}
	q := &qp{handle: handle{f: d.f}, d: d, cq: c, tag: tag, num: d.f.nextSerial(), caps: caps, pinned: pinned}
	c.qps = append(c.qps, q)
	a.qps[q.num] = q
	d.children++
	a.host.live.QPs++
	return q, nil
}

// actualCaps returns the sizes that the provider reports and the buffers that it pins,
// if it accepts the request.
func (p *Profile) actualCaps(caps verbs.QPCaps) (_ verbs.QPCaps, buffers []int, ok bool) {
	depth := cmp.Or(p.GrantedQPWR, p.MaxQPWR)
	if min(caps.SendDepth, caps.RecvDepth, caps.Inline) < 0 || max(caps.SendDepth, caps.RecvDepth) > depth {
		return caps, nil, false
	}
	if caps.Inline > p.Inline && !p.ClampsInline {
		return caps, nil, false
	}
	if p.Rings.qp != nil {
		caps, buffers = p.Rings.qp(caps)
		caps.SendDepth, caps.RecvDepth = min(caps.SendDepth, depth), min(caps.RecvDepth, depth)
	}
	if p.FixedInline || caps.Inline > p.Inline {
		caps.Inline = p.Inline
	}
	return caps, buffers, !p.SharedBudget || caps.SendDepth*blocks(caps.Inline) <= p.MaxQPWR
}

func (q *qp) String() string     { return fmt.Sprintf("%v QP %d", q.d, q.num) }
func (q *qp) Num() uint32        { return q.num }
func (q *qp) Caps() verbs.QPCaps { return q.caps }

func (q *qp) Query() (verbs.QPAttr, error) {
	q.f.mu.Lock()
	defer q.f.unlock()
	if err := q.usable(q, "Query"); err != nil {
		return verbs.QPAttr{}, err
	}
	if err := q.d.begin(callQuery, syscall.EIO); err != nil {
		return verbs.QPAttr{}, err
	}
	return q.attr, nil
}

// loopsBack reports whether q is connected to itself, so that it has no use for the fabric.
func (q *qp) loopsBack() bool { return q.attr.DestQP == q.num }

func (q *qp) dead() bool { return q.attr.State == verbs.StateError }

// abort fails q with an asynchronous event, for a cause that no completion reports.
func (q *qp) abort(cause verbs.EventType) {
	if !q.dead() {
		q.d.raise(cause, q.tag)
		q.fail()
	}
}

// fail moves q to the error state, which on iWARP ends its connection.
func (q *qp) fail() {
	q.attr.State = verbs.StateError
	q.flush()
	q.dropConnection()
}

func (q *qp) flush() {
	q.delivered = 0
	for q.sends.Len() > 0 {
		q.retire(verbs.Flushed)
	}
	for q.recvs.Len() > 0 {
		q.received(verbs.Flushed, 0)
	}
	q.stopTimer()
}

// reset forgets all requests without completing them.
func (q *qp) reset() {
	for q.sends.Len() > 0 {
		q.sends.Pop().region.release()
	}
	for q.recvs.Len() > 0 {
		q.recvs.Pop().region.release()
	}
	q.delivered, q.recvSlots, q.freed = 0, 0, q.posted
	q.attr, q.gotPacket = verbs.QPAttr{}, false
	q.stopTimer()
	q.dropConnection()
	if q.peer != nil {
		q.peer.peer, q.peer = nil, nil
	}
}

func (q *qp) dropConnection() {
	if i := q.id; i != nil {
		q.id = nil
		i.lostQP()
	}
}

func (q *qp) Close() error {
	q.d.a.host.announceDestroy()
	q.f.mu.Lock()
	defer q.f.unlock()
	if err := q.usable(q, "Close"); err != nil {
		return err
	}
	if q.windows > 0 {
		return q.misuse(q, syscall.EBUSY, "closed under a bound window")
	}
	if q.posters.Load() > 0 {
		q.f.violate(q, "Close overlaps Post or Bind")
	}
	q.closed = true
	q.reset()
	a := q.d.a
	if a.Leftovers == Scrubbed {
		q.cq.scrub(q)
	}
	q.cq.qps = slices.DeleteFunc(q.cq.qps, func(o *qp) bool { return o == q })
	delete(a.qps, q.num)
	q.d.children--
	a.host.live.QPs--
	q.d.unpinRing(q.pinned)
	return q.d.teardownError()
}

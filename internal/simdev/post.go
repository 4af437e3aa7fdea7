package simdev

import (
	"bytes"
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

const opBind verbs.Opcode = 8

type receive struct {
	id, addr uint64
	size     uint32
	region   *region // It is nil if the buffer is empty or was refused.
}

// A request is an entry of the send queue.
type request struct {
	verbs.Send
	seq         uint64
	data        []byte  // This is the local buffer, or the inline bytes.
	region      *region // Unless it is inline, data lies in this region.
	window      *window
	due         instant // It arrives then. Once it is delivered, this is when its answer arrives.
	status      verbs.Status
	onWire      bool // It was delivered, and its answer needs the path.
	losesAnswer bool // It will be delivered, and its answer lost.
}

func (q *qp) enter() {
	overlaps := q.posters.Add(1) > 1
	q.f.mu.Lock()
	if overlaps {
		q.f.violate(q, "overlapping calls of Post or Bind")
	}
}

func (q *qp) leave() {
	q.posters.Add(-1)
	q.f.unlock()
}

func (q *qp) Post(recvs []verbs.Recv, sends []verbs.Send, inline []byte) error {
	q.enter()
	defer q.leave()
	if err := q.usable(q, "Post"); err != nil {
		return err
	}
	fault := q.d.a.host.faults.check(callPost, q.d.a.PostErrno)
	if fault != nil {
		half := (len(recvs) + len(sends)) / 2
		recvs, sends = recvs[:min(half, len(recvs))], sends[:max(half-len(recvs), 0)]
	}
	for i := range recvs {
		if err := q.postRecv(&recvs[i]); err != nil {
			return err
		}
	}
	for i := range sends {
		if err := q.postSend(&sends[i], inline); err != nil {
			return err
		}
	}
	return fault
}

func (q *qp) postRecv(r *verbs.Recv) error {
	switch {
	case q.attr.State == verbs.StateReset:
		return q.misuse(q, syscall.EINVAL, "receive posted before INIT")
	case q.dead() && q.d.a.RefusesWhenDead:
		return syscall.EINVAL
	case q.recvSlots == q.caps.RecvDepth:
		return q.misuse(q, q.d.a.PostErrno, fmt.Sprintf("receive queue overfilled at depth %d", q.recvSlots))
	}
	q.recvSlots++
	slot := q.recvs.Add()
	slot.id, slot.addr, slot.size = r.ID, r.Addr, r.Len
	if r.Len > 0 {
		slot.region = q.local(r.LKey, r.Addr, r.Len, verbs.LocalWrite)
	}
	if q.dead() {
		q.flush()
	}
	return nil
}

func (q *qp) postSend(s *verbs.Send, inline []byte) error {
	if err := q.admitSend(); err != nil {
		return err
	}
	if s.Op != verbs.OpSend && s.Op != verbs.OpWrite && s.Op != verbs.OpRead {
		return q.misuse(q, syscall.EINVAL, fmt.Sprintf("unknown opcode %d", s.Op))
	}
	isInline := s.Flags&verbs.Inline != 0 && s.Len > 0
	if isInline {
		if err := q.admitInline(s, len(inline)); err != nil {
			return err
		}
	}
	r := q.enqueue(s)
	switch {
	case isInline && q.d.a.IgnoresInline:
		r.status = verbs.LocalProtectionError
	case isInline:
		r.data = inline[s.Addr:][:s.Len]
		if rewrite := q.d.a.host.faults.rewrite; rewrite != nil && s.Op == verbs.OpSend {
			r.data = rewrite(q.d.a.name, bytes.Clone(r.data))
			r.Len = uint32(len(r.data))
		}
	case s.Len > 0:
		q.attach(r)
	}
	switch {
	case q.dead():
	case q.waitsForDialler && !q.gotPacket:
		q.refuse(r, verbs.LocalOperationError, "on iWARP the dialler must send first")
	case s.Op == verbs.OpRead && q.attr.MaxReadsOut == 0:
		q.refuse(r, verbs.LocalOperationError, "READ with a read depth of 0")
	case int64(s.Len) > q.d.a.MaxMessage:
		q.refuse(r, verbs.LocalLengthError, fmt.Sprintf("%d bytes exceed the largest message", s.Len))
	}
	q.start(r)
	if isInline && q.sends.Len() > q.delivered {
		r.data = bytes.Clone(r.data) // It is still queued, and the caller may now reuse its bytes.
	}
	return nil
}

func (q *qp) admitSend() error {
	switch {
	case q.dead() && q.d.a.RefusesWhenDead:
		return syscall.EINVAL
	case q.attr.State < verbs.StateRTS:
		return q.misuse(q, syscall.EINVAL, fmt.Sprintf("send posted before RTS, in state %d", q.attr.State))
	case int(q.posted-q.freed) == q.caps.SendDepth:
		return q.misuse(q, q.d.a.PostErrno, fmt.Sprintf("send queue overfilled at depth %d", q.caps.SendDepth))
	}
	return nil
}

func (q *qp) admitInline(s *verbs.Send, have int) error {
	switch {
	case s.Op == verbs.OpRead:
		return q.misuse(q, syscall.EINVAL, "inline READ")
	case int64(s.Len) > int64(q.caps.Inline):
		return q.misuse(q, q.d.a.PostErrno, fmt.Sprintf("%d inline bytes exceed the limit of %d", s.Len, q.caps.Inline))
	case s.Addr > uint64(have) || uint64(s.Len) > uint64(have)-s.Addr:
		return q.misuse(q, syscall.EINVAL, "inline bytes out of bounds")
	}
	return nil
}

func (q *qp) enqueue(s *verbs.Send) *request {
	q.posted++
	r := q.sends.Add()
	r.Send, r.seq = *s, q.posted

	if q.loopsBack() {
		return r
	}
	f := q.f
	f.requests++
	if f.requests == f.breakAt {
		r.losesAnswer = f.breakDelivered
		if !r.losesAnswer {
			r.status = verbs.RetryExceeded
		}
	}
	return r
}

// attach finds r's registered buffer.
func (q *qp) attach(r *request) {
	var need verbs.Access
	if r.Op == verbs.OpRead {
		need = verbs.LocalWrite
		if q.d.a.IWARP {
			need |= verbs.RemoteWrite // The answer arrives as a tagged write.
		}
	}
	r.region = q.local(r.LKey, r.Addr, r.Len, need)
	if r.region == nil {
		r.status = verbs.LocalProtectionError
		return
	}
	r.data = r.region.span(r.Addr, r.Len)
}

// refuse marks a request that the call accepts and the device then fails.
func (q *qp) refuse(r *request, status verbs.Status, what string) {
	q.f.violate(q, what)
	r.status = status
}

// start sends r on its way. It may have left the queue on return.
func (q *qp) start(r *request) {
	if q.dead() {
		q.flush()
		return
	}
	if r.Op != opBind {
		q.d.a.sent += int64(r.Len)
	}
	if f := q.f; f.paced && r.Op != opBind && !q.loopsBack() {
		size := r.Len
		if r.Op == verbs.OpRead {
			size = 0
		}
		r.due = f.arrival(q.d.a, size, f.now())
	}
	q.pump()
}

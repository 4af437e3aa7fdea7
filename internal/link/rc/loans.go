package rc

import (
	"errors"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

// ErrLoanKept is why a link is given up whose peer ignores a recall.
var ErrLoanKept = errors.New("the peer has stopped, and keeps pinned memory that other connections need")

const (
	// Staging holds a few transfers of the size announced, so that they overlap.
	minStaging = rdma.ChunkSize
	maxStaging = 1 << 20

	// maxIdleTicks is how many slow ticks loans may lie idle while nobody is short of memory.
	maxIdleTicks = int(card.LoansIdleFor / link.SlowTickEvery)

	// recallTicks is how many a peer may ignore a recall for while somebody is.
	recallTicks = 20
)

// loans is the memory that a link opens to its peer while it is busy, and the
// policy for taking that and the large slots back.
type loans struct {
	receiver rendezvous.Receiver
	staging  *rdma.Target
	waiting  uint64 // The peer's announcement said that it has this many bytes.

	moreComing bool // Its last write had more behind it.

	used            bool // The peer has used a loan since the last slow tick.
	idleTicks       int
	recallDue       bool
	stagingRecalled bool
	ignoredTicks    int // This counts slow ticks since a recall that had no effect.

	arrivalsAtTick, ackedAtTick uint64
}

func (lo *loans) announced(waiting uint64) error {
	lo.waiting, lo.used = waiting, true
	return lo.receiver.Announced()
}

// written returns the n bytes that the peer has just added to staging.
func (lo *loans) written(n uint64, more bool) ([]byte, error) {
	at, err := lo.receiver.Written(n)
	if err != nil {
		return nil, err
	}
	lo.used, lo.moreComing = true, more
	return lo.staging.Bytes()[at:][:n], nil
}

// vacatedDue reports whether to tell the peer of its room. That wakes it, so one that
// has nothing waiting is left alone while half of staging is still its own.
func (lo *loans) vacatedDue() bool {
	return lo.receiver.VacatedDue() && (lo.moreComing || lo.receiver.Taken() > uint64(len(lo.staging.Bytes())/2))
}

func (lo *loans) recallSent() {
	lo.recallDue, lo.stagingRecalled = false, lo.staging != nil
	lo.receiver.Recall()
}

func (lo *loans) returned() error {
	err := lo.receiver.Returned()
	if err == nil {
		lo.closeStaging()
	}
	return err
}

func (lo *loans) closeStaging() {
	if lo.staging != nil {
		lo.staging.Close()
		lo.staging, lo.stagingRecalled = nil, false
	}
}

// outstanding reports whether anything is lent, or has just been refused.
func (lo *loans) outstanding(r *receives) bool {
	return r.largeSlots > 0 || r.refused || lo.staging != nil
}

// review is called every slow tick. It recalls what is idle, sooner if the process is
// pressed for memory, and reports whether the peer is keeping memory that others need.
func (lo *loans) review(r *receives, pressed, heard bool) (kept bool) {
	lo.idleTicks++
	if lo.used {
		lo.idleTicks = 0
	}
	if heard && !lo.stagingRecalled {
		lo.ignoredTicks = 0
	}
	lo.used, r.refused, r.replenishDue = false, false, true

	switch {
	case !lo.outstanding(r):
		r.wantLargeSlots, lo.ignoredTicks = 0, 0
	case lo.idleTicks >= maxIdleTicks || pressed && lo.idleTicks > 0:
		r.wantLargeSlots = 0
		lo.recallDue = lo.recallDue || lo.ignoredTicks == 0
		lo.ignoredTicks++
	case pressed:
		// Busy links share what there is: the next staging will be smaller.
		r.wantLargeSlots = min(r.wantLargeSlots, floorSlots)
		lo.recallDue = lo.recallDue || !lo.stagingRecalled && lo.staging != nil && len(lo.staging.Bytes()) > minStaging
		if lo.stagingRecalled {
			lo.ignoredTicks++
		}
	}
	return pressed && lo.ignoredTicks > recallTicks
}

// lendStaging answers an announcement. Without memory it declines, and the bytes
// come eagerly.
func (l *Link) lendStaging() rendezvous.Target {
	t, err := hooks.ExposeRelaxed(l.qp, minStaging, 4*int(min(l.loans.waiting, maxStaging/4)))
	if err != nil {
		l.degraded(card.Staging, err)
		return rendezvous.Target{}
	}
	l.loans.staging = t
	l.bind(t, nil)
	return rendezvous.Target{Addr: t.Addr(), Key: t.Key(), Size: uint32(len(t.Bytes()))}
}

// NeedsTicks implements [link.Link].
func (l *Link) NeedsTicks() bool {
	return l.loans.outstanding(&l.receives) || l.sends.frames.needsTicks() || l.conn.Stream.Out.HoldsPinned() ||
		l.transfers.bounce.needsTicks() || l.registrar.needsTicks()
}

// SlowTick implements [link.Link]. It gives back the pinned memory that is not in use.
func (l *Link) SlowTick() {
	out, lo := &l.conn.Stream.Out, &l.loans
	pressed, keysPressed := hooks.Pressure(l.qp.Host())
	arrivals := l.counts.FramesArrived + l.counts.Transfers
	heard, stuck := arrivals != lo.arrivalsAtTick, out.Acked() == lo.ackedAtTick
	lo.arrivalsAtTick, lo.ackedAtTick = arrivals, out.Acked()

	l.controlPending = true
	l.sends.frames.review(pressed, l.sends.signalled())
	l.transfers.bounce.review(pressed)
	l.registrar.review(keysPressed)
	if pressed && stuck && out.HoldsPinned() {
		out.MoveToHeap()
	}
	kept := lo.review(&l.receives, pressed, heard)
	if kept && !l.conn.Strict {
		l.fail(ErrLoanKept)
	}
}

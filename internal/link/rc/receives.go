package rc

import (
	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/rdma"
)

// maxSlots is the most receives that a link posts, if its queue is that deep.
const maxSlots = 32

// A slot is memory for one incoming frame: part of the floor, or a large loan.
type slot struct {
	mem  []byte
	recv rdma.Recv
	loan *rdma.Buffer // It is nil for a slot in the floor.
}

func newSlot(b *rdma.Buffer, from, size int) *slot {
	return &slot{mem: b.Bytes()[from:][:size], recv: rdma.Recv{Addr: b.Addr() + uint64(from), Len: uint32(size), LKey: b.LKey()}}
}

// receives keeps a link's slots posted, and turns each one into a credit.
type receives struct {
	qp      *rdma.QueuePair
	credits *eager.Credits
	depth   int

	// Receives complete in the order that they were posted.
	posted     [maxSlots]*slot
	head, tail uint8

	idleFloor, idleLarge []*slot
	batch                []rdma.Recv

	largeSlots     int  // This many are held, posted or not.
	wantLargeSlots int  // This many should be posted.
	refused        bool // The pool has refused one since the last slow tick.
	replenishDue   bool
}

func (r *receives) init(qp *rdma.QueuePair, floor *rdma.Buffer, credits *eager.Credits) {
	r.qp, r.credits, r.depth = qp, credits, min(qp.Caps().RecvDepth, maxSlots)
	for i := range floorSlots {
		r.idleFloor = append(r.idleFloor, newSlot(floor, i*frameSize, frameSize))
	}
}

// postFloor queues the receives that both sides start with.
func (r *receives) postFloor() {
	for range floorSlots {
		r.post(takeLast(&r.idleFloor))
	}
}

// post queues a receive. It goes to the device with the next frame, which is the
// first that the peer hears of it.
func (r *receives) post(sl *slot) {
	r.posted[r.tail%maxSlots] = sl
	r.tail++
	r.batch = append(r.batch, sl.recv)
}

func (r *receives) takeBatch() []rdma.Recv {
	batch := r.batch
	r.batch = r.batch[:0]
	return batch
}

// filled returns the slot of the receive that has just completed.
func (r *receives) filled() *slot {
	sl := r.posted[r.head%maxSlots]
	r.head++
	return sl
}

// recycle takes back a slot from filled, once its frame has been dealt with.
func (r *receives) recycle(sl *slot) {
	// A link that has only its floor posts the same slot again.
	if r.wantLargeSlots == 0 && !r.replenishDue && sl.loan == nil && r.credits.Wants(floorSlots) {
		r.post(sl)
		r.credits.Posted(frameSize)
		return
	}
	r.setIdle(sl)
	r.replenishDue = true
}

func (r *receives) setIdle(sl *slot) {
	if sl.loan != nil {
		r.idleLarge = append(r.idleLarge, sl)
	} else {
		r.idleFloor = append(r.idleFloor, sl)
	}
}

// replenish queues receives in place of those that have been used.
func (r *receives) replenish() {
	for r.credits.Wants(max(r.wantLargeSlots, floorSlots)) {
		if r.wantLargeSlots > 0 && len(r.idleLarge) == 0 && !r.refused {
			r.borrow()
		}
		var next *slot
		switch {
		case len(r.idleLarge) > 0 && (r.wantLargeSlots > 0 || len(r.idleFloor) == 0):
			next = takeLast(&r.idleLarge)
		case len(r.idleFloor) > 0 && r.credits.Wants(floorSlots):
			next = takeLast(&r.idleFloor)
		default:
			return // A Read has yet to empty the slot.
		}
		r.post(next)
		r.credits.Posted(len(next.mem))
	}
	// One more than is wanted is for the frame that a Read is working through.
	r.returnLargeSlots(r.wantLargeSlots + min(r.wantLargeSlots, 1))
	r.replenishDue = false
}

// grow answers a peer that had more to send than fitted in a slot.
func (r *receives) grow(wasLarge bool) {
	r.replenishDue = true
	switch {
	case r.refused:
	case r.wantLargeSlots < floorSlots:
		r.wantLargeSlots = floorSlots
	case r.wantLargeSlots < r.depth && wasLarge && !r.pressed():
		r.wantLargeSlots = min(2*r.wantLargeSlots, r.depth)
	}
}

func (r *receives) pressed() bool {
	loans, _ := hooks.Pressure(r.qp.Host())
	return loans
}

// borrow adds a large slot, or else settles for those that there are.
func (r *receives) borrow() {
	b, err := r.qp.Borrow(rdma.Slot)
	if err != nil {
		r.wantLargeSlots, r.refused = min(r.wantLargeSlots, r.largeSlots), true
		return
	}
	r.largeSlots++
	sl := newSlot(b, 0, rdma.SlotSize)
	sl.loan = b
	r.idleLarge = append(r.idleLarge, sl)
}

// returnLargeSlots gives idle ones back until no more than keep are held.
func (r *receives) returnLargeSlots(keep int) {
	for r.largeSlots > keep && len(r.idleLarge) > 0 {
		takeLast(&r.idleLarge).loan.Release()
		r.largeSlots--
	}
}

func (r *receives) release() {
	for r.head != r.tail {
		r.setIdle(r.filled())
	}
	r.returnLargeSlots(0)
}

func takeLast[T slot | chunk](list *[]*T) *T {
	last := len(*list) - 1
	taken := (*list)[last]
	*list = (*list)[:last]
	return taken
}

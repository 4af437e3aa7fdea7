package engine

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

const (
	// Staging holds a few transfers of the size announced, so that they overlap.
	minStaging = rdma.ChunkSize
	maxStaging = 1 << 20

	// In slow ticks: how long loans may lie idle while nobody is short of memory,
	// and how long a peer may ignore a recall while somebody is.
	idleTicks   = 4
	recallTicks = 20
)

// loans is the memory that a link lends its peer while it is busy: more and
// larger slots, and staging for rendezvous.
type loans struct {
	aim     int  // large slots to keep posted
	refused bool // by the pool, since the last slow tick
	restock bool // replenish may have something to do

	target    *rdma.Target
	announced uint64 // the bytes waiting, said the peer

	keys    buffer.Keys // to the application's buffers
	keeping bool        // some have been kept for the next message

	used      bool // since the last slow tick
	idle      int  // slow ticks
	recallDue bool
	recalled  bool // the target
	ignored   int  // slow ticks since a recall that had no effect
}

// replenish queues receives for those that have been used.
func (l *Link) replenish() {
	for l.credits.Wants(max(l.aim, floorSlots)) {
		if l.aim > 0 && len(l.slots.spare) == 0 && !l.refused && !l.slots.borrow(l.qp) {
			l.aim, l.refused = min(l.aim, l.slots.lent), true
		}
		var next *slot
		switch needed := l.credits.Wants(floorSlots); {
		case len(l.slots.spare) > 0 && (l.aim > 0 || len(l.slots.floor) == 0):
			next = l.slots.takeSpare()
		case len(l.slots.floor) > 0 && needed:
			next = l.slots.takeFloor()
		default:
			return // A Read has yet to empty the slot.
		}
		l.slots.post(next)
		l.credits.Posted(len(next.mem))
	}
	// One more than the aim is for the frame that a Read is working through.
	l.slots.repay(l.aim + min(l.aim, 1))
	l.restock = false
}

// recycle takes back the slot of a frame that has been absorbed.
func (l *Link) recycle(sl *slot) {
	if l.aim == 0 && !l.restock && sl.loan == nil && l.credits.Wants(floorSlots) {
		l.slots.post(sl)
		l.credits.Posted(frameSize)
		return
	}
	l.slots.emptied(sl)
	l.restock = true
}

// lendMore answers a peer that had more to send than fitted in a slot.
func (l *Link) lendMore(in *slot) {
	l.used, l.restock = true, true
	switch {
	case l.refused:
	case l.aim < floorSlots:
		l.aim = floorSlots
	case l.aim < l.slots.depth && in.loan != nil && !l.qp.Host().Pressed():
		l.aim = min(2*l.aim, l.slots.depth)
	}
}

// stage answers an announcement, with no target if there is no memory for one.
func (l *Link) stage() (rendezvous.Target, error) {
	t, err := l.qp.Expose(minStaging, 4*int(min(l.announced, maxStaging/4)))
	if err != nil {
		return rendezvous.Target{}, nil //nolint:nilerr // The bytes will come eagerly.
	}
	l.target = t
	if err := l.bind(t, nil); err != nil {
		return rendezvous.Target{}, err
	}
	return rendezvous.Target{Addr: t.Addr(), Key: t.Key(), Size: uint32(len(t.Bytes()))}, nil
}

// bind opens t to the peer. If g is not nil, it stays in use until that is done.
func (l *Link) bind(t *rdma.Target, g *buffer.Key) error {
	if !t.NeedsBind() {
		return nil
	}
	// The bind must follow what has been queued, and takes a place of its own.
	if err := l.post(); err != nil {
		return err
	}
	if g != nil {
		g.Use()
		l.sends.holdsPool = true
	}
	return l.qp.Bind(l.sends.track(request{grant: g}), t)
}

func (l *Link) closeTarget() {
	if l.target != nil {
		l.target.Close()
		l.target, l.recalled = nil, false
	}
}

func (l *Link) lending() bool {
	return l.slots.lent > 0 || l.target != nil || l.refused || l.keeping && l.keys.Reusable()
}

// reviewLoans is called every slow tick. It reports whether the peer is keeping
// memory that others need.
func (l *Link) reviewLoans(pressed, heard bool) (kept bool) {
	if l.idle++; l.used {
		l.idle = 0
	}
	if heard && !l.recalled {
		l.ignored = 0
	}
	l.used, l.refused = false, false
	l.restock, l.chores = true, true
	if l.keeping && pressed {
		l.keys.Age(1)
	} else if l.keeping {
		l.keys.Age(idleTicks)
	}

	switch {
	case !l.lending():
		l.aim, l.ignored = 0, 0
	case l.idle >= idleTicks || pressed && l.idle > 0:
		l.aim = 0
		l.recallDue = l.recallDue || l.ignored == 0
		l.ignored++
	case pressed:
		// Busy links share what there is: the next target will be smaller.
		l.aim = min(l.aim, floorSlots)
		l.recallDue = l.recallDue || !l.recalled && l.target != nil && len(l.target.Bytes()) > minStaging
		if l.recalled {
			l.ignored++
		}
	}
	return pressed && l.ignored > recallTicks
}

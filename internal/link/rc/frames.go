package rc

import (
	"time"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/rdma"
)

// A heldFrame is pinned memory that a posted SEND reads.
type heldFrame struct {
	request uint64
	offset  uint64       // So much of the stream had been sent before it.
	loan    *rdma.Buffer // It is nil for a frame in the floor.
}

// frames is the pinned memory of the frames that do not go inline, and of the WRITEs before them.
//
// A completion is a wake-up, so most frames ask for none. Once the peer has acknowledged a
// later byte, it has the frame, and would ignore a repeat of it. The memory may then hold this
// link's next frame. Only a completion lets it go back to the pool, where it could be unpinned
// or given another connection's bytes while the device may still read it.
type frames struct {
	qp     *rdma.QueuePair
	floor  *rdma.Buffer
	window *eager.Window

	small, large fifo.Queue[heldFrame]
	smallTaken   uint8 // This counts the floor's frames, modulo 256.
	chunks       chunks

	refused   bool // The pool has refused a large frame since one last came back.
	idleTicks int
	returnDue bool // The loans are wanted back, so a signalled frame is due.
}

// arrived reports whether the peer is known to have the oldest of the frames held.
func (f *frames) arrived(held *fifo.Queue[heldFrame]) bool {
	return held.Len() > 0 && held.Front().offset < f.window.Acked()
}

func (f *frames) smallFree() bool { return f.small.Len() < floorSlots || f.arrived(&f.small) }

// takeSmall points send at a frame of the floor, one of which must be free.
func (f *frames) takeSmall(send *rdma.Send) []byte {
	for f.arrived(&f.small) {
		f.small.Drop()
	}
	f.small.Push(heldFrame{request: send.ID, offset: f.window.Sent()})
	at := (floorSlots + int(f.smallTaken%floorSlots)) * frameSize
	f.smallTaken++
	send.Addr, send.LKey = f.floor.Addr()+uint64(at), f.floor.LKey()
	return f.floor.Bytes()[at:][:frameSize]
}

// smallRunShort reports whether half the floor's frames lie after the given request. A
// completion for each half keeps the other in use meanwhile.
func (f *frames) smallRunShort(signalled uint64) bool {
	n := f.small.Len()
	return n >= floorSlots/2 && f.small.At(n-floorSlots/2).request > signalled
}

// takeLarge points send at a large frame. It returns nil if there is none to be had.
func (f *frames) takeLarge(send *rdma.Send) []byte {
	var loan *rdma.Buffer
	switch {
	case f.arrived(&f.large):
		loan = f.large.Pop().loan
	case f.refused || f.large.Len() == maxSlots:
		// More than the peer has slots would only be those whose acknowledgements are
		// late, and borrowing for such a peak could mean a registration at any time.
		return nil
	default:
		if loan, _ = f.qp.Borrow(rdma.Slot); loan == nil {
			f.refused = true
			return nil
		}
	}
	f.large.Push(heldFrame{request: send.ID, offset: f.window.Sent(), loan: loan})
	f.idleTicks = 0
	send.Addr, send.LKey = loan.Addr(), loan.LKey()
	return loan.Bytes()
}

// largeComing reports whether the completion of the given request frees a large frame.
func (f *frames) largeComing(signalled uint64) bool {
	return f.large.Len() > 0 && f.large.Front().request <= signalled
}

// holdsLoans reports whether requests keep any large frame or chunk from the pool.
func (f *frames) holdsLoans() bool { return f.large.Len() > 0 || f.chunks.withRequest.Front() != nil }

// loansStaying reports whether any of those lies after the given request.
func (f *frames) loansStaying(signalled uint64) bool {
	last := f.chunks.withRequest.Back()
	return f.large.Len() > 0 && f.large.Back().request > signalled || last != nil && last.Value.request > signalled
}

// retire frees the frames of the requests up to the given number, which have completed.
func (f *frames) retire(through uint64) {
	for f.small.Len() > 0 && f.small.Front().request <= through {
		f.small.Drop()
	}
	for f.largeComing(through) {
		loan := f.large.Pop().loan
		hooks.Used(loan, f.idleFor())
		loan.Release()
		f.refused = false
	}
}

// idleFor returns how long ago a loan was last filled.
func (f *frames) idleFor() time.Duration { return time.Duration(f.idleTicks) * link.SlowTickEvery }

func (f *frames) needsTicks() bool { return f.holdsLoans() || f.refused }

// review is called every slow tick.
func (f *frames) review(pressed bool, signalled uint64) {
	f.refused = false
	f.idleTicks++
	f.returnDue = f.loansStaying(signalled) && (pressed || f.idleTicks > maxIdleTicks)
}

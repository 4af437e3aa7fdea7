package rc

import (
	"fmt"
	"math"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

// arrivals are the completions between their polling and their processing.
type arrivals struct {
	// The poller fills these without the lock, while there is no backlog.
	completions [16]rdma.Completion
	polled      int
	pollErr     error

	// The completions from next up to count are the backlog.
	next, count int

	// Before them comes the payload that a Read had no room for. That Read is likely
	// to come back for more.
	left      []byte
	leftSlot  *slot
	inStaging bool // The payload in hand lies in staging, and not in its slot.
}

// Poll implements [progress.Source].
func (l *Link) Poll() bool {
	a := &l.arrivals
	a.polled, a.pollErr = l.qp.Poll(a.completions[:])
	return a.polled > 0 || a.pollErr != nil
}

// Wait implements [progress.Source].
func (l *Link) Wait() {
	a := &l.arrivals
	a.polled, a.pollErr = l.qp.Wait(a.completions[:])
}

// Interrupt implements [progress.Source].
func (l *Link) Interrupt() { l.qp.Interrupt() }

// Resume implements [progress.Source].
func (l *Link) Resume() { l.qp.Resume() }

// Backlog implements [link.Polled].
func (l *Link) Backlog() bool { return l.arrivals.next < l.arrivals.count || len(l.arrivals.left) > 0 }

// Process implements [link.Polled].
func (l *Link) Process(readWaiting bool) {
	a := &l.arrivals
	if !l.Backlog() {
		a.next, a.count, a.polled = 0, a.polled, 0
		if a.pollErr != nil {
			l.fail(a.pollErr)
		}
	} else if len(a.left) > 0 {
		left := l.conn.Stream.Deliver(a.left, readWaiting)
		l.keepOrRecycle(a.leftSlot, left)
		if len(left) > 0 {
			return
		}
	}
	for a.next < a.count {
		c := &a.completions[a.next]
		a.next++
		switch {
		case c.Status != 0:
			l.fail(l.qp.Explain(*c))
		case c.ID != 0: // Only requests on the send queue have a number.
			through := l.finishTransfers(c.ID)
			chunkFreed := l.sends.retire(through)
			if chunkFreed {
				l.conn.Due.Mark(due.WakeWriter) // It may be waiting to borrow that chunk.
			}
		case !l.conn.Stream.End.Violated():
			sl := l.receives.filled()
			payload, err := l.frameArrived(sl, int(c.Len))
			if err != nil {
				l.conn.Stream.ProtocolError(err)
			} else if len(payload) > 0 {
				payload = l.conn.Stream.Deliver(payload, readWaiting)
			}
			if len(payload) == 0 && !a.inStaging {
				l.receives.recycle(sl)
				continue
			}
			l.keepOrRecycle(sl, payload)
			if len(payload) > 0 {
				return
			}
		}
	}
}

// keepOrRecycle frees the memory that a frame's payload came in. If some is left, it keeps
// that for the next Read instead.
func (l *Link) keepOrRecycle(sl *slot, left []byte) {
	a := &l.arrivals
	a.left = left
	if len(left) > 0 {
		a.leftSlot, l.receives.replenishDue = sl, true
		return
	}
	l.receives.recycle(sl)
	if a.inStaging {
		a.inStaging, l.controlPending = false, true
		l.loans.receiver.Vacate()
	}
}

// frameArrived takes in the frame in sl, and returns the payload to deliver. An
// error means that the peer broke the rules.
func (l *Link) frameArrived(sl *slot, size int) (payload []byte, err error) {
	s := l.conn.Stream
	var h wire.Header
	payload, err = h.Parse(sl.mem[:size])
	if err != nil {
		return nil, err
	}
	stamp := eager.Stamp{Credits: h.Credits, Grants: h.Flags.Has(wire.Grants), Size: h.SlotSize}
	if err := l.credits.Arrived(h.Op == wire.OpGrant, stamp); err != nil {
		return nil, err
	}
	if h.Offset != uint32(s.Received()) {
		return nil, fmt.Errorf("a frame for offset %d when %d bytes had arrived", h.Offset, s.Received())
	}
	placed := 0
	if h.Op != wire.OpData {
		payload, placed, err = l.controlArrived(&h, payload)
		if err != nil {
			return nil, err
		}
	}
	n := len(payload) + placed
	if err := s.Arrived(n, h.Flags, wire.Widen(h.Ack, s.Window().Acked()), wire.Widen(h.Limit, s.Window().Limit())); err != nil {
		return nil, err
	}

	l.counts.FramesArrived++
	if h.Flags.Has(wire.MoreWaiting) {
		l.loans.used = true
		l.receives.grow(sl.loan != nil)
	} else if n > frameSize-wire.HeaderSize {
		l.loans.used = true
	}
	return payload, nil
}

// controlArrived takes in a frame other than OpData. It returns the bytes that the
// WRITE before it added to the stream: those in staging, or the number in their place.
func (l *Link) controlArrived(h *wire.Header, body []byte) (staged []byte, placed int, err error) {
	switch h.Op {
	case wire.OpUpdate:
		l.credits.Paused()
	case wire.OpAnnounce:
		l.controlPending = true
		err = l.loans.announced(wire.Count(body))
	case wire.OpTarget:
		addr, key, size := wire.Target(body)
		err = l.sender.Answered(rendezvous.Target{Addr: addr, Key: key, Size: size})
		l.conn.Due.Mark(due.WakeWriter) // If that declines, it need not wait for a pinned chunk.
	case wire.OpWritten:
		staged, err = l.loans.written(wire.Count(body), h.Flags.Has(wire.MoreWaiting))
		l.arrivals.inStaging = err == nil
	case wire.OpPlaced:
		placed = int(min(wire.Count(body), math.MaxInt32)) // No item is that long.
		err = l.conn.Stream.DeliverPlaced(placed)
	case wire.OpVacated:
		err = l.sender.Vacated(wire.Count(body))
	case wire.OpRecall:
		l.credits.Recalled()
		l.sender.Recalled()
		l.controlPending = true
	case wire.OpReturn:
		err = l.loans.returned()
	case wire.OpNote:
		err = l.noteArrived(body)
	}
	return staged, placed, err
}

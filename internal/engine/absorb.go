package engine

import (
	"fmt"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rendezvous"
)

// absorb works through the completions that have been polled. If it fills a
// waiting Read it stops there, since the next Read can then copy straight from
// pinned memory. Otherwise payload moves to the heap.
func (e *Engine) absorb(l *Link) {
	forReader := len(e.in.dst) > 0
	if len(l.rest) > 0 && !e.unload(l, l.restIn, e.deliver(l.rest), forReader) {
		return
	}
	for l.next < l.count {
		c := &l.polled[l.next]
		l.next++
		switch {
		case c.Status != 0:
			e.stopLink(l.qp.Explain(*c))
		case c.ID != 0 && e.m != nil:
			l.sends.retire(e.deviceDone(l, c.ID))
		case c.ID != 0:
			l.sends.retire(c.ID)
		case !e.distrusted:
			sl := l.slots.filled()
			if rest := e.arrived(l, sl, int(c.Len)); len(rest) == 0 && !l.staged {
				l.recycle(sl)
			} else if !e.unload(l, sl, rest, forReader) {
				return
			}
		}
	}
}

// unload disposes of the payload that no Read had room for, and of its slot. It
// reports false if it leaves both for the next Read instead.
func (e *Engine) unload(l *Link, sl *slot, rest []byte, forReader bool) bool {
	if len(rest) > 0 && forReader {
		l.rest, l.restIn, l.restock = rest, sl, true
		return false
	}
	e.in.spill(rest)
	l.rest = nil
	l.recycle(sl)
	if take(&l.staged) {
		l.receiver.Vacate()
		l.chores = true
	}
	return true
}

// arrived takes in the frame in sl, and returns the payload that no Read took.
func (e *Engine) arrived(l *Link, sl *slot, size int) (rest []byte) {
	var h wire.Header
	payload, err := h.Parse(sl.mem[:size])
	if err != nil {
		return e.refuse(err)
	}
	stamp := eager.Stamp{Credits: h.Credits, Grants: h.Flags.Has(wire.Grants), Size: h.SlotSize}
	if err := l.credits.Arrived(h.Op == wire.OpGrant, stamp); err != nil {
		return e.refuse(err)
	}
	if h.Offset != uint32(e.win.Received()) {
		return e.refuse(fmt.Errorf("a frame for offset %d when %d bytes had arrived", h.Offset, e.win.Received()))
	}
	n := len(payload)
	if h.Op != wire.OpData {
		if payload, n, err = e.control(l, h.Op, payload); err != nil {
			return e.refuse(err)
		}
	}
	if err := e.reported(n, h.Flags, wire.Widen(h.Ack, e.win.Acked()), wire.Widen(h.Limit, e.win.Limit())); err != nil {
		return e.refuse(err)
	}

	l.framesArrived++
	if h.Flags.Has(wire.Backlog) {
		l.lendMore(sl)
	} else if n > frameSize-wire.HeaderSize {
		l.used = true
	}
	if e.m == nil && !e.closed && n <= len(e.in.dst) { // The usual case of deliver.
		e.win.Read(n)
		e.in.hand(payload)
		return nil
	}
	e.win.Read(n - len(payload))
	return e.deliver(payload)
}

func (e *Engine) refuse(frame error) []byte {
	e.distrust(frame)
	return nil
}

// control takes in a frame other than OpData. It returns how many bytes that adds
// to the stream, and those of them that are not in their place yet.
func (e *Engine) control(l *Link, op wire.Op, body []byte) (payload []byte, n int, err error) {
	switch op {
	case wire.OpAnnounce:
		l.announced, l.used, l.chores = wire.Count(body), true, true
		err = l.receiver.Announced()
	case wire.OpTarget:
		addr, key, size := wire.Target(body)
		err = l.sender.Answered(rendezvous.Target{Addr: addr, Key: key, Size: size})
	case wire.OpWritten:
		var at int
		if at, err = l.receiver.Written(wire.Count(body)); err == nil {
			payload = l.target.Bytes()[at:][:wire.Count(body)]
			n, l.used, l.staged = len(payload), true, true
		}
	case wire.OpPlaced:
		n, err = e.placedArrived(wire.Count(body))
	case wire.OpVacated:
		err = l.sender.Vacated(wire.Count(body))
	case wire.OpRecall:
		l.credits.Recalled()
		l.sender.Recalled()
		l.chores = true
	case wire.OpReturn:
		if err = l.receiver.Returned(); err == nil {
			l.closeTarget()
		}
	}
	return payload, n, err
}

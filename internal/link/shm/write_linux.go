package shm

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
)

// quietTicks is how many slow ticks a link's first large ring outlasts the need for it. Each
// later one stays twice as long. A peer can keep those that are given up, at this side's
// expense, and so gets at most 30 in ten years.
const quietTicks = 2

// A writer is the sending half of a link.
type writer struct {
	cursor

	// reusable is the peer's count of consumed bytes as it was last loaded, or where the
	// current ring was entered if that is later.
	reusable uint64

	refused      bool // No large ring could be had since the last slow tick.
	quiet        int  // This many slow ticks in a row have seen little traffic.
	passedAtTick uint64
	givenUp      uint8 // This counts the large rings that have gone.
}

// room returns how many bytes frames may take. One line is kept for the next frame's head,
// so a frame that leads to another ring always fits.
func (w *writer) room() int { return len(w.ring) - int(w.passed-w.reusable) - line }

// fits reports whether a frame can go where the cursor is.
func (w *writer) fits(payload int) bool { return frameSize(payload) <= min(w.room(), w.toEnd()) }

// publish lets the peer see a frame. The cursor has passed it already.
func (w *writer) publish(frame *header, h head) {
	// An earlier lap's payload may look like the next frame. Clearing that place every
	// time would take its cache line from the reader.
	if w.head().number() == w.number {
		atomic.StoreUint64(&w.header().head, uint64(^w.number))
	}
	atomic.StoreUint64(&frame.head, uint64(h))
}

// Commit implements [stream.Sink].
func (l *Link) Commit(payload int) {
	w := &l.out
	flags, ack, limit := l.conn.Stream.Report()
	frame, h := w.header(), newHead(w.number, data, payload, flags)
	frame.report = uint64(uint32(ack)) | limit<<32
	w.advance(frameSize(payload))
	w.publish(frame, h)
	l.wakePeer()
	if payload > 0 {
		l.conn.Counters.SharedMemory.Add(payload)
	}
}

// SendAtOnce implements [link.Polled].
func (l *Link) SendAtOnce(p []byte) bool {
	out := &l.conn.Stream.Out
	if len(p) == 0 || !out.CanSendAtOnce(len(p)) || !l.out.fits(len(p)) {
		return false
	}
	copy(l.out.payload(len(p)), p)
	out.Sunk(len(p))
	l.Commit(len(p))
	return true
}

// Reserve implements [stream.Sink].
func (l *Link) Reserve(n int) []byte {
	n, ok := l.reserve(n)
	if !ok {
		return nil
	}
	return l.out.payload(n)
}

// Transmit implements [link.Link].
func (l *Link) Transmit() {
	for s := l.conn.Stream; s.Sendable() > 0 || s.ReportDue(); {
		n, ok := l.reserve(s.Sendable())
		if !ok {
			return
		}
		if n > 0 {
			s.Out.Send(l.out.payload(n))
			l.conn.Due.Mark(due.WakeWriter | due.WakeAckWaiters) // A Send or a Close may be waiting for this.
		}
		l.Commit(n)
	}
}

// reserve finds room at the cursor for a frame with some of the payload that is waiting, and
// returns how much. If there is none, the poller will learn when there is.
func (l *Link) reserve(waiting int) (payload int, ok bool) {
	w := &l.out
	payload = min(waiting, maxPayload)
	for !l.stopped && !l.conn.Stream.End.Violated() {
		if w.fits(payload) {
			return payload, true
		}
		l.loadConsumed()
		least, room := frameSize(min(payload, wholePayload)), w.room()
		roomHere, roomAtStart := min(room, w.toEnd()), room-w.toEnd()
		switch {
		case payload > 0 && frameSize(payload) > room && l.tryToGrow():
			continue
		case least <= roomHere:
			return min(payload, roomHere-headerSize), true
		case least <= roomAtStart:
			frame, h := w.header(), newHead(w.number, wrap, 0, 0)
			w.advance(w.toEnd())
			w.publish(frame, h)
		case l.awaitRoom():
			return 0, false
		}
	}
	return 0, false
}

func (l *Link) loadConsumed() {
	consumed := l.peers.consumed.Load()
	if consumed > l.out.passed {
		l.conn.Stream.ProtocolError(fmt.Errorf("word that it has read %d bytes of rings that have had %d", consumed, l.out.passed))
		return
	}
	l.out.reusable = max(l.out.reusable, consumed)
}

// awaitRoom asks to be woken when half the ring is free, or reports false if it is by now.
func (l *Link) awaitRoom() bool {
	awaits := l.out.passed - uint64(len(l.out.ring)/2)
	if l.own.awaits.Swap(awaits) != awaits {
		l.conn.Counters.CreditStalls++
	}
	if l.peers.consumed.Load() < awaits {
		return true
	}
	l.out.reusable = awaits // A second load need not say the same.
	return false
}

// roomHasCome needs no lock.
func (l *Link) roomHasCome() bool {
	awaits := l.own.awaits.Load()
	return awaits != 0 && l.peers.consumed.Load() >= awaits
}

// tryToGrow moves to a large ring, and reports whether it did.
func (l *Link) tryToGrow() bool {
	w := &l.out
	if w.large.bytes != nil || w.refused {
		return false
	}
	l.conn.Due.Mark(due.Tick)
	large, fd, err := makeSegment(largeSegments)
	if err == nil {
		err = l.socket.pass([]byte{0}, fd)
		closeFile(fd)
	}
	if err != nil {
		large.free()
		w.refused = true
		if l.conn.Degraded != nil && !errors.Is(err, errPeerGone) {
			l.conn.Degraded(card.LargeRings, err)
		}
		return false
	}
	w.large, w.quiet, w.passedAtTick = large, 0, w.passed
	l.moveTo(large.bytes, grow)
	return true
}

// moveTo publishes a frame of kind k, which leads to the start of an empty ring.
func (l *Link) moveTo(ring []byte, k kind) {
	w := &l.out
	frame, h := w.header(), newHead(w.number, k, 0, 0)
	w.enter(ring)
	w.reusable = w.passed
	w.publish(frame, h)
	l.wakePeer()
}

// NeedsTicks implements [link.Link].
func (l *Link) NeedsTicks() bool { return l.out.large.bytes != nil || l.out.refused }

// SlowTick implements [link.Link]. It gives up a large ring that has had little use. A peer
// that has acknowledged everything has left the small ring, so all of that is free.
func (l *Link) SlowTick() {
	w := &l.out
	w.quiet++
	if w.passed-w.passedAtTick > firstSize {
		w.quiet = 0
	}
	w.refused, w.passedAtTick = false, w.passed
	if w.large.bytes != nil && !l.stopped && w.quiet >= quietTicks<<w.givenUp && l.conn.Stream.Out.Unacked() == 0 {
		l.moveTo(w.small(), shrink)
		w.large.free()
		w.givenUp++
	}
}

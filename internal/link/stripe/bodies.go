package stripe

import (
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/stream"
)

// bodies are the placed bytes of the stream that have been written ahead of the frames that
// tell of them. The peer keeps a place open until those have arrived, or all rails have stopped.
type bodies struct {
	pieces fifo.Queue[*transfer] // These are in the order of the stream.
	next   uint64                // No placed byte before this offset has yet to be written.

	waiting bool // The next piece is waiting for room.
	turn    bool // A chain was started last, so a piece goes before the next. Neither starves the other.

	run [1]buffer.Run
}

func (b *bodies) release() {
	for b.pieces.Len() > 0 {
		b.pieces.Pop().dropChain()
	}
}

// placeNext starts the next piece of a body, and reports whether there was one that could go.
func (l *Link) placeNext() bool {
	b, ts := &l.bodies, &l.transfers
	b.waiting = false
	if !slices.ContainsFunc(l.further, func(r *rail) bool { return r.state == ready }) || l.conn.Stream.End.PeerClosed() {
		return false
	}
	chunk, from, at := l.conn.Stream.Out.NextPlaced(b.next)
	b.next = at
	if chunk == nil {
		return false
	}
	if b.pieces.Len() >= maxUnreported {
		b.waiting = true
		return false
	}
	part, place := chunk.Place()
	le, _ := l.Lease(part, MinSize, false)
	if le == nil {
		return false // The first rail will wait for the registration, or copy the bytes.
	}
	defer le.Release()

	b.run[0] = buffer.Run{Local: from, Size: len(chunk.Data) - from, Remote: place.Plus(from)}
	c, t := buffer.Chain{Local: chunk.Data, Lease: le, Runs: b.run[:], Body: true}, takeSpare(&ts.spare)
	t.alone = b.pieces.Len() == 0 || (*b.pieces.Back()).end <= l.conn.Stream.Out.Sent()
	var n int
	if len(chunk.Data) >= MinSize {
		n = l.spread(&c, t)
		l.countTraffic(chunk.Data, n)
	} else {
		n = l.startOnFirst(&c, maxPiece, t)
	}
	if n == 0 {
		ts.recycle(t)
		b.waiting = true
		return false
	}
	t.start, t.end = at, at+uint64(n)
	b.pieces.Push(t)
	b.next, b.turn = t.end, false
	l.conn.Due.Mark(due.Tick)
	return true
}

// bodyAwaitsFirst reports whether the stream may be held up by the first rail's transfers. No
// frame of its own then follows them, and only a missing frame shows that a path is dead.
func (l *Link) bodyAwaitsFirst() bool {
	return l.first.pending.Len() > 0 && (l.bodies.pieces.Len() > 0 || l.bodies.waiting)
}

// A placer is a Link as its first rail sees it.
type placer Link

// Landed implements [link.Placer].
func (p *placer) Landed(c *stream.Chunk, from int) (n int, ok bool) {
	l, b := (*Link)(p), &p.bodies
	sent := l.conn.Stream.Out.Sent()
	for b.pieces.Len() > 0 && (*b.pieces.Front()).end <= sent {
		l.transfers.recycle(b.pieces.Pop())
	}
	if b.pieces.Len() == 0 && !b.waiting {
		if len(c.Data) >= MinSize {
			l.countTraffic(c.Data, len(c.Data)-from)
		}
		return 0, false
	}
	landed := sent
	for i := range b.pieces.Len() {
		t := *b.pieces.At(i)
		if t.start > landed || t.shares > 0 {
			break
		}
		landed = t.end
	}
	return int(landed - sent), true
}

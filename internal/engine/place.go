package engine

import (
	"context"
	"fmt"
	"time"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

// A body that goes from one registered buffer into another is still part of the
// stream. The receiver names a place for it, the sender WRITEs there, and a frame
// says how many of the stream's bytes that was. After a failover the rest comes
// as payload, and is copied to the same place.

const (
	// maxPlaced is below the longest message of any device, and short enough for
	// acknowledgements to show progress.
	maxPlaced = 1 << 20

	// offerFor is how long a message that would fit in the window waits to be
	// given a place. Then it is copied, so that Send blocks no more than on TCP.
	offerFor = 100 * time.Millisecond

	// maxOwnPlace is the most that a peer's word alone makes the library pin.
	maxOwnPlace = 4 << 20
)

// A place is where a chunk goes in the peer's memory.
type place struct {
	pin  *rdma.Pin // of the chunk; nil if it has no place
	addr uint64
	key  uint32
}

func (p *place) forget() {
	if p.pin != nil {
		p.pin.Release()
		p.pin = nil
	}
}

func (s *sender) placeArrived(it *wire.Item) {
	if it.Args[0] == s.begins { // Otherwise the offer has been withdrawn.
		s.answer = *it
	}
}

// pin registers part with the live link's device, or returns nil.
func (e *Engine) pin(part buffer.Part) *rdma.Pin {
	l := e.liveLink()
	if l == nil {
		return nil
	}
	return pin(l.qp, part)
}

// keys returns the grants of the live link, or nil.
func (e *Engine) keys() *buffer.Keys {
	if l := e.liveLink(); l != nil {
		return &l.keys
	}
	return nil
}

// sendInPlace offers m's body for the peer to place. It reports false if m is to
// be sent like any other.
func (e *Engine) sendInPlace(ctx context.Context, m *Message) (sent bool, err error) {
	m.Part.Claim(e.keys())
	if m.Size <= e.cfg.EagerLimit {
		return false, nil
	}
	pin := e.pin(m.Part)
	if pin == nil {
		return false, nil
	}
	pin.Release() // The wait may be long, and must not hold the device.

	if err := e.begin(ctx, m, true); err != nil {
		return false, err
	}
	s := &e.m.sender
	if messageCost+len(m.Header)+m.Size <= s.room() {
		e.arm(&s.offerBy, time.Now().Add(offerFor))
		defer e.arm(&s.offerBy, time.Time{})
	}
	err = e.emitWhen(ctx, func() bool { return s.answer.Tag != 0 || s.offerBy.passed })
	switch {
	case err != nil || s.answer.Tag == 0:
		e.tell(wire.Item{Tag: wire.Abort}, nil)
		return false, err
	case s.answer.Mode == 0:
		return true, e.sendBody(ctx, cursor{first: m.Part.Bytes}, m.Size)
	}

	for from := 0; from < m.Size; from += wire.MaxItem {
		part := m.Part.Cut(from, from+min(m.Size-from, wire.MaxItem))
		e.emit(wire.Item{Tag: wire.Body, Payload: len(part.Bytes)}, false)
		c := takeChunk(&pinnedChunks, 0)
		c.lent, c.data = part.Retain(), part.Bytes
		if s.answer.Aux == e.epoch {
			c.place = place{pin: e.pin(part), addr: s.answer.Args[1] + uint64(from), key: uint32(s.answer.Args[2])}
		}
		if c.place.pin == nil {
			e.stats.Copied += int64(len(c.data))
		}
		e.out.add(c, e.win.Written())
		e.win.Write(len(c.data))
	}
	e.win.AskAck() // The application may be waiting for its buffer.
	return true, nil
}

// draftPlaced queues a WRITE from c to its place, and the frame that adds it to
// the stream.
func (e *Engine) draftPlaced(l *Link, c *chunk) draft {
	from := int(e.win.Sent() - c.start)
	n := min(len(c.data)-from, e.win.Unsent(), maxPlaced)
	addr, lkey := c.place.pin.Locate(c.data[from:])
	l.sends.write(c, addr, lkey, rendezvous.Target{Addr: c.place.addr + uint64(from), Key: c.place.key, Size: uint32(n)})
	e.win.Send(n)
	e.stats.Direct.add(n)
	return l.draftCount(wire.OpPlaced, uint64(n))
}

// answerOffer gives the oldest message a place in dst, or asks for it as payload.
func (e *Engine) answerOffer(ctx context.Context, dst buffer.Part) error {
	r := &e.m.receiver
	for dst.Valid() && e.liveLink() != nil && !e.link.sends.mayBind() {
		if err := e.mayReceive(ctx); err != nil {
			return err
		}
		e.awaitWith(ctx)
	}
	m := r.incoming.Front()
	if m.aborted {
		return nil
	}

	answer := wire.Item{Tag: wire.Place, Args: [wire.MaxArgs]uint64{r.begun}}
	if l := e.liveLink(); l != nil && dst.Valid() {
		var fresh bool
		if r.grant, fresh = l.keys.ForMessage(dst); r.grant != nil {
			l.keeping, l.used, m.placed = true, true, true
			if fresh {
				clear(dst.Bytes[:m.size]) // A peer that only claims to write must not pass off what was there.
				if err := l.bind(r.grant.Target.(*rdma.Target), r.grant); err != nil {
					e.stopLink(err)
				}
			}
			answer.Mode, answer.Aux = 1, e.epoch
			answer.Args[1], answer.Args[2] = r.grant.Target.Addr(), uint64(r.grant.Target.Key())
		}
	}
	m.offered = false
	e.tell(answer, nil)
	return nil
}

// placedArrived takes in word that n bytes of the stream are in their place.
func (e *Engine) placedArrived(n uint64) (int, error) {
	m := e.m
	if m == nil || m.item.Tag != wire.Body || n == 0 || n > uint64(m.left) || !m.incoming.Back().placed {
		return 0, fmt.Errorf("word of %d bytes in a place that was not given", n)
	}
	m.left -= int(n)
	m.incoming.Back().arrived += int(n)
	e.in.dst = e.in.dst[n:]
	return int(n), nil
}

package message

import (
	"errors"
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// The library finds places for this many bodies ahead of the application, and for this
	// many bytes.
	maxAhead      = 16
	maxAheadBytes = 8 << 20

	// aheadAfter is how many bodies in a row must have had no buffer of the application's.
	aheadAfter = 2
)

type placeState uint8

const (
	unanswered placeState = iota
	asked                 // A Place has asked for the body.
	refused               // A Place has declined it.
	filling               // A Settle has promised the body.
	filled
	cancelled // The sender has withdrawn the message.
)

// A place is where the body of a queued offer goes. Later messages may arrive before that,
// so it never passes through the inbox.
type place struct {
	number        uint64
	size, arrived int
	state         placeState

	room []byte      // This is the memory for the whole body. Without any, it is dropped.
	held buffer.Part // The room lies in this, unless it is the slice of the Receive under way.
	key  *buffer.Key // It is set while the peer may write to the room.

	own     bool // The library has supplied held.
	ahead   bool // It did so before a Receive had come to the message.
	charged int  // The body takes this much of the quota.
}

// places are the peer's queued offers.
type places struct {
	receiver *Receiver
	open     []*place // These have not been settled. The oldest is first.
	filling  *place
	spare    []*place

	hasAnswered bool // Only then may the peer's Close force bodies on this side.
	forced      int  // This counts the bytes that the peer has forced on this side.

	ahead, aheadBytes int  // These count the places that were found before their Receive.
	run               int  // This many bodies in a row have had no buffer of the application's.
	misjudged         bool // One that was placed ahead turned out to have one, and was copied.
}

// offered records the queued offer that the given Begin has made.
func (q *places) offered(number uint64, size int) (*place, error) {
	if !q.receiver.conn.QueuesOffers || size == 0 || len(q.open) == wire.MaxOffers {
		return nil, fmt.Errorf("a queued offer of %d bytes, with %d open", size, len(q.open))
	}
	p := takeSpare(&q.spare)
	*p = place{number: number, size: size}
	q.open = append(q.open, p)
	return p, nil
}

func (q *places) settleArrived(it *wire.Item) error {
	i := slices.IndexFunc(q.open, func(p *place) bool { return p.number == it.Args[0] })
	if i < 0 {
		return fmt.Errorf("the settling of offer %d, which is not open", it.Args[0])
	}
	p := q.open[i]
	if err := q.admit(p, it.Mode); err != nil {
		return err
	}
	q.open = slices.Delete(q.open, i, i+1)
	switch it.Mode {
	case wire.Withdrawn:
		p.release()
		q.end(p, cancelled)
	case wire.Dropped:
		q.end(p, filled)
	default:
		if p.state == unanswered && !q.receiver.closed {
			q.keep(p)
		}
		p.state, q.filling = filling, p
	}
	return nil
}

// admit checks that p may be settled in the given mode, and charges for a body that comes unasked.
func (q *places) admit(p *place, mode uint8) error {
	switch {
	case mode == wire.Withdrawn || mode == wire.Dropped && p.state == refused:
		return nil
	case q.filling != nil:
		return errors.New("an offer's body in the middle of another")
	case mode == wire.Asked && p.state == asked:
		return nil
	case mode == wire.Pushed:
		p.charged = p.size
		return q.receiver.charge(p.size)
	case mode == wire.Forced && q.hasAnswered && p.size <= wire.MaxForced-q.forced:
		q.forced += p.size
		return nil
	}
	return fmt.Errorf("a body of %d bytes in mode %d, which was not asked for", p.size, mode)
}

// keep gives p a buffer of the library's, with what has arrived. Without one the stream ends.
func (q *places) keep(p *place) {
	r := q.receiver
	held, err := r.conn.Pool.ForMessage(p.size, nil)
	if err != nil {
		p.room = nil
		r.lose(err)
		return
	}
	copy(held.Bytes, p.room[:p.arrived])
	p.held.Release()
	p.room, p.held, p.own = held.Bytes, held, true
}

func (q *places) bodyBegan(n int) error {
	if p := q.filling; p == nil || n > p.size-p.arrived {
		return fmt.Errorf("%d bytes of an offer's body that was not due", n)
	}
	return nil
}

func (q *places) bytesArrived(piece []byte) {
	if p := q.filling; p.room != nil {
		q.receiver.conn.Copied += int64(copy(p.room[p.arrived:], piece))
	}
	q.advance(len(piece))
}

// placedArrived is bytesArrived for n bytes that are in their place. It reports false if
// the peer has no key to that.
func (q *places) placedArrived(n int) bool {
	if q.filling.key == nil {
		return false
	}
	q.advance(n)
	return true
}

func (q *places) advance(n int) {
	p := q.filling
	p.arrived += n
	if p.arrived == p.size {
		q.filling = nil
		p.dropKey() // Memory that waits for the application need not stay pinned.
		q.end(p, filled)
	}
}

func (q *places) end(p *place, state placeState) {
	p.state = state
	q.receiver.conn.due.Mark(due.WakeReader)
}

// step is [Receiver.Step] for a queued offer.
func (q *places) step(p *place, dst *Destination) ReceiveStatus {
	if p.state == unanswered && !q.answer(p, dst) {
		return Incomplete
	}
	if dst.chosen() {
		q.run, q.misjudged = 0, q.misjudged || p.ahead
	}
	q.answerAhead()
	switch {
	case p.state == cancelled:
		return Withdrawn
	case p.state != filled:
		return Incomplete
	case &p.room[0] != &dst.Bytes[0]:
		q.receiver.conn.Copied += int64(copy(dst.Bytes, p.room))
	}
	if !dst.chosen() {
		q.run++
	}
	return Received
}

// answer asks for p's body, to go to dst. It reports false if that must wait.
func (q *places) answer(p *place, dst *Destination) bool {
	key, ok := q.receiver.askFor(p.number, dst)
	if !ok {
		return false
	}
	p.state, p.room, p.key, p.own = asked, dst.Bytes, key, dst.Own
	if dst.Part.Valid() {
		dst.Part.Retain()
	}
	p.held.Release()
	p.held = dst.Part
	q.hasAnswered = true
	return true
}

// answerAhead gives later offers buffers of the library's, while the application shows no
// wish to choose their places. Each body would otherwise wait for a round trip.
func (q *places) answerAhead() {
	c := q.receiver.conn
	if q.run < aheadAfter || q.misjudged {
		return
	}
	for _, p := range q.open {
		if p.state != unanswered {
			continue
		}
		if p.size > maxOwnPlace || q.ahead == maxAhead || q.aheadBytes+p.size > maxAheadBytes {
			return
		}
		if !p.held.Valid() {
			part, err := c.Pool.ForMessage(p.size, c.keys())
			if err != nil {
				return // Its own Receive will try again.
			}
			p.held, p.own = part, true // If its key takes a while, the next try must find the same buffer.
		}
		p.ahead = q.answer(p, &Destination{Bytes: p.held.Bytes, Part: p.held, Own: true})
		if !p.ahead {
			return
		}
		q.ahead, q.aheadBytes = q.ahead+1, q.aheadBytes+p.size
	}
}

// decline tells the peer that p's body is not wanted, unless it is on its way.
func (q *places) decline(p *place) {
	q.run = 0
	if p.state == unanswered {
		p.state, q.hasAnswered = refused, true
		q.receiver.conn.Writer.Send(wire.Item{Tag: wire.Place, Mode: wire.Declined, Args: [wire.MaxArgs]uint64{p.number}}, nil)
	}
}

// giveUp makes the slice of a Receive that has given up its caller's again.
func (q *places) giveUp(p *place) {
	switch {
	case p.room == nil || p.held.Valid(): // The body is not going to that slice.
	case q.receiver.closed:
		p.room = nil
	default:
		q.keep(p)
	}
}

// finish is done with a place that is filled or cancelled.
func (q *places) finish(p *place) {
	if p.ahead {
		q.ahead, q.aheadBytes = q.ahead-1, q.aheadBytes-p.size
	}
	q.receiver.free(p.charged)
	p.release()
	q.spare = append(q.spare, p)
}

func (p *place) release() {
	p.dropKey()
	p.held.Release()
	p.room, p.held = nil, buffer.Part{}
}

func (p *place) dropKey() {
	if p.key != nil {
		p.key.Done()
		p.key = nil
	}
}

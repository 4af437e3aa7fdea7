package message

import (
	"errors"
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// maxOwnPlace is the most that a peer's word alone makes the library pin.
const maxOwnPlace = 4 << 20

// A Destination is where a body goes: Part if that is valid, else Bytes, or with
// Own a buffer of the library's. It must be long enough.
type Destination struct {
	Bytes []byte
	Part  buffer.Part
	Own   bool
}

// chosen reports whether d is a buffer of the application's.
func (d *Destination) chosen() bool { return d.Part.Valid() && !d.Own }

// A ReceiveStatus is the result of one step of receiving.
type ReceiveStatus uint8

const (
	// Received means that the body is in its destination.
	Received ReceiveStatus = iota

	// Withdrawn means that the sender gave up on the message, which is now gone.
	Withdrawn

	// Incomplete means that the next step should wait for [due.WakeReader].
	Incomplete
)

// A frontState is how far the oldest message has got towards the application.
type frontState uint8

const (
	unopened frontState = iota
	opened              // Its header has left the inbox.
	directed            // Its body goes to the destination of the Receive under way.
	kept                // A Receive gave up on it, and its body goes to front.held.
	dropping            // Its body goes nowhere.
)

// front is the receiving of the oldest message.
type front struct {
	state frontState
	taken int // This much of the body has left the inbox.
	held  buffer.Part
	key   *buffer.Key // It is set if the body was given a place.

	discarded bool // No Receive will see it.
}

// A Receiver holds the messages that have not been received. To receive one, call
// [Receiver.Header] until it is there, then [Receiver.Prepare], then [Receiver.Step]
// until that is no longer Incomplete, or else [Receiver.GiveUp].
type Receiver struct {
	conn   *shared
	queue  fifo.Queue[incoming]
	inbox  stream.Inbox
	front  front
	places places
	header []byte // This is the oldest message's, once that is opened.
	begins uint64

	expected expectation

	charged, freed, told uint64 // These count bytes of the quota.

	lost        error // It is set if there was no memory to keep a body in.
	needsKey    bool  // An answer waits until the link has room to make a key.
	ended       bool  // The peer has sent its last message.
	owesDiscard bool  // Messages are discarded until one turns out not to be withdrawn.
	closed      bool
	detached    bool // No link is left that could write to a place.
}

// Header returns the start of the oldest message, or reports false if that has not arrived.
func (r *Receiver) Header() (header []byte, size int, ok bool) {
	for r.queue.Len() > 0 {
		m := r.queue.Front()
		switch outcome := m.outcome(); {
		case outcome == Withdrawn:
			r.finishFront()
			continue
		case r.front.discarded && outcome == Received:
			r.owesDiscard = false
			r.finishFront()
			continue
		case r.front.discarded || m.arrived < m.header:
			return nil, 0, false
		case r.front.state == unopened:
			r.front.state = opened
			r.header = slices.Grow(r.header[:0], m.header)[:m.header]
			r.free(r.inbox.Take(r.header))
		}
		if !r.owesDiscard {
			return r.header, m.bodySize(), true
		}
		r.Discard()
	}
	return nil, 0, false
}

// AtEnd reports whether the peer's last message is gone. Call [Receiver.Header] first.
func (r *Receiver) AtEnd() bool { return r.ended && r.queue.Len() == 0 }

// Prepare makes dst.Bytes exactly the memory for the oldest message's body. If
// dst.Own is set, dst.Part is then the caller's to release.
func (r *Receiver) Prepare(dst *Destination) (err error) {
	if r.lost != nil {
		return r.lost
	}
	p, size := r.queue.Front().place, r.queue.Front().bodySize()
	switch {
	case dst.Own && p != nil && p.own && p.held.Valid():
		dst.Part = p.held.Retain()
	case dst.Own:
		dst.Part, err = r.conn.Pool.ForMessage(size, r.conn.keys())
		if err != nil {
			return err
		}
	case dst.Part.Valid():
		dst.Part.Claim(r.conn.keys())
	}
	if dst.Part.Valid() {
		dst.Bytes = dst.Part.Bytes
	}
	dst.Bytes = dst.Bytes[:size]
	return nil
}

// Step does what it can to get the oldest message's body into dst.
func (r *Receiver) Step(dst *Destination) ReceiveStatus {
	m := r.queue.Front()
	switch {
	case r.lost != nil:
		return Incomplete // The stream has ended.
	case m.place != nil:
		status := r.places.step(m.place, dst)
		if status != Incomplete {
			r.finishFront()
		}
		return status
	case m.body == offered && !r.answerOffer(m, dst):
		return Incomplete
	}
	if r.front.state == opened {
		r.direct(m, dst.Bytes)
	}
	switch {
	case m.body == withdrawn:
		r.finishFront()
		return Withdrawn
	case !m.complete():
		return Incomplete
	case r.front.state == kept:
		r.conn.Copied += int64(copy(dst.Bytes, r.front.held.Bytes))
	}
	r.finishFront()
	return Received
}

// answerOffer gives m a place in dst, or asks for it as payload. It reports false if
// that must wait.
func (r *Receiver) answerOffer(m *incoming, dst *Destination) (ok bool) {
	r.front.key, ok = r.askFor(r.begins, dst)
	if r.front.key != nil {
		m.body = placed
	} else if ok {
		m.body = copied
	}
	return ok
}

// askFor asks for the body that the given Begin has offered. If that can go straight to
// dst, it returns the key that the peer is given. It reports false if it must wait.
func (r *Receiver) askFor(number uint64, dst *Destination) (key *buffer.Key, ok bool) {
	answer := wire.Item{Tag: wire.Place, Args: [wire.MaxArgs]uint64{number}}
	device, size := r.conn.device, len(dst.Bytes)
	r.needsKey = false
	if device != nil && dst.Part.Valid() && (!dst.Own || size <= maxOwnPlace) {
		if !device.CanOpen() {
			r.needsKey = true
			return nil, false
		}
		var err error
		key, err = device.OpenForMessage(dst.Part, size)
		if errors.Is(err, card.ErrNotYet) {
			return nil, false // The link wakes the reader when it is ready.
		}
	}
	if key != nil {
		place := key.Remote()
		answer.Mode, answer.Aux = wire.Taken, r.conn.epoch
		answer.Args[1], answer.Args[2] = place.Addr, uint64(place.Key)
	}
	r.conn.Writer.Send(answer, nil)
	return key, true
}

// Advance is called after the link may have changed, and wakes a Receive that was
// waiting for it.
func (r *Receiver) Advance() {
	if r.needsKey && r.conn.device != nil && r.conn.device.CanOpen() {
		r.needsKey = false
		r.conn.due.Mark(due.WakeReader)
	}
}

// direct moves what has arrived of m's body to into, and makes the rest go there.
func (r *Receiver) direct(m *incoming, into []byte) {
	r.front.state = directed
	r.front.taken = r.inbox.Take(into[:m.arrived-m.header])
	r.free(r.front.taken)
	if m.body != withdrawn && !m.complete() {
		r.inbox.Room = into[r.front.taken:]
	}
}

// GiveUp saves the oldest message for the next Receive. The caller's slice is its
// own again, but a buffer stays in use.
func (r *Receiver) GiveUp(dst *Destination) {
	f := &r.front
	r.needsKey = false
	switch p := r.queue.Front().place; {
	case p != nil:
		r.places.giveUp(p)
	case f.state == kept || f.state == unopened: // It is kept already, or Close has released it.
	case f.key != nil || dst.Part.Valid() && f.taken > 0: // The buffer has some of the body, or may.
		f.state, f.held = kept, dst.Part.Retain()
	case f.taken == 0 || r.closed: // The inbox has all that anybody will want.
		f.state, r.inbox.Room = opened, nil
	default:
		r.keepCopy(dst.Bytes)
	}
	r.releaseIfDone()
}

// keepCopy moves a body that has partly arrived from the caller's slice to a buffer.
func (r *Receiver) keepCopy(body []byte) {
	held, err := r.conn.Pool.ForMessage(len(body), nil)
	if err != nil {
		r.inbox.Room = nil
		r.lose(err)
		return
	}
	r.front.state, r.front.held = kept, held
	r.inbox.Room = held.Bytes[copy(held.Bytes, body[:r.front.taken]):]
}

// lose ends the stream, for want of memory to keep a body in.
func (r *Receiver) lose(err error) {
	r.lost = err
	r.conn.stream.Fail(err)
}

// finishFront is done with the oldest message, and discards what is left of it.
func (r *Receiver) finishFront() {
	m := r.queue.Pop()
	// The inbox still has what was neither taken as the header nor as the body. A body
	// that was given a place never passed through it.
	stored := m.arrived - r.front.taken
	if r.front.state != unopened {
		stored -= m.header
	}
	if r.front.key != nil {
		stored = 0
	}
	r.inbox.Discard(stored)
	r.free(fixedCost + stored)
	if m.place != nil {
		r.places.finish(m.place)
	}
	r.releaseFront()
}

func (r *Receiver) releaseFront() {
	if r.front.key != nil {
		r.front.key.Done()
	}
	r.front.held.Release()
	r.front = front{}
}

func (r *Receiver) close() (unread bool) {
	r.closed = true
	r.inbox.Clear()
	r.releaseIfDone()
	return r.queue.Len() > 0
}

// Detach records that the connection's last link has been destroyed.
func (r *Receiver) Detach() {
	r.detached = true
	r.releaseIfDone()
}

// releaseIfDone gives the messages' buffers back, once neither a Receive nor a device
// can want them.
func (r *Receiver) releaseIfDone() {
	if !r.closed || !r.detached {
		return
	}
	r.releaseFront()
	r.inbox.Room = nil
	for i := range r.queue.Len() {
		if p := r.queue.At(i).place; p != nil {
			p.release()
		}
	}
}

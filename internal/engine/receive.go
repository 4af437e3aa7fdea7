package engine

import (
	"cmp"
	"context"
	"net"
	"slices"

	"github.com/verbline/verbline/internal/buffer"
)

// A Destination is where a body goes: Part if that is valid, else Bytes, or with
// Own a buffer of the library's. It must be long enough.
type Destination struct {
	Bytes []byte
	Part  buffer.Part
	Own   bool
}

// Receive waits for the next message, and puts its body where choose says. choose
// is called without the lock, and hands over a reference to any Part. It is called
// again if the sender withdraws the message.
//
// On success the caller gets that reference back, cut to the size. After an error
// the message is still the next. One goroutine at a time may call Receive.
func (e *Engine) Receive(ctx context.Context, choose func(header []byte, size int) (Destination, error)) (size int, _ buffer.Part, err error) {
	for received := false; !received && err == nil; {
		var header []byte
		if header, size, err = e.nextHeader(ctx); err != nil {
			break
		}
		var dst Destination
		if dst, err = choose(header, size); err != nil {
			break
		}
		if received, err = e.receiveBody(ctx, &dst); !received {
			dst.Part.Release()
		} else if dst.Part.Valid() {
			return size, dst.Part.Cut(0, size), nil
		}
	}
	return size, buffer.Part{}, err
}

// mayReceive returns why a Receive that would wait must give up, or nil.
func (e *Engine) mayReceive(ctx context.Context) error {
	if e.closed {
		return net.ErrClosed
	}
	// At the end of the stream, a message that is incomplete was never sent.
	return cmp.Or(e.endOfInput(), ctx.Err())
}

// nextHeader takes the lock, and returns the start of the oldest message.
func (e *Engine) nextHeader(ctx context.Context) (header []byte, size int, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	r := &e.m.receiver
	for !e.closed && ctx.Err() == nil {
		for r.incoming.Len() > 0 && r.incoming.Front().aborted {
			e.finishFront()
			e.pump()
		}
		if r.incoming.Len() > 0 && r.incoming.Front().arrived >= r.incoming.Front().header {
			m := r.incoming.Front()
			if !r.opened {
				r.header = slices.Grow(r.header[:0], m.header)[:m.header]
				e.free(e.in.take(r.header))
				if r.opened = true; e.win.Unsent() > 0 {
					e.pump()
				}
			}
			return r.header, m.size, nil
		}
		if err := e.mayReceive(ctx); err != nil {
			return nil, 0, err
		}
		e.awaitWith(ctx)
	}
	if e.closed {
		return nil, 0, net.ErrClosed
	}
	return nil, 0, ctx.Err()
}

// finishFront is done with the oldest message, and discards what is left of it.
func (e *Engine) finishFront() {
	r := &e.m.receiver
	m := r.incoming.Pop()
	left := m.arrived - r.taken
	if r.opened {
		left -= m.header
	}
	if m.placed {
		left = 0
	}
	e.in.discard(left)
	e.free(messageCost + left)
	r.dropFront()
}

// receiveBody takes the lock. It reports false if the message was withdrawn, or
// on an error.
func (e *Engine) receiveBody(ctx context.Context, dst *Destination) (received bool, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	r := &e.m.receiver
	if e.closed {
		return false, net.ErrClosed
	}
	size := r.incoming.Front().size
	if dst.Own {
		if dst.Part, err = e.m.Pool.ForMessage(size, e.keys()); err != nil {
			return false, err
		}
	} else if dst.Part.Valid() {
		dst.Part.Claim(e.keys())
	}
	if dst.Part.Valid() {
		dst.Bytes = dst.Part.Bytes
	}
	into := dst.Bytes[:size]

	resumed := r.held.Valid()
	if !resumed {
		if err := e.claim(ctx, dst, into); err != nil {
			return false, err
		}
	}
	for m := r.incoming.Front(); e.closed || !m.complete() && !m.aborted; m = r.incoming.Front() {
		if err := e.mayReceive(ctx); err != nil {
			if !resumed {
				e.keep(dst.Part, into)
			}
			return false, err
		}
		e.awaitWith(ctx)
	}

	if received = r.incoming.Front().complete(); received && resumed {
		e.stats.Copied += int64(copy(into, r.held.Bytes))
	}
	e.finishFront()
	e.pump()
	return received, nil
}

// claim directs the body of the oldest message to into.
func (e *Engine) claim(ctx context.Context, dst *Destination, into []byte) error {
	r := &e.m.receiver
	if r.incoming.Front().offered {
		place := dst.Part
		if dst.Own && len(into) > maxOwnPlace {
			place = buffer.Part{}
		}
		if err := e.answerOffer(ctx, place); err != nil {
			return err
		}
	}
	m := r.incoming.Front()
	r.taken = e.in.take(into[:m.arrived-m.header])
	if e.free(r.taken); !m.aborted && !m.complete() {
		e.in.dst = into[r.taken:]
		e.pump()
	}
	return nil
}

// keep saves the message that a Receive gives up on, for the next. The caller's
// slice is its own again, but a buffer stays in use.
func (e *Engine) keep(part buffer.Part, into []byte) {
	r := &e.m.receiver
	switch {
	case r.incoming.Front().placed || part.Valid() && r.taken > 0:
		r.held = part.Retain()
	case r.taken == 0 || e.closed:
		e.in.dst = nil
	default:
		var err error
		if r.held, err = e.m.Pool.ForMessage(len(into), nil); err != nil {
			e.in.dst = nil
			e.finish(err)
			return
		}
		e.in.dst = r.held.Bytes[copy(r.held.Bytes, into[:r.taken]):]
	}
	e.tidyMessages()
}

package stream

import (
	"errors"

	"github.com/verbline/verbline/internal/due"
)

// A Reader is the [Consumer] of a plain stream of bytes. Bytes leave the byte window
// when the application has read them.
type Reader struct {
	stream *Stream
	inbox  Inbox
}

// NewReader makes a Reader the consumer of s.
func NewReader(s *Stream) *Reader {
	r := &Reader{stream: s}
	s.Consumer = r
	return r
}

// Begin starts a Read into p, which is not empty, with the bytes that are stored. Until [Reader.End],
// those that arrive go there too.
func (r *Reader) Begin(p []byte) {
	r.inbox.Room = p
	if r.inbox.stored.head != nil {
		r.takeStored()
	}
}

func (r *Reader) takeStored() {
	n := r.inbox.Take(r.inbox.Room)
	r.stream.Consumed(n)
	r.inbox.Room = r.inbox.Room[n:]
}

// Reading reports whether a Read has begun and not ended.
func (r *Reader) Reading() bool { return r.inbox.Room != nil }

// Room returns how many more bytes the Read under way can take.
func (r *Reader) Room() int { return len(r.inbox.Room) }

// End makes the Read's slice its caller's again.
func (r *Reader) End() { r.inbox.Room = nil }

// TakeChunk hands over the oldest stored chunk and its unread bytes, or nil. The
// caller must release it.
func (r *Reader) TakeChunk() (c *Chunk, unread []byte) {
	if r.inbox.stored.head == nil {
		return nil, nil
	}
	c = r.inbox.stored.pop()
	unread, r.inbox.taken = c.Data[r.inbox.taken:], 0
	r.stream.Consumed(len(unread))
	return c, unread
}

// Consume implements [Consumer].
func (r *Reader) Consume(p []byte, mayLeave bool) (left []byte) {
	s, room := r.stream, r.inbox.Room
	if len(p) > len(room) || s.End.Closed() {
		return r.overflow(p, mayLeave)
	}
	r.inbox.Room = room[len(p):]
	s.window.Read(len(p))
	s.due.Mark(due.Transmit | due.WakeReader)
	copy(room, p)
	return nil
}

// overflow is Consume for bytes that a waiting Read cannot take all of.
func (r *Reader) overflow(p []byte, mayLeave bool) (left []byte) {
	if r.stream.End.Closed() {
		return nil
	}
	n := r.inbox.Hand(p)
	r.stream.Consumed(n)
	r.stream.due.Mark(due.WakeReader)
	if mayLeave {
		return p[n:]
	}
	r.inbox.Store(p[n:])
	return nil
}

// ConsumePlaced implements [Consumer]. A Reader never names a place.
func (r *Reader) ConsumePlaced(int) error {
	return errors.New("word of bytes in a place that was not given")
}

// Close implements [Consumer].
func (r *Reader) Close() (unread bool) {
	r.inbox.Clear()
	return r.stream.window.Unread() > 0
}

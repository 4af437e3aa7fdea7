package stream

import (
	"errors"
	"fmt"
	"net"

	"github.com/verbline/verbline/internal/due"
)

// InTail reports whether either side's tail has begun. The socket then carries all
// that is left of the connection.
func (e *Ending) InTail() bool { return e.tail != noTail }

// SendsTail reports whether this side's tail may be sent now. The Fin of Close goes
// first, since it tells the peer what the tail is.
func (e *Ending) SendsTail() bool {
	return e.tail == sendingTail && e.fin >= finTaken && e.phase == live
}

// Entrusted reports whether the stream has ended by leaving its tail to the kernel.
func (e *Ending) Entrusted() bool { return e.tail == entrusted }

// BeginTail decides to send the tail. The stream must be closed, and not have ended.
func (s *Stream) BeginTail() {
	s.End.tail = sendingTail
	s.due.Mark(due.WriteSocket)
}

// TailEntrusted ends a stream whose tail and Fin the kernel will deliver.
func (s *Stream) TailEntrusted() {
	s.End.tail = entrusted
	s.Fail(net.ErrClosed)
}

// TailArrived records that the peer has begun its tail. An error means that the peer
// broke the rules.
func (s *Stream) TailArrived() error {
	if !s.End.PeerClosed() {
		return errors.New("the tail of a stream that it has not closed")
	}
	s.End.tail = takingTail
	return nil
}

// Unseen returns the end of p, a piece of the peer's tail at offset, that has not arrived
// before. No link may deliver any more. An error means that the peer broke the rules.
func (s *Stream) Unseen(offset uint64, p []byte) ([]byte, error) {
	if offset > s.Received() {
		return nil, fmt.Errorf("a tail from offset %d when %d bytes had arrived", offset, s.Received())
	}
	return p[min(s.Received()-offset, uint64(len(p))):], nil
}

// TailFrom returns where the tail goes on, if the socket has carried the stream up to
// offset, and how many bytes from there the byte window allows.
func (o *Outbox) TailFrom(offset uint64) (from uint64, n int) {
	from = max(offset, o.window.Acked())
	return from, int(min(o.window.Written(), o.window.Limit()) - from)
}

// SendTail fills payload with bytes that [Outbox.TailFrom] has allowed. Unlike
// [Outbox.Rewind] it leaves what was sent counted, as the peer may yet acknowledge that.
func (o *Outbox) SendTail(from uint64, payload []byte) {
	c := o.chunks.head
	for c.end() <= from {
		c = c.next
	}
	for n := copy(payload, c.Data[from-c.start:]); n < len(payload); n += copy(payload[n:], c.Data) {
		c = c.next
	}
	if end := from + uint64(len(payload)); end > o.window.Sent() {
		o.window.Send(int(end - o.window.Sent()))
	}
}

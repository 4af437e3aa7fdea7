package message

import (
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// A request or a reply usually fits one frame, finds its connection idle, and has a caller
// waiting for it. It then needs neither the sender's steps nor the receiver's queue.

// maxAtOnce bounds what a connection keeps for gathering a message, and that extra copy.
const maxAtOnce = 2<<10 + wire.ItemSize

// Gather returns a short message as an item, or nil if it must go by steps. If a link then
// takes the item, call [Sender.SentAtOnce].
func (s *Sender) Gather(m *Outgoing, body [][]byte) []byte {
	n := len(m.Header) + m.Size
	if wire.ItemSize+n > maxAtOnce || m.Part.Valid() || s.state != idle || fixedCost+n > s.room() ||
		s.receiver.roomWorthTelling() {
		return nil
	}
	item := wire.AppendHead(s.gathered[:0], wire.Whole, 0, uint16(len(m.Header)), n)
	if len(m.Header) > 0 {
		item = append(item, m.Header...)
	}
	for _, part := range body {
		item = append(item, part...)
	}
	s.gathered = item
	return item
}

// SentAtOnce accounts for the message that was gathered.
func (s *Sender) SentAtOnce(m *Outgoing) {
	s.spent += uint64(fixedCost + len(m.Header) + m.Size)
	s.conn.Copied += int64(m.Size)
}

// An expectation is the slice of a call that waits for the next message.
type expectation struct {
	body    []byte
	waiting bool
	met     bool // A message has been received into body, which is cut to its size.
}

// Expect lets the next message go straight to body, if it arrives in one piece. The caller
// must end with [Receiver.StopExpecting].
func (r *Receiver) Expect(body []byte) { r.expected.body, r.expected.waiting = body, true }

// Handed reports whether the expected message has been received.
func (r *Receiver) Handed() bool { return r.expected.met }

// StopExpecting makes the slice its caller's again. If a message has been received into
// it, it returns that message's header and size.
func (r *Receiver) StopExpecting() (header []byte, size int, handed bool) {
	size, handed = len(r.expected.body), r.expected.met
	r.expected = expectation{}
	return r.header, size, handed
}

// hand gives a whole message to the call that expects it. If it reports false, the
// message takes the usual way, which also finds any fault in it.
func (r *Receiver) hand(header int, content []byte) bool {
	x, size, cost := &r.expected, len(content)-header, fixedCost+len(content)
	if !x.waiting || r.queue.Len() > 0 || r.owesDiscard || r.ended || r.closed ||
		header > wire.MaxHeader || size < 0 || size > min(len(x.body), r.conn.MaxMessage) ||
		r.charged+uint64(cost) > r.told+quota {
		return false
	}
	r.header = r.header[:0]
	if header > 0 {
		r.header = append(r.header, content[:header]...)
	}
	x.body, x.waiting, x.met = x.body[:size], false, true
	copy(x.body, content[header:])
	r.conn.Copied += int64(size)
	r.charged += uint64(cost)
	r.free(cost)
	r.conn.due.Mark(due.WakeReader)
	return true
}

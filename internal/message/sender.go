package message

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// maxItemBody is how much of a long message goes in one item. Such an item fills one of a
// link's pinned chunks, and one-sided operations can get in between two.
const maxItemBody = 64<<10 - wire.ItemSize

// itemBody returns how many of the bytes that are left of a body go in its next item.
func itemBody(left int) int {
	if left <= maxItemBody+stream.ShortEnd {
		return left
	}
	return maxItemBody
}

// An Outgoing is a message to send. Its body is Part if that is valid, which the
// stream then retains for as long as it needs. Otherwise the body is passed beside
// it, where it does not escape to the heap.
type Outgoing struct {
	Header []byte
	Part   buffer.Part
	Size   int // This is the size of the body.

	// Offer is set by the step that returns Queued.
	Offer *Offer
}

// A SendStatus is the result of one step of sending.
type SendStatus uint8

const (
	// Sent means that the whole message is in the stream.
	Sent SendStatus = iota

	// More means that the next step can follow at once.
	More

	// Blocked means that the next step should wait for [due.WakeWriter].
	Blocked

	// OfferedBriefly is Blocked after an offer of a message that would also fit in the
	// quota. Unless the answer comes soon, call [Sender.WithdrawOffer], so that a Send
	// blocks no more than on TCP.
	OfferedBriefly

	// Queued means that the message has its place in the order, and the next may begin.
	// The caller waits for its [Offer] to be committed, and ends with [Offers.Leave].
	Queued
)

type sendState uint8

const (
	idle     sendState = iota // No message has begun.
	declined                  // The same, but its offer was withdrawn, so it will be copied.
	offering                  // A Begin awaits the Place of a peer that takes one offer at a time.
	copying                   // A Begin was sent, and its body is being copied.
)

// A Sender begins one message at a time, and sends it whole or not at all.
type Sender struct {
	Offers Offers

	conn     *shared
	receiver *Receiver
	state    sendState
	ended    bool // The application has sent its last message.

	spent, regained uint64 // These count bytes of the peer's quota.

	begins uint64
	answer wire.Item // Its Tag is 0 until the peer has answered the last Begin.

	// The next byte of the body is at this index of this slice.
	slice, index int

	gathered []byte // It is kept for the next message that is sent at once.
}

// Step does what it can to send m. The caller repeats it with the same arguments
// until the message is sent, or else calls [Sender.Abandon].
func (s *Sender) Step(m *Outgoing, body [][]byte) SendStatus {
	switch s.state {
	case offering:
		return s.followAnswer(m, body)
	case copying:
		return s.copyBody(m, body)
	}
	switch offer, ready := s.canOffer(m); {
	case !ready:
		return Blocked
	case offer:
		return s.offer(m)
	case itemBody(m.Size) == m.Size:
		return s.sendWhole(m, body)
	case s.begin(m, 0):
		return s.startCopying(m, body)
	}
	return Blocked
}

// Abandon gives up the message, so that the peer's application never sees it.
func (s *Sender) Abandon() {
	if s.state == offering || s.state == copying {
		s.conn.Writer.Send(wire.Item{Tag: wire.Abort}, nil)
	}
	s.finish()
}

// WithdrawOffer makes the next steps copy a message whose offer has had no answer.
func (s *Sender) WithdrawOffer() {
	if s.state == offering && s.answer.Tag == 0 {
		s.Abandon()
		s.state = declined
	}
}

// End tells the peer that no message follows, and gives up one that is under way.
// It needs [Config.QueuesOffers].
func (s *Sender) End() {
	if s.ended {
		return
	}
	s.Abandon()
	s.ended = true
	s.conn.Writer.Send(wire.Item{Tag: wire.End}, nil)
	s.conn.due.Mark(due.WakeAll)
}

// Ended reports whether [Sender.End] has been called.
func (s *Sender) Ended() bool { return s.ended }

func (s *Sender) finish() SendStatus {
	s.state, s.slice, s.index, s.conn.stream.Out.Coming = idle, 0, 0, 0
	return Sent
}

func (s *Sender) room() int { return quota - int(s.spent-s.regained) }

// spend takes n bytes of the quota, if they fit there and in the outbox.
func (s *Sender) spend(n int) bool {
	out := &s.conn.stream.Out
	unacked := int(out.Unacked())
	if s.conn.QueuesOffers {
		unacked = out.UnackedCopies() // The Offers bound the rest.
	}
	if unacked >= stream.MaxWindow {
		out.AskAck()
		return false
	}
	if n > s.room() {
		return false
	}
	s.spent += uint64(n)
	return true
}

func (s *Sender) sendWhole(m *Outgoing, body [][]byte) SendStatus {
	n, large := len(m.Header)+m.Size, m.Size > s.conn.EagerLimit
	if !s.spend(fixedCost + n) {
		return Blocked
	}
	if s.receiver.roomWorthTelling() {
		s.receiver.tellRoom(large)
	}
	s.conn.Writer.begin(wire.Item{Tag: wire.Whole, Aux: uint16(len(m.Header)), Payload: n}, large)
	s.conn.stream.Out.Append(m.Header, large)
	s.appendBody(m, body, m.Size)
	return s.finish()
}

// canOffer is not ready while the body is being registered.
func (s *Sender) canOffer(m *Outgoing) (offer, ready bool) {
	if s.state != idle || !m.Part.Valid() {
		return false, true
	}
	m.Part.Claim(s.conn.keys())
	if m.Size <= s.conn.EagerLimit || s.conn.device == nil {
		return false, true
	}
	err := s.conn.device.Register(m.Part)
	return err == nil, !errors.Is(err, card.ErrNotYet)
}

// begin sends the Begin of a message in the given mode, and reports false if that must wait.
func (s *Sender) begin(m *Outgoing, mode uint8) bool {
	if !s.spend(fixedCost + len(m.Header)) {
		return false
	}
	s.conn.Writer.Send(wire.Item{Tag: wire.Begin, Mode: mode, Args: [wire.MaxArgs]uint64{uint64(m.Size)}}, m.Header)
	s.begins++
	return true
}

func (s *Sender) offer(m *Outgoing) SendStatus {
	if s.conn.QueuesOffers {
		if len(s.Offers.open) == wire.MaxOffers || !s.begin(m, wire.Queued) {
			return Blocked
		}
		m.Offer = s.Offers.add(s.begins, m.Part)
		return Queued
	}
	if !s.begin(m, wire.Offered) {
		return Blocked
	}
	s.state, s.answer = offering, wire.Item{}
	if fixedCost+len(m.Header)+m.Size <= s.room() {
		return OfferedBriefly
	}
	return Blocked
}

func (s *Sender) startCopying(m *Outgoing, body [][]byte) SendStatus {
	s.state, s.conn.stream.Out.Coming = copying, m.Size
	return s.copyBody(m, body)
}

// copyBody appends one item of the body. The outbox's Coming counts what is left of it.
func (s *Sender) copyBody(m *Outgoing, body [][]byte) SendStatus {
	out := &s.conn.stream.Out
	n := itemBody(out.Coming)
	if !s.spend(n) {
		return Blocked
	}
	s.conn.Writer.begin(wire.Item{Tag: wire.Body, Payload: n}, m.Size > s.conn.EagerLimit)
	s.appendBody(m, body, n)
	out.Coming -= n
	if out.Coming > 0 {
		return More
	}
	return s.finish()
}

// appendBody copies the next n bytes of the body.
func (s *Sender) appendBody(m *Outgoing, body [][]byte, n int) {
	s.conn.Copied += int64(n)
	for n > 0 {
		from := m.Part.Bytes
		if !m.Part.Valid() {
			from = body[s.slice]
		}
		k := min(n, len(from)-s.index)
		s.conn.stream.Out.Append(from[s.index:][:k], m.Size > s.conn.EagerLimit)
		s.index, n = s.index+k, n-k
		if s.index == len(from) {
			s.slice, s.index = s.slice+1, 0
		}
	}
}

// followAnswer sends an offered body in the way that the peer has asked for.
func (s *Sender) followAnswer(m *Outgoing, body [][]byte) SendStatus {
	switch {
	case s.answer.Tag == 0:
		return Blocked
	case s.answer.Mode != wire.Taken:
		return s.startCopying(m, body)
	}
	c := s.conn
	place, placed := c.placeIn(&s.answer)
	if !placed {
		c.Copied += int64(m.Size)
	}
	for from := 0; from < m.Size; from += wire.MaxItem {
		part := m.Part.Cut(from, from+min(m.Size-from, wire.MaxItem))
		c.Writer.begin(wire.Item{Tag: wire.Body, Payload: len(part.Bytes)}, false)
		c.stream.Out.AppendPart(part, place.Plus(from), placed)
	}
	c.stream.Out.AskAck() // The application may be waiting for its buffer.
	return s.finish()
}

func (s *Sender) roomArrived(total uint64) error {
	if total < s.regained || total > s.spent {
		return fmt.Errorf("word of %d bytes of messages received when %d were sent", total, s.spent)
	}
	s.regained = total
	s.conn.due.Mark(due.WakeWriter)
	return nil
}

func (s *Sender) placeArrived(it *wire.Item) {
	if s.conn.QueuesOffers {
		s.Offers.answerArrived(it)
	} else if it.Args[0] == s.begins { // Otherwise the offer has been withdrawn.
		s.answer = *it
		s.conn.due.Mark(due.WakeWriter)
	}
}

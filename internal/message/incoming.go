package message

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// A bodyState says how a message's body comes.
type bodyState uint8

const (
	copied    bodyState = iota // It comes as payload, within the quota.
	offered                    // The sender waits to be told.
	placed                     // It has a buffer already, and is outside the quota.
	withdrawn                  // The sender has given up on it.
)

// An incoming message has begun to arrive, and has not been received. Its bytes
// are in the inbox. Only the newest can be incomplete. A queued offer counts here
// as a message with no body.
type incoming struct {
	header, size int
	arrived      int // This counts bytes of both.
	body         bodyState
	place        *place // It is set for a queued offer.
}

func (m *incoming) complete() bool { return m.arrived == m.header+m.size }

// outcome says how far the sender has got with m, queued or not.
func (m *incoming) outcome() ReceiveStatus {
	switch {
	case m.body == withdrawn || m.place != nil && m.place.state == cancelled:
		return Withdrawn
	case m.complete() && (m.place == nil || m.place.state == filled):
		return Received
	}
	return Incomplete
}

func (m *incoming) bodySize() int {
	if m.place != nil {
		return m.place.size
	}
	return m.size
}

// arriving returns the message that is neither complete nor withdrawn, or nil.
func (r *Receiver) arriving() *incoming {
	if r.queue.Len() == 0 || r.queue.Back().complete() || r.queue.Back().body == withdrawn {
		return nil
	}
	return r.queue.Back()
}

func (r *Receiver) charge(n int) error {
	r.charged += uint64(n)
	if r.charged > r.told+quota {
		return fmt.Errorf("%d bytes of messages with room for %d", r.charged-r.told, quota)
	}
	return nil
}

// free records that n bytes have left the quota. Telling the peer of each quarter
// leaves it room for the longest item.
func (r *Receiver) free(n int) {
	r.freed += uint64(n)
	if r.freed-r.told >= quota/4 {
		r.told = r.freed
		r.SendRoom()
	}
}

// roomWorthTelling reports whether a message that is going anyway should carry word of the
// quota. That spares a later frame of its own, which would wake the peer.
func (r *Receiver) roomWorthTelling() bool { return r.freed-r.told >= quota/16 }

// tellRoom is for such a message, which is large if it goes by rendezvous.
func (r *Receiver) tellRoom(large bool) {
	r.told = r.freed
	r.conn.Writer.begin(wire.Item{Tag: wire.Room, Args: [wire.MaxArgs]uint64{r.told}}, large)
}

// SendRoom tells the peer how much of the quota has been freed. Saying the same again
// has no effect, so it also serves to put a frame on the link.
func (r *Receiver) SendRoom() {
	r.conn.Writer.Send(wire.Item{Tag: wire.Room, Args: [wire.MaxArgs]uint64{r.told}}, nil)
}

// began queues a message, whose first item has the given number of its bytes.
func (r *Receiver) began(header int, size uint64, bytes int) error {
	switch {
	case r.arriving() != nil:
		return errors.New("a message in the middle of another")
	case r.ended:
		return errors.New("a message after its last")
	case size > uint64(r.conn.MaxMessage):
		return fmt.Errorf("a message of %d bytes, over the limit of %d", size, r.conn.MaxMessage)
	}
	if err := r.charge(fixedCost + bytes); err != nil {
		return err
	}
	r.queue.Push(incoming{header: header, size: int(size)})
	r.conn.due.Mark(due.WakeReader)
	return nil
}

func (r *Receiver) wholeBegan(header, bytes int) error {
	if header > min(bytes, wire.MaxHeader) {
		return fmt.Errorf("a header of %d bytes in a message of %d", header, bytes)
	}
	return r.began(header, uint64(bytes-header), bytes)
}

func (r *Receiver) beginArrived(it *wire.Item, header []byte) error {
	if err := r.began(len(header), it.Args[0], len(header)); err != nil {
		return err
	}
	r.begins++
	switch m := r.queue.Back(); {
	case it.Mode == wire.Offered && m.size > 0:
		m.body = offered
	case it.Mode == wire.Queued:
		p, err := r.places.offered(r.begins, m.size)
		if err != nil {
			return err
		}
		m.size, m.place = 0, p
	}
	r.bytesArrived(header)
	return nil
}

func (r *Receiver) endArrived() error {
	if !r.conn.QueuesOffers || r.ended || r.arriving() != nil {
		return errors.New("the end of its messages, out of turn")
	}
	r.ended = true
	r.conn.due.Mark(due.WakeReader)
	return nil
}

func (r *Receiver) bodyBegan(n int) error {
	m := r.arriving()
	switch {
	case m == nil || m.body == offered || n > m.header+m.size-m.arrived:
		return fmt.Errorf("%d bytes of a body that was not due", n)
	case m.body == placed:
		return nil
	}
	return r.charge(n)
}

func (r *Receiver) abortArrived() error {
	m := r.arriving()
	if m == nil {
		return errors.New("the withdrawal of no message")
	}
	m.body = withdrawn
	r.inbox.Room = nil // If it was any message's, it was this one's.
	r.conn.due.Mark(due.WakeReader)
	return nil
}

// bytesArrived takes in payload of the newest message.
func (r *Receiver) bytesArrived(p []byte) {
	m := r.queue.Back()
	n := len(p)
	if r.front.state != dropping || r.queue.Len() > 1 {
		r.conn.Copied += int64(max(m.arrived+len(p)-max(m.arrived, m.header), 0))
		n = r.inbox.Hand(p)
	}
	r.advance(m, len(p))
	r.front.taken += n
	if m.body != placed {
		r.free(n)
	}
	if !r.closed {
		r.inbox.Store(p[n:])
	}
}

// placedArrived is bytesArrived for n bytes that are in their place. It reports
// false if the message has none.
func (r *Receiver) placedArrived(n int) bool {
	m := r.queue.Back()
	if m.body != placed {
		return false
	}
	r.advance(m, n)
	r.inbox.Room = r.inbox.Room[n:]
	return true
}

// advance wakes a Receive only for the end of the header, or of the message.
func (r *Receiver) advance(m *incoming, n int) {
	inHeader := m.arrived < m.header
	m.arrived += n
	if inHeader || m.complete() {
		r.conn.due.Mark(due.WakeReader)
	}
}

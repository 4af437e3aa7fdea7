package message

import (
	"bytes"

	"github.com/verbline/verbline/internal/wire"
)

// Shown reports whether a Receive has seen the oldest message, and left it.
func (r *Receiver) Shown() bool { return r.front.state != unopened && !r.front.discarded }

// Discard drops the oldest message, whose header has been seen, and what is yet to come of it.
func (r *Receiver) Discard() {
	m := r.queue.Front()
	r.front.discarded = true
	switch {
	case m.place != nil:
		r.places.decline(m.place)
	case r.front.state == opened:
		if m.body == offered {
			r.answerOffer(m, new(Destination)) // This peer cannot be told to keep its body.
		}
		r.front.state, r.front.taken = dropping, m.arrived-m.header
		r.inbox.Discard(r.front.taken)
		r.free(r.front.taken)
	}
}

// DiscardOneInAnyCase is for a caller that stops before the last step. If the sender withdraws
// the message that was discarded, the next takes its place.
func (r *Receiver) DiscardOneInAnyCase() { r.owesDiscard = true }

// DiscardStep is [Receiver.Step] for the message that was discarded. The caller may stop at any step.
func (r *Receiver) DiscardStep() (status ReceiveStatus, sentAgain bool) {
	m := *r.queue.Front()
	status = m.outcome()
	if status == Incomplete {
		return status, false
	}
	r.finishFront()
	if status == Received || r.conn.QueuesOffers || m.arrived > m.header {
		return status, false
	}
	// A peer that makes one offer at a time withdraws an overdue one, and sends a copy.
	var old [wire.MaxHeader]byte
	copy(old[:], r.header)
	header, size, ok := r.Header()
	sentAgain = ok && size == m.size && bytes.Equal(header, old[:m.header])
	return status, sentAgain
}

package message

import (
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// answersToTrust is how many offers of one run must have been answered before the next
	// is committed. A peer that takes a single message thus sees the next send wait.
	answersToTrust = 2

	// maxPlacedItem is the most of a placed body in one item, so that offers and other
	// items can get in between two.
	maxPlacedItem = 1 << 20

	// maxCopies is how full of copies the outbox may be for a body to be copied to it. That
	// fills the peer's staging, and leaves room for other messages.
	maxCopies = 1 << 20

	// maxWidening bounds the outbox whatever byte window the peer offers.
	maxWidening = 8
)

type offerState uint8

const (
	tentative offerState = iota // Its call waits, and may still withdraw it.
	committed                   // The body will go, whatever the peer does.
	retracted
)

// An Offer is a message whose header has gone ahead of its body.
type Offer struct {
	number uint64
	part   buffer.Part // It is released when the whole body is in the stream.
	answer wire.Item   // Its Tag is 0 until the peer has answered.
	state  offerState
	fed    int // This much of the body is in the stream.

	awaited bool       // Its call has yet to return.
	caller  due.Caller // It may be nil even so.
}

// Notify has caller woken when the offer is committed.
func (o *Offer) Notify(caller due.Caller) { o.caller = caller }

// Committed reports whether the message counts as sent.
func (o *Offer) Committed() bool { return o.state == committed }

func (o *Offer) size() int { return len(o.part.Bytes) }

// Offers are the queued offers that this side has made, until their bodies are in the stream.
//
// An offer is committed when its body begins to go. In a run of offers that the peer keeps
// answering it is committed sooner, so that one caller can have several under way.
type Offers struct {
	sender  *Sender
	open    []*Offer // These have not been settled. The oldest is first.
	feeding *Offer   // This has been, and its body is partly in the stream.
	spare   []*Offer

	owed    int    // This counts the bytes of the open offers that are committed.
	answers int    // This counts the answers in the present run.
	runEnd  uint64 // A run lasts until this offset has been acknowledged with no offer open.
	events  uint64 // Unanswered gives this as since.
	overdue bool   // Overdue has been called, and nothing has been answered since.
}

// Unanswered reports whether an offer awaits the peer. If so, since changes with each
// answer, and with an offer that ends a time without any.
func (q *Offers) Unanswered() (since uint64, ok bool) {
	return q.events, slices.ContainsFunc(q.open, func(o *Offer) bool { return o.answer.Tag == 0 })
}

// Overdue says that the peer is slow to answer. Until it does, bodies that fit in the quota
// go unasked, so that a send blocks no more than on TCP.
func (q *Offers) Overdue() { q.overdue = true }

// Owed returns how many bytes of messages that count as sent are not yet in the stream.
func (q *Offers) Owed() int {
	if q.feeding != nil {
		return q.owed + q.feeding.size() - q.feeding.fed
	}
	return q.owed
}

// add records the offer of part that the given Begin has made. Its call must end with Leave.
func (q *Offers) add(number uint64, part buffer.Part) *Offer {
	if q.Idle() && q.sender.conn.stream.Out.Acked() >= q.runEnd {
		q.answers = 0
	}
	if _, waiting := q.Unanswered(); !waiting {
		q.events, q.overdue = q.events+1, false
	}
	o := takeSpare(&q.spare)
	*o = Offer{number: number, part: part.Retain(), awaited: true}
	q.open = append(q.open, o)
	q.commitEarly()
	return o
}

// Idle reports whether every offer is over.
func (q *Offers) Idle() bool { return len(q.open) == 0 && q.feeding == nil }

// Leave ends an offer's call. Unless it is committed, the peer's application never gets it.
func (q *Offers) Leave(o *Offer) {
	if o.state == tentative {
		q.withdraw(o)
	}
	o.awaited, o.caller = false, nil
	q.recycle(o)
}

func (q *Offers) withdraw(o *Offer) {
	o.state = retracted
	q.settle(o, wire.Withdrawn)
	q.finish(o)
}

func (q *Offers) answerArrived(it *wire.Item) {
	i := slices.IndexFunc(q.open, func(o *Offer) bool { return o.number == it.Args[0] })
	if i < 0 || q.open[i].answer.Tag != 0 {
		return // The answer has crossed a Settle.
	}
	o := q.open[i]
	o.answer = *it
	q.answers, q.events, q.overdue = q.answers+1, q.events+1, false
	if it.Mode == wire.Declined {
		q.commit(o)
		q.settle(o, wire.Dropped)
		q.finish(o)
	}
}

// Advance appends the bodies that are due, as far as the outbox has room. It is called
// before the link transmits.
func (q *Offers) Advance() {
	if !q.sender.conn.Writer.CanSend() {
		return
	}
	for q.hasRoom() && (q.feeding != nil || q.startNext()) {
		q.feed(false)
	}
	q.commitEarly()
}

// hasRoom keeps the outbox short, since later offers wait behind what it holds.
func (q *Offers) hasRoom() bool {
	c := q.sender.conn
	out, copies := &c.stream.Out, false
	if q.feeding != nil {
		_, placed := c.placeIn(&q.feeding.answer)
		copies = !placed
	}
	// A peer with several rails has widened its byte window, so that they can all be kept busy.
	if out.Unacked() >= min(max(out.PeerWindow(), ByteWindow), maxWidening*ByteWindow) || copies && out.UnackedCopies() >= maxCopies {
		out.AskAck()
		return false
	}
	return true
}

// startNext settles the oldest offer whose body may go, and reports whether there was one.
func (q *Offers) startNext() bool {
	for _, o := range q.open {
		switch {
		case o.answer.Tag != 0:
			q.start(o, wire.Asked)
		case q.overdue && o.size() <= q.sender.room():
			q.sender.spent += uint64(o.size())
			q.answers = 0
			q.start(o, wire.Pushed)
		default:
			continue
		}
		return true
	}
	return false
}

func (q *Offers) start(o *Offer, mode uint8) {
	q.commit(o)
	q.settle(o, mode)
	q.feeding = o
}

// feed appends one item of the body that has been started. One that has no place is copied,
// unless the connection is closing and the outbox must take it all at once.
func (q *Offers) feed(closing bool) {
	o, c := q.feeding, q.sender.conn
	place, placed := c.placeIn(&o.answer)
	copies, n := !placed && !closing, min(o.size()-o.fed, maxPlacedItem)
	if copies {
		n = itemBody(n)
	}
	if !placed {
		c.Copied += int64(n)
	}
	piece := o.part.Cut(o.fed, o.fed+n)
	c.Writer.begin(wire.Item{Tag: wire.Body, Mode: wire.OfOffer, Payload: n}, copies)
	if copies {
		c.stream.Out.Append(piece.Bytes, true)
	} else {
		c.stream.Out.AppendPart(piece, place.Plus(o.fed), placed)
	}
	o.fed += n
	if o.fed == o.size() {
		c.stream.Out.AskAck() // The application may be waiting for its buffer.
		q.feeding, q.runEnd = nil, c.stream.Out.Written()
		q.finish(o)
	}
}

// commitEarly commits as much as Close could force on the peer, if that has earned it.
func (q *Offers) commitEarly() {
	if q.answers < answersToTrust || q.overdue {
		return
	}
	for _, o := range q.open {
		if o.state == tentative && q.owed+o.size() <= wire.MaxForced {
			q.commit(o)
		}
	}
}

func (q *Offers) commit(o *Offer) {
	if o.state == tentative {
		o.state = committed
		q.owed += o.size()
	}
	if o.caller != nil {
		o.caller.Wake()
	}
}

// settle tells the peer what becomes of an open offer.
func (q *Offers) settle(o *Offer, mode uint8) {
	c := q.sender.conn
	c.Writer.Send(wire.Item{Tag: wire.Settle, Mode: mode, Args: [wire.MaxArgs]uint64{o.number}}, nil)
	q.open = slices.DeleteFunc(q.open, func(other *Offer) bool { return other == o })
	if o.state == committed {
		q.owed -= o.size()
	}
	c.due.Mark(due.WakeWriter | due.WakeAckWaiters) // A send may be waiting to make an offer, or Close for this one.
}

func (q *Offers) finish(o *Offer) {
	o.part.Release()
	o.part = buffer.Part{}
	q.recycle(o)
}

func (q *Offers) recycle(o *Offer) {
	if !o.awaited && !o.part.Valid() {
		q.spare = append(q.spare, o)
	}
}

// close puts every message that counts as sent in the stream, and withdraws the others.
func (q *Offers) close() {
	for q.sender.conn.Writer.CanSend() && !q.Idle() {
		switch {
		case q.feeding != nil:
			q.feed(true)
		case q.open[0].state == tentative:
			q.withdraw(q.open[0])
		case q.open[0].answer.Tag != 0:
			q.start(q.open[0], wire.Asked)
		default:
			q.start(q.open[0], wire.Forced)
		}
	}
}

// Release gives the buffers back once the stream has ended. What was owed stays so.
func (q *Offers) Release() {
	q.owed = q.Owed()
	if q.feeding != nil {
		q.finish(q.feeding)
	}
	for _, o := range q.open {
		if o.state == tentative {
			o.state = retracted
		}
		q.finish(o)
	}
	q.open, q.feeding = nil, nil
}

// takeSpare returns one that has been used before, or else a new one.
func takeSpare[T any](spare *[]*T) *T {
	last := len(*spare) - 1
	if last < 0 {
		return new(T)
	}
	v := (*spare)[last]
	*spare = (*spare)[:last]
	return v
}

package engine

import (
	"context"
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/message"
)

// queuedOffers gives a connection's offers their clock.
type queuedOffers struct {
	*message.Offers
	e        *Engine
	answerBy deadline
	since    uint64 // The deadline was set when Unanswered gave this.
}

func (q *queuedOffers) init(e *Engine, offers *message.Offers) {
	q.Offers, q.e, q.answerBy.waiter = offers, e, q
}

// Wake implements [due.Caller], for the deadline. No call need be waiting for an answer.
func (q *queuedOffers) Wake() { q.e.due.Mark(due.Transmit | due.WakeAckWaiters) }

func (q *queuedOffers) advance() {
	switch since, waiting := q.Unanswered(); {
	case !waiting:
		q.answerBy.clear()
	case since != q.since:
		q.since = since
		q.answerBy.set(q.e, time.Now().Add(offerFor))
	case q.answerBy.passed:
		q.Overdue()
	}
	q.Advance()
}

func (q *queuedOffers) release() {
	q.answerBy.clear()
	q.Release()
}

// AwaitOffer ends a send that has left an offer. Any number of goroutines may call it.
func (m *Messages) AwaitOffer(ctx context.Context, offer *message.Offer) error {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	defer m.offers.Leave(offer)
	w := e.callers.join(&e.callers.others)
	defer e.callers.leave(w)

	offer.Notify(w)
	for !offer.Committed() {
		if err := m.messageError(ctx); err != nil {
			return err
		}
		e.waitContext(ctx, w)
	}
	if !m.offers.Idle() && e.pollable() {
		e.arrangePolling(true) // A body must not wait for the next sweep.
	}
	return nil
}

// AwaitPlaces comes before Close, which would have the peer copy the bodies that have no
// place yet. It waits for as long as the peer keeps answering.
func (m *Messages) AwaitPlaces(ctx context.Context) {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	for m.offers.Owed() > 0 && m.offers.answerBy.pending() && m.sendError(ctx) == nil {
		e.waitContext(ctx, &e.callers.closer)
	}
}

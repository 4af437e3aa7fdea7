package rdma

import (
	"context"
	"errors"

	"github.com/verbline/verbline/internal/card"
)

func init() {
	card.Install(card.Hooks[Host, QueuePair, Buffer, Memory, Pin, Target]{
		Examine:       (*Host).examine,
		Faults:        func(q *QueuePair) []card.Fault { return q.dev.probe.faults.all() },
		ExposeRelaxed: func(q *QueuePair, least, most int) (*Target, error) { return q.dev.expose(least, most, relaxed) },
		Pin:           attemptPin,
		Grant:         attemptGrant,
		KeyBits:       func(q *QueuePair, m *Memory, n int) int { return q.dev.keyBits(m, n) },
		Keep: func(ctx context.Context, h *Host, m *Memory, selector string, commit func() bool) error {
			sel, err := ParseSelector(selector)
			if err != nil {
				return err
			}
			return h.keep(ctx, m, sel, commit)
		},
		Used:     (*Buffer).used,
		Pressure: func(h *Host) (loans, keys bool) { return h.budget.pressure.now() },
		Usage: func(h *Host) card.Usage {
			return card.Usage{Registrations: h.budget.registrations.Load(), Refusals: h.budget.pressure.refusals.Load()}
		},
	})
}

func attemptPin(q *QueuePair, m *Memory, further bool) card.Attempt[*Pin] {
	dev := q.dev
	p, err := dev.pin(m, need{relaxed: true, urgent: true, again: further, further: further})
	if !errors.Is(err, errSlow) {
		return card.Attempt[*Pin]{Value: p, Err: err}
	}
	return later(dev, func() (*Pin, error) { return dev.pin(m, need{relaxed: true, again: further, further: further}) })
}

func attemptGrant(q *QueuePair, m *Memory, part []byte, g card.Grant) card.Attempt[*Target] {
	dev := q.dev
	t, err := dev.grant(m, part, g, true)
	if !errors.Is(err, errSlow) {
		return card.Attempt[*Target]{Value: t, Err: err}
	}
	return later(dev, func() (*Target, error) { return dev.grant(m, part, g, false) })
}

// later keeps dev open for a registration that may outlast its queue pair.
func later[T *Pin | *Target](dev *device, register func() (T, error)) card.Attempt[T] {
	dev.retain()
	return card.Attempt[T]{Finish: func() (T, error) {
		defer dev.release()
		return register()
	}}
}

package rdma

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/verbs"
)

// errSlow answers a need that is urgent, when meeting it would take long.
var errSlow = errors.New("rdma: the registration is a long one")

// A need describes the registration that some use of a Memory calls for.
type need struct {
	part    []byte       // If it is nil, all the memory is needed.
	exact   bool         // The registration must have no other bytes.
	rights  verbs.Access // With any, the registration's own key goes to a peer.
	private bool         // Nobody else may use it.
	relaxed bool         // It may have relaxed ordering.

	keep    bool // It is for Host.keep.
	urgent  bool // The caller holds a connection's lock.
	explain bool // A refusal will be logged, so it should give the numbers.
	again   bool // It was refused before, so a refusal neither counts nor presses others.
	further bool // It is for a connection's further rail.
}

// pin returns a registration that meets n, in use. It shares one where it can.
func (d *device) pin(m *Memory, n need) (*Pin, error) {
	if err := m.checkPinnable(d.host); err != nil {
		return nil, err
	}
	if n.part == nil {
		n.part, n.exact = m.bytes, true
	}
	b := &d.host.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		p := m.find(d, n)
		switch {
		case p == nil:
			return b.register(b.choose(m, d, n), n)
		case p.registering == nil:
			return b.use(p), nil
		case n.urgent && p.size > verbs.MaxQuickBytes:
			return nil, errSlow
		}
		registered := p.registering
		b.mu.Unlock()
		<-registered
		b.mu.Lock()
	}
}

// find returns a registration that meets n, which may still be under way, or nil.
func (m *Memory) find(dev *device, n need) *Pin {
	if n.private {
		return nil
	}
	withBytes := func(mem []byte) *Pin {
		p := m.pins[keyFor(dev, mem, n.rights)]
		if p == nil && n.relaxed {
			p = m.pins[keyFor(dev, mem, n.rights|relaxed)]
		}
		return p
	}
	if !n.exact {
		if whole := withBytes(m.bytes); whole != nil && whole.covers(n.part) {
			return whole
		}
	}
	return withBytes(n.part)
}

// choose returns the registration to make for n. One of all the memory serves every later
// need too, but is not worth half the budget for the sake of a small part.
func (b *budget) choose(m *Memory, dev *device, n need) *Pin {
	on, access := b.accountFor(m, n), n.rights
	if n.relaxed && on != kept { // Windows must be able to share what is kept.
		access |= relaxed
	}
	if !n.exact {
		whole := newPin(m, dev, m.bytes, access, on)
		cost := whole.cost()
		fits := cost <= b.room(on) && whole.covers(n.part)
		if fits && (on == kept || len(n.part) >= len(m.bytes)/2 || b.booked[callerLoans]+cost <= b.callerLimit()/2) {
			return whole
		}
	}
	return newPin(m, dev, n.part, access, on)
}

// register makes room for p and registers it. It lets go of b.mu meanwhile.
func (b *budget) register(p *Pin, n need) (*Pin, error) {
	m, cost := p.memory, p.cost()
	if err := b.admit(p, cost, n); err != nil {
		return nil, err
	}
	if n.urgent && p.size > verbs.MaxQuickBytes {
		return nil, errSlow
	}
	if !n.private {
		if m.pins == nil {
			m.pins = map[pinKey]*Pin{}
		}
		m.pins[p.pinKey] = p
	}
	p.registering = make(chan struct{})
	defer func() {
		close(p.registering)
		p.registering = nil
	}()

	// This one serves all that a relaxed one of the same bytes did.
	if twin := m.pins[keyFor(p.dev, p.mem, relaxed)]; p.access == 0 && twin != nil && twin.users == 0 {
		b.dropPins(twin)
	}
	if b.makeRoom(cost, p.account) < cost {
		p.forget()
		return nil, b.refuseMemory(p.account, cost, n, true)
	}
	var err error
	b.book(cost, p.account)
	b.unlocked(&b.registering, func() { err = p.register() })
	if err == nil {
		return p, nil
	}
	b.book(-cost, p.account)
	p.forget()
	if !looksLikeALimit(err) || p.account == kept {
		m.refused = time.Now() // In the other case the budget shrinks, to the same end.
	}
	return nil, b.kernelRefused(p.dev.name, cost, p.account, err)
}

// admit refuses a registration that unpinning what is idle could not make room for.
func (b *budget) admit(p *Pin, cost int64, n need) error {
	switch {
	case !n.keep && time.Since(p.memory.refused) < shrunkFor:
		return card.ErrNeverFits
	case cost > b.mostRoom(p.account):
		// It could never fit, so nobody is asked to give memory back for it.
		if !n.again {
			b.pressure.refusals.Add(1)
		}
		return b.explainRefusal(card.ErrNeverFits, p.account, cost, n)
	case p.account == callerLoans && b.booked[callerLoans]-b.evictable+cost > b.callerLimitFor(n):
		return b.refuseMemory(p.account, cost, n, false)
	}
	return nil
}

// refuseMemory asks for idle keys to be revoked, and for the library's loans to be
// returned too if those are in the way.
func (b *budget) refuseMemory(on account, cost int64, n need, byLoans bool) error {
	if !n.again {
		b.pressure.refused(byLoans)
	}
	return b.explainRefusal(card.ErrNoRoom, on, cost, n)
}

func (b *budget) explainRefusal(kind error, on account, cost int64, n need) error {
	switch {
	case !n.explain:
		return kind
	case on == kept:
		return &card.Refusal{Kind: kind, Err: b.explainKept(cost, nil)}
	}
	return &card.Refusal{Kind: kind, Err: b.explainLoan(cost)}
}

// asNoLoan turns the failure of a registration into the error that this package documents.
func asNoLoan(err error) error {
	switch {
	case err == nil:
		return nil
	case card.IsRefusal(err):
		return ErrNoLoan
	}
	return fmt.Errorf("%w: %w", ErrNoLoan, err)
}

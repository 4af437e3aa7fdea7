package rdma

import (
	"context"
	"errors"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/verbs"
)

// Borrowers look for pressure four times a second, and a recall takes a round trip more.
const (
	keepRetryEvery = 100 * time.Millisecond
	keepRetries    = 20
)

// keep registers all of m with each device that sel matches, and leaves it so until m is
// closed. It does that for every device or for none.
//
// Last of all it calls commit, which may refuse once ctx has ended. After a yes it cannot fail.
func (h *Host) keep(ctx context.Context, m *Memory, sel Selector, commit func() bool) error {
	var pins []*Pin
	var failure error
	err := h.eachPort(sel, func(dev *device, _ Port) bool {
		var p *Pin
		p, failure = dev.pinToKeep(ctx, m)
		if failure == nil {
			pins = append(pins, p)
		}
		return failure == nil
	})
	if failure == nil && verbs.IsShortage(err) {
		failure = err // Any other error means that there is no device to register with.
	}

	b := &h.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if failure == nil && !commit() {
		failure = ctx.Err()
	}
	if failure == nil && m.checkPinnable(h) == nil {
		b.markKept(m)
	}
	for _, p := range pins {
		b.release(p)
	}
	if m.host == h {
		// What is idle was made in vain, or is served by what is kept.
		b.dropPins(m.idlePins(func(p *Pin) bool { return !p.isKept() && (p.account == kept || m.kept) })...)
	}
	return failure
}

// pinToKeep waits a little if there is no room, for borrowers to give memory back.
func (d *device) pinToKeep(ctx context.Context, m *Memory) (*Pin, error) {
	for try := 0; ; try++ {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		press := try%int(pressedFor/keepRetryEvery) == 0 // The last refusal's pressure has run out.
		p, err := d.pin(m, need{keep: true, explain: true, again: !press})
		if !errors.Is(err, card.ErrNoRoom) || try == keepRetries {
			return p, err
		}
		time.Sleep(keepRetryEvery)
	}
}

// markKept moves m's registrations to the account that it is now on. The same pages are
// pinned either way. One that is being made stays where it was booked.
func (b *budget) markKept(m *Memory) {
	m.kept, m.refused = true, nil
	for _, p := range m.pins {
		if p.registering != nil {
			continue
		}
		b.use(p) // It leaves its idle list, and comes back to the one that it now belongs on.
		b.book(-p.cost(), p.account)
		p.account = kept
		b.book(p.cost(), kept)
		p.users--
		if p.users == 0 {
			b.beginIdling(p)
		}
	}
}

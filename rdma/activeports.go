package rdma

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/known"
	"github.com/verbline/verbline/internal/ports"
)

// knownPorts is what a survey has learned of the ports that one Selector matches.
type knownPorts struct {
	active *known.Fact[[]ports.Port]

	mu         sync.Mutex
	looked     bool
	previous   []ports.Port // The last look found these.
	hadSeveral bool         // Some look has found more than one.
	gained     bool         // A look has found a new port, which offers may lack.
	refreshed  time.Time    // The facts behind offers were last refreshed for a new port then.
}

func (h *Host) portsOf(sel Selector) *knownPorts {
	s := h.survey
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ports[sel] == nil {
		k := new(knownPorts)
		k.active = known.New(portsFor, func() ([]ports.Port, error) {
			active, err := h.findActivePorts(sel)
			k.record(active)
			return active, err
		})
		s.ports[sel] = k
	}
	return s.ports[sel]
}

// record takes in what a look has found. Several ports count as new at the first look, since
// a listener may have scanned when there were fewer.
func (k *knownPorts) record(active []ports.Port) {
	k.mu.Lock()
	defer k.mu.Unlock()
	isNew := func(p ports.Port) bool {
		_, listed := ports.Find(k.previous, p.ID)
		return !listed
	}
	several := len(active) > 1
	if (k.looked || several) && slices.ContainsFunc(active, isNew) {
		k.gained = true
	}
	k.looked, k.previous, k.hadSeveral = true, active, k.hadSeveral || several
}

func (k *knownPorts) hasHadSeveral() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.hadSeveral
}

// activePorts answers from what is known, and opens no device.
func (h *Host) activePorts(sel Selector) []ports.Port {
	active, _ := h.portsOf(sel).active.Get() // Usable says what is wrong.
	return active
}

// awaitFreshPorts waits for a fresh list of the ports and, if one is new, for offers to have
// it. Each of the two waits has the given patience.
func (h *Host) awaitFreshPorts(ctx context.Context, sel Selector, patience time.Duration) {
	k := h.portsOf(sel)
	k.active.AwaitFresh(ctx, patience)

	k.mu.Lock()
	if k.gained {
		k.gained, k.refreshed = false, time.Now()
		for _, fact := range h.survey.factsBehindOffers(sel) {
			fact.Refresh()
		}
	}
	deadline := k.refreshed.Add(patience)
	k.mu.Unlock()
	if !time.Now().Before(deadline) {
		return
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	for _, fact := range h.survey.factsBehindOffers(sel) {
		fact.Wait(ctx)
	}
}

// hasHadSeveralPorts looks again before it says no on an old answer, as a connection is bound by
// that for life. If it has no answer at all, it waits for one whatever the patience.
func (h *Host) hasHadSeveralPorts(sel Selector, patience time.Duration) bool {
	k := h.portsOf(sel)
	if !k.hasHadSeveral() {
		k.active.AwaitFresh(context.Background(), patience)
		_, _ = k.active.Get()
	}
	return k.hasHadSeveral()
}

func (h *Host) findActivePorts(sel Selector) (active []ports.Port, _ error) {
	driver, err := h.load()
	if err != nil {
		return nil, err
	}
	for _, p := range driver.Ports() {
		if p.Active && sel.matches(p.Device, p.Num) {
			active = append(active, ports.Port{
				ID: ports.ID{Device: p.Device, Num: p.Num}, InfiniBand: p.InfiniBand, IWARP: p.IWARP, Rate: p.Rate, NUMANode: p.NUMANode,
			})
		}
	}
	slices.SortFunc(active, func(a, b ports.Port) int { return a.Compare(b.ID) })
	return active, nil
}

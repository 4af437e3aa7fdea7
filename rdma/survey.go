package rdma

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/known"
)

const (
	// usableFor is how long Usable trusts that a device works. If the device has
	// gone since, a dial finds out a step later.
	usableFor = 30 * time.Second

	// sitesFor is longer than a listener's rescanAfter, because each entry of a
	// partition table can cost a firmware command.
	sitesFor = 5 * time.Second

	// portsFor is short because no event tells of a port that comes up on a device that is
	// not open, and a storm of dials that missed it would all take the other rails.
	portsFor = time.Second

	// recheckAfter lets the connections that lose a rail together share one look.
	recheckAfter = time.Second
)

// A survey holds what a Host has learned about its devices, so that no dial or offer
// has to ask them.
type survey struct {
	sources *sourceBook
	routing chan struct{} // It has a place for each route that is being resolved.
	load    portLoad

	mu        sync.Mutex
	usable    map[Selector]*known.Fact[struct{}]
	sites     map[Selector]*known.Fact[[]LocalSite]
	ports     map[Selector]*knownPorts
	listeners map[*Listener]struct{}
}

func newSurvey() *survey {
	return &survey{
		sources:   newSourceBook(),
		routing:   make(chan struct{}, maxRouting),
		usable:    map[Selector]*known.Fact[struct{}]{},
		sites:     map[Selector]*known.Fact[[]LocalSite]{},
		ports:     map[Selector]*knownPorts{},
		listeners: map[*Listener]struct{}{},
	}
}

// Usable returns nil if sel matches an active port, and otherwise says why not. It
// is cheap enough for every dial: callers share one look at the devices, and a
// failure that many of them meet is remembered for up to a second.
func (h *Host) Usable(sel Selector) error {
	if h.isZero() {
		return zeroError(h)
	}
	s := h.survey
	s.mu.Lock()
	fact := s.usable[sel]
	if fact == nil {
		fact = known.New(usableFor, func() (struct{}, error) {
			return struct{}{}, h.eachPort(sel, func(*device, Port) bool { return false })
		})
		s.usable[sel] = fact
	}
	s.mu.Unlock()
	_, err := fact.Get()
	return err
}

// Sites lists the InfiniBand ports that sel matches, and the RoCE ports too if
// roce is set. iWARP cannot do without rdma_cm.
//
// Without roce, only the first call waits for the devices. Later ones answer from what
// is known, which is refreshed in the background.
func (h *Host) Sites(sel Selector, roce bool) ([]LocalSite, error) {
	if h.isZero() {
		return nil, zeroError(h)
	}
	if roce {
		return h.findSites(sel, true) // Their GIDs change with the host's IP addresses.
	}
	s := h.survey
	s.mu.Lock()
	fact := s.sites[sel]
	if fact == nil {
		fact = known.New(sitesFor, func() ([]LocalSite, error) { return h.findSites(sel, false) })
		s.sites[sel] = fact
	}
	s.mu.Unlock()
	sites, err := fact.Get()
	return slices.Clone(sites), err
}

func (s *survey) addListener(l *Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners[l] = struct{}{}
}

func (s *survey) removeListener(l *Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.listeners, l)
}

// A refreshable is a [known.Fact] of any type.
type refreshable interface {
	Refresh()
	Wait(context.Context)
}

// factsBehindOffers returns the sites of sel, and its listeners' endpoints.
func (s *survey) factsBehindOffers(sel Selector) (facts []refreshable) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sites := s.sites[sel]; sites != nil {
		facts = append(facts, sites)
	}
	for l := range s.listeners {
		if l.opts.Selector == sel {
			facts = append(facts, l.scans)
		}
	}
	return facts
}

// portChanged refreshes everything in the background.
func (s *survey) portChanged() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, fact := range s.usable {
		fact.Refresh()
	}
	for _, fact := range s.sites {
		fact.Refresh()
	}
	for _, k := range s.ports {
		k.active.Refresh()
	}
	for l := range s.listeners {
		l.scans.Refresh()
	}
}

// deviceRemoved forgets what may have been true only of that device. A listener hears
// of it through its bindings.
func (s *survey) deviceRemoved() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, fact := range s.usable {
		fact.Forget()
	}
	for _, fact := range s.sites {
		fact.Forget()
	}
	for _, k := range s.ports {
		k.active.Forget()
	}
}

// recheckPorts is for when a rail has failed. No event tells of a port that was repaired
// on a device that is not open.
func (s *survey) recheckPorts() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, k := range s.ports {
		k.active.ForgetAfter(recheckAfter)
	}
	for _, fact := range s.sites {
		fact.ForgetAfter(recheckAfter)
	}
}

// wait returns when the looks that are running have let go of their devices.
func (s *survey) wait() {
	s.mu.Lock()
	usable, sites := slices.Collect(maps.Values(s.usable)), slices.Collect(maps.Values(s.sites))
	s.mu.Unlock()
	for _, fact := range usable {
		fact.Wait(context.Background())
	}
	for _, fact := range sites {
		fact.Wait(context.Background())
	}
}

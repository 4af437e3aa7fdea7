package handshake

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
)

// A chooser is what one side's handshakes share, so that they spread over the rails and
// keep off those that fail.
type chooser struct {
	mu sync.Mutex

	// claims count the queue pairs that are about to be made on each port. Without them,
	// all the dials of a storm would find the same port the least loaded.
	claims map[ports.ID]int

	// suspects go last until their time. Then one dial tries them, while the others wait for its result.
	suspects map[route]time.Time
}

// load counts a port's queue pairs and claims. The caller holds the chooser's lock.
func (s *Side) load(port ports.ID) int {
	return portHooks.QueuePairs(s.Host, port) + s.chooser.claims[port]
}

// claim adds to the ports' load until release is called, which may be done more than once.
// The caller holds c.mu, but not when it calls release.
func (c *chooser) claim(claimed ...ports.ID) (release func()) {
	if c.claims == nil {
		c.claims = map[ports.ID]int{}
	}
	for _, port := range claimed {
		c.claims[port]++
	}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, port := range claimed {
			c.claims[port]--
		}
		claimed = nil
	}
}

func (c *chooser) suspect(r route) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.suspects) >= maxRemembered {
		maps.DeleteFunc(c.suspects, func(_ route, until time.Time) bool { return now.After(until) })
	}
	if c.suspects == nil || len(c.suspects) >= maxRemembered {
		c.suspects = map[route]time.Time{}
	}
	c.suspects[r] = now.Add(rememberFor)
}

func (c *chooser) acquit(r route) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.suspects, r)
}

// onlySuspectsLeft reports whether every rail that is left to try has failed lately.
func (d *dialAttempt) onlySuspectsLeft() bool {
	c, now := &d.chooser, time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(d.ways) > 0 && !slices.ContainsFunc(d.ways, func(w way) bool {
		return w.tier == firstAddress && !now.Before(c.suspects[w.routeTo(d.Remote.Addr())])
	})
}

// takeNext removes the way to try next from d.ways, and claims its port.
func (d *dialAttempt) takeNext() (_ way, release func()) {
	c, now := &d.chooser, time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	best, bestStanding := 0, d.standingOf(0, now)
	for i := 1; i < len(d.ways); i++ {
		if s := d.standingOf(i, now); slices.Compare(s[:], bestStanding[:]) < 0 {
			best, bestStanding = i, s
		}
	}
	w := d.ways[best]
	d.ways = slices.Delete(d.ways, best, best+1)
	if r := w.routeTo(d.Remote.Addr()); !c.suspects[r].IsZero() && !now.Before(c.suspects[r]) {
		c.suspects[r] = now.Add(DialTimeout)
	}
	if w.Local == (ports.ID{}) {
		return w, func() {}
	}
	return w, c.claim(w.Local)
}

// A standing is what decides a way's turn, weightiest first. Less is better.
type standing [7]int

// standingOf is called under the chooser's lock.
func (d *dialAttempt) standingOf(i int, now time.Time) standing {
	w := &d.ways[i]
	suspect := count(now.Before(d.chooser.suspects[w.routeTo(d.Remote.Addr())]))
	if !d.ranked {
		return standing{suspect}
	}
	// Chance breaks the last tie, or processes that each make one connection would all take one port.
	return standing{d.Choice.dislike(w.RailID), suspect, int(w.tier), w.class,
		d.load(w.Local) + d.plan.remote(w).Load, turnOf(w.port, d.offer), rand.Int()}
}

// turnOf returns a port's place in the order in which the listener breaks ties.
func turnOf(port int, offer *wire.Offer) int {
	if port < offer.FirstPort {
		return port + len(offer.Ports)
	}
	return port
}

const (
	// These keep an offer within one line.
	maxPorts    = 16
	maxPortName = 32

	megabit = 1_000_000
)

// describePorts tells in offer which port has each endpoint and site, if there are several,
// and how loaded it is. It claims the port that an idle dialler will choose among each
// group of equals, until release is called.
func (s *Side) describePorts(offer *wire.Offer, ofEndpoints, ofSites []ports.ID) (release func()) {
	ids := slices.Concat(ofEndpoints, ofSites)
	slices.SortFunc(ids, ports.ID.Compare)
	ids = slices.Compact(ids)
	if len(ids) < 2 {
		return func() {}
	}
	ids = ids[:min(len(ids), maxPorts)]
	active := s.ActivePorts()
	offer.FirstPort = rand.N(len(ids))

	s.chooser.mu.Lock()
	defer s.chooser.mu.Unlock()
	leastLoaded := map[ports.Port]int{}
	for i, id := range ids {
		port, _ := ports.Find(active, id)
		name := id.String()
		offer.Ports = append(offer.Ports, wire.Port{
			Name: name[max(len(name)-maxPortName, 0):], InfiniBand: port.InfiniBand, Rate: port.Rate / megabit, Load: s.load(id),
			Endpoints: indicesOf(id, ofEndpoints), Sites: indicesOf(id, ofSites),
		})
		kind := ports.Port{InfiniBand: port.InfiniBand, IWARP: port.IWARP, Rate: port.Rate}
		least, seen := leastLoaded[kind]
		if !seen || cmp.Or(offer.Ports[i].Load-offer.Ports[least].Load, turnOf(i, offer)-turnOf(least, offer)) < 0 {
			leastLoaded[kind] = i
		}
	}
	var expected []ports.ID
	for _, i := range leastLoaded {
		expected = append(expected, ids[i])
	}
	return s.chooser.claim(expected...)
}

func indicesOf(id ports.ID, ids []ports.ID) (indices []int) {
	for i := range ids {
		if ids[i] == id {
			indices = append(indices, i)
		}
	}
	return indices
}

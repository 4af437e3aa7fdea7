package conn

import (
	"context"
	"net/netip"
	"sync"
	"time"
)

const (
	// A host is in a storm while this many of its handshakes are under way.
	stormHandshakes = 4

	// It is so for stormMemory, too, after a hello that says it is overloaded, or that came
	// slowHello or more after its connection.
	slowHello   = 50 * time.Millisecond
	stormMemory = 2 * time.Second

	// stormHelloWithin is how long the silent clients of such a host are waited for.
	stormHelloWithin = 5 * time.Second
)

// storms knows which hosts are dialling faster than they can send hellos. A silent
// client of one is most likely a dialler that has not had the processor yet.
type storms struct {
	mu     sync.Mutex
	weight map[netip.Addr]int
}

// helloArrived notes a handshake, which lasts until end is called.
func (s *storms) helloArrived(from netip.Addr, overloaded bool) (end func()) {
	if overloaded {
		s.add(from, stormHandshakes)
		time.AfterFunc(stormMemory, func() { s.add(from, -stormHandshakes) })
	}
	s.add(from, 1)
	return func() { s.add(from, -1) }
}

func (s *storms) add(host netip.Addr, weight int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.weight == nil {
		s.weight = map[netip.Addr]int{}
	}
	s.weight[host] += weight
	if s.weight[host] == 0 {
		delete(s.weight, host)
	}
}

func (s *storms) underWay(from netip.Addr) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.weight[from] >= stormHandshakes
}

// A dialStorm is the dials for whose sake a connection has put its own work off. The zero
// value is none.
type dialStorm struct {
	stormOver <-chan struct{} // It is closed when they have all connected.
}

// awaitCalm waits for the storm's end, but no longer than limit, as it may be a steady load.
func (s dialStorm) awaitCalm(ctx context.Context, limit time.Duration) {
	if s.stormOver == nil {
		return
	}
	select {
	case <-s.stormOver:
	case <-time.After(limit):
	case <-ctx.Done():
	}
}

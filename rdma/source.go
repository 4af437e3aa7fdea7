package rdma

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// sourcesFor is how long the list of the host's RDMA addresses is trusted.
	sourcesFor = time.Second

	// maxRemembered bounds the peers whose source address is remembered.
	maxRemembered = 4096

	// maxSources is how many addresses of each family on an interface are tried as sources.
	maxSources = 256
)

// A source is an address on an RDMA port, from which a route may lead that the kernel
// would not choose by itself.
type source struct {
	addr   netip.Addr
	iface  int
	device string
	port   int
}

// A destination is a peer's address, and the ports that may be used to reach it.
type destination struct {
	addr netip.Addr
	sel  Selector
}

// A sourceBook holds the host's sources, and which of them has led to each peer.
type sourceBook struct {
	listing turn // It guards the two fields below it.
	all     []source
	listed  time.Time

	mu     sync.Mutex
	worked map[destination]netip.Addr
}

func newSourceBook() *sourceBook {
	return &sourceBook{listing: newTurn(), worked: map[destination]netip.Addr{}}
}

// recall returns the source that last led to the destination, or the zero Addr.
func (b *sourceBook) recall(to destination) netip.Addr {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.worked[to]
}

// remember notes that src leads to the destination. The zero Addr forgets it.
func (b *sourceBook) remember(to destination, src netip.Addr) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !src.IsValid() {
		delete(b.worked, to)
		return
	}
	if len(b.worked) >= maxRemembered {
		clear(b.worked)
	}
	b.worked[to] = src
}

// sources lists the addresses on the ports that sel matches, as far as they can be
// found before ctx ends.
func (h *Host) sources(ctx context.Context, sel Selector) []source {
	b := h.survey.sources
	select {
	case b.listing <- struct{}{}:
		defer b.listing.give()
	case <-ctx.Done():
		return nil
	}
	all := b.all
	if len(all) == 0 || time.Since(b.listed) > sourcesFor {
		all = h.findSources()
		b.all, b.listed = all, time.Now()
	}
	return slices.DeleteFunc(slices.Clone(all), func(s source) bool { return !sel.matches(s.device, s.port) })
}

// findSources takes an interface's addresses to be on one port, so it binds only until
// it has found which.
func (h *Host) findSources() (found []source) {
	groups, _ := h.addresses()
	for _, group := range groups {
		for _, addr := range sample(group.Addrs) {
			device, port, _ := h.portOf(addr)
			if device == "" {
				continue
			}
			for _, addr := range group.Addrs[:min(len(group.Addrs), maxSources)] {
				found = append(found, source{addr: addr, iface: group.Interface, device: device, port: int(port)})
			}
			break
		}
	}
	return found
}

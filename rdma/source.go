package rdma

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/ports"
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
	listing turn // It guards the three fields below it.
	all     []source
	listed  time.Time
	leads   map[destination][]ports.Lead // These were found from all.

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
	b := h.openSourceBook(ctx)
	if b == nil {
		return nil
	}
	defer b.listing.give()
	return b.on(sel)
}

// leads lists the ports that have a route to a destination. The caller must not change the result.
func (h *Host) leads(ctx context.Context, to destination) []ports.Lead {
	driver, err := h.load()
	if err != nil {
		return nil
	}
	b := h.openSourceBook(ctx)
	if b == nil {
		return nil
	}
	defer b.listing.give()
	leads, known := b.leads[to]
	if !known {
		leads = findLeads(driver, b.on(to.sel), to.addr)
		b.leads[to] = leads
	}
	return leads
}

// openSourceBook returns the book with a recent list, or nil if ctx ends first. The caller
// must give back its turn.
func (h *Host) openSourceBook(ctx context.Context) *sourceBook {
	b := h.survey.sources
	select {
	case b.listing <- struct{}{}:
	case <-ctx.Done():
		return nil
	}
	if len(b.all) == 0 || time.Since(b.listed) > sourcesFor {
		b.all = h.findSources()
		b.listed, b.leads = time.Now(), map[destination][]ports.Lead{}
	}
	return b
}

func (b *sourceBook) on(sel Selector) []source {
	return slices.DeleteFunc(slices.Clone(b.all), func(s source) bool { return !sel.matches(s.device, s.port) })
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

package rdma

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/known"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/verbs"
)

func init() {
	ports.Install(ports.Hooks[Host, Options, Listener, LocalSite, QueuePair]{
		Active:     func(h *Host, opts Options) []ports.Port { return h.activePorts(opts.Selector) },
		AwaitFresh: func(ctx context.Context, h *Host, opts Options) { h.awaitFreshPorts(ctx, opts.Selector) },
		HadSeveral: func(h *Host, opts Options) bool { return h.hasHadSeveralPorts(opts.Selector) },
		Recheck:    func(h *Host) { h.survey.recheckPorts() },
		Leads: func(ctx context.Context, h *Host, opts Options, dst netip.Addr) []ports.Lead {
			return h.leads(ctx, destination{dst.Unmap(), opts.Selector})
		},
		ResolveFrom: func(ctx context.Context, h *Host, opts Options, src netip.Addr, dst netip.AddrPort) (*QueuePair, error) {
			id, err := h.resolveFrom(ctx, src, dst, opts)
			if err != nil {
				return nil, err
			}
			return h.queuePairFor(id, opts)
		},
		QueuePairs: func(h *Host, port ports.ID) int { return h.survey.load.of(port) },
		OfEndpoint: (*Listener).portOf,
		OfSite:     func(s LocalSite) ports.ID { return ports.ID{Device: s.device, Num: int(s.port)} },
	})
}

// knownPorts is what a survey has learned of the ports that one Selector matches.
type knownPorts struct {
	active     *known.Fact[[]ports.Port]
	hadSeveral atomic.Bool // Some look has found more than one active.

	// Only the looks use these, and they run one at a time.
	looked   bool
	previous []ports.Port
}

// gains reports whether a look has found a port that the one before had not. The first look
// finds one if there are several, since a listener may have scanned when there were fewer.
func (k *knownPorts) gains(active []ports.Port) bool {
	previous, looked := k.previous, k.looked
	k.previous, k.looked = active, true
	if !looked {
		return len(active) > 1
	}
	return slices.ContainsFunc(active, func(p ports.Port) bool {
		return !slices.ContainsFunc(previous, func(old ports.Port) bool { return old.ID == p.ID })
	})
}

func (h *Host) portsOf(sel Selector) *knownPorts {
	s := h.survey
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ports[sel] == nil {
		k := new(knownPorts)
		k.active = known.New(portsFor, func() ([]ports.Port, error) {
			active, err := h.findActivePorts(sel)
			if len(active) > 1 {
				k.hadSeveral.Store(true)
			}
			if k.gains(active) {
				s.catchUp(sel) // Whoever awaits this look then has the new port in the next offer.
			}
			return active, err
		})
		s.ports[sel] = k
	}
	return s.ports[sel]
}

// activePorts answers from what is known, and opens no device.
func (h *Host) activePorts(sel Selector) []ports.Port {
	active, _ := h.portsOf(sel).active.Get() // Usable says what is wrong.
	return active
}

func (h *Host) awaitFreshPorts(ctx context.Context, sel Selector) {
	h.portsOf(sel).active.AwaitFresh(ctx, portsPatience)
}

// hasHadSeveralPorts looks again before it says no on an old answer, as a connection is bound by
// that for life.
func (h *Host) hasHadSeveralPorts(sel Selector) bool {
	k := h.portsOf(sel)
	if !k.hadSeveral.Load() {
		k.active.AwaitFresh(context.Background(), helloPatience)
	}
	if !k.hadSeveral.Load() {
		_, _ = k.active.Get() // If nothing is known, this waits for as long as it takes.
	}
	return k.hadSeveral.Load()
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

// sourcesToAsk is how many of a port's addresses are asked for a route to one peer.
const sourcesToAsk = 4

// findLeads asks first of the sources that are most like the destination, since a source
// rule usually covers the addresses of one plan.
func findLeads(driver verbs.Driver, sources []source, dst netip.Addr) (leads []ports.Lead) {
	sources = slices.DeleteFunc(sources, func(s source) bool { return s.addr.Is4() != dst.Is4() })
	slices.SortStableFunc(sources, func(a, b source) int { return ports.SharedBits(b.addr, dst) - ports.SharedBits(a.addr, dst) })
	asked := map[ports.ID]int{}
	for _, src := range sources {
		port := ports.ID{Device: src.device, Num: src.port}
		if src.addr == dst {
			return []ports.Lead{{Port: port, Source: dst, OnLink: true}} // The peer is on this host.
		}
		if asked[port] >= sourcesToAsk {
			continue
		}
		asked[port]++
		if route := driver.Route(src.iface, src.addr, dst); route != verbs.NoRoute {
			asked[port] = sourcesToAsk
			leads = append(leads, ports.Lead{Port: port, Source: src.addr, OnLink: route == verbs.OnLink})
		}
	}
	return leads
}

// A portLoad counts a Host's queue pairs on each port.
type portLoad struct {
	mu     sync.Mutex
	counts map[ports.ID]int
}

func (l *portLoad) add(p Port, n int) {
	id := ports.ID{Device: p.Device, Num: p.Num}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.counts == nil {
		l.counts = map[ports.ID]int{}
	}
	l.counts[id] += n
}

func (l *portLoad) of(port ports.ID) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.counts[port]
}

package rdma

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/verbs"
)

func init() {
	ports.Install(ports.Hooks[Host, Options, Listener, LocalSite, QueuePair]{
		Active: func(h *Host, opts Options) []ports.Port { return h.activePorts(opts.Selector) },
		AwaitFresh: func(ctx context.Context, h *Host, opts Options, patience time.Duration) {
			h.awaitFreshPorts(ctx, opts.Selector, patience)
		},
		HadSeveral: func(h *Host, opts Options, patience time.Duration) bool {
			return h.hasHadSeveralPorts(opts.Selector, patience)
		},
		Recheck: func(h *Host) { h.survey.recheckPorts() },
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

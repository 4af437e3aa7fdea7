package handshake

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A planner finds the ways to the listener that made an offer.
type planner struct {
	*Side
	offer *wire.Offer
	host  netip.Addr // TCP reached the listener there.
}

func (p planner) has(features wire.Features) bool {
	return (p.Features & p.offer.Features).Has(features)
}

// hasChoice reports whether either end has several ports, and the listener can move from one to another.
func (p planner) hasChoice() bool {
	return p.has(wire.Rails) && (len(p.offer.Ports) > 1 || len(p.ActivePorts()) > 1)
}

// endpointWays puts first the address that TCP reached, and then those of its family.
func (p planner) endpointWays() (ways []way) {
	for i, e := range p.offer.Endpoints {
		if e.Addr.IsValid() && p.allows(e.Addr.Addr()) {
			ways = append(ways, way{endpoint: e, port: p.portWith(func(port wire.Port) []int { return port.Endpoints }, i)})
		}
	}
	distance := func(w way) int {
		addr := w.endpoint.Addr.Addr()
		return count(addr != p.host) + count(addr.Is4() != p.host.Is4())
	}
	slices.SortStableFunc(ways, func(a, b way) int { return distance(a) - distance(b) })
	return ways
}

// siteWays lists the pairs of sites that look to be joined. If withoutCM is set, the
// listener's RoCE endpoints count as sites.
func (p planner) siteWays(withoutCM bool) (ways []way) {
	var peers []way
	for i, site := range p.offer.Sites {
		port := p.portWith(func(port wire.Port) []int { return port.Sites }, i)
		peers = append(peers, way{port: port, pair: &sitePair{peer: p.inPartition(rdma.Site(site)), index: i}})
	}
	if withoutCM && p.has(wire.MorePairs) {
		for _, w := range p.endpointWays() {
			if !w.endpoint.IWARP {
				peers = append(peers, way{port: w.port, pair: &sitePair{peer: siteAt(w.endpoint), index: notOffered}})
			}
		}
	}
	if len(peers) == 0 {
		return nil
	}
	locals := p.localSites()
	if !p.ByHand && slices.ContainsFunc(peers, func(w way) bool { return w.pair.peer.Ethernet }) {
		locals = append(locals, p.roceSites()...)
	}
	for _, w := range peers {
		for _, local := range locals {
			if local.Reaches(w.pair.peer) && p.allows(w.pair.peer.GID) {
				ways = append(ways, way{port: w.port, reach: sameFabricPrefix, pair: &sitePair{local, w.pair.peer, w.pair.index}})
			}
		}
	}
	return ways
}

// portWith returns the offer's port whose list has index i, or -1.
func (p planner) portWith(list func(wire.Port) []int, i int) int {
	return slices.IndexFunc(p.offer.Ports, func(port wire.Port) bool { return slices.Contains(list(port), i) })
}

// remote returns what the offer says of a way's port, which may be nothing.
func (p planner) remote(w *way) wire.Port {
	if w.port < 0 {
		return wire.Port{}
	}
	return p.offer.Ports[w.port]
}

// rankedWays pairs the two hosts' ports, and returns every way that is worth a try, best first.
func (p planner) rankedWays(ctx context.Context) []way {
	var ways, unpaired []way
	for _, w := range p.endpointWays() {
		led := p.leadsTo(ctx, w)
		ways = append(ways, led...)
		if len(led) == 0 || led[0].source.IsValid() {
			// What is known of this host may be out of date, or the cables may cross.
			w.Remote, w.tier = p.remote(&w).Name, lastResort
			unpaired = append(unpaired, w)
		}
	}
	for _, w := range p.siteWays(false) {
		w.Rail, _ = p.railFrom(portHooks.OfSite(w.pair.local), &w)
		w.InfiniBand = !w.pair.local.Ethernet
		ways = append(ways, w)
	}
	ways = append(pairPorts(ways), unpaired...)
	rank(ways)
	return ways
}

// leadsTo returns an endpoint's way from each local port that has a route to it. Where there
// are several, the kernel would always take the same, so each names its source.
func (p planner) leadsTo(ctx context.Context, w way) (ways []way) {
	leads := portHooks.Leads(ctx, p.Host, p.Options, w.endpoint.Addr.Addr())
	onLink := slices.ContainsFunc(leads, func(l ports.Lead) bool { return l.OnLink })
	rivals := 0
	for _, lead := range leads {
		if lead.OnLink != onLink {
			continue
		}
		rivals++
		rail, active := p.railFrom(lead.Port, &w)
		if !active || rail.IWARP != w.endpoint.IWARP || w.port >= 0 && rail.InfiniBand != p.remote(&w).InfiniBand {
			continue
		}
		w.Rail, w.source, w.reach = rail, lead.Source, routed
		if onLink {
			w.reach = sameSubnet
		}
		ways = append(ways, w)
	}
	if rivals == 1 && len(ways) == 1 {
		ways[0].source = netip.Addr{}
	}
	return ways
}

// railFrom describes the rail from a local port along w, and reports whether that port is
// known to be active.
func (p planner) railFrom(local ports.ID, w *way) (Rail, bool) {
	remote := p.remote(w)
	port, active := ports.Find(p.ActivePorts(), local)
	rail := Rail{RailID: RailID{local, remote.Name}, InfiniBand: port.InfiniBand, IWARP: port.IWARP, Rate: port.Rate, NUMANode: port.NUMANode}
	if w.port >= 0 {
		rail.Rate = min(port.Rate/megabit, max(remote.Rate, 0)) * megabit
	}
	return rail, active
}

// pairPorts gives each port one partner, as far as the two hosts have as many, and sets the
// tier of each way. It drops the other ways through rdma_cm, which would make a full mesh.
// Other pairs of sites stay as a last resort, since only a proof tells two fabrics apart.
func pairPorts(ways []way) []way {
	surest := map[int]reach{}
	for i, w := range ways {
		ways[i].tier, surest[w.port] = lastResort, max(surest[w.port], w.reach)
	}
	localRails, remoteRails := map[ports.ID]int{}, map[int]int{}
	shared := func(w *way) int { return localRails[w.Local] + remoteRails[w.port] }
	for {
		var best *way
		for i := range ways {
			w := &ways[i]
			wanted := w.reach == surest[w.port] && (localRails[w.Local] == 0 || remoteRails[w.port] == 0)
			if wanted && (best == nil || cmp.Or(shared(w)-shared(best), compareMatches(w, best)) < 0) {
				best = w
			}
		}
		if best == nil {
			return slices.DeleteFunc(ways, func(w way) bool { return w.tier == lastResort && w.pair == nil })
		}
		localRails[best.Local]++
		remoteRails[best.port]++
		next := firstAddress
		for i := range ways {
			if w := &ways[i]; w.Local == best.Local && w.port == best.port {
				w.tier = otherAddress
				if next == firstAddress && w.reach == best.reach {
					w.tier, next = firstAddress, otherAddress
				}
			}
		}
	}
}

// compareMatches is negative if a's two ports belong together more than b's do. Hosts of one
// cluster are built alike, so the last signs are the ports' names and their order.
func compareMatches(a, b *way) int {
	nearness := func(w *way) int {
		if w.reach != routed {
			return 0
		}
		return ports.SharedBits(w.source, w.endpoint.Addr.Addr())
	}
	namesakes := func(w *way) int { return count(w.Local.String() == w.Remote) }
	return cmp.Or(cmp.Compare(b.reach, a.reach), cmp.Compare(b.Rate, a.Rate), namesakes(b)-namesakes(a), nearness(b)-nearness(a),
		a.Local.Compare(b.Local), a.port-b.port)
}

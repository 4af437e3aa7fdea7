package handshake

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

var portHooks = ports.Installed[rdma.Host, rdma.Options, rdma.Listener, rdma.LocalSite, rdma.QueuePair]()

// A RailID names a rail at its dialler, and stays the same from one handshake to the next.
type RailID struct {
	Local  ports.ID
	Remote string // Remote is the listener's name for its port, and empty if it has only one.
}

// A Rail is a local port and one of the listener's that it should reach. Only a proof shows
// that it does.
type Rail struct {
	RailID
	InfiniBand, IWARP bool

	Rate     int64 // Rate is that of the slower port in bits a second, or 0 if unknown.
	NUMANode int   // NUMANode is that of the local port, and negative if unknown.
}

// Equals reports whether the two are known to be as good as each other, so that load may
// be spread over them.
func (r Rail) Equals(other Rail) bool {
	return r.Rate > 0 && r.Rate == other.Rate && r.InfiniBand == other.InfiniBand && r.IWARP == other.IWARP
}

// A Choice steers a dialler among the rails. It has no effect with a listener that lacks
// [wire.Rails].
type Choice struct {
	// Avoid puts these rails last, and before them the others that have one of their ports.
	Avoid []RailID

	// Only, if not empty, rules out all other rails.
	Only []RailID
}

// dislike counts the ports that r shares with the avoided rail that is most like it.
func (c Choice) dislike(r RailID) (most int) {
	for _, avoided := range c.Avoid {
		most = max(most, count(avoided.Local == r.Local || r.Local == ports.ID{})+count(avoided.Remote == r.Remote))
	}
	return most
}

// ActivePorts lists the ports that this side may use. The caller must not change the result.
func (s *Side) ActivePorts() []ports.Port {
	if s.Disabled {
		return nil
	}
	return portHooks.Active(s.Host, s.Options)
}

const (
	// portsPatience bounds a wait for a new look at the ports. Reading a port's state can wait
	// for firmware that has stopped.
	portsPatience = 250 * time.Millisecond

	// portsPatienceBeforeHello is shorter, since a listener takes a silent client for a plain one.
	portsPatienceBeforeHello = 100 * time.Millisecond
)

// awaitFreshPorts comes before a rail is offered or chosen, since the connection keeps it. It
// leaves a hurried caller most of its time.
func (s *Side) awaitFreshPorts(ctx context.Context) {
	patience := portsPatience
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/8)
	}
	portHooks.AwaitFresh(ctx, s.Host, s.Options, patience)
}

// Rails returns the rails to the listener that made an offer, best first, whatever their
// load and whether or not they have failed. It sends nothing.
func (s *Side) Rails(ctx context.Context, offer *wire.Offer, call Call) []Rail {
	p := planner{Side: s, offer: offer, host: call.Remote.Addr()}
	if !p.has(wire.Rails) {
		return nil
	}
	return railsOf(p.rankedWays(ctx))
}

func railsOf(ways []way) (rails []Rail) {
	for _, w := range ways {
		if w.tier == firstAddress {
			rails = append(rails, w.Rail)
		}
	}
	return rails
}

// A way is one thing to try: an endpoint, or else a pair of sites.
type way struct {
	Rail     // Its Local is zero if no port is known to lead there.
	endpoint wire.Endpoint
	source   netip.Addr // If it is not valid, the kernel's routes choose.
	pair     *sitePair

	port  int // This is the listener's port, as an index into the offer's.
	reach reach
	tier  tier
	class int // Equal rails have the same class, and better ones a lower one.
}

// A reach says how surely a way leads to the listener. A greater one is surer.
type reach uint8

const (
	unknownReach reach = iota
	sameFabricPrefix
	routed
	sameSubnet
)

// A tier is a group of ways, all of which are tried before those of the next.
type tier uint8

const (
	firstAddress tier = iota // Each rail has one such way.
	otherAddress
	lastResort // These are the ways between ports that were not paired.
)

// A route names a way among those to all hosts. It has the host that made the offer, so
// that no host can get another's address remembered as dead.
type route struct {
	host, offered netip.Addr
	from          ports.ID // It is zero if the kernel's routes choose.
}

func (w *way) routeTo(host netip.Addr) route {
	switch {
	case w.pair != nil:
		return route{host, w.pair.peer.GID, portHooks.OfSite(w.pair.local)}
	case w.source.IsValid():
		return route{host, w.endpoint.Addr.Addr(), w.Local}
	}
	return route{host: host, offered: w.endpoint.Addr.Addr()}
}

// rank sorts ways by tier and class, and numbers the classes. Of rails that cannot be
// compared, the one that came earlier stays ahead.
func rank(ways []way) {
	slices.SortStableFunc(ways, func(a, b way) int { return cmp.Compare(a.tier, b.tier) })

	// A rail of unknown rate loses to no other on its link layer.
	fastest := map[bool]int64{}
	for i := range ways {
		w := &ways[i]
		w.class = slices.IndexFunc(ways[:i], func(earlier way) bool { return w.Equals(earlier.Rail) })
		if w.class < 0 {
			w.class = i
		}
		if w.tier == firstAddress {
			fastest[w.InfiniBand] = max(fastest[w.InfiniBand], w.Rate)
		}
	}
	rate := func(w way) int64 { return cmp.Or(w.Rate, fastest[w.InfiniBand]) }
	slices.SortStableFunc(ways, func(a, b way) int {
		return cmp.Or(cmp.Compare(a.tier, b.tier), count(b.InfiniBand)-count(a.InfiniBand), cmp.Compare(rate(b), rate(a)), a.class-b.class)
	})
	for i := range ways {
		ways[i].class = i
		if i > 0 && ways[i].Equals(ways[i-1].Rail) {
			ways[i].class = ways[i-1].class
		}
	}
}

func count(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

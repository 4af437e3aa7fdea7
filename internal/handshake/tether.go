package handshake

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/tether"
	"github.com/verbline/verbline/internal/pace"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

const (
	// tetherTimeout bounds a try on one rail.
	tetherTimeout = 2 * time.Second

	// nextTryAfter is when the next rail is tried as well, if a try has had no answer.
	nextTryAfter = 250 * time.Millisecond

	// afterRefusal is how long the other rails have once one has refused, and all have been begun.
	afterRefusal = 500 * time.Millisecond

	// maxTetherWays bounds the tries of one search.
	maxTetherWays = 16

	// On soft-iWARP a proof that is sent before the peer is ready can stay unread, and no line
	// can say when that is.
	iwarpSettles = 10 * time.Millisecond

	// Nobody can listen on unusedPort, so a request for it is refused by the peer's kernel,
	// whether or not its process is running.
	unusedPort = 0
)

// searchPace bounds the searches for a tether to one process.
var searchPace = pace.Rule{Turns: 4, Lease: 2 * tetherTimeout}

// A tetherWay is an endpoint of the peer's, and where to reach it from.
type tetherWay struct {
	endpoint wire.Endpoint
	source   netip.Addr // If it is not valid, the routes choose.
}

func (w tetherWay) asksHost() bool { return w.endpoint.Addr.Port() == unusedPort }

// Tether tries each rail once, except those from the port avoid, and returns the first
// tether that is proved. If askHost is set, it also finds out whether the peer's host answers.
func (a *Anchor) Tether(ctx context.Context, avoid link.Port, askHost bool) (link.Tether, path.Finding) {
	contact, began := a.peerContact(), time.Now()
	if len(contact.Endpoints) == 0 {
		return nil, path.NoAnswer
	}
	peer := a.side.sought.hold(contact.Endpoints)
	defer a.side.sought.release(peer)
	var turn dialTurn
	defer func() { turn.end() }()
	var ok bool
	turn.server, ok = peer.searches.Wait(ctx, searchPace)
	if ok {
		turn.device, ok = a.side.dialling.Wait(ctx, devicePace)
	}
	if !ok {
		return nil, path.NoAnswer
	}

	s := tetherSearch{Side: a.side, peer: peer, secret: contact.Secret, avoid: ports.ID{Device: avoid.Device, Num: avoid.Num}}
	ways := a.waysTo(ctx, contact.Endpoints, s.avoid)
	if askHost {
		for _, w := range ways {
			w.endpoint.Addr = netip.AddrPortFrom(w.endpoint.Addr.Addr(), unusedPort)
			ways = append(ways, w)
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	return s.race(ctx, cancel, peer.arrange(ways, began))
}

// waysTo puts last the ways that share an address with the socket, which is likely to have failed.
func (a *Anchor) waysTo(ctx context.Context, endpoints []wire.Endpoint, avoid ports.ID) (ways []tetherWay) {
	for _, e := range endpoints {
		leads := portHooks.Leads(ctx, a.side.Host, a.side.Options, e.Addr.Addr())
		onLink := slices.ContainsFunc(leads, func(l ports.Lead) bool { return l.OnLink })
		for _, lead := range leads {
			if lead.OnLink == onLink && lead.Port != avoid {
				ways = append(ways, tetherWay{e, lead.Source})
			}
		}
		if len(leads) == 0 {
			ways = append(ways, tetherWay{endpoint: e}) // What is known of this host may be out of date.
		}
	}
	risk := func(w tetherWay) int {
		to := w.endpoint.Addr.Addr()
		return 2*count(to == a.call.Remote.Addr()) + 2*count(w.source == a.call.Local.Addr()) + count(to.Is4() != a.call.Remote.Addr().Is4())
	}
	slices.SortStableFunc(ways, func(v, w tetherWay) int { return risk(v) - risk(w) })
	return ways[:min(len(ways), maxTetherWays)]
}

// A tetherSearch is one call of [Anchor.Tether], once it has its turn.
type tetherSearch struct {
	*Side
	peer   *soughtPeer
	secret []byte
	avoid  ports.ID
}

// A tetherTry is what came of one way. Exactly one of tether and err is set.
type tetherTry struct {
	way    tetherWay
	tether *tether.Tether
	err    error
}

// race begins each way when the one before has failed or is slow, so a dead rail costs little.
// It ends ctx with cancel, and returns when no try is left.
func (s tetherSearch) race(ctx context.Context, cancel context.CancelFunc, ways []tetherWay) (_ link.Tether, found path.Finding) {
	tries, out := make(chan tetherTry), 0
	defer func() {
		cancel()
		for range out {
			if spare := <-tries; spare.tether != nil {
				spare.tether.Destroy()
			}
		}
	}()

	for {
		var next <-chan time.Time
		switch {
		case len(ways) > 0 && ctx.Err() == nil:
			w := ways[0]
			ways, out, next = ways[1:], out+1, time.After(nextTryAfter)
			go func() {
				t, err := s.try(ctx, w)
				tries <- tetherTry{w, t, err}
			}()
		case out == 0:
			return nil, found
		case found == path.Refused:
			defer time.AfterFunc(afterRefusal, cancel).Stop()
		}
		select {
		case <-next:
		case got := <-tries:
			out--
			switch {
			case got.tether != nil:
				s.peer.worked(got.way)
				return got.tether, found
			case errors.Is(got.err, rdma.ErrRejected) && got.way.asksHost():
				found = max(found, path.HostAnswers)
			case errors.Is(got.err, rdma.ErrRejected):
				found = path.Refused
			case errors.Is(got.err, rdma.ErrUnreachable), errors.Is(got.err, context.Canceled) && found == path.Refused:
				s.peer.wasSilent(got.way)
			}
		}
	}
}

var errUselessPort = errors.New("the route leads through a port that is of no use")

func (s tetherSearch) try(ctx context.Context, w tetherWay) (*tether.Tether, error) {
	ctx, cancel := context.WithTimeout(ctx, tetherTimeout)
	defer cancel()
	qp, err := request{host: s.Host, options: s.Options, source: w.source, endpoint: w.endpoint}.resolve(ctx)
	if err != nil {
		return nil, err
	}
	port := qp.Port()
	if port.IWARP != w.endpoint.IWARP || s.avoid == (ports.ID{Device: port.Device, Num: port.Num}) {
		qp.Close()
		return nil, errUselessPort
	}
	t, err := tether.New(qp, true)
	if err != nil {
		return nil, err
	}
	err = qp.Connect(ctx, wire.AppendRequest(nil, s.secret, port.MTU), w.endpoint.MTU)
	if err == nil && port.IWARP {
		time.Sleep(iwarpSettles)
	}
	if err == nil {
		err = t.Open(ctx)
	}
	if err != nil {
		t.Destroy()
		return nil, err
	}
	return t, nil
}

// A soughtPeer is what the searches for a tether to one process share. When a rail fails under
// a thousand connections, only the first few wait to find that out.
type soughtPeer struct {
	key      netip.AddrPort
	holders  int // The mutex of soughtPeers guards it.
	searches pace.Queue

	mu       sync.Mutex
	best     tetherWay
	silentAt map[tetherWay]time.Time
}

// arrange puts first the way that worked last, and drops those that have been silent since
// the search joined the queue.
func (p *soughtPeer) arrange(ways []tetherWay, began time.Time) []tetherWay {
	p.mu.Lock()
	defer p.mu.Unlock()
	slices.SortStableFunc(ways, func(v, w tetherWay) int { return count(w == p.best) - count(v == p.best) })
	return slices.DeleteFunc(ways, func(w tetherWay) bool { return p.silentAt[w].After(began) })
}

func (p *soughtPeer) worked(w tetherWay) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.best = w
	delete(p.silentAt, w)
}

func (p *soughtPeer) wasSilent(w tetherWay) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.silentAt == nil || len(p.silentAt) >= maxRemembered {
		p.silentAt = map[tetherWay]time.Time{}
	}
	p.silentAt[w] = time.Now()
}

// soughtPeers keeps each peer for as long as a search holds it.
type soughtPeers struct {
	mu   sync.Mutex
	held map[netip.AddrPort]*soughtPeer
}

// hold knows a process by the least of its endpoints.
func (s *soughtPeers) hold(endpoints []wire.Endpoint) *soughtPeer {
	key := slices.MinFunc(endpoints, func(a, b wire.Endpoint) int { return a.Addr.Compare(b.Addr) }).Addr
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held == nil {
		s.held = map[netip.AddrPort]*soughtPeer{}
	}
	if s.held[key] == nil {
		s.held[key] = &soughtPeer{key: key}
	}
	s.held[key].holders++
	return s.held[key]
}

func (s *soughtPeers) release(p *soughtPeer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.holders--
	if p.holders == 0 {
		delete(s.held, p.key)
	}
}

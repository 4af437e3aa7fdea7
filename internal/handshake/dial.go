package handshake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// portTries is how often to try one endpoint. On iWARP the local port that rdma_cm
// picks may be taken by a TCP socket.
const portTries = 8

// A Call is what one side knows of a connection. Only a dialler sets Timeout and Insist.
type Call struct {
	Local, Remote netip.AddrPort // These are the socket's addresses.
	Timeout       time.Duration  // Timeout bounds the steps on RDMA.
	Messages      bool           // Messages is set for a message connection.
	Again         bool           // Again is set after a failover, when the socket carries payload too.
	Insist        bool           // Insist tries even a path that failed recently.
}

// CallOn describes the connection that socket carries.
func CallOn(socket net.Conn, messages bool) Call {
	return Call{Local: AddrPort(socket.LocalAddr()), Remote: AddrPort(socket.RemoteAddr()), Timeout: DialTimeout, Messages: messages}
}

// Hello opens a handshake.
func (s *Side) Hello(lines Lines, call Call) error {
	return lines.Send(&wire.Line{Hello: &wire.Hello{
		Terms: s.terms(call.Messages), Kind: kind(call.Messages), From: call.Local, BypassProxy: s.BypassProxy,
	}})
}

// Dial conducts the rest of the dialler's handshake. After an error the caller
// must end lines.
func (s *Side) Dial(ctx context.Context, lines Lines, call Call) (Outcome, error) {
	line, err := lines.Receive()
	if err != nil {
		return Outcome{}, err
	}
	offer := line.Offer
	if offer == nil {
		return Outcome{}, errOutOfTurn
	}
	outcome, err := s.followOffer(ctx, lines, offer, call)
	return s.applyTerms(outcome, call.Messages), err
}

func (s *Side) followOffer(ctx context.Context, lines Lines, offer *wire.Offer, call Call) (Outcome, error) {
	if served := cmp.Or(offer.Kind, wire.KindStream); served != kind(call.Messages) {
		return mismatch(kind(call.Messages), served), nil
	}
	if offer.Refusal != nil {
		return Outcome{Refusal: cmp.Or(s.Unable(), peerRefusal(offer.Refusal)), Peer: offer.Terms}, nil
	}

	d := dial{Side: s, Call: call, attempt: beginAttempt(ctx, lines, call.Timeout), offer: offer, options: s.Options, tried: map[netip.Addr]*Refusal{}}
	d.options.TrafficClass = cmp.Or(d.options.TrafficClass, offer.TrafficClass)
	failure := d.run()
	decided := time.Now()
	outcome, err := d.conclude(failure, offer.Terms)
	if err != nil || time.Since(decided) > minTimeToJudge {
		return outcome, err // A paused server says nothing about the paths to its host.
	}
	if d.via.IsValid() && (outcome.Refusal == nil || outcome.Refusal.Code == Path) {
		d.tried[d.via] = outcome.Refusal
	}
	d.rememberPaths()
	return outcome, nil
}

// A dial is the dialler's state from the offer to the verdicts.
type dial struct {
	*Side
	Call
	*attempt
	offer   *wire.Offer
	options rdma.Options
	via     netip.Addr              // This is the last address that was given time to answer.
	tried   map[netip.Addr]*Refusal // It holds each path's result, which is nil if the path works.
}

// A path is an RDMA address together with the host that offered it, so that no host
// can get another's address remembered as dead.
type route struct{ host, offered netip.Addr }

// rememberPaths notes the paths that failed, unless the dial was too hurried to judge them.
func (d *dial) rememberPaths() {
	for addr, refusal := range d.tried {
		if refusal == nil || d.Timeout >= minTimeToJudge {
			d.deadPaths.Put(route{d.Remote.Addr(), addr}, refusal)
		}
	}
}

// recentFailure returns why addr failed recently, or nil if it should be tried.
func (d *dial) recentFailure(addr netip.Addr) *Refusal {
	if d.Insist {
		return nil
	}
	return d.deadPaths.Get(route{d.Remote.Addr(), addr})
}

func (d *dial) run() error {
	if refusal := cmp.Or(checkTerms(d.offer.Terms, d.Messages), d.Unable()); refusal != nil {
		return refusal
	}
	if len(d.offer.Token) != wire.TokenSize {
		return &Refusal{Code: Incompatible, Err: fmt.Errorf("the peer's token has %d bytes", len(d.offer.Token))}
	}
	err := d.connect()
	if err == nil {
		// On soft-iWARP a proof that is sent before the peer is ready can stay unread.
		_, err = d.awaitReady()
	} else if d.ctx.Err() == nil && !d.via.IsValid() {
		err = d.connectByHand(err)
	}
	if err != nil {
		return err
	}
	return d.link.Prove(d.ctx, true)
}

// connect tries the offered endpoints in turn, and returns the most telling error.
func (d *dial) connect() error {
	var failure error
	candidates := d.candidates()
	for i, endpoint := range candidates {
		err := d.try(endpoint, i == len(candidates)-1)
		if err == nil {
			return nil
		}
		if failure == nil || errors.Is(failure, rdma.ErrNoRoute) && !errors.Is(err, rdma.ErrNoRoute) {
			failure = err
		}
		if d.ctx.Err() != nil {
			break
		}
	}
	return cmp.Or(failure, d.noCandidates())
}

func (d *dial) noCandidates() error {
	hint := "the peer has no IP address on an RDMA device, and no port on this host's fabric"
	if len(d.offer.Endpoints) > 0 {
		hint = fmt.Sprintf("it offers %v, but Config.Networks allows only %v", d.offer.Endpoints[0].Addr.Addr(), d.Networks)
	}
	return &rdma.OpError{Op: "choose an address", Err: rdma.ErrNoRoute, Hint: hint}
}

// candidates puts first the address that TCP reached, then those of its family.
func (d *dial) candidates() []wire.Endpoint {
	rank := func(e wire.Endpoint) int {
		switch addr := e.Addr.Addr(); {
		case addr == d.Remote.Addr():
			return 0
		case addr.Is4() == d.Remote.Addr().Is4():
			return 1
		}
		return 2
	}
	list := slices.DeleteFunc(slices.Clone(d.offer.Endpoints), func(e wire.Endpoint) bool {
		return !e.Addr.IsValid() || !d.allows(e.Addr.Addr())
	})
	slices.SortStableFunc(list, func(a, b wire.Endpoint) int { return rank(a) - rank(b) })
	return list
}

// try gives an endpoint half the time that is left, so that a dead one does not
// hide the next.
func (d *dial) try(endpoint wire.Endpoint, last bool) error {
	addr := endpoint.Addr.Addr()
	if refusal := d.recentFailure(addr); refusal != nil {
		return refusal
	}
	ctx := d.ctx
	if !last {
		deadline, _ := ctx.Deadline()
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	err := d.connectTo(ctx, endpoint)
	for tries := 1; tries < portTries && (errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL)); tries++ {
		err = d.connectTo(ctx, endpoint)
	}
	if errors.Is(err, rdma.ErrNoRoute) || errors.Is(err, rdma.ErrUnreachable) {
		d.tried[addr] = Classify(err)
	}
	return err
}

func (d *dial) connectTo(ctx context.Context, endpoint wire.Endpoint) error {
	addr := endpoint.Addr.Addr()
	qp, err := d.Host.Resolve(ctx, endpoint.Addr, d.options)
	if err == nil && qp.Port().IWARP != endpoint.IWARP {
		err = &rdma.OpError{Op: "reach " + addr.String(), Device: qp.Port().Device, Err: rdma.ErrNoRoute,
			Hint: "only one of the two devices speaks iWARP; set both to the same protocol"}
		qp.Close()
	}
	if err != nil {
		d.closeLink()
		return err
	}
	if err := d.adopt(qp); err != nil {
		return err
	}
	d.via = addr
	return qp.Connect(ctx, wire.AppendRequest(nil, d.offer.Token, qp.Port().MTU), endpoint.MTU)
}

// connectByHand connects without rdma_cm. If no local site reaches one of the
// peer's, it returns cmErr, which says why rdma_cm was of no use.
func (d *dial) connectByHand(cmErr error) error {
	for i, site := range d.offer.Sites {
		for _, local := range d.localSites() {
			if local.Reaches(rdma.Site(site)) && d.allows(site.GID) {
				return d.pair(local, i)
			}
		}
	}
	return cmErr
}

func (d *dial) pair(local rdma.LocalSite, site int) error {
	peer := rdma.Site(d.offer.Sites[site])
	if refusal := d.recentFailure(peer.GID); refusal != nil {
		return refusal
	}
	qp, self, err := d.Host.QueuePairAt(local, peer, d.options)
	if err != nil {
		return err
	}
	if err := d.adopt(qp); err != nil {
		return err
	}
	d.via = peer.GID
	if err := d.lines.Send(&wire.Line{Pair: &wire.Pair{Token: d.offer.Token, Site: site, Identity: toWire(self)}}); err != nil {
		return err
	}
	ready, err := d.awaitReady()
	if err != nil {
		return err
	}
	if ready.Identity == nil {
		return &Refusal{Code: Incompatible, Err: errOutOfTurn}
	}
	return qp.Join(fromWire(*ready.Identity))
}

func (d *dial) awaitReady() (*wire.Ready, error) {
	select {
	case line := <-d.step:
		if line.Ready == nil {
			return nil, &Refusal{Code: Incompatible, Err: errOutOfTurn}
		}
		return line.Ready, nil
	case <-d.ctx.Done():
		return nil, d.waitError("the peer's queue pair")
	}
}

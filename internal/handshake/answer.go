package handshake

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// These bounds keep an offer within one line.
const (
	maxEndpoints = 32
	maxSites     = 16
)

// answerQueueTimeout is how long a request waits for its turn. It leaves the dialler
// time to finish; any later, the work would be done for one that is about to give up.
const answerQueueTimeout = 2 * time.Second

// ErrBusyListener is the refusal of a listener that has more set-ups than it can take.
var ErrBusyListener = Overloaded("the listener was setting up many other connections")

// Listen keeps the RDMA port open until stop is called. It binds now what it
// can, so that the first dialler does not wait for that.
func (s *Side) Listen() (stop func()) {
	s.mu.Lock()
	s.users++
	if s.users == 1 {
		s.listener = s.Host.Listen(s.Port, s.Options, s.routeRequest)
	}
	listener := s.listener
	s.mu.Unlock()
	if !s.Disabled {
		_, _ = listener.Endpoints() // Each handshake asks again, and tells its dialler.
		s.localSites()
	}
	return func() {
		s.mu.Lock()
		s.users--
		last := s.users == 0
		s.mu.Unlock()
		if last {
			listener.Close()
		}
	}
}

// routeRequest passes an rdma_cm request to the handshake whose token it carries.
// A token works once. Any other request may be for a tether.
func (s *Side) routeRequest(r *rdma.Request) {
	token, _, ok := wire.ParseRequest(r.Data())
	s.mu.Lock()
	waiting := s.expected[token]
	ok = ok && waiting != nil
	if ok {
		delete(s.expected, token)
		waiting <- r
	}
	s.mu.Unlock()
	if !ok {
		s.anchors.route(r)
	}
}

// expectRequest returns a new token, and the channel on which the request that
// carries it will arrive. The caller must call forget when it stops waiting.
func (s *Side) expectRequest() (token [wire.TokenSize]byte, requests <-chan *rdma.Request, forget func()) {
	_, _ = rand.Read(token[:]) // It never fails.
	waiting := make(chan *rdma.Request, 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.expected == nil {
		s.expected = map[[wire.TokenSize]byte]chan<- *rdma.Request{}
	}
	s.expected[token] = waiting
	return token, waiting, func() {
		s.mu.Lock()
		delete(s.expected, token)
		s.mu.Unlock()
		select {
		case late := <-waiting:
			late.Reject()
		default:
		}
	}
}

// Answer conducts the listener's handshake. [Side.Listen] must be in force. After
// an error the caller must end lines.
func (s *Side) Answer(ctx context.Context, lines Lines, hello *wire.Hello, call Call) (Outcome, error) {
	if hello == nil {
		return Outcome{}, errOutOfTurn
	}
	var sharing Sharing
	if s.wantsSharing(hello, call) {
		var err error
		if sharing, err = invite(lines, hello, call); err != nil {
			return Outcome{}, err
		}
	}
	if sharing.Link != nil {
		return s.confirmSharing(lines, hello, call, sharing)
	}
	hello.Features = s.withTethersIfUseful(hello.Features, portsPatience)
	lines, contacts := s.exchangeContacts(lines, hello.Features, call, false)
	outcome, err := s.answer(ctx, lines, hello, call)
	if err != nil {
		return Outcome{}, err
	}
	outcome.Contacts, outcome.Unshared = contacts, sharing.Refusal
	return s.applyTerms(outcome, call.Messages), nil
}

// confirmSharing ends a handshake that has agreed on shared memory, with an offer of terms alone.
func (s *Side) confirmSharing(lines Lines, hello *wire.Hello, call Call, sharing Sharing) (Outcome, error) {
	hello.Features &^= wire.Tethers
	if err := lines.Send(&wire.Line{Offer: s.newOffer(hello, call)}); err != nil {
		sharing.Discard()
		return Outcome{}, err
	}
	return s.applyTerms(Outcome{Link: sharing.Link, Shared: true, Peer: hello.Terms}, call.Messages), nil
}

// newOffer states this side's terms. It takes out of both sides' features what they cannot use.
func (s *Side) newOffer(hello *wire.Hello, call Call) *wire.Offer {
	offer := &wire.Offer{Terms: s.terms(call.Messages)}
	offer.Features &^= wire.Tethers &^ hello.Features
	if hello.From != call.Remote { // A proxy may drop the tail that it holds once its sender has gone.
		offer.Features, hello.Features = offer.Features&^wire.TailAtClose, hello.Features&^wire.TailAtClose
	}
	if call.Messages {
		offer.Kind = wire.KindMessages
	}
	return offer
}

func (s *Side) answer(ctx context.Context, lines Lines, hello *wire.Hello, call Call) (Outcome, error) {
	offer := s.newOffer(hello, call)
	refused := Outcome{Refusal: s.checkHello(hello, call), Peer: hello.Terms}
	if hello.Kind != kind(call.Messages) {
		refused = mismatch(hello.Kind, kind(call.Messages))
	}
	if refused.Refusal == nil && !call.Again && s.mayBeLate(hello.Terms) {
		refused.Refusal = s.postponement(hello, call)
	}
	var sites []rdma.LocalSite
	if refused.Refusal == nil {
		s.awaitFreshPorts(ctx)
		sites, refused.Refusal = s.fillOffer(offer, call.Local.Addr())
	}
	if refused.Refusal != nil {
		offer.Refusal, refused.Late = Explain(refused.Refusal), passing(refused.Refusal)
		return refused, lines.Send(&wire.Line{Offer: offer})
	}

	offer.TrafficClass = s.Options.TrafficClass
	r := answerRounds{Side: s, lines: lines, hello: hello, call: call, sites: sites, release: func() {}}
	if (s.Features & hello.Features).Has(wire.Rails) {
		r.left = maxRounds - 1
		r.release = s.describePorts(offer, portsOf(s.currentListener(), offer.Endpoints), portsOfSites(sites))
		r.severalPorts = len(offer.Ports) > 0
	}
	defer r.release()
	timeout := answerTimeout
	if s.mustQueue(hello.Terms) {
		timeout += QueueTimeout
	}
	for {
		outcome, again, err := r.round(ctx, offer, timeout)
		if !again {
			return outcome, err
		}
		offer, timeout = &wire.Offer{Terms: offer.Terms}, answerTimeout
		r.left--
	}
}

// answerRounds is the listener's state from the first offer to the last verdicts.
type answerRounds struct {
	*Side
	lines Lines
	hello *wire.Hello
	call  Call
	sites []rdma.LocalSite

	left         int // The dialler may have this many more rounds.
	severalPorts bool
	release      func() // It gives up the claims on ports.
}

// round sends offer with a new token, and follows it to the verdicts.
func (r *answerRounds) round(ctx context.Context, offer *wire.Offer, timeout time.Duration) (_ Outcome, again bool, err error) {
	token, requests, forget := r.expectRequest()
	defer forget()
	offer.Token = token[:]
	if err := r.lines.Send(&wire.Line{Offer: offer}); err != nil {
		return Outcome{}, false, err
	}
	a := r.beginAttempt(ctx, r.lines, r.PathTimeoutWith(r.hello.Terms))
	a.adopted = r.release
	defer a.limit(timeout)()

	select {
	case request := <-requests:
		err = r.inTurn(a, request.Reject, func() error { return accept(a, request) })
	case line := <-a.step:
		err = r.inTurn(a, func() {}, func() error { return r.answerPairs(a, line, token[:], r.sites) })
	case <-a.ctx.Done():
		err = a.waitError(a.ctx, "the peer to connect")
	}
	r.release()
	if err == nil && r.call.Again {
		// Our yes pauses the payload on TCP until the peer answers, and on iWARP our
		// proof may still be lost. So the dialler gives its verdict first.
		a.awaitPeer()
		if a.peerWantsMore {
			err = a.verdict
		}
	}
	own := Classify(err)
	a.more = r.left > 0 && (own == nil || own.Peer || own.Code == Path || r.severalPorts && blamesPort(own))
	outcome, err := a.conclude(err, r.hello.Terms)
	return outcome, err == nil && a.more && a.peerWantsMore, err
}

// inTurn connects and proves a queue pair when its turn has come. If that takes too long
// it calls turnDown instead.
func (s *Side) inTurn(a *attempt, turnDown func(), setUp func() error) error {
	turn, ok := s.answering.WaitUpTo(a.ctx, devicePace, answerQueueTimeout)
	if !ok {
		turnDown()
		return ErrBusyListener
	}
	defer turn.End()

	defer a.limit(answerTimeout)()
	err := setUp()
	if err != nil && turn.Queued && Classify(err).Code == Path {
		return ErrBusyListener // The dialler's time ran on while its request waited.
	}
	return err
}

func (s *Side) checkHello(hello *wire.Hello, call Call) *Refusal {
	switch refusal := checkTerms(hello.Terms, call.Messages); {
	case refusal != nil:
		return refusal
	case s.Disabled:
		return errDisabled
	case hello.From != call.Remote && (!hello.BypassProxy || !s.BypassProxy):
		return &Refusal{Code: Proxy, Err: fmt.Errorf(
			"the dialler is %v but arrived as %v, so a proxy or NAT lies between; RDMA would bypass it, which BypassProxy on both ends allows",
			hello.From, call.Remote)}
	}
	return nil
}

// postponement returns why to make no attempt yet, or nil if neither side wants to wait.
func (s *Side) postponement(hello *wire.Hello, call Call) *Refusal {
	if hello.Later == nil && call.Later == nil && !s.Lazy {
		return nil
	}
	switch unable, asked := s.Unable(), peerRefusal(hello.Later); {
	case !passing(unable):
		return unable
	case s.Lazy && passing(asked):
		return errLazy
	default:
		return cmp.Or(asked, call.Later)
	}
}

// fillOffer lists in offer the ways to reach this side, with the address that was
// dialled first. It returns the local sites in the offer's order.
func (s *Side) fillOffer(offer *wire.Offer, dialled netip.Addr) ([]rdma.LocalSite, *Refusal) {
	endpoints, err := s.currentListener().Endpoints()
	for _, e := range endpoints {
		switch {
		case s.ByHand || !s.allows(e.Addr.Addr()):
		case e.Addr.Addr() == dialled:
			offer.Endpoints = slices.Insert(offer.Endpoints, 0, wire.Endpoint(e))
		default:
			offer.Endpoints = append(offer.Endpoints, wire.Endpoint(e))
		}
	}
	offer.Endpoints = shorten(s.currentListener(), offer.Endpoints)

	sites := append(s.localSites(), s.sitesWithoutCM(err)...)
	sites = sites[:min(len(sites), maxSites)]
	for _, site := range sites {
		offer.Sites = append(offer.Sites, wire.Site(s.inPartition(site.Site)))
	}
	switch {
	case len(offer.Endpoints)+len(sites) > 0:
		return sites, nil
	case err == nil:
		err = &rdma.OpError{Op: "listen", Err: rdma.ErrNoAddress, Hint: fmt.Sprintf("Config.Networks allows only %v", s.Networks)}
		return nil, &Refusal{Code: NoRoute, Err: err, byChoice: true}
	}
	return nil, Classify(err)
}

func (s *Side) currentListener() *rdma.Listener {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.listener
}

// shorten drops the endpoints that an offer has no room for. The ports take turns, so that
// one with many addresses hides no other.
func shorten(listener *rdma.Listener, endpoints []wire.Endpoint) []wire.Endpoint {
	if len(endpoints) <= maxEndpoints {
		return endpoints
	}
	taken, turn := map[ports.ID]int{}, map[wire.Endpoint]int{}
	for i, port := range portsOf(listener, endpoints) {
		turn[endpoints[i]] = taken[port]
		taken[port]++
	}
	slices.SortStableFunc(endpoints, func(a, b wire.Endpoint) int { return turn[a] - turn[b] })
	return endpoints[:maxEndpoints]
}

func portsOf(listener *rdma.Listener, endpoints []wire.Endpoint) []ports.ID {
	ids := make([]ports.ID, len(endpoints))
	for i, e := range endpoints {
		ids[i] = portHooks.OfEndpoint(listener, e.Addr.Addr())
	}
	return ids
}

func portsOfSites(sites []rdma.LocalSite) []ports.ID {
	ids := make([]ports.ID, len(sites))
	for i, site := range sites {
		ids[i] = portHooks.OfSite(site)
	}
	return ids
}

// accept connects a queue pair through rdma_cm, tells the dialler that it is ready, and proves it.
func accept(a *attempt, r *rdma.Request) error {
	_, mtu, _ := wire.ParseRequest(r.Data())
	qp, err := r.QueuePair()
	if err != nil {
		return err
	}
	if err := a.adopt(qp); err != nil {
		return err
	}
	if err := qp.Accept(a.ctx, mtu); err != nil {
		return err
	}
	if err := a.lines.Send(&wire.Line{Ready: &wire.Ready{}}); err != nil {
		return err
	}
	return a.link.Prove(a.ctx, false)
}

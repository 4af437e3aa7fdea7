package handshake

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A Call is what one side knows of a connection.
type Call struct {
	Local, Remote netip.AddrPort // These are the socket's addresses.
	Messages      bool           // Messages is set for a message connection.
	Again         bool           // Again is set inside a connection, whose socket carries payload too.

	// Later, if not nil, is why to make no attempt now, if the connection can move later.
	Later *Refusal

	// Only a dialler sets the rest.
	Timeout  time.Duration // Timeout bounds the steps on RDMA.
	Deadline time.Time     // If it is set, the caller gives up then, which may be before Timeout has passed.
	Choice   Choice
	Sharing  Sharing // Dial takes over its link.
	hasTurn  bool    // The turn was taken before the hello.
	further  bool    // The connection has a link, and wants one more rail.
}

// CallOn describes the connection that socket carries.
func CallOn(socket net.Conn, messages bool) Call {
	return Call{Local: AddrPort(socket.LocalAddr()), Remote: AddrPort(socket.RemoteAddr()), Timeout: DialTimeout, Messages: messages}
}

// Postponement returns the value for [Call.Later], given what [Side.Unable] has returned.
func (s *Side) Postponement(unable *Refusal) *Refusal {
	switch {
	case s.Strict:
		return nil
	case s.Lazy && passing(unable):
		return errLazy
	}
	return unable
}

// Hello opens a handshake.
func (s *Side) Hello(lines Lines, call Call) error {
	hello := &wire.Hello{Terms: s.terms(call.Messages), Kind: kind(call.Messages), From: call.Local, BypassProxy: s.BypassProxy}
	hello.Features = s.withTethersIfUseful(hello.Features, portsPatienceBeforeHello)
	if !s.MayShare(call) {
		hello.Features &^= wire.SharedMemory
	}
	if call.Later != nil {
		hello.Later = Explain(call.Later)
	}
	return lines.Send(&wire.Line{Hello: hello})
}

// ReceiveOffer waits for the answer to the hello.
func ReceiveOffer(lines Lines) (*wire.Offer, error) {
	line, err := lines.Receive()
	switch {
	case err != nil:
		return nil, err
	case line.Offer == nil:
		return nil, errOutOfTurn
	}
	return line.Offer, nil
}

// Dial conducts the dialler's handshake from the offer on. After an error the caller
// must end lines.
func (s *Side) Dial(ctx context.Context, lines Lines, offer *wire.Offer, call Call) (Outcome, error) {
	if call.Sharing.Link != nil {
		return s.applyTerms(Outcome{Link: call.Sharing.Link, Shared: true, Peer: offer.Terms}, call.Messages), nil
	}
	lines, contacts := s.exchangeContacts(lines, offer.Features, call, true)
	outcome, err := s.followOffer(ctx, lines, offer, call)
	if err != nil {
		return Outcome{}, err
	}
	outcome.Contacts, outcome.Unshared = contacts, call.Sharing.Refusal
	return s.applyTerms(outcome, call.Messages), nil
}

func (s *Side) followOffer(ctx context.Context, lines Lines, offer *wire.Offer, call Call) (Outcome, error) {
	if served := cmp.Or(offer.Kind, wire.KindStream); served != kind(call.Messages) {
		return mismatch(kind(call.Messages), served), nil
	}
	if offer.Refusal != nil {
		return s.declined(offer, call), nil
	}

	d := dialAttempt{
		Side: s, Call: call, plan: planner{s, offer, call.Remote.Addr()}, server: s.servers.hold(call.Remote),
		whole: ctx, offer: offer, options: s.Options, began: time.Now(), tried: map[route]*Refusal{},
	}
	defer s.servers.release(d.server)
	defer d.followTrace(ctx)()
	d.options.TrafficClass = cmp.Or(d.options.TrafficClass, offer.TrafficClass)
	d.beginRound(lines, offer.Token)
	failure := d.run()
	if d.result == nil {
		result := d.finish(failure)
		d.result = &result
	}
	outcome := d.result.outcome
	if d.result.err != nil {
		return Outcome{}, d.result.err
	}
	if outcome.Link != nil {
		d.server.succeeded()
		port := outcome.Link.Port()
		outcome.Rail = d.rail
		outcome.Rail.Local = ports.ID{Device: port.Device, Num: port.Num}
	}
	outcome.Rails = d.rails
	d.rememberPaths(outcome.Refusal)
	return outcome, nil
}

func (d *dialAttempt) beginRound(lines Lines, token []byte) {
	d.attempt, d.token = d.beginAttempt(d.whole, lines, d.PathTimeoutWith(d.offer.Terms)), token
	d.rounds++
}

// A result is what came of a round.
type result struct {
	outcome Outcome
	err     error
}

// finish ends the round with the verdicts.
func (d *dialAttempt) finish(failure error) result {
	decided := time.Now()
	outcome, err := d.conclude(failure, d.offer.Terms)
	if outcome.Refusal != nil && outcome.Refusal.Code == Path && time.Since(decided) > minTimeToJudge {
		outcome.Refusal = ErrSlowServer
	}
	return result{outcome, err}
}

// ErrSlowServer is the refusal when the server has been slow to answer over TCP too,
// which says nothing about the paths to its host.
var ErrSlowServer = Overloaded("the server was slow to answer, as if it were paused or short of processor time")

// declined returns the outcome of an offer that is a refusal.
func (s *Side) declined(offer *wire.Offer, call Call) Outcome {
	refusal := peerRefusal(offer.Refusal)
	outcome := Outcome{Refusal: refusal, Peer: offer.Terms, Late: passing(refusal)}
	if outcome.Late && call.Later != nil && offer.Refusal.Code == string(call.Later.Code) {
		outcome.Refusal = call.Later // The listener has only repeated our reason.
		return outcome
	}
	if unable := s.Unable(); unable != nil {
		outcome.Refusal = unable
	}
	return outcome
}

// A dialAttempt is the dialler's state from the first offer to the last verdicts.
type dialAttempt struct {
	*Side
	Call
	whole    context.Context // It outlasts the rounds.
	server   *server
	offer    *wire.Offer
	options  rdma.Options
	began    time.Time
	timedOut bool          // A way used up its share of the time.
	queued   bool          // It had to wait for its turn.
	allowed  time.Duration // The steps on RDMA were given this long,
	deadline time.Time     // which is until then.

	*attempt // This is the current round.
	token    []byte
	rounds   int
	result   *result // It is set once the last round is over.

	plan     planner
	ways     []way // These have yet to be tried.
	ranked   bool  // There is a choice of ports, and rails is set.
	rails    []Rail
	rail     Rail // This one was proved.
	hasSites bool // No more ways without rdma_cm are to be added.
	pairs    int  // This many of those have been tried.

	via       route              // This is the last that was given time to answer.
	tried     map[route]*Refusal // It holds each path's result, which is nil if the path works.
	suspected []route
	proofTook time.Duration
}

func (d *dialAttempt) checkToken() error {
	if len(d.token) != wire.TokenSize {
		return &Refusal{Code: Incompatible, Err: fmt.Errorf("the peer's token has %d bytes", len(d.token))}
	}
	return nil
}

func (d *dialAttempt) run() error {
	if refusal := cmp.Or(checkTerms(d.offer.Terms, d.Messages), d.Unable()); refusal != nil {
		return refusal
	}
	if err := d.checkToken(); err != nil {
		return err
	}
	d.allowed = d.Timeout
	if d.hasTurn {
		return d.setUpInTime()
	}

	patience, strict := d.Timeout, d.Strict || d.offer.Strict
	if strict {
		patience = QueueTimeout
	}
	lift := d.limit(patience)
	awaitTurn := d.awaitTurn
	if d.further {
		awaitTurn = d.awaitTurnToWiden
	}
	turn, ok := awaitTurn(d.ctx, d.server)
	lift()
	d.queued = turn.queued()
	if !ok {
		return d.explainTimeout(d.unreachable("earlier connections to the peer"))
	}
	defer turn.end()
	if d.queued && !strict {
		d.allowed -= time.Since(d.began) // The caller is waiting, and TCP will do meanwhile.
	}
	return d.setUpInTime()
}

func (d *dialAttempt) setUpInTime() error {
	began, lift := time.Now(), d.limit(d.allowed)
	d.deadline, _ = d.ctx.Deadline()
	err := d.setUp()
	lift()
	timedOut := d.timedOut || time.Since(began) >= d.allowed // The listener's time-out may have come first.
	if err != nil && timedOut && Classify(err).Code == Path {
		return d.explainTimeout(err)
	}
	return err
}

// ErrManyDials is the refusal of a dialler that has more set-ups than it can take.
var ErrManyDials = Overloaded("many connections were being dialled at once")

// explainTimeout returns pathErr only if the path is the likely cause. That takes a long
// wait, during which no other connection has got through to the same server. In a storm
// even that may be load, so the judgement is left to a later attempt if there will be one.
// A further rail is not excused by the others, which have got through on other rails.
func (d *dialAttempt) explainTimeout(pathErr error) error {
	switch {
	case d.server.succeededSince(d.began) && !d.further, d.server.crowded.Load() && !d.Again && d.mayBeLate(d.offer.Terms):
		return ErrManyDials
	case time.Since(d.began) >= minTimeToJudge:
		return pathErr
	case d.queued:
		return ErrManyDials
	}
	return Overloaded(fmt.Sprintf("the dial's deadline left only %v for that", d.Timeout.Round(time.Millisecond)))
}

func (d *dialAttempt) awaitReady(ctx context.Context) (*wire.Ready, error) {
	select {
	case line := <-d.step:
		if line.Ready == nil {
			return nil, &Refusal{Code: Incompatible, Err: errOutOfTurn}
		}
		return line.Ready, nil
	case <-ctx.Done():
		return nil, d.waitError(ctx, "the peer's queue pair")
	}
}

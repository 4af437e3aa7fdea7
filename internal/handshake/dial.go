package handshake

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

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
	Timeout time.Duration // Timeout bounds the steps on RDMA.
	hasTurn bool          // The turn was taken before the hello.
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
	outcome, err := s.followOffer(ctx, lines, offer, call)
	if err != nil {
		return Outcome{}, err
	}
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
		Side: s, Call: call, attempt: beginAttempt(ctx, lines, s.PathTimeoutWith(offer.Terms)), server: s.servers.hold(call.Remote),
		offer: offer, options: s.Options, began: time.Now(), tried: map[netip.Addr]*Refusal{},
	}
	defer s.servers.release(d.server)
	d.options.TrafficClass = cmp.Or(d.options.TrafficClass, offer.TrafficClass)
	failure := d.run()
	decided := time.Now()
	outcome, err := d.conclude(failure, offer.Terms)
	switch {
	case err != nil:
		return outcome, err
	case outcome.Link != nil:
		d.server.succeeded()
	case outcome.Refusal.Code == Path && time.Since(decided) > minTimeToJudge:
		outcome.Refusal = ErrSlowServer
	}
	d.rememberPaths(outcome.Refusal)
	return outcome, nil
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

// A dialAttempt is the dialler's state from the offer to the verdicts.
type dialAttempt struct {
	*Side
	Call
	*attempt
	server   *server
	offer    *wire.Offer
	options  rdma.Options
	began    time.Time
	timedOut bool                    // An endpoint used up its share of the time.
	queued   bool                    // It had to wait for its turn.
	allowed  time.Duration           // The steps on RDMA were given this long.
	via      netip.Addr              // This is the last address that was given time to answer.
	tried    map[netip.Addr]*Refusal // It holds each path's result, which is nil if the path works.
}

func (d *dialAttempt) run() error {
	if refusal := cmp.Or(checkTerms(d.offer.Terms, d.Messages), d.Unable()); refusal != nil {
		return refusal
	}
	if len(d.offer.Token) != wire.TokenSize {
		return &Refusal{Code: Incompatible, Err: fmt.Errorf("the peer's token has %d bytes", len(d.offer.Token))}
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
	turn, ok := d.awaitTurn(d.ctx, d.server)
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
func (d *dialAttempt) explainTimeout(pathErr error) error {
	switch {
	case d.server.succeededSince(d.began), d.server.crowded.Load() && !d.Again && d.mayBeLate(d.offer.Terms):
		return ErrManyDials
	case time.Since(d.began) >= minTimeToJudge:
		return pathErr
	case d.queued:
		return ErrManyDials
	}
	return Overloaded(fmt.Sprintf("the dial's deadline left only %v for that", d.Timeout.Round(time.Millisecond)))
}

// setUp connects a queue pair and proves its path.
func (d *dialAttempt) setUp() error {
	err := d.connect()
	if err == nil {
		// On soft-iWARP a proof that is sent before the peer is ready can stay unread.
		_, err = d.awaitReady()
	} else if d.ctx.Err() == nil && !d.via.IsValid() {
		return d.setUpByHand(err)
	}
	if err != nil {
		return err
	}
	return d.link.Prove(d.ctx, true)
}

func (d *dialAttempt) awaitReady() (*wire.Ready, error) {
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

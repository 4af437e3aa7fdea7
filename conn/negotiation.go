package conn

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/pace"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// A hello that leaves later than this may find that the listener has stopped waiting.
	helloLateAfter = 200 * time.Millisecond

	// These bound the late hellos of one dial, to an unknown server and to a known one.
	maxHellos      = 3
	maxKnownHellos = 8

	// While more dials than this have yet to connect to an address, they put RDMA off.
	// Setting it up would take the processor from those whose deadlines are running.
	stormDials = 128
)

// greetingPace keeps a storm of dials from connecting all its sockets before it sends the
// first hello. Each address is paced apart, so that a dead one holds up no other.
var greetingPace = pace.Rule{Turns: 16, Lease: 200 * time.Millisecond}

// A negotiation is a dial's work from its first socket to an agreement. It may go on
// after the dial has returned.
type negotiation struct {
	*dial
	postponement *handshake.Refusal
	rdmaTimeout  time.Duration
	began        time.Time
	deadline     time.Time // It is set if the dial fails then, and cannot go on over TCP.

	// These describe the current socket.
	lines        *handshake.Socket
	call         handshake.Call
	helloErr     error
	helloWasLate bool

	done   chan agreement
	cancel context.CancelFunc

	mu      sync.Mutex
	socket  net.Conn
	dropped bool        // The socket is closed, and the next has not connected.
	terms   *wire.Terms // These are the server's, once it has made an offer.
	final   bool        // No other socket may be used.
}

// An agreement is the result of a negotiation: an error, or a socket and what it is for.
type agreement struct {
	socket  net.Conn
	outcome handshake.Outcome
	plain   *handshake.Refusal // If it is set, the socket has seen no handshake.
	err     error

	unshared *handshake.Refusal // It may say why such a socket has no shared memory.
}

func (d *dial) newNegotiation(ctx context.Context, unable *handshake.Refusal) *negotiation {
	n := &negotiation{dial: d, postponement: d.t.side.Postponement(unable), rdmaTimeout: handshake.DialTimeout, began: time.Now()}
	switch deadline, ok := ctx.Deadline(); {
	case d.t.side.Strict:
		n.deadline = deadline
	case ok:
		n.rdmaTimeout = min(n.rdmaTimeout, time.Until(deadline)/2) // That leaves time to carry on over TCP.
	}
	return n
}

// open connects a socket in its turn, and sends the hello.
func (n *negotiation) open(ctx context.Context) error {
	return n.inTurn(ctx, func() error { return n.connectAnd(ctx, n.greet) })
}

func (n *negotiation) inTurn(ctx context.Context, connectAndGreet func() error) error {
	crowd := n.t.greeting.Join(n.address)
	defer n.t.greeting.Leave(n.address)
	inStorm := crowd.Size() > stormDials
	turn, _ := crowd.WaitUpTo(ctx, greetingPace, n.rdmaTimeout/2) // Without one, the hello is only more likely to be late.
	defer turn.End()
	if (inStorm || crowd.Size() > stormDials) && n.postponement == nil && !n.t.side.Strict {
		n.postponement, n.stormOver = handshake.ErrManyDials, crowd.Gone()
	}
	return connectAndGreet()
}

func (n *negotiation) connectAnd(ctx context.Context, greet func(net.Conn)) error {
	began := time.Now()
	socket, err := n.connect(ctx)
	if err == nil {
		greet(socket)
		n.helloWasLate = time.Since(began) > helloLateAfter
	}
	return err
}

func (n *negotiation) greet(socket net.Conn) {
	n.mu.Lock()
	n.socket, n.dropped = socket, false
	n.mu.Unlock()
	n.lines, n.call = &handshake.Socket{Conn: socket, Dialler: true}, handshake.CallOn(socket, n.messages)
	n.call.Timeout, n.call.Deadline, n.call.Later = n.rdmaTimeout, n.deadline, n.postponement
	n.helloErr = n.t.side.Hello(n.lines, n.call)
}

// start runs the negotiation on a goroutine, which sends its result to done.
func (n *negotiation) start(ctx context.Context) {
	ctx, n.cancel = context.WithCancel(context.WithoutCancel(ctx))
	n.done = make(chan agreement, 1)
	n.t.workers.Go(func() {
		defer n.cancel()
		if !n.t.side.MayShare(n.call) { // Otherwise the listener is keeping a seat for our next line.
			n.awaitCalm(ctx, n.rdmaTimeout) // Only a dial that has yet to connect can still fail.
		}
		n.done <- n.run(ctx)
	})
}

// abandon ends the negotiation, and frees whatever it has made.
func (n *negotiation) abandon() {
	n.cancel()
	a := <-n.done
	if a.outcome.Link != nil {
		a.outcome.Link.Discard()
	}
	if a.err == nil {
		reset(a.socket)
	}
}

// tryHandOver lets the dial return before the negotiation ends, or reports false. A message
// connection is built on the socket and the terms, so the negotiation then keeps to that socket.
func (n *negotiation) tryHandOver() (socket net.Conn, terms wire.Terms, ok bool) {
	last, known := n.t.servers.lastAnswer(n.address)
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.terms != nil {
		last.terms, known = *n.terms, true
	}
	if n.t.side.Strict || last.terms.Strict || n.messages && (!known || n.dropped) {
		return nil, wire.Terms{}, false
	}
	n.final = n.messages
	return n.socket, last.terms, true
}

// run conducts the handshake, on as many sockets as it takes.
func (n *negotiation) run(ctx context.Context) agreement {
	for hellos := 1; ; hellos++ {
		socket := n.lines.Conn
		outcome, err := closeOnCancel(ctx, socket, func() (handshake.Outcome, error) { return n.shake(ctx) })
		turnedAway := n.turnedAway(outcome)
		if err == nil && !turnedAway {
			return agreement{socket: socket, outcome: outcome}
		}
		mayRedial := n.dropSocket(err)
		switch {
		case ctx.Err() != nil:
			return agreement{err: ctx.Err()}
		case turnedAway:
			_ = sleep(ctx, rand.N(time.Second)) // If ctx ends, open fails.
		case !mayRedial || !n.worthAnotherHello(err, hellos):
			return n.withoutHandshake(ctx, err, socket.RemoteAddr(), mayRedial)
		}
		if err := n.open(ctx); err != nil {
			return agreement{err: err}
		}
	}
}

// turnedAway reports whether a listener had no time for a dial that needs RDMA, which
// should then come again.
func (n *negotiation) turnedAway(o handshake.Outcome) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return o.Refusal != nil && o.Refusal.Code == handshake.Overload && o.Refusal.Peer &&
		(n.t.side.Strict || o.Peer.Strict) && !n.final && time.Since(n.began) < handshake.QueueTimeout
}

// dropSocket closes the socket after a handshake that ended with err, and reports whether
// another may be used.
func (n *negotiation) dropSocket(err error) (mayRedial bool) {
	_, known := n.t.servers.lastAnswer(n.address)
	n.mu.Lock()
	defer n.mu.Unlock()
	if known && errors.Is(err, os.ErrDeadlineExceeded) {
		reset(n.socket) // A server that wakes must not accept a connection that nobody has.
	} else {
		_ = n.socket.Close() // The handshake's error says more.
	}
	n.dropped = true
	return !n.final
}

// worthAnotherHello reports whether the handshake may have broken off by mischance.
func (n *negotiation) worthAnotherHello(err error, hellos int) bool {
	switch last, known := n.t.servers.lastAnswer(n.address); {
	case errors.As(err, new(*silence)) || last.lasting && !n.messages:
		return false
	case known:
		evicted := time.Since(n.began) >= idleWithoutVerdict // A full listener does so to a dial that queues.
		return hellos == 1 || (n.helloWasLate || evicted) && hellos < maxKnownHellos
	}
	return n.helloWasLate && hellos < maxHellos
}

// withoutHandshake dials plain TCP, if that will do.
func (n *negotiation) withoutHandshake(ctx context.Context, err error, remote net.Addr, mayRedial bool) agreement {
	refusal := brokenOff(err)
	switch {
	case n.t.side.Strict:
		return agreement{err: n.t.refuse(refusal, remote)}
	case n.messages || !mayRedial:
		return agreement{err: refusal.Err}
	}
	var silent *silence
	_, known := n.t.servers.lastAnswer(n.address)
	switch {
	case errors.As(err, &silent) && silent.excusable, known && n.helloWasLate:
		n.t.servers.forget(n.address)
	case refusal.Code == handshake.PlainPeer:
		n.t.servers.markPlain(n.address, refusal)
	}
	socket, err := n.connect(ctx)
	return agreement{socket: socket, plain: refusal, err: err}
}

// shake exchanges the lines that follow the hello, up to the verdicts.
func (n *negotiation) shake(ctx context.Context) (handshake.Outcome, error) {
	err := n.helloErr
	if err == nil {
		err = n.awaitGreeting()
	}
	if err != nil {
		return handshake.Outcome{}, &handshake.Refusal{Code: handshake.PlainPeer,
			Err: fmt.Errorf("the server did not answer as verbline does: %w", err)}
	}

	socket := n.lines.Conn
	_ = socket.SetReadDeadline(time.Now().Add(handshakeWithin)) // On a closed socket the next call fails too.
	offer, sharing, err := n.t.side.ShareAndReceiveOffer(n.lines, n.call)
	if err != nil {
		return handshake.Outcome{}, err
	}
	n.call.Sharing = sharing
	if n.address != "" {
		n.t.servers.answered(n.address, offer)
	}
	n.mu.Lock()
	n.terms = &offer.Terms
	n.mu.Unlock()
	if offer.Refusal == nil {
		_ = socket.SetDeadline(time.Now().Add(handshakeLimit(offer.Terms)))
	}
	return n.t.side.Dial(ctx, n.lines, offer, n.call)
}

// reset closes a socket so that its peer sees a failure, and not a clean end.
func reset(socket net.Conn) {
	if tcp := tcpUnder(socket); tcp != nil {
		_ = tcp.SetLinger(0) // It fails only once the socket is closed.
	}
	_ = socket.Close()
}

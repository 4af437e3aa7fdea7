package conn

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

// A client that is silent for this long is assumed to have no verbline, and to be
// waiting for the server to speak first. The limit for a stream outlasts one
// retransmission. A message listener can only turn such a client away, so it waits
// longer for a late hello. A stream listener that can never have RDMA waits only for
// a hello that is right behind the connection, to save its sender a second dial.
const (
	helloWithin        = 250 * time.Millisecond
	messageHelloWithin = 3 * time.Second
	futileHelloWithin  = 2 * time.Millisecond
)

const (
	// A full lobby may evict a client that has sent no whole hello for this long. That
	// leaves time for a dialler that is short of the processor, and is less than the
	// dialler behind it waits for an answer.
	idleWithoutHello = 750 * time.Millisecond

	// A full lobby may evict a client this long after its hello. In a storm, an honest
	// dialler queues for its device after the offer.
	idleWithoutVerdict = 5 * time.Second

	// It is given this long after the offer, however long its hello waited for the listener.
	leastWithoutVerdict = 250 * time.Millisecond
)

var errPlainClient = &handshake.Refusal{Code: handshake.PlainPeer,
	Err: errors.New("the client sent no verbline hello: it has no verbline, no RDMA device, or the mode TCPOnly")}

// neverRDMA reports whether a lasting cause keeps all of t's connections from RDMA.
func (t *Transport) neverRDMA() bool {
	refusal := t.side.Unable()
	return refusal != nil && refusal.Lasting()
}

// An arrival is the state of one client's handshake at a listener.
type arrival struct {
	t        *Transport
	socket   net.Conn
	messages bool
	seat     *seat
	opening  *handshake.Opening

	silentSince time.Time // It counts the client's time in the kernel's queue.
	futile      bool      // It is set at a stream listener that can have neither RDMA nor shared memory.
	undecided   bool      // It is set if the client was taken for a plain one by its silence.
}

// handshakeAsListener conducts the listener's handshake, and takes over socket.
func (t *Transport) handshakeAsListener(ctx context.Context, socket net.Conn, messages bool) (net.Conn, error) {
	t.keepAlive(socket)
	opening, servesPlain := handshake.NewOpening(socket, nil), !messages && !t.side.Strict
	if servesPlain {
		// At a busy listener most plain clients have spoken by now, and need no timer.
		plain, err := opening.RulesOut(wire.DiallerWord)
		if err != nil {
			_ = socket.Close()
			return nil, err
		}
		if plain {
			return t.newPlainConn(socket, errPlainClient, nil, nil, "")
		}
	}

	a := arrival{t: t, socket: socket, messages: messages, seat: seatOf(ctx), opening: opening, futile: servesPlain && t.neverRDMA() && !t.mayShareWith(socket)}
	outcome, err := closeOnCancel(ctx, socket, func() (handshake.Outcome, error) { return a.shake(ctx) })

	switch {
	case err != nil:
		_ = socket.Close()
		return nil, err
	case outcome.Refusal != errPlainClient || t.side.Strict:
		return t.establish(socket, outcome, role{messages: messages})
	case !a.undecided:
		return t.newPlainConn(socket, errPlainClient, nil, a.opening.Taken, "")
	}
	return t.newWatchingConn(socket, a.opening.Taken, a.futile)
}

// shake exchanges the listener's handshake lines, up to the verdicts.
func (a *arrival) shake(ctx context.Context) (handshake.Outcome, error) {
	a.silentSince = a.seat.takenAt
	call := handshake.CallOn(a.socket, a.messages)
	err := a.awaitGreeting(call.Remote.Addr())
	greetedAfter := time.Since(a.seat.takenAt)
	a.undecided = errors.Is(err, os.ErrDeadlineExceeded)
	plain := a.undecided || errors.Is(err, wire.ErrNotVerbline) || errors.Is(err, io.EOF)
	switch {
	case plain && a.messages:
		return handshake.Outcome{}, a.turnAway()
	case plain:
		return handshake.Outcome{Refusal: errPlainClient}, nil
	case err != nil:
		return handshake.Outcome{}, err
	}

	// A hello that has long lain in the kernel's queue may be from a client that has frozen since.
	patience := idleWithoutVerdict
	if a.seat.lobby.isCrowded() {
		call.Later = handshake.ErrBusyListener // A client that can move later need not keep its seat.
		if tcp := tcpUnder(a.socket); tcp != nil {
			patience = max(patience-silentFor(tcp), leastWithoutVerdict)
		}
	}

	var hello *wire.Hello
	err = a.await(time.Now().Add(handshakeWithin), func(limit time.Time) (err error) {
		hello, err = a.opening.Hello(limit)
		return err
	})
	if err != nil {
		return handshake.Outcome{}, err
	}
	overloaded := greetedAfter >= slowHello || hello.Later != nil && hello.Later.Code == string(handshake.Overload)
	defer a.t.storms.helloArrived(call.Remote.Addr(), overloaded)()
	_ = a.socket.SetDeadline(time.Now().Add(handshakeLimit(hello.Terms))) // On a closed socket the next call fails too.

	// An eviction fails only the steps that are still to come. After the last the dial may have returned.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer a.seat.idleAfter(patience, withoutVerdict, func() {
		_ = a.socket.SetDeadline(time.Now())
		cancel()
	})()
	return a.t.side.Answer(ctx, &handshake.Socket{Conn: a.socket}, hello, call)
}

// awaitGreeting waits until it can tell whether the client has verbline. Unless the Config
// says how long, it waits longer while the client's host is in a storm.
func (a *arrival) awaitGreeting(from netip.Addr) error {
	if a.opening.HasSeen(wire.DiallerWord) {
		return nil
	}
	if tcp := tcpUnder(a.socket); tcp != nil {
		a.silentSince = time.Now().Add(-max(silentFor(tcp), time.Since(a.seat.takenAt)))
	}
	greeting := func(limit time.Time) error { return a.opening.Greeting(wire.DiallerWord, limit) }
	err := a.await(a.silentSince.Add(a.helloWait()), greeting)
	if a.futile || a.t.cfg.HelloWait != 0 {
		return err
	}
	for errors.Is(err, os.ErrDeadlineExceeded) && a.t.storms.underWay(from) && time.Since(a.silentSince) < stormHelloWithin {
		err = greeting(time.Now().Add(helloWithin))
	}
	return err
}

func (a *arrival) helloWait() time.Duration {
	switch {
	case a.futile:
		return futileHelloWithin
	case a.messages:
		return cmp.Or(a.t.cfg.HelloWait, messageHelloWithin)
	case a.t.side.Strict:
		return cmp.Or(a.t.cfg.HelloWait, handshakeWithin)
	}
	return cmp.Or(a.t.cfg.HelloWait, helloWithin)
}

// await runs read until limit. Once the client is idle, a full lobby can make it time
// out sooner.
func (a *arrival) await(limit time.Time, read func(limit time.Time) error) error {
	idleAt := a.silentSince.Add(idleWithoutHello)
	if !idleAt.Before(limit) {
		return read(limit)
	}
	err := read(idleAt)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	stop := a.seat.idle(withoutHello, func() { _ = a.opening.SetDeadline(time.Now()) })
	err = read(limit)
	stop()
	_ = a.opening.SetDeadline(time.Time{}) // The client may have spoken just as it was evicted.
	return err
}

// turnAway tells a client that sent no hello that this listener serves only messages.
func (a *arrival) turnAway() error {
	_ = a.socket.SetDeadline(time.Now().Add(helloWithin))
	if _, err := io.WriteString(a.socket, wire.NotAStream); err == nil {
		// Closing with bytes unread would send a reset, which can overtake the text.
		defer a.seat.idle(withoutHello, func() { _ = a.socket.SetDeadline(time.Now()) })()
		_, _ = io.Copy(io.Discard, a.socket)
	}
	return ErrMismatch
}

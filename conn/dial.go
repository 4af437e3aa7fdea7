package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// answerWithin is how long a server may be silent after the hello. After that,
	// the dialler assumes that it has no verbline.
	answerWithin = time.Second

	// handshakeWithin bounds a whole handshake, on either end.
	handshakeWithin = 15 * time.Second
)

// errHurried means that a short deadline cut the wait for the server's answer. The
// server is not remembered as a plain peer, since it may only have been slow.
var errHurried = errors.New("it was silent for half the time that the dial had")

// DialContext connects to address on "tcp", "tcp4" or "tcp6", as [net.Dialer]
// does, and then moves to RDMA if both ends can. ctx bounds all of that, and has
// no effect afterwards.
//
// Errors are of type [*net.OpError]. Where either end has [RequireRDMA], the
// error wraps a [*FallbackError] that says why RDMA could not be used.
func (t *Transport) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return t.dial(ctx, network, address, false)
}

func (t *Transport) dial(ctx context.Context, network, address string, messages bool) (net.Conn, error) {
	if err := t.beginCall(network); err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	defer t.busy.Done()

	d := dial{t: t, dialer: *cmp.Or(t.cfg.Dialer, new(net.Dialer)), network: network, address: address, messages: messages}
	ctx, cancel := d.withLimits(ctx)
	defer cancel()
	defer context.AfterFunc(t.ctx, cancel)()

	c, err := d.run(ctx)
	if err == nil {
		return c, nil
	}
	if t.ctx.Err() != nil {
		err = net.ErrClosed
	}
	if op, ok := err.(*net.OpError); ok && op.Op == "dial" { //nolint:errorlint // Only the outermost counts.
		return nil, op
	}
	return nil, &net.OpError{Op: "dial", Net: network, Addr: d.remote, Err: err}
}

// A dial is the state of one call to DialContext or DialMessages.
type dial struct {
	t                *Transport
	dialer           net.Dialer
	network, address string
	messages         bool
	remote           net.Addr // It is nil until a socket has connected.
}

// withLimits applies the dialer's limits to ctx.
func (d *dial) withLimits(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline := d.dialer.Deadline
	timeout := time.Now().Add(d.dialer.Timeout)
	if d.dialer.Timeout != 0 && (deadline.IsZero() || timeout.Before(deadline)) {
		deadline = timeout
	}
	if deadline.IsZero() {
		return context.WithCancel(ctx)
	}
	return context.WithDeadline(ctx, deadline)
}

// run tries the handshake, unless it is known to be of no use. If the server does
// not complete it, run dials again for a plain TCP connection.
func (d *dial) run(ctx context.Context) (net.Conn, error) {
	t := d.t
	refusal := t.side.Unable()
	switch {
	case refusal != nil && t.side.Strict:
		return nil, t.refuse(refusal, nil)
	case d.messages:
		refusal = nil // Messages need a handshake even over TCP.
	case refusal == nil:
		refusal = t.plainPeers.Get(d.address)
	}

	if refusal == nil {
		socket, err := d.connect(ctx)
		if err != nil {
			return nil, err
		}
		var c net.Conn
		c, refusal, err = t.handshakeAsDialler(ctx, socket, d.messages)
		if refusal == nil {
			return c, err
		}
		if refusal.Code == handshake.PlainPeer && !errors.Is(refusal, errHurried) {
			t.plainPeers.Put(d.address, refusal)
		}
	}

	socket, err := d.connect(ctx)
	if err != nil {
		return nil, err
	}
	return t.newPlainConn(socket, refusal, nil, wire.NotAStream)
}

// handshakeAsDialler conducts the dialler's handshake, and takes over socket. It
// returns a refusal if the caller should dial again for plain TCP.
func (t *Transport) handshakeAsDialler(ctx context.Context, socket net.Conn, messages bool) (net.Conn, *handshake.Refusal, error) {
	outcome, err := t.shake(ctx, socket, messages)
	if err == nil {
		c, err := t.establish(socket, outcome, role{dialler: true, messages: messages})
		return c, nil, err
	}
	_ = socket.Close() // The handshake's error says more.
	refusal := brokenOff(err)
	switch {
	case ctx.Err() != nil:
		return nil, nil, ctx.Err()
	case t.side.Strict:
		return nil, nil, t.refuse(refusal, socket.RemoteAddr())
	case messages:
		return nil, nil, refusal.Err
	default:
		return nil, refusal, nil
	}
}

func (d *dial) connect(ctx context.Context) (net.Conn, error) {
	socket, err := d.dialer.DialContext(ctx, d.network, d.address)
	if err == nil {
		d.remote = socket.RemoteAddr()
		d.t.keepAlive(socket)
	}
	return socket, err
}

// shake exchanges the dialler's handshake lines on socket, up to the verdicts.
func (t *Transport) shake(ctx context.Context, socket net.Conn, messages bool) (outcome handshake.Outcome, err error) {
	call, greetingTimeout := handshake.CallOn(socket, messages), handshakeWithin
	call.Insist = t.side.Strict
	if !t.side.Strict {
		// Leave time to carry on over TCP.
		if deadline, ok := ctx.Deadline(); ok {
			call.Timeout = min(call.Timeout, time.Until(deadline)/2)
		}
		if !messages {
			greetingTimeout = min(answerWithin, call.Timeout)
		}
	}

	return closeOnCancel(ctx, socket, func() (handshake.Outcome, error) {
		lines := &handshake.Socket{Conn: socket, Dialler: true}
		began := time.Now()
		_ = socket.SetDeadline(began.Add(handshakeWithin)) // On a closed socket the next call fails too.
		err := t.side.Hello(lines, call)
		if err == nil {
			_, err = lines.GreetingWithin(greetingTimeout)
		}
		if greetingTimeout < answerWithin && errors.Is(err, os.ErrDeadlineExceeded) {
			err = errHurried
		}
		if err != nil {
			return outcome, &handshake.Refusal{Code: handshake.PlainPeer,
				Err: fmt.Errorf("the server did not answer as verbline does: %w", withoutAddresses(err))}
		}
		_ = socket.SetDeadline(began.Add(handshakeWithin))
		return t.side.Dial(ctx, lines, call)
	})
}

// closeOnCancel runs a handshake, and closes the socket if ctx ends first.
func closeOnCancel(ctx context.Context, socket net.Conn, shake func() (handshake.Outcome, error)) (handshake.Outcome, error) {
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	outcome, err := shake()
	if !stop() {
		if outcome.Link != nil {
			outcome.Link.Discard()
		}
		return handshake.Outcome{}, context.Cause(ctx)
	}
	_ = socket.SetDeadline(time.Time{})
	return outcome, err
}

// brokenOff returns the reason for a handshake that did not reach its verdicts.
func brokenOff(err error) *handshake.Refusal {
	var refusal *handshake.Refusal
	if errors.As(err, &refusal) {
		return refusal
	}
	return &handshake.Refusal{Code: handshake.Incompatible, Err: fmt.Errorf("the handshake broke off: %w", withoutAddresses(err))}
}

// withoutAddresses strips the addresses from a socket's error.
func withoutAddresses(err error) error {
	if op := new(net.OpError); errors.As(err, &op) {
		return op.Err
	}
	return err
}

// establish turns a finished handshake into a connection, and takes over socket.
func (t *Transport) establish(socket net.Conn, outcome handshake.Outcome, r role) (net.Conn, error) {
	strict := t.side.Strict || outcome.Peer.Strict
	switch {
	case outcome.Mismatch:
		_ = socket.Close()
		return nil, outcome.Refusal.Err
	case outcome.Link != nil || r.messages && !strict && !outcome.BadTerms:
		return t.admit(newEngineConn(t, socket, outcome, r))
	case strict:
		err := t.refuse(outcome.Refusal, socket.RemoteAddr())
		_ = socket.Close()
		if !t.side.Strict {
			err = fmt.Errorf("the peer requires RDMA: %w", err)
		}
		return nil, err
	case r.messages:
		_ = socket.Close()
		return nil, outcome.Refusal.Err
	}
	return t.newPlainConn(socket, outcome.Refusal, nil, "")
}

// refuse records that RequireRDMA has ruled out a connection, and returns the error.
func (t *Transport) refuse(refusal *handshake.Refusal, peer net.Addr) error {
	why := fallback(refusal)
	t.record(refused, why, peer)
	return why
}

package conn

import (
	"cmp"
	"context"
	"errors"
	"net"
	"runtime"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

// longestWait is how long a dial without a deadline waits for RDMA and the server's verdict.
const longestWait = handshake.DialTimeout + 2*time.Second

// DialContext connects to address on "tcp", "tcp4" or "tcp6", as [net.Dialer]
// does, and then moves to RDMA if both ends can. ctx bounds all of that, and has
// no effect afterwards.
//
// Once TCP has connected, the dial does not fail for lack of time, unless either end
// has [RequireRDMA]. It returns after 7 s or three quarters of the time that it had,
// and the connection moves to RDMA when it can.
//
// Errors are of type [*net.OpError]. Where either end has [RequireRDMA], the
// error wraps a [*FallbackError] that says why RDMA could not be used.
func (t *Transport) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return t.dial(ctx, network, address, false)
}

func (t *Transport) dial(ctx context.Context, network, address string, messages bool) (net.Conn, error) {
	if ctx == nil {
		panic(errNilContext) // So does net.Dialer.
	}
	if err := t.beginCall(network); err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	defer t.busy.Done()
	growStack()

	d := &dial{t: t, dialer: *cmp.Or(t.cfg.Dialer, new(net.Dialer)), network: network, address: address, messages: messages}
	ctx, cancel := d.withLimits(ctx)
	d.underWay.Value = cancel
	t.cancelAtClose(&d.underWay)
	defer t.endDial(&d.underWay)

	c, err := t.handOut(d.run(ctx))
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

// growStack gives a new goroutine the stack that a dial needs. The runtime copies a stack
// to grow it, at a cost for each frame, which is far less here than deep in package net.
//
//go:noinline
func growStack() {
	var frame [4 << 10]byte
	runtime.KeepAlive(&frame)
}

// A dial is the state of one call to DialContext or DialMessages.
type dial struct {
	t                *Transport
	dialer           net.Dialer
	network, address string
	messages         bool
	remote           net.Addr // It is nil until a socket has connected.

	underWay fifo.Node[context.CancelFunc]

	dialStorm
}

// withLimits applies the dialer's limits to ctx.
func (d *dial) withLimits(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline := d.dialer.Deadline
	if d.dialer.Timeout != 0 {
		if timeout := time.Now().Add(d.dialer.Timeout); deadline.IsZero() || timeout.Before(deadline) {
			deadline = timeout
		}
	}
	d.dialer.Deadline = time.Time{} // A pending connection may dial again after it.
	if deadline.IsZero() {
		return context.WithCancel(ctx)
	}
	return context.WithDeadline(ctx, deadline)
}

// run tries the handshake, unless it is known to be of no use.
func (d *dial) run(ctx context.Context) (net.Conn, error) {
	t := d.t
	unable := t.side.Unable()
	var why *handshake.Refusal
	needsSign := false
	switch {
	case unable != nil && t.side.Strict:
		return nil, t.refuse(unable, nil)
	case d.messages: // Messages need a handshake even over TCP.
	case unable != nil && unable.Lasting():
		// Only shared memory could make a hello worth sending.
		needsSign = t.sharesMemory() && t.servers.whyPlain(d.address) == nil
		if !needsSign {
			why = unable
		}
	default:
		why = t.servers.whyPlain(d.address)
	}
	if why != nil {
		socket, err := d.connect(ctx)
		return d.establish(agreement{socket: socket, plain: why, err: err})
	}

	n := d.newNegotiation(ctx, unable)
	if needsSign {
		return d.runIfSigned(ctx, n, unable)
	}
	if err := n.open(ctx); err != nil {
		return nil, err
	}
	return d.await(ctx, n)
}

func (d *dial) connect(ctx context.Context) (net.Conn, error) {
	socket, err := d.t.dialSocket(&d.dialer, ctx, d.network, d.address)
	if errors.Is(err, syscall.EMFILE) {
		// The descriptor that TCP needs may be held by a device that nothing is using.
		d.t.side.Host.Trim()
		socket, err = d.t.dialSocket(&d.dialer, ctx, d.network, d.address)
	}
	if err == nil {
		d.t.keepAlive(socket)
	}
	return socket, err
}

// await returns the connection when the negotiation has ended, or a pending one when
// the dial has waited long enough. TCP would not have failed because a server is slow.
func (d *dial) await(ctx context.Context, n *negotiation) (net.Conn, error) {
	patience := longestWait
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/4*3)
	}
	timer := time.NewTimer(patience)
	defer timer.Stop()
	d.remote = n.lines.Conn.RemoteAddr()
	n.start(ctx)
	for {
		select {
		case agreed := <-n.done:
			return d.establish(agreed)
		case <-timer.C:
		case <-ctx.Done():
		}
		if !errors.Is(ctx.Err(), context.Canceled) {
			switch socket, terms, ok := n.tryHandOver(); {
			case ok && d.messages:
				return d.t.admit(newPendingMessages(n, socket, terms))
			case ok:
				return newPendingStream(n, socket.LocalAddr())
			}
		}
		if ctx.Err() != nil {
			n.abandon()
			return nil, ctx.Err()
		}
	}
}

// establish turns an agreement into a connection.
func (d *dial) establish(a agreement) (net.Conn, error) {
	switch {
	case a.err != nil:
		return nil, a.err
	case a.plain != nil:
		return d.t.newPlainConn(a.socket, a.plain, a.unshared, nil, wire.NotAStream)
	}
	return d.t.establish(a.socket, a.outcome, role{dialler: true, messages: d.messages, dialStorm: d.dialStorm})
}

// dialOver is a dial on a socket that exists already, which it takes over. It cannot
// dial again, and so waits for the handshake to end.
func (t *Transport) dialOver(ctx context.Context, socket net.Conn, messages bool) (net.Conn, error) {
	d := &dial{t: t, messages: messages}
	n := d.newNegotiation(ctx, t.side.Unable())
	n.final = true
	n.greet(socket)
	return d.establish(n.run(ctx))
}

package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

// handshakeWithin bounds a handshake, on either end.
const handshakeWithin = 15 * time.Second

// handshakeLimit returns the bound on what follows the peer's terms. A peer that has
// LateRDMA may queue for its device, and its dial may have returned already.
func handshakeLimit(peer wire.Terms) time.Duration {
	if peer.Features.Has(wire.LateRDMA) {
		return handshake.QueueTimeout + handshakeWithin
	}
	return handshakeWithin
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
	case outcome.Link != nil || outcome.Late || r.messages && !strict && !outcome.BadTerms:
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
	return t.newPlainConn(socket, outcome.Refusal, outcome.Unshared, nil, "")
}

// refuse records that RequireRDMA has ruled out a connection, and returns the error.
func (t *Transport) refuse(refusal *handshake.Refusal, peer net.Addr) error {
	why := fallback(refusal)
	t.record(refused, why, peer)
	return why
}

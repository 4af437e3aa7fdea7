package handshake

import (
	"context"
	"time"

	"github.com/verbline/verbline/internal/pace"
	"github.com/verbline/verbline/internal/path"
)

// probePace lets one connection at a time find out whether a server's path has mended.
// Its lease covers the longest back-off and the attempt.
var probePace = pace.Rule{Turns: 1, Lease: path.LastRetry + 2*DialTimeout}

// offerWithin is how long an attempt keeps its turn while it waits for the offer. The peer
// may be paused, and other processes may serve the same address.
const offerWithin = 250 * time.Millisecond

// A Retry is a connection on the TCP link, at its dialler, that is waiting for RDMA.
type Retry struct {
	side   *Side
	server *server
	lines  Lines
	call   Call
}

// NewRetry adds a connection to those that wait for its server. The caller must close it.
func (s *Side) NewRetry(lines Lines, call Call) *Retry {
	call.Again = true
	return &Retry{side: s, server: s.servers.hold(call.Remote), lines: lines, call: call}
}

// Close says that the connection waits no more.
func (r *Retry) Close() { r.side.servers.release(r.server) }

// LastFailure returns why the latest attempt with this server failed, whichever connection
// made it, or nil. It may be called at any time.
func (r *Retry) LastFailure() *Refusal { return r.server.lastFailure() }

// Next waits for the connection's turn, and repeats the handshake. While attempts with
// the server fail, one at a time stands for all its connections, after a back-off that
// they share. After an error the caller must end the connection.
func (r *Retry) Next(ctx context.Context) (Outcome, error) {
	probe, ok := r.server.probes.Wait(ctx, probePace)
	if !ok {
		return Outcome{}, ctx.Err()
	}
	defer probe.End()
	turn, err := r.awaitTurn(ctx)
	if err != nil {
		return Outcome{}, err
	}
	defer turn.end()
	if r.LastFailure() == nil {
		probe.End()
	}

	outcome, err := r.attempt(ctx, func() {
		turn.end()
		probe.End()
	})
	if outcome.Refusal != nil {
		r.server.failed(outcome.Refusal)
	}
	return outcome, err
}

func (r *Retry) awaitTurn(ctx context.Context) (dialTurn, error) {
	for {
		probing := r.server.awaitRetry(ctx)
		turn, ok := r.side.awaitTurn(ctx, r.server)
		if !ok || ctx.Err() != nil {
			turn.end()
			return dialTurn{}, ctx.Err()
		}
		if probing || r.LastFailure() == nil {
			return turn, nil
		}
		turn.end() // The attempts ahead of this one have failed meanwhile.
	}
}

// attempt calls giveWay if the offer is long in coming, and then queues again when it does.
func (r *Retry) attempt(ctx context.Context, giveWay func()) (Outcome, error) {
	if refusal := r.side.Unable(); refusal != nil {
		return Outcome{Refusal: refusal}, nil
	}
	if err := r.side.Hello(r.lines, r.call); err != nil {
		return Outcome{}, err
	}
	call, stalled := r.call, time.AfterFunc(offerWithin, giveWay)
	offer, err := ReceiveOffer(r.lines)
	call.hasTurn = stalled.Stop()
	if err != nil {
		return Outcome{}, err
	}
	return r.side.Dial(ctx, r.lines, offer, call)
}

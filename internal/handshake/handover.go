package handshake

import (
	"context"
	"time"
)

// RailFailed has the next handshake look at this host's ports afresh.
func (s *Side) RailFailed() { portHooks.Recheck(s.Host) }

// Now is [Retry.Next] for a connection that has just lost one of several rails. It waits for
// its turn but for no back-off, since earlier failures say nothing of the other rails, and it
// tries the failed rail last. timeout bounds the steps on RDMA.
func (r *Retry) Now(ctx context.Context, failed RailID, timeout time.Duration) (Outcome, error) {
	turn, ok := r.side.awaitTurn(ctx, r.server)
	if !ok {
		return Outcome{}, ctx.Err()
	}
	defer turn.end()
	urgent := *r
	urgent.call.Choice.Avoid, urgent.call.Timeout = []RailID{failed}, timeout
	return urgent.attempt(ctx, turn.end)
}

package conn

import (
	"cmp"
	"fmt"
	"net"
	"syscall"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

var errTermsChanged = fmt.Errorf("%w: the server was slow to answer, and its settings had changed since the last dial; dial again", syscall.ECONNRESET)

// newPendingMessages takes over n, for a message connection whose dial returns before the
// server's last word. Messages are framed whatever that is, so the engine can start on
// the server's terms as they were last heard.
func newPendingMessages(n *negotiation, socket net.Conn, terms wire.Terms) *engineConn {
	s, cfg := prepareEngineConn(n.t, socket, terms, role{dialler: true, messages: true})
	cfg.Pending, cfg.Features = true, n.t.side.Features&terms.Features
	s.useRails(&cfg)
	s.useStripes(cfg.Features, terms)
	s.pending.Store(true)
	s.stopHandshake = n.cancel
	s.rejoiner.refusal.Store(handshake.ErrSlowServer)
	s.startEngine(cfg)

	n.t.busy.Go(func() {
		a := <-n.done
		err := cmp.Or(a.err, checkAssumedTerms(a.outcome, terms))
		if err == nil {
			s.noteHandshake(a.outcome)
		}
		s.engine.Begin(s.linkOf(a.outcome), withoutAddresses(err))
		if err == nil {
			s.rejoiner.begin(a.outcome)
		}
		s.pending.Store(false)
	})
	return s
}

func checkAssumedTerms(outcome handshake.Outcome, assumed wire.Terms) error {
	switch {
	case outcome.Mismatch || outcome.BadTerms:
		return outcome.Refusal.Err
	case outcome.Peer != assumed:
		return errTermsChanged
	}
	return nil
}

package engine

import (
	"errors"
	"time"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/progress"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// tailAfter is how long Close waits for a polled link's acknowledgement. It is many
	// round trips, and little enough to pay for each of a server's frozen clients in turn.
	tailAfter = 5 * time.Millisecond

	// ackGap is how long a peer that has acknowledged something is taken to be running.
	// It is several times as long as that peer may put off the next acknowledgement.
	ackGap = 5 * progress.TickWithin
)

func (e *Engine) tailsAgreed() bool { return e.cfg.Features.Has(wire.TailAtClose) && !e.cfg.Strict }

func (e *Engine) maySendTail() bool {
	return e.tailsAgreed() && !e.durable && e.cfg.Kernel != nil && (e.routes == nil || e.routes.watch.Trusted())
}

// sendTailUnlessAcked lets an active link deliver what is left for as long as the peer
// keeps acknowledging, and then gives the rest to the socket.
func (e *Engine) sendTailUnlessAcked(giveUpAt time.Time) {
	out := &e.stream.Out
	if e.running != nil {
		first := max(tailAfter, ackGap-time.Since(e.timer.ackedAt))
		e.awaitAcks(first, ackGap, giveUpAt, func() bool { return out.Unacked() == 0 || e.running == nil })
	}
	if out.Unacked() == 0 || e.stream.End.Ended() {
		return
	}
	e.cfg.Kernel.AllowPause()
	e.stream.BeginTail()
	e.leavePath()
	if !e.writingSocket {
		e.entrustTail() // The socket may have carried everything already.
	}
}

func (e *Engine) leavePath() {
	e.act(e.path.Leave())
	e.due.Mark(due.WakeAll) // A teardown may be waiting for an explanation.
}

// entrustTail ends the stream if the kernel can deliver the rest alone. No write to the
// socket may be under way.
func (e *Engine) entrustTail() {
	switch {
	case !e.tcp.TailWritten() || !e.recordsDelivered():
	case e.cfg.Kernel.Entrust():
		e.stream.TailEntrusted()
	case e.closeBy.pending():
		e.due.Mark(due.Tick) // No event tells when the peer's kernel has taken the rest.
	}
}

// tailArrived takes in a piece of the peer's tail. An error means that the peer broke the rules.
func (e *Engine) tailArrived(r *wire.Record, body []byte) error {
	if !e.tailsAgreed() {
		return errors.New("a tail, which was not agreed on")
	}
	if err := e.stream.TailArrived(); err != nil {
		return err
	}
	e.leavePath()

	// The link may still deliver the same bytes, and a WRITE of them could land after
	// the application has been given their place. Its end does not wait for the peer.
	w := e.callers.join(&e.callers.others)
	for e.polled != nil {
		e.wait(w)
	}
	e.callers.leave(w)
	if e.stream.End.Ended() {
		return nil
	}
	return e.tcp.Process(r, body)
}

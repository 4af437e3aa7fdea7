package conn

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/path"
)

// A rejoiner leads a connection from the TCP link to RDMA, by repeating the handshake
// inside it. The dialler sets the pace.
type rejoiner struct {
	s     *engineConn
	inbox handshake.Inbox

	lazy   atomic.Bool // Nothing is tried until the connection is busy.
	wanted atomic.Bool // It is set from the first attempt's being due.
	moves  atomic.Int64

	retry   atomic.Pointer[handshake.Retry]   // The dialler holds it while it waits.
	refusal atomic.Pointer[handshake.Refusal] // This connection's last attempt ended so.

	last atomic.Pointer[lastLink]

	// backOff slows down a connection whose path keeps breaking soon after it is proven.
	backOff path.BackOff
}

// A delay says when the first attempt is due.
type delay uint8

const (
	atOnce delay = iota
	afterBackOff
	toAnotherRail // This is ahead even of the back-off that a server's connections share.
)

// note takes in the first handshake before the engine can pass on a line.
func (r *rejoiner) note(first handshake.Outcome) {
	r.noteLink(first, false)
	if first.Link == nil {
		r.refusal.Store(first.Refusal)
		r.lazy.Store(first.Late && first.Refusal.Code == handshake.Lazy)
	}
}

// begin follows up the connection's first handshake.
func (r *rejoiner) begin(first handshake.Outcome) {
	switch {
	case !first.Late || first.Refusal.Code == handshake.Lazy:
	case first.Refusal.Code == handshake.Overload || !r.s.dialler:
		r.start(atOnce)
	default:
		r.start(afterBackOff)
	}
}

// provedBusy ends a lazy connection's wait.
func (r *rejoiner) provedBusy() {
	wasLazy := r.lazy.Swap(false)
	if wasLazy {
		r.start(atOnce)
	}
}

func (r *rejoiner) lineArrived(line []byte) error {
	r.provedBusy() // The dialler has judged so.
	return r.inbox.Line(line)
}

// lastFailure returns why the latest attempt that stands for this connection failed.
func (r *rejoiner) lastFailure() *handshake.Refusal {
	if retry := r.retry.Load(); retry != nil {
		if shared := retry.LastFailure(); shared != nil {
			return shared
		}
	}
	return r.refusal.Load()
}

// start begins a goroutine, which lasts until the connection is on RDMA or has ended.
func (r *rejoiner) start(first delay) {
	s := r.s
	r.wanted.Store(true)
	s.t.busy.Go(func() {
		<-s.started
		lines, call := r.inbox.Tunnel(s.ctx, s.engine.SendLine), handshake.CallOn(s.socket, s.messages)
		if s.anchor != nil {
			lines = s.anchor.Lines(lines)
		}
		attempts := r.answer
		if s.dialler {
			attempts = r.dial
		}
		if err := attempts(lines, call, first); err != nil {
			s.engine.Abort() // The two ends may disagree on where payload goes.
		}
	})
}

func (r *rejoiner) dial(lines handshake.Lines, call handshake.Call, first delay) error {
	retry := r.s.t.side.NewRetry(lines, call)
	defer retry.Close()
	r.retry.Store(retry)
	defer r.retry.CompareAndSwap(retry, nil)
	r.s.awaitCalm(r.s.ctx, handshake.DialTimeout)
	if first == toAnotherRail {
		moved, err := r.handOver(retry)
		if moved || err != nil {
			return err
		}
	}
	if first != atOnce {
		if err := sleep(r.s.ctx, r.backOff.Next(time.Now(), rand.Float64())); err != nil {
			return err
		}
	}
	for {
		outcome, err := retry.Next(r.s.ctx)
		if err != nil {
			return err
		}
		r.follow(outcome)
		if outcome.Link != nil {
			return nil
		}
	}
}

func (r *rejoiner) answer(lines handshake.Lines, call handshake.Call, first delay) error {
	call.Again = true
	for next := first; ; next = afterBackOff {
		// No dialler is due sooner, and none may keep the device busy.
		var pause time.Duration
		switch next {
		case afterBackOff:
			pause = path.FirstRetry / 2
		case toAnotherRail:
			pause = r.last.Load().pause()
		}
		if err := sleep(r.s.ctx, pause); err != nil {
			return err
		}
		line, err := lines.Receive()
		if err != nil {
			return err
		}
		stopRDMA := r.s.t.side.Listen() // The connection may have outlived its listener.
		outcome, err := r.s.t.side.Answer(r.s.ctx, lines, line.Hello, call)
		stopRDMA()
		if err != nil {
			return err
		}
		r.follow(outcome)
		if outcome.Link != nil {
			return nil
		}
	}
}

// follow gives the engine the result of an attempt.
func (r *rejoiner) follow(outcome handshake.Outcome) {
	if outcome.Link != nil {
		r.s.expectLink()
		r.noteLink(outcome, true)
		r.moves.Add(1)
	} else {
		r.refusal.Store(outcome.Refusal)
	}
	r.s.engine.Rejoin(r.s.linkOf(outcome))
}

func sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return ctx.Err() // Under synctest, two such timers at once crash Go's race detector.
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

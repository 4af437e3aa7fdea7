package engine

import (
	"cmp"
	"context"
	"net"
	"time"

	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/rma"
)

const (
	// haltPatience is how long a link may show no sign of life while a cancelled batch waits for it.
	haltPatience = 250 * time.Millisecond

	// That time is counted in steps, so that a process that was paused does not blame the link.
	haltStep = 50 * time.Millisecond
)

// Do carries out r, and returns when that has no more need of the caller's slices.
// For an atomic operation it returns what was there.
func (m *Messages) Do(ctx context.Context, r *rma.Request) (word uint64, err error) {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	w := e.callers.join(&e.callers.others)
	defer e.callers.leave(w)
	return m.do(ctx, r, w)
}

func (m *Messages) do(ctx context.Context, r *rma.Request, w *waiter) (word uint64, err error) {
	if err := m.sendError(ctx); err != nil {
		return 0, err
	}
	initiator := &m.rma.Initiator
	op := initiator.Submit(r, w)
	for !op.CallMayReturn() {
		m.e.waitContext(ctx, w)
		if op.CallMayReturn() {
			break
		}
		if op.Started() {
			err = m.replyError(ctx)
		} else {
			err = m.sendError(ctx)
		}
		if err != nil {
			initiator.Halt(op)
			m.awaitDevice(op, w)
			return 0, initiator.Abandon(op, err)
		}
	}
	word = op.Word()
	if err := initiator.Return(op); err != nil {
		return 0, err
	}
	return word, nil
}

// awaitDevice waits until no request can touch the buffer of a batch that has been halted.
// A posted request cannot be withdrawn, so if they stall, only the end of the link does that.
func (m *Messages) awaitDevice(op *rma.Operation, w *waiter) {
	if op.OnDevice() == 0 {
		return
	}
	e, patience := m.e, haltPatience
	if e.cfg.Strict {
		patience = max(patience, cmp.Or(e.cfg.PathTimeout, time.Second)) // The connection would end too.
	}
	step := &deadline{waiter: w}
	step.set(e, time.Now().Add(haltStep))
	defer step.clear()
	for heard, stalled := e.heardOnAnyRail(), time.Duration(0); op.OnDevice() > 0; {
		e.wait(w)
		if !step.passed || op.OnDevice() == 0 {
			continue
		}
		stalled += haltStep
		if now := e.heardOnAnyRail(); now != heard { // Frames count, as the batch may be behind messages.
			heard, stalled = now, 0
		}
		if stalled >= patience && e.running != nil {
			e.act(e.path.LinkFailed(path.Cause{Err: path.ErrStalled, Authority: path.Local}))
		}
		step.set(e, time.Now().Add(haltStep))
	}
}

// replyError returns why a call that waits for the peer must give up, or nil.
func (m *Messages) replyError(ctx context.Context) error {
	switch end := &m.e.stream.End; {
	case end.Closed():
		return net.ErrClosed
	case end.Ended():
		return end.Cause()
	}
	return ctx.Err()
}

// Flush waits for the operations that were started before it. It reports the
// failure of any whose call had returned, if no earlier Flush has.
func (m *Messages) Flush(ctx context.Context) error {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	flush := m.rma.Initiator.Flush()
	if flush.Done() {
		return flush.Result()
	}
	w := e.callers.join(&e.callers.flushers)
	defer e.callers.leave(w)
	w.mark = flush.Through()

	for !flush.Done() {
		if fence := flush.Fence(); fence != nil {
			if _, err := m.do(ctx, fence, w); err != nil {
				return rma.Unknown(err)
			}
			flush.Fenced()
			continue
		}
		if err := m.replyError(ctx); err != nil {
			flush.GiveUp()
			return rma.Unknown(err)
		}
		e.waitContext(ctx, w)
	}
	return flush.Result()
}

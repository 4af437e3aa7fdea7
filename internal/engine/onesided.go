package engine

import (
	"context"
	"net"

	"github.com/verbline/verbline/internal/rma"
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
			return 0, initiator.Abandon(op, err)
		}
	}
	word = op.Word()
	if err := initiator.Return(op); err != nil {
		return 0, err
	}
	return word, nil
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
			return rma.Unknown(err)
		}
		e.waitContext(ctx, w)
	}
	return flush.Result()
}

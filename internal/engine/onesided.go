package engine

import (
	"context"
	"net"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/rma"
	"github.com/verbline/verbline/internal/wire"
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

// Expose opens part to the peer, and retains it until the window is revoked. It
// returns the window's number once the peer's library knows of it.
func (m *Messages) Expose(ctx context.Context, part buffer.Part, rights wire.Rights) (uint64, error) {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	if err := m.sendError(ctx); err != nil {
		return 0, err
	}
	window, err := m.rma.Target.Expose(part, rights)
	if err != nil {
		return 0, err
	}
	w := e.callers.join(&e.callers.others)
	defer e.callers.leave(w)

	window.Notify(w)
	err = m.waitUntil(ctx, w, func() bool { return !window.NeedsKey() })
	if err == nil {
		out := &e.stream.Out
		out.AskAck()
		w.mark = out.Written()
		e.callers.ackWaiters.Push(&w.node)
		err = m.waitUntil(ctx, w, func() bool { return out.Acked() >= w.mark })
	}
	if err != nil {
		m.rma.Target.Withdraw(window)
		return 0, err
	}
	return window.ID(), nil
}

// Revoke waits for the peer to finish with a window. Whatever it returns, the peer
// can then no longer reach the memory; but if the peer had not answered, one of its
// requests may still break the link.
func (m *Messages) Revoke(ctx context.Context, id uint64) error {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	window := m.rma.Target.Revoke(id)
	if window == nil {
		return nil
	}
	w := e.callers.join(&e.callers.others)
	defer e.callers.leave(w)

	window.Notify(w)
	err := m.waitUntil(ctx, w, window.Closed)
	window.Close()
	if !e.stream.End.Writable() {
		return nil // The connection's end revokes all windows.
	}
	return err
}

// waitUntil waits until ready holds, or a call that sends must give up.
func (m *Messages) waitUntil(ctx context.Context, w *waiter, ready func() bool) error {
	for {
		if err := m.sendError(ctx); err != nil || ready() {
			return err
		}
		m.e.waitContext(ctx, w)
	}
}

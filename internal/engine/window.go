package engine

import (
	"context"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/rma"
	"github.com/verbline/verbline/internal/wire"
)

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

	err = m.awaitWindow(ctx, w, window, func() bool { return !window.NeedsKey() })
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

	err := m.awaitWindow(ctx, w, window, window.Closed)
	window.Close()
	if !e.stream.End.Writable() {
		return nil // The connection's end revokes all windows.
	}
	return err
}

// OnDevice reports whether the peer's device has a key to all of a window.
func (m *Messages) OnDevice(id uint64) bool {
	m.e.mu.Lock()
	defer m.e.unlock()
	window := m.rma.Target.Window(id)
	return window != nil && window.OnDevice() && m.e.running != nil
}

// awaitWindow is waitUntil for a state of a window, which may pass through others first.
func (m *Messages) awaitWindow(ctx context.Context, w *waiter, window *rma.Window, ready func() bool) error {
	return m.waitUntil(ctx, w, func() bool {
		if ready() {
			return true
		}
		window.Notify(w)
		return false
	})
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

package conn

import (
	"context"
	"runtime"
	"sync/atomic"
)

// A contextMutex is a mutex whose waiters take turns, and give up when their context ends.
// Only a caller that must wait uses the channel, which costs far more than the count.
type contextMutex struct {
	callers atomic.Int32  // This counts the holder and the waiters.
	turn    chan struct{} // A holder that leaves waiters behind passes the mutex through this.
}

func newContextMutex() contextMutex { return contextMutex{turn: make(chan struct{}, 1)} }

func (m *contextMutex) lock(ctx context.Context) error {
	if m.callers.Add(1) == 1 {
		return nil
	}
	return m.wait(ctx)
}

func (m *contextMutex) wait(ctx context.Context) error {
	select {
	case <-m.turn:
		return nil
	case <-ctx.Done():
	}
	for {
		if n := m.callers.Load(); n > 1 && m.callers.CompareAndSwap(n, n-1) {
			return ctx.Err()
		}
		// If no other caller is left, the mutex is on its way to this one, which must free it.
		select {
		case <-m.turn:
			m.unlock()
			return ctx.Err()
		default:
			runtime.Gosched()
		}
	}
}

func (m *contextMutex) unlock() {
	if m.callers.Add(-1) > 0 {
		m.turn <- struct{}{}
	}
}

package buffer

import (
	"context"
	"sync"
	"sync/atomic"
)

// references is a count of them, whose holders can wait to be the only one.
type references struct {
	refs atomic.Int32

	mu    sync.Mutex
	alone chan struct{} // It is closed when one reference is left, and is nil while nobody waits.
}

func (r *references) add() (first bool) { return r.refs.Add(1) == 1 }

func (r *references) drop() (last bool) {
	left := r.refs.Add(-1)
	if left == 1 {
		r.mu.Lock()
		if r.alone != nil {
			close(r.alone)
			r.alone = nil
		}
		r.mu.Unlock()
	}
	return left == 0
}

func (r *references) awaitAlone(ctx context.Context) error {
	for {
		r.mu.Lock()
		if r.refs.Load() <= 1 {
			r.mu.Unlock()
			return nil
		}
		if r.alone == nil {
			r.alone = make(chan struct{})
		}
		alone := r.alone
		r.mu.Unlock()
		select {
		case <-alone:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

package conn

import (
	"context"
	"time"
)

// A signal wakes one goroutine, and stays raised until that has seen it.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// await returns when s is raised, ctx ends, or limit has passed. A limit of 0 or
// less is none.
func (s signal) await(ctx context.Context, limit time.Duration) {
	var expired <-chan time.Time
	if limit > 0 {
		expired = time.After(limit)
	}
	select {
	case <-s:
	case <-expired:
	case <-ctx.Done():
	}
}

package conn

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestContextMutexExcludesWhileWaitersGiveUp(t *testing.T) {
	m := newContextMutex()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	var holders, gaveUp atomic.Int32
	var callers sync.WaitGroup
	for _, ctx := range []context.Context{t.Context(), t.Context(), ended, ended} {
		callers.Go(func() {
			for range 5000 {
				if m.lock(ctx) != nil {
					gaveUp.Add(1)
					runtime.Gosched()
					continue
				}
				assert.EqualValues(t, 1, holders.Add(1))
				runtime.Gosched()
				holders.Add(-1)
				m.unlock()
			}
		})
	}
	callers.Wait()
	assert.Positive(t, gaveUp.Load())
	assert.Zero(t, m.callers.Load())
	assert.Empty(t, m.turn)
}

package pace

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCallersGoInOrderAndAFewAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		var running sync.WaitGroup
		began, starts := time.Now(), make([]time.Duration, 6)
		for i := range starts {
			running.Go(func() {
				turn, _ := q.Wait(t.Context(), Rule{Turns: 2, Lease: time.Hour})
				defer turn.End()
				assert.Equal(t, i >= 2, turn.Queued)
				starts[i] = time.Since(began)
				time.Sleep(time.Second)
			})
			synctest.Wait()
		}
		running.Wait()
		assert.Equal(t, []time.Duration{0, 0, time.Second, time.Second, 2 * time.Second, 2 * time.Second}, starts)
	})
}

func TestTurnThatOutlastsItsLeaseIsGivenBackOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		rule, began := Rule{Turns: 1, Lease: time.Second}, time.Now()
		stalled, _ := q.Wait(t.Context(), rule)
		next, _ := q.Wait(t.Context(), rule)
		assert.Equal(t, time.Second, time.Since(began))

		stalled.End()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second/2)
		defer cancel()
		refused, ok := q.Wait(ctx, rule)
		require.False(t, ok, "the only turn is taken")
		refused.End()
		next.End()
		next.End()

		last, _ := q.Wait(t.Context(), rule)
		assert.False(t, last.Queued)
		last.End()
	})
}

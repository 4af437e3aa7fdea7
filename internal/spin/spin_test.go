package spin

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPollingEndsWhenItIsDone(t *testing.T) {
	calls := 0
	new(Poller).Until(time.Now(), time.Hour, func() bool {
		calls++
		return calls == 20
	})
	assert.Equal(t, 20, calls)
}

func TestPollingEndsAtItsLimitAndRestsOnTheWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit, poll = 10 * restEvery, 10 * time.Microsecond
		var p Poller
		var longest time.Duration
		began := time.Now()
		p.Until(began, limit, func() bool {
			time.Sleep(poll)
			longest = max(longest, p.busy)
			return false
		})
		assert.Equal(t, limit, time.Since(began))
		assert.InDelta(t, restEvery, longest, float64(8*poll))
	})
}

// Where processors are short a rest is long, which an early start stands for here.
func TestTimeAtRestDoesNotCountAsPolling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := Poller{busy: restEvery}
		p.Until(time.Now().Add(-2*restEvery), Short, func() bool { return false })
		assert.Zero(t, p.busy)
	})
}

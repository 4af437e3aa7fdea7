package progress

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

type tickFunc func()

func (f tickFunc) Tick() { f() }

// ticksOf has a connection ask for n ticks, one after the other, and returns their times
// in milliseconds from began.
func ticksOf(t *Ticker, began time.Time, n int) *[]int64 {
	var times []int64
	var c tickFunc
	c = func() {
		times = append(times, time.Since(began).Milliseconds())
		if len(times) < n {
			t.Add(c)
		}
	}
	t.Add(c)
	return &times
}

func TestLaterConnectionsShareTheFirstOnesTick(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ticker Ticker
		for range 2 { // The second round finds the timer stopped.
			began := time.Now()
			first := ticksOf(&ticker, began, 2)
			pass(7 * time.Millisecond)
			second := ticksOf(&ticker, began, 3)
			pass(time.Second)
			assert.Equal(t, []int64{10, 20}, *first)
			assert.Equal(t, []int64{10, 20, 30}, *second)
			assert.False(t, ticker.timer.Stop(), "an idle ticker has a timer running")
		}
	})
}

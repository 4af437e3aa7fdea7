package progress

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// A sweptConn asks for a given number of sweeps, and notes the milliseconds before each.
type sweptConn struct {
	wanted  int
	last    time.Time
	gaps    []int64
	onSweep func()
}

func (c *sweptConn) Sweep() bool {
	c.gaps, c.last = append(c.gaps, time.Since(c.last).Milliseconds()), time.Now()
	if c.onSweep != nil {
		c.onSweep()
	}
	return len(c.gaps) < c.wanted
}

func (c *sweptConn) join(s *Sweeper) *sweptConn {
	c.last = time.Now()
	s.Add(c)
	return c
}

// pass moves the virtual clock, and orders the sweeps so far before what follows.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestSweepsSlowDownAndThenStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Sweeper
		for range 2 { // The second connection finds the timer stopped.
			c := (&sweptConn{wanted: 6}).join(&s)
			pass(time.Second)
			assert.Equal(t, []int64{1, 2, 4, 8, 8, 8}, c.gaps)
			assert.False(t, s.timer.Stop(), "an idle sweeper has a timer running")
		}
	})
}

func TestNewcomerDoesNotWaitForASlowSweep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Sweeper
		busy := (&sweptConn{wanted: 6}).join(&s)
		pass(16 * time.Millisecond)
		newcomer := (&sweptConn{wanted: 2}).join(&s)
		pass(time.Second)
		assert.Equal(t, []int64{1, 2}, newcomer.gaps)
		assert.Equal(t, []int64{1, 2, 4, 8, 2, 2}, busy.gaps)
	})
}

func TestNewcomersDoNotPutASweepOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Sweeper
		first := (&sweptConn{wanted: 1}).join(&s)
		for range 4 {
			pass(sweepEvery / 4)
			(&sweptConn{wanted: 1}).join(&s)
		}
		assert.Equal(t, []int64{1}, first.gaps)
		pass(time.Second)
	})
}

func TestConnectionThatJoinsDuringASweepIsInTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Sweeper
		late := &sweptConn{wanted: 1}
		(&sweptConn{wanted: 1, onSweep: func() { late.join(&s) }}).join(&s)
		pass(time.Second)
		assert.Equal(t, []int64{1}, late.gaps)
	})
}

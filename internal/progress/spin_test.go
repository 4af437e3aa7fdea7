package progress

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/spin"
)

const forEver = time.Hour

// slowSource finds nothing, and each poll takes a microsecond of virtual time.
func slowSource() *source {
	return &source{found: func() bool {
		time.Sleep(time.Microsecond)
		return false
	}}
}

func TestArrivalDuringASpinNeedsNoWait(t *testing.T) {
	s := &source{}
	s.found = func() bool { return s.polls == 20 }
	assert.Equal(t, calls{polls: 20}, turn(&Poller{}, s, SpinThenPark, NewSpinPolicy(forEver)))
}

func TestInterruptEndsASpin(t *testing.T) {
	var p Poller
	s := &source{}
	s.found = func() bool {
		p.Interrupt()
		return s.polls > 1
	}
	assert.Equal(t, calls{polls: 1, waits: 1, interrupts: 1, resumes: 1}, turn(&p, s, SpinThenPark, NewSpinPolicy(forEver)))
}

func TestFixedSpinLastsItsTimeHoweverOftenItMisses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Poller
		for range maxMisses + 1 {
			assert.Equal(t, calls{polls: 80, waits: 1}, turn(&p, slowSource(), SpinThenPark, NewSpinPolicy(80*time.Microsecond)))
		}
	})
}

func TestLongWaitsEndSpinningAndAShortOneStartsItAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Poller
		s := slowSource()
		spins := func(wait time.Duration) bool {
			s.onWait = func() { time.Sleep(wait) }
			return turn(&p, s, SpinThenPark, SpinPolicy{maxSpinning: 1}).polls > 0
		}
		for range maxMisses {
			assert.True(t, spins(spin.Short))
		}
		assert.False(t, spins(spin.Short))
		assert.False(t, spins(spin.Short/2))
		assert.True(t, spins(spin.Short))
	})
}

func TestOnlySoManyGoroutinesSpinAtOnce(t *testing.T) {
	policy := SpinPolicy{maxSpinning: 1}
	var second calls
	first := &source{found: func() bool {
		second = turn(&Poller{}, &source{}, SpinThenPark, policy)
		return true
	}}
	assert.Equal(t, calls{polls: 1}, turn(&Poller{}, first, SpinThenPark, policy))
	assert.Equal(t, calls{waits: 1}, second)
	assert.Zero(t, spinning.Load())
}

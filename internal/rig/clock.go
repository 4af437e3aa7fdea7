package rig

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A Clock is the time that a [Bubble] runs in, and so decides how its processes
// poll. A virtual clock stands still while anything spins, so the code that spins
// can be tested only in real time.
type Clock struct {
	real bool
	spin time.Duration // every process's Config.Spin
	spun atomic.Bool
}

// VirtualTime is the clock of [testing/synctest], under which nothing spins.
var VirtualTime = &Clock{spin: -1}

// RealTime returns a clock under which every process has the given Config.Spin.
func RealTime(spin time.Duration) *Clock { return &Clock{real: true, spin: spin} }

// ExplicitSpin is long enough for a spinner to begin giving way to other threads.
const ExplicitSpin = 200 * time.Microsecond

// WhilePolling runs test in real time with the default Spin, and at the same time
// with an explicit one. Each fails if it should have spun and never did.
func WhilePolling(t *testing.T, test func(*testing.T, *Clock)) {
	// By default half the processors may spin, which is none of one.
	spinsByDefault := min(runtime.GOMAXPROCS(0), runtime.NumCPU())/2 > 0
	var running sync.WaitGroup
	for name, spin := range map[string]time.Duration{"default Spin": 0, "explicit Spin": ExplicitSpin} {
		running.Go(func() {
			t.Run(name, func(t *testing.T) {
				clock := RealTime(spin)
				test(t, clock)
				assert.Equal(t, spin > 0 || spinsByDefault, clock.HasSpun(), "whether anything spun")
			})
		})
	}
	running.Wait()
}

// IsReal reports whether the clock is the machine's own.
func (c *Clock) IsReal() bool { return c.real }

// HasSpun reports whether a process under the clock has spun on a completion queue.
func (c *Clock) HasSpun() bool { return c.spun.Load() }

// Run runs test under the clock, and then its clean-ups. If it fails, so does t.
func (c *Clock) Run(t *testing.T, test func(*testing.T)) {
	if !c.real {
		synctest.Test(t, test)
	} else if !t.Run("", test) {
		t.FailNow()
	}
}

// InBubble runs test with a server and one client that have the same Config.
func (c *Clock) InBubble(t *testing.T, profile simdev.Profile, cfg conn.Config, test func(*Bubble)) {
	c.Run(t, func(t *testing.T) { test(c.NewBubble(t, NewFabric(t), profile, cfg, cfg)) })
}

// Scale shortens a latency or a pause that was chosen for virtual time, if the test
// has to sit through it.
func (c *Clock) Scale(d time.Duration) time.Duration {
	if c.real {
		return d / 100
	}
	return d
}

// Limit returns the bound on a wait. In real time that is always the tests' usual
// patience, since a tighter bound would measure the machine's load.
func (c *Clock) Limit(virtual time.Duration) time.Duration {
	if c.real {
		return testbed.Patience
	}
	return virtual
}

// Settle gives the library time to finish something that the test then asserts. In
// virtual time that is exactly d. In real time it lasts until settled holds.
func (c *Clock) Settle(tb testing.TB, d time.Duration, settled func() bool) {
	tb.Helper()
	if c.real {
		testbed.Eventually(tb, "the library has settled", settled)
	} else {
		time.Sleep(d)
	}
}

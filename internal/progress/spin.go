package progress

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/spin"
)

// maxMisses is how many long waits in a row end the spinning. One short wait starts
// it again.
const maxMisses = 2

// spinning counts the process's goroutines that spin of their own accord.
var spinning atomic.Int32

// A SpinPolicy says when a caller spins before it parks. The zero value never does.
type SpinPolicy struct {
	fixed       time.Duration // A caller always spins this long, if it is positive.
	maxSpinning int32         // Otherwise this many goroutines may spin while their waits are short.

	neighbour Neighbour // It is nil unless the peer is on this host.
}

// NewSpinPolicy returns the policy for a Config's Spin: zero adapts, and a negative
// value never spins.
func NewSpinPolicy(limit time.Duration) SpinPolicy {
	if limit != 0 {
		return SpinPolicy{fixed: limit}
	}
	// With half the processors, spinning starves nothing.
	return SpinPolicy{maxSpinning: int32(min(runtime.GOMAXPROCS(0), runtime.NumCPU()) / 2)}
}

func (s SpinPolicy) spins() bool { return s.fixed > 0 || s.maxSpinning > 0 }

// A spinner learns whether waits are short. Only the goroutine that polls touches it.
type spinner struct {
	spin.Poller
	misses  uint8
	backOff backOff // It takes the place of misses beside a neighbour.
}

func (p *Poller) spinThenPark(policy SpinPolicy) {
	began, found := time.Now(), false
	if policy.fixed > 0 {
		found = p.spin(began, policy.fixed)
	} else if p.spinner.misses < maxMisses {
		others := spinning.Add(1) - 1
		found = others < policy.maxSpinning && p.spin(began, spin.Short)
		spinning.Add(-1)
	}
	if !found {
		p.source.Wait()
	}
	if found || time.Since(began) < spin.Short {
		p.spinner.misses = 0
	} else {
		p.spinner.misses = min(p.spinner.misses+1, maxMisses)
	}
}

func (p *Poller) spin(began time.Time, limit time.Duration) (found bool) {
	p.spinner.Until(began, limit, func() bool {
		found = p.source.Poll()
		return found || p.interrupted.Load()
	})
	return found
}

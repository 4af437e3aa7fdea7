// Package spin polls for a while without starving what it is waiting for.
package spin

import (
	"runtime"
	"time"
)

const (
	// Short is a few round trips on hardware, and a few times what parking and
	// waking cost. A longer wait gains little from polling.
	Short = 50 * time.Microsecond

	// Go takes the processor from a goroutine that has kept it for 10 ms. If that is
	// inside C, as a poller mostly is, threads are woken for milliseconds afterwards.
	restEvery = 3 * time.Millisecond
)

// A Poller belongs to one goroutine at a time. The zero value is ready to use.
type Poller struct {
	busy time.Duration // spent polling since it last gave way
}

// Until calls done until that returns true, or limit has passed since began.
func (p *Poller) Until(began time.Time, limit time.Duration, done func() bool) {
	for spun := time.Duration(0); spun < limit; {
		if p.busy >= restEvery {
			runtime.Gosched()
			p.busy, spun = 0, time.Since(began) // Or one long rest would earn the next.
		} else if spun >= Short {
			// The reply may be late because its sender, or a software device's worker,
			// wants this processor, and would otherwise wait for the scheduler's tick.
			yieldProcessor()
		}
		// Reading the clock costs as much as a poll.
		for range 8 {
			if done() {
				return
			}
		}
		now := time.Since(began)
		p.busy, spun = p.busy+now-spun, now
	}
}

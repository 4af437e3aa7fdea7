package engine

import (
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/spin"
)

// maxMisses is how many long waits in a row end the spinning. One short wait starts
// it again.
const maxMisses = 2

// spinning counts the process's goroutines that spin of their own accord.
var spinning atomic.Int32

// A spinner learns whether waits are short. Only the poller touches it.
type spinner struct {
	spin.Poller
	misses uint8
}

func (e *Engine) spins() bool {
	return e.cfg.Spin > 0 || e.cfg.Spin == 0 && e.cfg.Sweeper.maxSpinning > 0
}

// spinThenPark runs without the lock.
func (e *Engine) spinThenPark(l *Link) (n int, err error) {
	began := time.Now()
	if e.cfg.Spin > 0 {
		n, err = e.spinner.on(l, began, e.cfg.Spin)
	} else if e.spinner.misses < maxMisses {
		if spinning.Add(1) <= e.cfg.Sweeper.maxSpinning {
			n, err = e.spinner.on(l, began, spin.Short)
		}
		spinning.Add(-1)
	}
	if n > 0 || err != nil {
		e.spinner.misses = 0
		return n, err
	}

	n, err = l.qp.Wait(l.polled[:])
	if time.Since(began) < spin.Short {
		e.spinner.misses = 0
	} else {
		e.spinner.misses = min(e.spinner.misses+1, maxMisses)
	}
	return n, err
}

func (s *spinner) on(l *Link, began time.Time, limit time.Duration) (n int, err error) {
	s.Until(began, limit, func() bool {
		n, err = l.qp.Poll(l.polled[:])
		return n > 0 || err != nil || l.interrupted.Load()
	})
	return n, err
}

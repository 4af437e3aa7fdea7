package progress

import (
	"slices"
	"sync"
	"time"
)

// Two sweeps bound how long a peer waits for credits from an application that is
// busy elsewhere. They come more rarely while the same connections keep polling for
// themselves, when each would only cost them a wake-up.
const (
	sweepEvery  = time.Millisecond
	sweepRarely = 8 * time.Millisecond
)

// A Conn is a connection that a [Sweeper] looks after.
type Conn interface {
	// Sweep starts a background poller if nobody has polled since the last call, and
	// reports whether to call again. It must not block.
	Sweep() (again bool)
}

// A Sweeper finds the connections that nobody is polling. It has no goroutine, and
// no timer while every connection has a poller. The zero value is ready to use, and
// any number of connections can share it.
type Sweeper struct {
	mu       sync.Mutex
	conns    []Conn
	spare    []Conn // It takes the place of conns during a sweep, so that sweeps do not allocate.
	timer    *time.Timer
	period   time.Duration // It is 0 while the timer is not running.
	sweeping bool
}

// Add has c swept until it asks for no more.
func (s *Sweeper) Add(c Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.conns = append(s.conns, c)
	switch {
	case s.timer == nil:
		s.timer = time.AfterFunc(sweepEvery, s.sweep)
	case s.period != sweepEvery && !s.sweeping:
		s.timer.Reset(sweepEvery)
	}
	s.period = sweepEvery
}

func (s *Sweeper) sweep() {
	s.mu.Lock()
	if s.sweeping { // The timer was reset as it fired.
		s.mu.Unlock()
		return
	}
	conns := s.conns
	s.conns, s.sweeping = s.spare, true
	s.mu.Unlock()

	conns = slices.DeleteFunc(conns, func(c Conn) bool { return !c.Sweep() })

	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.conns) == 0 {
		s.period = min(max(2*s.period, sweepEvery), sweepRarely)
	}
	s.conns = append(s.conns, conns...)
	clear(conns)
	s.spare, s.sweeping = conns[:0], false
	if len(s.conns) == 0 {
		s.period = 0
	} else {
		s.timer.Reset(s.period)
	}
}

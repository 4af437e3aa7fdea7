package engine

import (
	"time"

	"github.com/verbline/verbline/internal/due"
)

// A deadline is a flag that a timer sets, so that calls need not read the clock.
type deadline struct {
	passed bool
	waiter due.Caller // It is woken when the deadline passes.
	at     time.Time
	timer  *time.Timer
}

// set moves the deadline to t. The zero time means none.
func (d *deadline) set(e *Engine, t time.Time) {
	d.clear()
	if t.IsZero() {
		return
	}
	now := time.Now()
	left := t.Sub(now)
	d.at = now.Add(left) // This puts it on the monotonic clock, as the timer is.
	switch {
	case left <= 0:
		d.expire()
	case d.timer == nil:
		d.timer = time.AfterFunc(left, func() { e.locked(d.expire) })
	default:
		d.timer.Reset(left)
	}
}

// pending reports whether the deadline is set, and still to come.
func (d *deadline) pending() bool { return !d.at.IsZero() && !d.passed }

func (d *deadline) clear() {
	if d.timer != nil && !d.at.IsZero() {
		d.timer.Stop()
	}
	d.passed, d.at = false, time.Time{}
}

// expire may be called by a timer for a deadline that has since moved.
func (d *deadline) expire() {
	if !d.at.IsZero() && time.Until(d.at) <= 0 {
		d.passed = true
		d.waiter.Wake()
	}
}

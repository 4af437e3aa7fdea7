package progress

import (
	"sync"
	"time"
)

// TickWithin is the longest that a connection waits for its tick. An acknowledgement waits
// one to two of these for a frame to ride on.
const TickWithin = 10 * time.Millisecond

// A Ticked is a connection that a [Ticker] serves.
type Ticked interface {
	// Tick must not wait, since other connections' ticks come after it.
	Tick()
}

// A Ticker gives connections their ticks together. Among many, each message is followed by
// a tick or two, and a timer and a goroutine for each would cost more than the ticks. It has
// no timer while nobody waits. The zero value is ready to use.
type Ticker struct {
	mu    sync.Mutex
	conns []Ticked
	spare []Ticked // It takes the place of conns at a tick, so that ticks do not allocate.
	timer *time.Timer
}

// Add has c ticked once, within [TickWithin].
func (t *Ticker) Add(c Ticked) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.conns = append(t.conns, c)
	switch {
	case t.timer == nil:
		t.timer = time.AfterFunc(TickWithin, t.tick)
	case len(t.conns) == 1:
		t.timer.Reset(TickWithin)
	}
}

func (t *Ticker) tick() {
	t.mu.Lock()
	conns := t.conns
	t.conns, t.spare = t.spare, nil
	t.mu.Unlock()

	for _, c := range conns {
		c.Tick()
	}
	clear(conns)

	t.mu.Lock()
	defer t.mu.Unlock()
	t.spare = conns[:0]
}

package rig

import "sync"

// A trigger causes a fault once a number of completions have been polled.
type trigger struct {
	mu    sync.Mutex
	left  int
	fault func() // nil once it has been caused or called off
}

// AtCompletion causes a fault as the n-th completion from now is polled, by any
// process. It is how a test in real time names an instant. The function that it
// returns calls the fault off, and reports whether it had been caused.
func (b *Bubble) AtCompletion(n int, fault func()) (stop func() (caused bool)) {
	t := &trigger{left: n, fault: fault}
	b.trigger.Store(t)
	return func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.fault = nil
		return t.left <= 0
	}
}

// count does nothing on a nil trigger.
func (t *trigger) count(completions int) {
	if t == nil || completions == 0 {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fault == nil {
		return
	}
	t.left -= completions
	if t.left <= 0 {
		t.fault()
		t.fault = nil
	}
}

// Package known keeps facts about the host that are slow to find out and are wanted
// by every dial, such as which devices work.
package known

import (
	"context"
	"sync"
	"time"
)

// A failure is looked into at once, so that whoever mends it and tries again is
// served. A crowd that meets a lasting failure gets maxFailures looks in each
// failureMemory, and then the last one's error.
const (
	maxFailures   = 8
	failureMemory = time.Second
)

// A Fact is the result of a slow look. One look runs at a time, and those who wait
// for it hold no thread. It is safe for concurrent use.
type Fact[T any] struct {
	find     func() (T, error)
	freshFor time.Duration

	mu       sync.Mutex
	last     *look[T] // It is nil while nothing is known.
	running  *look[T]
	failures int // This many looks have failed since failingSince.

	failingSince time.Time
}

type look[T any] struct {
	done  chan struct{}
	value T
	err   error

	began, ended time.Time

	outdated bool // The fact changed after the look began, so its result is not kept.
	repeat   bool // Refresh was called meanwhile, so another look follows it.
}

// New returns a Fact that find finds out, and that is looked at again when it is
// wanted after freshFor.
func New[T any](freshFor time.Duration, find func() (T, error)) *Fact[T] {
	return &Fact[T]{find: find, freshFor: freshFor}
}

// Get returns the last value without waiting, and refreshes an old one in the
// background. It waits for a look only if there is no value.
func (f *Fact[T]) Get() (T, error) {
	l := f.choose()
	<-l.done
	if l.outdated {
		l = f.choose() // This one began after the call did, which is recent enough.
		<-l.done
	}
	return l.value, l.err
}

// choose returns the look that answers a Get, and starts one if need be.
func (f *Fact[T]) choose() *look[T] {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch last := f.last; {
	case last != nil && last.err == nil:
		if time.Since(last.ended) > f.freshFor {
			f.start()
		}
		return last
	case last != nil && f.failures >= maxFailures && time.Since(f.failingSince) < failureMemory:
		return last
	}
	f.start()
	return f.running
}

// start begins a look, unless one is running. The caller holds f.mu.
func (f *Fact[T]) start() {
	if f.running == nil {
		f.running = &look[T]{done: make(chan struct{}), began: time.Now()}
		go f.run(f.running)
	}
}

func (f *Fact[T]) run(l *look[T]) {
	l.value, l.err = f.find()
	l.ended = time.Now()

	f.mu.Lock()
	defer f.mu.Unlock()
	defer close(l.done)
	f.running = nil
	if l.outdated {
		if l.repeat {
			f.start()
		}
		return
	}
	f.last = l
	if l.err == nil {
		return
	}
	if l.ended.Sub(f.failingSince) >= failureMemory {
		f.failures, f.failingSince = 0, l.ended
	}
	f.failures++
}

// Refresh looks again in the background, because the fact may have changed. It does
// nothing while there is no value and no look.
func (f *Fact[T]) Refresh() {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch {
	case f.running != nil:
		f.running.outdated, f.running.repeat = true, true
	case f.last != nil:
		f.start()
	}
}

// AwaitFresh looks if there is no value or an old one, and waits until it has a fresh one, ctx
// ends or the look has run for patience. So a look that is stuck delays only those who come at
// its start.
func (f *Fact[T]) AwaitFresh(ctx context.Context, patience time.Duration) {
	l := f.lookUnlessFresh()
	if l == nil {
		return
	}
	ctx, cancel := context.WithDeadline(ctx, l.began.Add(patience))
	defer cancel()
	for l != nil && l.await(ctx) {
		l = f.lookUnlessFresh()
	}
}

func (f *Fact[T]) lookUnlessFresh() *look[T] {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.last != nil && time.Since(f.last.ended) <= f.freshFor {
		return nil
	}
	f.start()
	return f.running
}

// Forget drops what is known, so that the next Get waits for a new look.
func (f *Fact[T]) Forget() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.last = nil
	if f.running != nil {
		f.running.outdated, f.running.repeat = true, false
	}
}

// ForgetAfter drops what is known if it is older than age. A look that is running still counts.
func (f *Fact[T]) ForgetAfter(age time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.last != nil && time.Since(f.last.ended) > age {
		f.last = nil
	}
}

// Wait returns when the running look or ctx ends. If Refresh has overtaken that look, it waits
// for the next one too.
func (f *Fact[T]) Wait(ctx context.Context) {
	for range 2 {
		f.mu.Lock()
		l := f.running
		f.mu.Unlock()
		if l == nil || !l.await(ctx) || !l.repeat {
			return
		}
	}
}

// await reports whether the look has ended before ctx.
func (l *look[T]) await(ctx context.Context) bool {
	select {
	case <-l.done:
		return true
	case <-ctx.Done():
		return false
	}
}

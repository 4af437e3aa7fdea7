// Package pace lets a few of many callers go ahead at once, in the order that they came.
//
// A crowd that all works at once finishes all at once, and late. Taken in turns, most
// of it finishes early, and no time-out runs while a caller waits.
package pace

import (
	"context"
	"math"
	"sync"
	"time"
)

// A Rule says how a [Queue] is paced.
type Rule struct {
	// Turns is how many callers may go ahead at once.
	Turns int

	// Lease is the longest that a turn counts. A caller that takes longer is assumed
	// to be waiting for a peer, which must not hold up the others.
	Lease time.Duration
}

// A Queue hands out turns. The zero value is ready to use.
type Queue struct {
	made  sync.Once
	turns chan struct{}
}

// A Turn is a caller's permission to go ahead.
type Turn struct {
	// Queued is set if the caller had to wait.
	Queued bool

	lease   *time.Timer
	release func()
}

// Wait returns a turn, or false if ctx ends first. All calls on q must give the same rule.
func (q *Queue) Wait(ctx context.Context, rule Rule) (Turn, bool) {
	return q.WaitUpTo(ctx, rule, math.MaxInt64)
}

// WaitUpTo is Wait that also gives up after patience.
func (q *Queue) WaitUpTo(ctx context.Context, rule Rule, patience time.Duration) (Turn, bool) {
	q.made.Do(func() { q.turns = make(chan struct{}, rule.Turns) })
	turn := Turn{release: func() { <-q.turns }}
	select {
	case q.turns <- struct{}{}:
	default:
		turn.Queued = true
		select {
		case q.turns <- struct{}{}:
		case <-time.After(patience):
			return turn, false
		case <-ctx.Done():
			return turn, false
		}
	}
	turn.lease = time.AfterFunc(rule.Lease, turn.release)
	return turn, true
}

// End lets the next caller go ahead. It does nothing if the turn has ended, or never began.
func (t Turn) End() {
	if t.lease != nil && t.lease.Stop() {
		t.release()
	}
}

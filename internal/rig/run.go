package rig

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

// Start runs f in the background, and returns a function that waits for its error.
func Start(f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return sync.OnceValue(func() error { return <-done })
}

// All runs the functions at once, and returns the first error.
func All(fs ...func() error) error {
	errs := make(chan error, len(fs))
	for _, f := range fs {
		go func() { errs <- f() }()
	}
	for range fs {
		if err := <-errs; err != nil {
			return err
		}
	}
	return nil
}

// InParallel calls f for 0 to n-1, on the given number of goroutines.
func InParallel(n, workers int, f func(int) error) error {
	var next atomic.Int64
	work := make([]func() error, workers)
	for w := range work {
		work[w] = func() (err error) {
			for i := int(next.Add(1)) - 1; i < n && err == nil; i = int(next.Add(1)) - 1 {
				err = f(i)
			}
			return err
		}
	}
	return All(work...)
}

// InTurn runs the steps until one fails.
func InTurn(steps ...func() error) error {
	for i, step := range steps {
		if err := step(); err != nil {
			return fmt.Errorf("step %d: %w", i, err)
		}
	}
	return nil
}

// Within returns the next value from ch, which only a defect keeps back.
func Within[T any](tb testing.TB, ch <-chan T) (value T) {
	tb.Helper()
	select {
	case value = <-ch:
	case <-time.After(testbed.Patience):
		require.FailNow(tb, "nothing came")
	}
	return value
}

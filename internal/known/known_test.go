package known

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	lookTakes = 10 * time.Millisecond
	freshFor  = time.Minute
)

var errBroken = errors.New("broken")

// A world has a fact whose value is the number of the look that found it.
type world struct {
	*Fact[int64]
	looks  atomic.Int64
	broken atomic.Bool
}

func inWorld(t *testing.T, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := new(world)
		w.Fact = New(freshFor, func() (int64, error) {
			n, broken := w.looks.Add(1), w.broken.Load()
			time.Sleep(lookTakes)
			if broken {
				return 0, errBroken
			}
			return n, nil
		})
		test(t, w)
		w.Wait(t.Context())
	})
}

func (w *world) want(t *testing.T, value int64, after time.Duration) {
	t.Helper()
	began := time.Now()
	got, err := w.Get()
	assert.NoError(t, err)
	assert.Equal(t, value, got)
	assert.Equal(t, after, time.Since(began))
}

func TestCrowdSharesOneLook(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		var crowd sync.WaitGroup
		for range 1000 {
			crowd.Go(func() { w.want(t, 1, lookTakes) })
		}
		crowd.Wait()
	})
}

func TestOldValueIsGivenWhileItIsRefreshed(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.want(t, 1, lookTakes)
		time.Sleep(freshFor + 1)
		w.want(t, 1, 0)
		w.want(t, 1, 0)
		w.Wait(t.Context())
		w.want(t, 2, 0)

		w.broken.Store(true)
		w.Refresh()
		w.Wait(t.Context())
		_, err := w.Get()
		assert.ErrorIs(t, err, errBroken)
	})
}

func TestFailureIsRememberedOnlyForACrowdAndBriefly(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.broken.Store(true)
		_, err := w.Get()
		require.ErrorIs(t, err, errBroken)
		w.broken.Store(false)
		w.want(t, 2, lookTakes)

		time.Sleep(failureMemory)
		w.broken.Store(true)
		w.Forget()
		for range 1000 {
			_, err := w.Get()
			require.ErrorIs(t, err, errBroken)
		}
		w.broken.Store(false)
		time.Sleep(failureMemory)
		w.want(t, 2+maxFailures+1, lookTakes)
	})
}

// A listener's scans keep its bindings, so they must go on though nobody asks for their result.
func TestFirstLookIsRepeatedUntilNoChangeOvertakesIt(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		time.AfterFunc(lookTakes/2, w.Refresh)
		time.AfterFunc(3*lookTakes/2, w.Refresh)
		w.want(t, 2, 2*lookTakes)
		w.Wait(t.Context())
		w.want(t, 3, 0)
	})
}

func TestForgottenFactIsLeftAlone(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.want(t, 1, lookTakes)
		w.Refresh()
		w.Refresh()
		w.Forget()
		w.Wait(t.Context())
		w.Refresh()
		time.Sleep(time.Second)
		assert.EqualValues(t, 2, w.looks.Load())
	})
}

func TestWaitFollowsOneRepeat(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		w.want(t, 1, lookTakes)
		w.Refresh()
		time.AfterFunc(lookTakes/2, w.Refresh)
		time.AfterFunc(3*lookTakes/2, w.Refresh)
		began := time.Now()
		w.Wait(t.Context())
		assert.Equal(t, 2*lookTakes, time.Since(began))
	})
}

func TestWaitForAFreshValueIsBounded(t *testing.T) {
	inWorld(t, func(t *testing.T, w *world) {
		waited := func(ctx context.Context, patience time.Duration) time.Duration {
			began := time.Now()
			w.AwaitFresh(ctx, patience)
			return time.Since(began)
		}
		assert.Equal(t, lookTakes, waited(t.Context(), time.Second), "with no value")
		assert.Zero(t, waited(t.Context(), time.Second), "with a fresh one")

		time.Sleep(freshFor + 1)
		time.AfterFunc(lookTakes/2, w.Refresh)
		assert.Equal(t, 2*lookTakes, waited(t.Context(), time.Second), "with a look that is overtaken")
		w.want(t, 3, 0)

		time.Sleep(freshFor + 1)
		ctx, cancel := context.WithTimeout(t.Context(), lookTakes/4)
		defer cancel()
		assert.Equal(t, lookTakes/4, waited(ctx, time.Second), "until the context ends")
		assert.Equal(t, lookTakes/4, waited(t.Context(), lookTakes/2), "until the look has run that long")
		assert.Zero(t, waited(t.Context(), lookTakes/2), "or has already")
		w.want(t, 3, 0)
	})
}

func TestLookThatAChangeOvertakesIsMadeAgain(t *testing.T) {
	for _, change := range []func(*Fact[int64]){(*Fact[int64]).Forget, (*Fact[int64]).Refresh} {
		inWorld(t, func(t *testing.T, w *world) {
			time.AfterFunc(lookTakes/2, func() { change(w.Fact) })
			w.want(t, 2, 2*lookTakes)
		})
	}
}

//go:build linux && cgo

package verbs

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestVectorsComeInTurnFromAnyStart(t *testing.T) {
	starts := map[int]bool{}
	for range 400 {
		v := newVectors(4)
		turn := []int{v.next(), v.next(), v.next(), v.next()}
		assert.ElementsMatch(t, []int{0, 1, 2, 3}, turn)
		starts[turn[0]] = true
	}
	assert.Len(t, starts, 4)
	assert.Zero(t, newVectors(0).next())
}

// rxe and siw have a vector for each processor.
func TestDeviceQueuesAreSpreadOverTheVectors(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		count := int(r.dev.(*device).vectors.count)
		assert.GreaterOrEqual(t, count, min(runtime.NumCPU(), 2))
		used := map[int]int{}
		for range 2 * count {
			used[r.newCQ(1, 0).(*completionQueue).vector]++
		}
		for vector := range count {
			assert.Equal(t, 2, used[vector], "vector %d", vector)
		}
	})
}

func TestDeviceQueueFallsBackToTheFirstVector(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		v := r.dev.(*device).vectors
		v.turn.Store(v.count)
		v.count += 2 // The device refuses the next.
		assert.Zero(t, r.newCQ(1, 0).(*completionQueue).vector)
	})
}

//go:build linux && cgo

package verbs

import (
	"math/rand/v2"
	"sync/atomic"
)

// vectors hands out a device's interrupt vectors in turn, so that no one core takes
// every wake-up. It starts anywhere, or each process's first queue would have the same.
type vectors struct {
	count uint32
	turn  atomic.Uint32
}

func newVectors(count int) *vectors {
	v := &vectors{count: uint32(max(count, 1))}
	v.turn.Store(rand.Uint32N(v.count))
	return v
}

func (v *vectors) next() int { return int(v.turn.Add(1) % v.count) }

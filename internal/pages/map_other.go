//go:build !linux

package pages

import "math"

// Map returns n zeroed bytes. Off Linux only the simulated device is given them, and it
// can use the heap.
func Map(n int) ([]byte, error) { return mapSmall(n) }

// Unmap undoes [Map].
func Unmap([]byte) {}

func mapSmall(n int) ([]byte, error) { return make([]byte, n), nil }

func discard(mem []byte) { clear(mem) }

func maxMappings() int { return math.MaxInt }

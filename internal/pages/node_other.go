//go:build !linux

package pages

// Node returns the NUMA node of a slice's first page, which only Linux tells.
func Node([]byte) int { return -1 }

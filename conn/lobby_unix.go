//go:build unix

package conn

import (
	"math"
	"syscall"
)

// descriptorLimit returns how many descriptors the process may have now.
func descriptorLimit() int64 {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		return math.MaxInt32
	}
	return int64(min(limit.Cur, math.MaxInt32))
}

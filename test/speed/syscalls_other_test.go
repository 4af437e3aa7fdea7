//go:build !linux

package speed

import "testing"

func systemCalls(tb testing.TB, _ func()) uint64 {
	tb.Skip("only Linux counts system calls")
	return 0
}

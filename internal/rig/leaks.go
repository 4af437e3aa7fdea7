package rig

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testbed"
)

// Main is a suite's TestMain. It plays a child's role if the process has one.
// Otherwise it runs the tests, and fails if they leave a goroutine behind.
func Main(m *testing.M) {
	testbed.Act()
	status := m.Run()
	for began := time.Now(); status == 0 && len(LibraryGoroutines()) > 0; time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > 10*time.Second {
			fmt.Printf("goroutines were left behind:\n\n%s\n", strings.Join(LibraryGoroutines(), "\n\n"))
			status = 1
		}
	}
	os.Exit(status)
}

// LibraryGoroutines returns the stacks of the goroutines that verbline started.
func LibraryGoroutines() (stacks []string) {
	dump := make([]byte, 16*MiB)
	for stack := range strings.SplitSeq(string(dump[:runtime.Stack(dump, true)]), "\n\n") {
		if strings.Contains(stack, "github.com/verbline/") && !strings.Contains(stack, "_test.go") {
			stacks = append(stacks, stack)
		}
	}
	return stacks
}

// LiveHeap returns the bytes in use once the pools have been emptied.
func LiveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

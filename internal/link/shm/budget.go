package shm

import (
	"fmt"
	"sync/atomic"
)

const (
	// A side's first segment holds its status and its small ring.
	firstSize = 16 << 10

	// largeSize holds a stream's first byte window with the frames' headers, so a peer that
	// is paused takes as much as on any other link.
	largeSize = 320 << 10
)

// Limits bound the memory that a process makes for its rings. The two kinds have an
// account each, so that busy connections cannot keep new ones out.
const (
	firstLimit = 128 << 20
	largeLimit = 128 << 20
)

// An account counts the segments of one size.
type account struct {
	size, limit int64
	used        atomic.Int64
}

var (
	firstSegments = &account{size: firstSize, limit: firstLimit}
	largeSegments = &account{size: largeSize, limit: largeLimit}
)

func (a *account) take() error {
	if a.used.Add(a.size) > a.limit {
		a.refund()
		return fmt.Errorf("%w: the process has its limit of %d rings of %d KiB", ErrShortage, a.limit/a.size, a.size>>10)
	}
	return nil
}

func (a *account) refund() { a.used.Add(-a.size) }

// Used returns how many bytes of shared memory the process has made, and still holds.
func Used() int64 { return firstSegments.used.Load() + largeSegments.used.Load() }

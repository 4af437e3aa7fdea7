package rc

import (
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
)

// An extent is the addresses from one up to another.
type extent struct{ from, to uintptr }

// destinations are the application's bytes that READs under way will fill, oldest first.
//
// Where two have the same destination the later must win. But the device may place their
// bytes in any order, as buffers are registered with relaxed ordering, and bounced bytes are
// copied only at the end. So a READ in place waits for any earlier one that it overlaps.
type destinations struct {
	extents []extent
	highest uintptr // None reaches beyond this.
}

// add records the runs of c that can start now, and returns them.
func (d *destinations) add(c *buffer.Chain) []buffer.Run {
	base := uintptr(unsafe.Pointer(unsafe.SliceData(c.Local)))
	extents, highest := d.extents, d.highest
	runs := c.Runs
	for i := range runs {
		next := extent{from: base + uintptr(runs[i].Local)}
		next.to = next.from + uintptr(runs[i].Size)
		if next.from < highest && c.Lease != nil && overlapsAny(extents, next) {
			runs = runs[:i]
			break
		}
		extents, highest = append(extents, next), max(highest, next.to)
	}
	d.extents, d.highest = extents, highest
	return runs
}

func overlapsAny(extents []extent, e extent) bool {
	for _, other := range extents {
		if e.from < other.to && other.from < e.to {
			return true
		}
	}
	return false
}

// drop forgets the oldest n.
func (d *destinations) drop(n int) {
	d.extents = d.extents[:copy(d.extents, d.extents[n:])]
	if len(d.extents) == 0 {
		d.highest = 0
	}
}

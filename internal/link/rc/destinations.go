package rc

import (
	"math/bits"
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
)

// An extent is the addresses from one to another, both included.
type extent struct{ first, last uintptr }

const (
	// maxExtents allows for a full send queue, and for the part of a chain that has left it.
	maxExtents = 2 * maxRequests

	// cellBits sizes the filter, so that few of a full send queue's READs share a cell.
	cellBits = 9
)

// destinations are the application's bytes that READs under way will fill.
//
// Where two have the same destination the later must win. But the device may place their
// bytes in any order, as buffers are registered with relaxed ordering, and bounced bytes are
// copied only at the end. So a READ in place waits for any earlier one that it overlaps.
//
// A filter spares most READs the search for one. Memory is divided into grains that are
// no shorter than any extent, so two that overlap each have an end in one same grain.
type destinations struct {
	extents      [maxExtents]extent    // They are numbered, and lie here by their numbers.
	oldest, next uint32                // Those from oldest up to next are under way.
	cells        [1 << cellBits]uint32 // Each has the newest with an end in one of its grains.
	grainBits    uint8
}

// newDestinations starts at 1, so that an unused cell names nothing that is under way.
func newDestinations() *destinations { return &destinations{oldest: 1, next: 1} }

// grainFor returns log2 of the least grain that holds size bytes.
func grainFor(size int) uint8 { return uint8(bits.Len(uint(size - 1))) }

// cell returns the filter's cell for an address. The hash spreads out regular strides.
func cell(address uintptr, grainBits uint8) uint32 {
	return uint32(address>>(grainBits&63)) * 0x61C88647 >> (32 - cellBits)
}

// add records the runs of c that can start now, and returns them.
func (d *destinations) add(c *buffer.Chain) []buffer.Run {
	if d.oldest == d.next {
		d.grainBits = grainFor(c.Runs[0].Size)
	}
	base := uintptr(unsafe.Pointer(unsafe.SliceData(c.Local)))
	for n := 0; ; n++ {
		n += d.addWhileClear(base, c.Runs[n:])
		if n == len(c.Runs) {
			return c.Runs
		}
		run := &c.Runs[n]
		e := extent{base + uintptr(run.Local), base + uintptr(run.Local+run.Size-1)}
		if c.Lease != nil && d.overlaps(e) {
			return c.Runs[:n]
		}
		d.extents[d.next%maxExtents] = e
		d.next++
		from := d.next - 1
		if need := grainFor(run.Size); need > d.grainBits {
			d.grainBits, from = need, d.oldest
		}
		d.mark(from)
	}
}

// addWhileClear records runs for as long as the filter shows that they overlap nothing.
// It returns how many.
func (d *destinations) addWhileClear(base uintptr, runs []buffer.Run) int {
	oldest, next, grainBits := d.oldest, d.next, d.grainBits&63
	for i := range runs {
		first, length := base+uintptr(runs[i].Local), uintptr(runs[i].Size-1)
		a, b := cell(first, grainBits), cell(first+length, grainBits)
		if length>>grainBits != 0 || int32(d.cells[a]-oldest) >= 0 || int32(d.cells[b]-oldest) >= 0 {
			d.next = next
			return i
		}
		d.cells[a], d.cells[b], d.extents[next%maxExtents] = next, next, extent{first, first + length}
		next++
	}
	d.next = next
	return len(runs)
}

// mark enters the extents from the given number on in the filter.
func (d *destinations) mark(from uint32) {
	for n := from; n != d.next; n++ {
		e := d.extents[n%maxExtents]
		d.cells[cell(e.first, d.grainBits)], d.cells[cell(e.last, d.grainBits)] = n, n
	}
}

func (d *destinations) overlaps(e extent) bool {
	for n := d.oldest; n != d.next; n++ {
		if other := &d.extents[n%maxExtents]; e.first <= other.last && other.first <= e.last {
			return true
		}
	}
	return false
}

// drop forgets the oldest n.
func (d *destinations) drop(n int) { d.oldest += uint32(n) }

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
// Most batches fill their buffer from start to end, and then none overlap. Otherwise a
// filter spares most READs the search. Memory is divided into grains that are no shorter
// than any extent, so two that overlap each have an end in one same grain.
type destinations struct {
	extents      [maxExtents]extent    // They are numbered, and lie here by their numbers.
	oldest, next uint64                // Those from oldest up to next are under way.
	cells        [1 << cellBits]uint64 // Each has the newest with an end in one of its grains.
	grainBits    uint8
	filtering    bool // Those under way are not in ascending order, and are in the filter.
}

// newDestinations starts at 1, so that an unused cell names nothing that is under way.
func newDestinations() *destinations { return &destinations{oldest: 1, next: 1} }

// grainFor returns log2 of the least grain that holds size bytes.
func grainFor(size int) uint8 { return uint8(bits.Len(uint(size - 1))) }

// cell returns the filter's cell for a grain. The hash spreads out regular strides.
func cell(grain uintptr) uint32 { return uint32(grain) * 0x61C88647 >> (32 - cellBits) }

// add records the runs of c that can start now, and returns them.
func (d *destinations) add(c *buffer.Chain) []buffer.Run {
	base := uintptr(unsafe.Pointer(unsafe.SliceData(c.Local)))
	n := 0
	if !d.filtering {
		n = d.addWhileAscending(base, c.Runs)
		if n == len(c.Runs) {
			return c.Runs
		}
		d.startFiltering()
	}
	for ; ; n++ {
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

// addWhileAscending records runs for as long as each lies above all before it. It returns how many.
func (d *destinations) addWhileAscending(base uintptr, runs []buffer.Run) int {
	next, highest := d.next, uintptr(0)
	if next != d.oldest {
		highest = d.extents[(next-1)%maxExtents].last
	}
	for i := range runs {
		first := base + uintptr(runs[i].Local)
		if first <= highest {
			break
		}
		highest = first + uintptr(runs[i].Size) - 1
		d.extents[next%maxExtents] = extent{first, highest}
		next++
	}
	n := next - d.next
	d.next = next
	return int(n)
}

func (d *destinations) startFiltering() {
	d.filtering, d.grainBits = true, 0
	for n := d.oldest; n != d.next; n++ {
		e := d.extents[n%maxExtents]
		d.grainBits = max(d.grainBits, grainFor(int(e.last-e.first)+1))
	}
	d.mark(d.oldest)
}

// addWhileClear records runs for as long as the filter shows that they overlap nothing.
// It returns how many.
func (d *destinations) addWhileClear(base uintptr, runs []buffer.Run) int {
	oldest, next, grainBits := d.oldest, d.next, d.grainBits
	for i := range runs {
		first := base + uintptr(runs[i].Local)
		last := first + uintptr(runs[i].Size) - 1
		d.extents[next%maxExtents] = extent{first, last}
		from, to := first>>(grainBits&63), last>>(grainBits&63)
		a := &d.cells[cell(from)]
		if *a >= oldest {
			break
		}
		if to != from {
			b := &d.cells[cell(to)]
			if *b >= oldest || (last-first)>>(grainBits&63) != 0 {
				break
			}
			*b = next
		}
		*a = next
		next++
	}
	n := next - d.next
	d.next = next
	return int(n)
}

// mark enters the extents from the given number on in the filter.
func (d *destinations) mark(from uint64) {
	for n := from; n != d.next; n++ {
		e := d.extents[n%maxExtents]
		d.cells[cell(e.first>>d.grainBits)], d.cells[cell(e.last>>d.grainBits)] = n, n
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
func (d *destinations) drop(n int) {
	d.oldest += uint64(n)
	if d.oldest == d.next {
		d.filtering = false
	}
}

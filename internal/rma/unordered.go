package rma

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/verbline/verbline/internal/wire"
)

// AllowStripes lets a batch's pieces take effect in any order, unless two of its segments
// have a destination in common. It looks at each of them, so call it without the engine's lock.
func (r *Request) AllowStripes() {
	r.apart = r.reach <= maxReach && r.segments.apart(r.Verb == wire.Get)
}

// maxReach keeps out a batch that will be refused, whose sums may have overflowed.
const maxReach = 1<<63 - 1

// mayReorder reports whether op's next piece may overtake all that is under way. That
// takes a batch, since no program can tell the order of calls that overlap, and nothing
// left of a call that had returned before it.
func (in *Initiator) mayReorder(op *Operation) bool {
	return op.request.apart && op.lease != nil && oldestNumber(&in.flushed) > op.number &&
		!in.unconfirmed && in.leftovers == 0
}

// passLeftovers follows the end of a piece. confirms says that the writes before it have landed.
func (in *Initiator) passLeftovers(confirms bool) {
	if in.leftovers > 1 || in.leftovers == 1 && confirms {
		in.leftovers--
	}
}

// destination returns where a segment's bytes go.
func (s *Segment) destination(read bool) int {
	if read {
		return s.Local
	}
	return s.Remote
}

// apart reports whether no two destinations overlap.
func (ss segments) apart(read bool) bool {
	ascending, end, allBits := true, 0, 0
	for i := range ss {
		if s := &ss[i]; s.Size > 0 {
			to := s.destination(read)
			ascending, end, allBits = ascending && to >= end, max(end, to+s.Size), allBits|to|s.Size
		}
	}
	if ascending {
		return true
	}
	// Scattered blocks of one size are usual, and a bit for each is much faster than a sort.
	grainBits := bits.TrailingZeros(uint(allBits))
	if grains := end >> grainBits; grains/64 <= len(ss) {
		return ss.apartInGrains(read, grainBits, make([]uint64, grains/64+1))
	}
	sorted := slices.DeleteFunc(slices.Clone(ss), func(s Segment) bool { return s.Size == 0 })
	slices.SortFunc(sorted, func(a, b Segment) int { return cmp.Compare(a.destination(read), b.destination(read)) })
	for i := 1; i < len(sorted); i++ {
		if before := &sorted[i-1]; before.destination(read)+before.Size > sorted[i].destination(read) {
			return false
		}
	}
	return true
}

// apartInGrains is apart for destinations that are whole grains, each of which has a bit in taken.
func (ss segments) apartInGrains(read bool, grainBits int, taken []uint64) bool {
	for i := range ss {
		grain, left := ss[i].destination(read)>>grainBits, ss[i].Size>>grainBits
		for left > 0 {
			n := min(left, 64-grain%64)
			mask := ^uint64(0) >> (64 - n) << (grain % 64)
			if taken[grain/64]&mask != 0 {
				return false
			}
			taken[grain/64] |= mask
			grain, left = grain+n, left-n
		}
	}
	return true
}

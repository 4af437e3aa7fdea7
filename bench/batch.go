package bench

import (
	"fmt"
	"math/rand/v2"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/size"
)

// In get-bw and put-bw, each rank has room for Plan.Window pieces of the largest size.
// An iteration is one batch that moves that many.

// pinnedBlock returns a rank's memory for batches, until the rank closes.
func (r *rank) pinnedBlock() (block, error) {
	b, err := r.registeredBlock(r.plan.Window * r.plan.MaxSize)
	// A run on TCP must not fail for want of locked memory.
	if err != nil || !r.to(1-r.id).info().RDMA {
		return b, err
	}
	if err := r.transport.Pin(r.ctx, b.buffer); err != nil {
		return b, fmt.Errorf("%d pieces of %s do not fit, though fewer or smaller ones may: %w",
			r.plan.Window, size.Format(int64(r.plan.MaxSize)), err)
	}
	r.progress()
	return b, nil
}

// A layout says where the pieces of a batch lie. They fill the start of each rank's memory.
type layout struct {
	local, remote []int // These give each piece's place, counted in pieces.
	segments      []conn.Segment
}

func newLayout(p Plan) *layout {
	l := &layout{local: inOrder(p.Window), remote: inOrder(p.Window), segments: make([]conn.Segment, p.Window)}
	if p.Scattered {
		random := rand.New(rand.NewPCG(1, 1)) // Every run measures the same layout.
		scatterPlaces(random, l.local)
		scatterPlaces(random, l.remote)
	}
	return l
}

func inOrder(n int) []int {
	places := make([]int, n)
	for i := range places {
		places[i] = i
	}
	return places
}

// scatterPlaces shuffles until no piece lies right after the one before it, since the
// library would merge the two. About one shuffle in three succeeds, whatever the length.
func scatterPlaces(random *rand.Rand, places []int) {
	for hasNeighbours(places) {
		random.Shuffle(len(places), func(i, j int) { places[i], places[j] = places[j], places[i] })
	}
}

func hasNeighbours(places []int) bool {
	for i := 1; i < len(places); i++ {
		if places[i] == places[i-1]+1 {
			return true
		}
	}
	return false
}

// of returns the segments for pieces of one size. They are valid until the size changes.
func (l *layout) of(size int) []conn.Segment {
	if l.segments[0].Size != size {
		for i := range l.segments {
			l.segments[i] = conn.Segment{Local: l.local[i] * size, Remote: l.remote[i] * size, Size: size}
		}
	}
	return l.segments
}

func (l *link) getBatch(segments []conn.Segment) error {
	return l.outcome(l.messages.GetBatch(l.rank.ctx, l.window, l.rank.pieces.buffer, segments))
}

func (l *link) putBatch(segments []conn.Segment) error {
	return l.outcome(l.messages.PutBatch(l.rank.ctx, l.window, l.rank.pieces.buffer, segments))
}

// checkPiece checks a piece that came from the given offset of a pattern.
func (l *link) checkPiece(piece []byte, word uint64, offset int) {
	if at := firstWrongFrom(piece, word, offset); at >= 0 {
		l.foundWrong(len(piece), at)
	}
}

func getBatches(r *rank) step {
	target, pieces := r.to(0), newLayout(r.plan)
	if !r.plan.Check {
		return func(size int) error { return target.getBatch(pieces.of(size)) }
	}
	return func(size int) error {
		local := r.pieces.bytes[:size*r.plan.Window]
		fill(local, target.received.next()) // What the last iteration left must not pass.
		if err := target.getBatch(pieces.of(size)); err != nil {
			return err
		}
		for _, s := range pieces.of(size) {
			target.checkPiece(local[s.Local:][:size], windowSeed, s.Remote)
		}
		return nil
	}
}

// putBatches checks its data, if the plan asks for that, by reading it back. It reads one
// segment, since the same segments again would hide a piece that is in the wrong place.
func putBatches(r *rank) step {
	target, pieces := r.to(0), newLayout(r.plan)
	if !r.plan.Check {
		return func(size int) error { return target.putBatch(pieces.of(size)) }
	}
	whole := make([]conn.Segment, 1)
	return func(size int) error {
		local, word := r.pieces.bytes[:size*r.plan.Window], target.sent.next()
		fill(local, word)
		if err := target.putBatch(pieces.of(size)); err != nil {
			return err
		}
		fill(local, ^word)
		whole[0].Size = len(local)
		if err := target.getBatch(whole); err != nil {
			return err
		}
		for _, s := range pieces.of(size) {
			target.checkPiece(local[s.Remote:][:size], word, s.Local)
		}
		return nil
	}
}

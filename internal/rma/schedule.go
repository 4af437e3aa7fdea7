package rma

import (
	"math"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// A schedule says which operation issues the next piece.
//
// No program can tell the order of calls that overlap, so their operations take turns.
// A PutBuffer or a GetBuffer returns before it has been issued, so until then it is a
// barrier, which holds back the operations that start after it.
type schedule struct {
	turns fifo.List[*Operation]
	aside fifo.List[*Operation] // These have given up their turns until stepBack.

	// All of these are in the order of their start.
	heldReads, heldOthers fifo.List[*Operation]
	barriers              fifo.List[*Operation]
	weakBarriers          fifo.List[*Operation] // These let a Get or a GetBatch pass.

	givenUp uint64 // A flush of the operations up to this number has been cut short.
}

// next returns the operation whose turn it is, or nil.
func (s *schedule) next() *Operation {
	if n := s.turns.Front(); n != nil {
		return n.Value
	}
	return nil
}

// endTurn follows a piece of an operation that has more.
func (s *schedule) endTurn(op *Operation) { s.turns.Push(&op.turn) }

// stepAside lets the others pass an operation that cannot go yet. A barrier stays one.
func (s *schedule) stepAside(op *Operation) { s.aside.Push(&op.turn) }

// stepBack gives turns again to those that have stepped aside.
func (s *schedule) stepBack() {
	for s.aside.Front() != nil {
		s.turns.Push(s.aside.Front())
	}
}

// add takes an operation that has pieces to issue, and is newer than the others.
func (s *schedule) add(op *Operation) {
	r := &op.request
	switch {
	case r.Verb == wire.Fence: // It concerns only what has finished.
		s.turns.Push(&op.turn)
		return
	case !r.returnsAtStart() && r.Verb == wire.Get:
		s.heldReads.Push(&op.turn)
	default:
		s.heldOthers.Push(&op.turn)
	}
	if s.isWeak(op) {
		s.weakBarriers.Push(&op.barrier)
	} else if r.returnsAtStart() {
		s.barriers.Push(&op.barrier)
	}
	s.admit()
}

// remove takes out an operation that has nothing more to issue.
func (s *schedule) remove(op *Operation) {
	op.turn.Remove()
	if op.request.returnsAtStart() {
		op.barrier.Remove()
		s.admit()
	}
}

// clear takes out every operation, so that they can be added again in order.
func (s *schedule) clear() {
	for _, list := range [...]*fifo.List[*Operation]{&s.turns, &s.heldReads, &s.heldOthers, &s.barriers, &s.weakBarriers} {
		for list.Front() != nil {
			list.Front().Remove()
		}
	}
}

// giveUp weakens the GetBuffers up to a number, since nobody is waiting for them now.
// There are at most maxOperations barriers.
func (s *schedule) giveUp(through uint64) {
	s.givenUp = max(s.givenUp, through)
	for n := s.barriers.Front(); n != nil && n.Value.number <= through; {
		op := n.Value
		n = n.Next()
		if s.isWeak(op) {
			s.weakBarriers.Push(&op.barrier)
		}
	}
	s.admit()
}

func (s *schedule) isWeak(op *Operation) bool {
	return op.number <= s.givenUp && op.request.Verb == wire.Get && op.request.returnsAtStart()
}

// admit gives turns to the operations that no earlier barrier holds back, oldest first.
func (s *schedule) admit() {
	readsThrough := oldestNumber(&s.barriers)
	othersThrough := min(readsThrough, oldestNumber(&s.weakBarriers))
	for {
		read, other := s.heldReads.Front(), s.heldOthers.Front()
		switch {
		case other != nil && other.Value.number <= min(othersThrough, oldestNumber(&s.heldReads)):
			s.turns.Push(other)
		case read != nil && read.Value.number <= readsThrough:
			s.turns.Push(read)
		default:
			return
		}
	}
}

// oldestNumber returns the number of a list's first operation, or else the highest there is.
func oldestNumber(list *fifo.List[*Operation]) uint64 {
	if n := list.Front(); n != nil {
		return n.Value.number
	}
	return math.MaxUint64
}

package bench

import (
	"fmt"

	"github.com/verbline/verbline/conn"
)

// In the one-sided benchmarks, rank 0 exposes memory and then waits in the barrier,
// while rank 1 works on it. An iteration is one operation and a Flush, or one batch.

// oneSided shares the window, and returns the rank's step.
func oneSided(r *rank) (step, error) {
	peer := r.to(1 - r.id)
	if r.id == 0 {
		if err := r.expose(peer); err != nil {
			return nil, peer.giveUp(fmt.Errorf("exposing memory: %w", err))
		}
		return func(int) error { return nil }, nil
	}
	m, err := peer.receiveControl()
	if err != nil {
		return nil, err
	}
	if err := peer.window.UnmarshalBinary(m.Handle); err != nil {
		return nil, peer.explain(errOutOfStep)
	}
	if r.benchmark.Batched {
		r.pieces, err = r.pinnedBlock()
		if err != nil {
			return nil, err
		}
	}
	operate := r.benchmark.prepare(r)
	return func(size int) error {
		if err := operate(size); err != nil || !r.ticked.Load() {
			return err
		}
		// The target sees nothing of the work, and would take a long round for a stall.
		r.ticked.Store(false)
		return peer.sendToken(stillBusy)
	}, nil
}

// windowSeed is the first word of the pattern in a window for Put and Get. A window
// for atomic operations starts as zeros instead.
const windowSeed = stride

func (r *rank) expose(to *link) (err error) {
	if r.benchmark.Batched {
		r.exposed, err = r.pinnedBlock()
	} else {
		r.exposed, err = r.registeredBlock(r.plan.MaxSize)
	}
	if err != nil {
		return err
	}
	if r.benchmark.rights == conn.MayUpdate {
		clear(r.exposed.bytes)
	} else {
		fill(r.exposed.bytes, windowSeed)
	}
	var w *conn.Window // Closing the connection revokes it.
	err = r.exposed.passSlice(func(part conn.Buffer) (err error) {
		w, err = to.messages.Expose(r.ctx, part, r.benchmark.rights)
		return err
	})
	if err != nil {
		return err
	}
	handle, _ := w.Handle().MarshalBinary()
	return to.sendControl(message{Handle: handle})
}

// flush waits for an operation to take effect, unless starting it failed with err.
func (l *link) flush(err error) error {
	if err == nil {
		err = l.messages.Flush(l.rank.ctx)
	}
	return l.outcome(err)
}

func (l *link) put(b block) error {
	if !b.registered {
		return l.flush(l.messages.Put(l.rank.ctx, l.window, 0, b.bytes))
	}
	return l.flush(b.passSlice(func(part conn.Buffer) error { return l.messages.PutBuffer(l.rank.ctx, l.window, 0, part) }))
}

func (l *link) get(b block) error {
	if !b.registered {
		return l.flush(l.messages.Get(l.rank.ctx, l.window, 0, b.bytes))
	}
	return l.flush(b.passSlice(func(part conn.Buffer) error { return l.messages.GetBuffer(l.rank.ctx, l.window, 0, part) }))
}

// getChecked is a get that should find a pattern.
func (l *link) getChecked(size int, word uint64) error {
	in := l.in.first(size)
	fill(in.bytes, ^word)
	if err := l.get(in); err != nil {
		return err
	}
	l.check(in.bytes, word)
	return nil
}

// put checks its data, if the plan asks for that, by reading it back.
func put(r *rank) step {
	target := r.to(0)
	if !r.plan.Check {
		return func(size int) error { return target.put(target.out.first(size)) }
	}
	return func(size int) error {
		out, word := target.out.first(size), target.sent.next()
		fill(out.bytes, word)
		if err := target.put(out); err != nil {
			return err
		}
		return target.getChecked(size, word)
	}
}

func get(r *rank) step {
	target := r.to(0)
	if !r.plan.Check {
		return func(size int) error { return target.get(target.in.first(size)) }
	}
	return func(size int) error { return target.getChecked(size, windowSeed) }
}

// A vector adds to the numbers in the target's window.
type vector struct {
	target     *link
	terms, old []uint64
	sums       []uint64 // The window should hold these. It is nil unless data is checked.
}

func newVector(r *rank) *vector {
	n := r.plan.MaxSize / 8
	v := &vector{target: r.to(0), terms: make([]uint64, n), old: make([]uint64, n)}
	for i := range v.terms {
		v.terms[i] = v.target.sent.next()
	}
	if r.plan.Check {
		v.sums = make([]uint64, n)
	}
	return v
}

// add accumulates, and checks the result, if need be, with a fetchAndAdd.
func (v *vector) add(size int) error {
	l, terms := v.target, v.terms[:size/8]
	if err := l.flush(conn.Accumulate(l.rank.ctx, l.messages, l.window, 0, conn.Sum, terms)); err != nil || v.sums == nil {
		return err
	}
	for i, term := range terms {
		v.sums[i] += term
	}
	return v.fetchAndAdd(size)
}

func (v *vector) fetchAndAdd(size int) error {
	l, terms, old := v.target, v.terms[:size/8], v.old[:size/8]
	if err := l.flush(conn.GetAccumulate(l.rank.ctx, l.messages, l.window, 0, conn.Sum, terms, old)); err != nil || v.sums == nil {
		return err
	}
	for i, term := range terms {
		if old[i] != v.sums[i] {
			l.foundWrong(size, 8*i)
		}
		v.sums[i] = old[i] + term
	}
	return nil
}

func accumulate(r *rank) step    { return newVector(r).add }
func getAccumulate(r *rank) step { return newVector(r).fetchAndAdd }

func fetchAdd(r *rank) step {
	return counting(r, func(l *link, _ uint64) (uint64, error) { return l.messages.FetchAdd(r.ctx, l.window, 0, 1) })
}

func compareAndSwap(r *rank) step {
	return counting(r, func(l *link, count uint64) (uint64, error) {
		return l.messages.CompareAndSwap(r.ctx, l.window, 0, count, count+1)
	})
}

// counting returns a step that adds one to the number in the target's window.
func counting(r *rank, increment func(target *link, count uint64) (old uint64, err error)) step {
	target, count := r.to(0), uint64(0)
	return func(size int) error {
		old, err := increment(target, count)
		if err == nil && r.plan.Check && old != count {
			target.foundWrong(size, 0)
		}
		count++
		return target.flush(err)
	}
}

package bench

import (
	"encoding/binary"
	"fmt"
)

// parent returns a rank's parent in the binomial tree rooted at rank 0.
func parent(id int) int { return id & (id - 1) }

// barrier returns once every rank has entered it.
func (r *rank) barrier() error {
	if err := r.arrive(); err != nil {
		return err
	}
	return r.release()
}

// arrive is the first half of a barrier. The ranks below r in the tree go on waiting
// until r calls release.
func (r *rank) arrive() error {
	for _, child := range r.children {
		if err := child.await(); err != nil {
			return err
		}
	}
	if r.id != 0 {
		up := r.to(parent(r.id))
		if err := up.signal(); err != nil {
			return err
		}
		return up.await()
	}
	return nil
}

func (r *rank) release() error {
	// The last child has the most ranks below it.
	for i := len(r.children) - 1; i >= 0; i-- {
		if err := r.children[i].signal(); err != nil {
			return err
		}
	}
	return nil
}

// reduce sums vectors of 32-bit integers up the tree.
func reduce(r *rank) step {
	var up *link
	if r.id != 0 {
		up = r.to(parent(r.id))
	} else {
		up = r.to(1) // The root sends nothing, and only borrows the memory.
	}
	own, sum := up.out.bytes, up.out.bytes // A leaf sends its vector as it is.
	if len(r.children) > 0 {
		own = plainBlock(r.plan.MaxSize).bytes
	}
	var iteration uint32
	return func(size int) error {
		if err := up.reclaim(); err != nil {
			return err
		}
		iteration++
		if r.plan.Check {
			for i := 0; i < size; i += 4 {
				binary.LittleEndian.PutUint32(own[i:], term(iteration, i)*uint32(r.id+1))
			}
		}
		partial := own[:size]
		for _, child := range r.children {
			if err := child.readIn(size); err != nil {
				return err
			}
			for i := 0; i < size; i += 4 {
				binary.LittleEndian.PutUint32(sum[i:], binary.LittleEndian.Uint32(partial[i:])+binary.LittleEndian.Uint32(child.in.bytes[i:]))
			}
			partial = sum[:size]
		}
		if r.id != 0 {
			return up.writeOut(size)
		}
		if r.plan.Check {
			r.checkSum(partial, iteration)
		}
		return nil
	}
}

// term is the element at an offset of rank 0's vector. Rank k has k+1 times it.
func term(iteration uint32, offset int) uint32 {
	return uint32(mix(uint64(iteration)<<32 | uint64(offset)))
}

func (r *rank) checkSum(sum []byte, iteration uint32) {
	weight := uint32(r.plan.Ranks * (r.plan.Ranks + 1) / 2)
	for i := 0; i < len(sum); i += 4 {
		if binary.LittleEndian.Uint32(sum[i:]) != term(iteration, i)*weight {
			r.foundCorrupt(fmt.Sprintf("a sum of %d bytes is wrong at byte %d", len(sum), i))
			return
		}
	}
}

// scatter sends each rank its part straight from the root, since the other
// ranks of a scatterv do not know the sizes of the parts.
func scatter(r *rank) step {
	if r.id != 0 {
		return func(size int) error { return r.to(0).receive(size, 1) }
	}
	return func(size int) error {
		for id := 1; id < r.plan.Ranks; id++ {
			if err := r.to(id).send(size, 1); err != nil {
				return err
			}
		}
		return nil
	}
}

// allToAll is a pairwise exchange: each rank sends to the one k above it while
// it receives from the one k below, so that none is everybody's target at once.
func allToAll(r *rank) step {
	n := r.plan.Ranks
	receive := func(size int) (err error) {
		for k := 1; k < n && err == nil; k++ {
			err = r.to((r.id+n-k)%n).receive(size, 1)
		}
		return err
	}
	send := func(size int) (err error) {
		for k := 1; k < n && err == nil; k++ {
			err = r.to((r.id+k)%n).send(size, 1)
		}
		return err
	}
	return r.together(receive, send)
}

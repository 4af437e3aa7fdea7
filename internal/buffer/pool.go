package buffer

import (
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/card"
)

const (
	// A message of up to maxSmall bytes is copied anyway, and need not take a page.
	minSmall = 1 << 6
	maxSmall = 1 << 15

	page = 4 << 10

	// What the application allocates is pinned whole, so it is rounded up by little.
	maxAllocStep = 2 << 20

	// Idle blocks keep their registrations, which are slow to make. They are kept
	// within these bounds.
	maxIdleBytes  = 256 << 20
	maxIdleBlocks = 256
	sweepEvery    = time.Second

	// A block of up to this size outlasts a rest. A larger one goes after one to two sweeps.
	maxResting = 4 << 20
)

// small holds blocks on the heap, by the logarithm of their size.
var small [16]sync.Pool

// A Mapping is memory that a link may register with its device.
type Mapping interface {
	Bytes() []byte

	// Close ends the registrations, and unmaps memory that [Mapper.Map] made.
	Close()
}

// A Mapper makes mappings.
type Mapper interface {
	// Map returns n bytes of new, zeroed pages.
	Map(n int) (Mapping, error)

	// Adopt returns a mapping over the application's own bytes.
	Adopt(bytes []byte, readOnly bool) Mapping
}

// A Pool hands out blocks. It is safe for concurrent use.
type Pool struct {
	mapper Mapper

	mu        sync.Mutex
	idle      []*block
	idleBytes int
	sweeper   *time.Timer // It is nil while nothing is idle.
	closed    bool
}

// NewPool returns a pool whose blocks come from mapper.
func NewPool(mapper Mapper) *Pool { return &Pool{mapper: mapper} }

// firstPart returns the first reference to a block that had none.
func firstPart(b *block, n int) Part {
	b.refs.Store(1)
	return Part{Bytes: b.bytes[:n:n], block: b}
}

// Adopt returns the application's own memory as a part.
func (p *Pool) Adopt(bytes []byte, readOnly bool) Part {
	return firstPart(&block{pool: p, bytes: bytes, mapping: p.mapper.Adopt(bytes, readOnly), adopted: true, readOnly: readOnly}, len(bytes))
}

// Get returns n zeroed bytes that start on a page. No peer has a key to them.
func (p *Pool) Get(n int) (Part, error) {
	part, used, err := p.get(n, rounded(n, maxAllocStep), nil)
	if used {
		clear(part.Bytes) // It may hold one peer's message, and be exposed to another.
	}
	return part, err
}

// ForMessage returns n bytes for a message from the peer that holds keys, which
// may be nil. That peer may have a key to them from an earlier message.
func (p *Pool) ForMessage(n int, keys *Keys) (Part, error) {
	if n > maxSmall {
		part, _, err := p.get(n, rounded(n, n), keys)
		return part, err
	}
	class := bits.Len(uint(max(n, minSmall) - 1))
	b, _ := small[class].Get().(*block)
	if b == nil {
		b = &block{bytes: make([]byte, 1<<class)}
	}
	return firstPart(b, n), nil
}

// rounded leaves at least four sizes to each doubling, so that blocks are reused and at
// most a fifth of one is waste.
func rounded(n, maxStep int) int {
	step := max(min(1<<bits.Len(uint(n))/8, maxStep), page)
	return (max(n, 1) + step - 1) / step * step
}

func (p *Pool) get(n, size int, keys *Keys) (_ Part, used bool, _ error) {
	if b := p.take(size, keys); b != nil {
		b.revokeKept(b.bytes, keys)
		return firstPart(b, n), true, nil
	}
	mapping, err := p.mapper.Map(size)
	if err != nil {
		return Part{}, false, err
	}
	return firstPart(&block{pool: p, bytes: mapping.Bytes(), mapping: mapping}, n), false, nil
}

// take returns an idle block that the holder of keys has a key to, or else one that nobody has. It
// leaves each peer's alone, unless several lie idle.
func (p *Pool) take(size int, keys *Keys) *block {
	p.mu.Lock()
	defer p.mu.Unlock()
	const others, none, own = 1, 2, 3
	best, at, spare := 0, -1, 0
	for i, b := range slices.Backward(p.idle) {
		if len(b.bytes) != size {
			continue
		}
		rank := none
		if b.keyed.Load() {
			rank = others
			if b.openTo(keys) {
				rank = own
			}
		}
		spare++
		if rank > best {
			best, at = rank, i
		}
	}
	if at < 0 || best == others && spare < 4 {
		return nil
	}
	b := p.idle[at]
	p.idle, p.idleBytes = slices.Delete(p.idle, at, at+1), p.idleBytes-size
	return b
}

// put takes a block that has no more references. p is nil for one on the heap.
func (p *Pool) put(b *block) {
	if p == nil {
		small[bits.Len(uint(len(b.bytes)-1))].Put(b)
		return
	}
	p.mu.Lock()
	keep := !b.adopted && !b.pinned.Load() && !p.closed && len(p.idle) < maxIdleBlocks && p.idleBytes+len(b.bytes) <= maxIdleBytes
	if keep {
		b.idleSweeps = 0
		p.idle, p.idleBytes = append(p.idle, b), p.idleBytes+len(b.bytes)
		if p.sweeper == nil {
			p.sweeper = time.AfterFunc(sweepEvery, func() { p.sweep(false) })
		}
	}
	p.mu.Unlock()
	if !keep {
		b.close()
	}
}

func (b *block) close() {
	b.revokeKept(b.bytes, nil)
	b.mapping.Close()
}

func (b *block) sweepsKept() int {
	if len(b.bytes) > maxResting {
		return 1
	}
	return int(card.LoansIdleFor / sweepEvery)
}

func (p *Pool) sweep(all bool) {
	var retired []*block
	p.mu.Lock()
	p.closed = p.closed || all
	p.idle = slices.DeleteFunc(p.idle, func(b *block) bool {
		b.idleSweeps++
		gone := all || b.idleSweeps > b.sweepsKept()
		if gone {
			retired, p.idleBytes = append(retired, b), p.idleBytes-len(b.bytes)
		}
		return gone
	})
	if len(p.idle) > 0 {
		p.sweeper.Reset(sweepEvery)
	} else if p.sweeper != nil {
		p.sweeper.Stop()
		p.sweeper = nil
	}
	p.mu.Unlock()
	for _, b := range retired {
		b.close()
	}
}

// Close frees the idle blocks, and the others as they are released.
func (p *Pool) Close() { p.sweep(true) }

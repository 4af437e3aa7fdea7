package rdma

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/verbs"
)

// A Class is a size of pooled buffer.
type Class uint8

// The classes of buffer. Slots and chunks are loans: they are refused while the
// rest of the budget is still free for floors.
const (
	Floor Class = iota // A Floor is the pinned memory that a connection always has.
	Slot               // A Slot holds one eager frame.
	Chunk              // A Chunk is the source of a rendezvous WRITE.
	proof              // The queue pairs that are proving their path share one.
	classCount
)

// The size of each class, in bytes.
const (
	FloorSize = 4 << 10
	SlotSize  = 16 << 10
	ChunkSize = 64 << 10
)

var classSizes = [classCount]int{Floor: FloorSize, Slot: SlotSize, Chunk: ChunkSize, proof: proofSize}

// maxSlab is large enough to keep registrations few, as some devices have few keys,
// and small enough that a whole slab can fall idle. It is one huge page, and only a pool
// that is as large already gets such a slab.
const maxSlab = pages.Huge

// ErrNoLoan means that memory beyond a connection's floor cannot be pinned just now.
// The caller should carry on without it, by copying.
var ErrNoLoan = errors.New("rdma: no pinned memory to lend")

// A Buffer is registered memory from a pool. No peer can reach it.
type Buffer struct {
	mem      []byte
	addr     uint64
	lkey     uint32
	borrowed bool
	slab     *slab
}

// Bytes returns the buffer's memory, which holds whatever was last put there.
func (b *Buffer) Bytes() []byte { return notNil(b).mem }

// Addr returns the address of the buffer's first byte, for work requests.
func (b *Buffer) Addr() uint64 { return notNil(b).addr }

// LKey returns the buffer's key, for work requests.
func (b *Buffer) LKey() uint32 { return notNil(b).lkey }

// Release gives the buffer back. Every request that uses it must have completed,
// or its queue pair been closed. Releasing it again has no effect until it is
// borrowed anew.
func (b *Buffer) Release() {
	if b.isZero() {
		panic(zeroError(b))
	}
	s := b.slab
	p := s.pool
	p.mu.Lock()
	if !b.borrowed {
		p.mu.Unlock()
		return
	}
	b.borrowed = false
	s.free = append(s.free, b)
	if len(s.free) == 1 {
		p.open.Push(&s.open)
	}
	idle := s.idle()
	if idle {
		p.dev.host.budget.idleSlabs.Add(1)
	}
	p.mu.Unlock()
	if idle {
		p.dev.noteUnused()
	}
}

func (b *Buffer) used(ago time.Duration) {
	s, at := b.slab, time.Now().Add(-ago)
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	if at.After(s.lent) {
		s.lent = at
	}
}

// A slab is one registration, cut into buffers.
type slab struct {
	region
	pool  *pool
	free  []*Buffer // Its capacity is the number of buffers in the slab.
	stale bool      // It has been idle since the last trim.
	lent  time.Time // A buffer was last taken from it, or filled again, then.
	open  fifo.Node[*slab]
}

func (s *slab) idle() bool { return len(s.free) == cap(s.free) }

// A pool holds one device's buffers of one class.
type pool struct {
	dev     *device
	class   Class
	growing turn // Borrowers that find the pool empty share one new slab.

	mu    sync.Mutex
	open  fifo.List[*slab] // These slabs have a free buffer.
	bytes int
}

func (p *pool) borrow() (*Buffer, error) {
	if b := p.take(); b != nil {
		return b, nil
	}
	return p.grow()
}

func (p *pool) take() *Buffer {
	p.mu.Lock()
	defer p.mu.Unlock()
	// Drawing on the slab that has been open longest lets the others fall idle.
	if p.open.Front() == nil {
		return nil
	}
	s := p.open.Front().Value
	if s.idle() {
		p.dev.host.budget.idleSlabs.Add(-1)
	}
	b := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	if len(s.free) == 0 {
		s.open.Remove()
	}
	b.borrowed, s.stale, s.lent = true, false, time.Now()
	return b
}

// grow adds a slab and takes a buffer from it. The slab at most doubles the pool, and
// is smaller if the budget is short.
func (p *pool) grow() (*Buffer, error) {
	p.growing.take()
	defer p.growing.give()
	if b := p.take(); b != nil {
		return b, nil
	}

	budget := &p.dev.host.budget
	budget.mu.Lock()
	defer budget.mu.Unlock()
	budget.refresh()
	each, most := classSizes[p.class], min(p.bytes, maxSlab, int(budget.limit()/32))
	if p.class == Floor {
		most = each // A floor lasts as long as its connection, and would keep a whole slab pinned.
	}
	access, on := verbs.LocalWrite, floors
	if p.ofLoans() {
		access, on = access|relaxed, ownLoans
	}
	r, err := budget.newRegion(p.dev, each, most, access, on)
	if err != nil {
		return nil, err
	}

	buffers := make([]Buffer, len(r.mem)/each)
	s := &slab{region: r, pool: p, free: make([]*Buffer, 0, len(buffers)), lent: time.Now()}
	s.open.Value = s
	for i := range buffers {
		mem := r.mem[i*each : (i+1)*each : (i+1)*each]
		buffers[i] = Buffer{mem: mem, addr: addressOf(mem), lkey: r.raw.LKey(), borrowed: i == 0, slab: s}
		if i > 0 {
			s.free = append(s.free, &buffers[i])
		}
	}
	budget.slabs = append(budget.slabs, s)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.bytes += len(r.mem)
	if len(s.free) > 0 {
		p.open.Push(&s.open)
	}
	return &buffers[0], nil
}

// ofLoans reports whether the pool's buffers are loans.
func (p *pool) ofLoans() bool { return p.class == Slot || p.class == Chunk }

// retire takes s out of the pool if it is idle. Unless now is set, it must have been idle
// since the last call, and no connection may be likely to want it again. The caller holds
// the budget's lock.
func (p *pool) retire(s *slab, now bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !s.idle() {
		return false
	}
	wanted := p.ofLoans() && p.dev.queuePairs.Load() > 0 && time.Since(s.lent) < card.LoansIdleFor
	if !now && (!s.stale || wanted) {
		s.stale = true
		return false
	}
	s.open.Remove()
	p.dev.host.budget.idleSlabs.Add(-1)
	p.bytes -= len(s.mem)
	return true
}

// dropSlabs unpins each slab for which retired is true, and reports whether there was
// any. The caller holds b.mu, which is let go meanwhile.
func (b *budget) dropSlabs(retired func(*slab) bool) bool {
	if b.idleSlabs.Load() == 0 {
		return false // Every refused loan comes here, so this case must be cheap.
	}
	var regions []region
	b.slabs = slices.DeleteFunc(b.slabs, func(s *slab) bool {
		gone := retired(s)
		if gone {
			regions = append(regions, s.region)
		}
		return gone
	})
	if len(regions) > 0 {
		b.dropRegions(regions...)
	}
	return len(regions) > 0
}

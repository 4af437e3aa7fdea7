// Package buffer counts the references to memory that applications and devices
// share, and keeps the keys that peers have been given to it. It knows no device:
// a link supplies the [Mapper] and the [Opener].
package buffer

import (
	"context"
	"sync"
	"sync/atomic"
)

// A block is one allocation, or one mapping of the application's.
type block struct {
	pool     *Pool
	bytes    []byte
	mapping  Mapping // It is nil for a block on the heap.
	adopted  bool
	readOnly bool
	refs     atomic.Int32

	mu    sync.Mutex
	alone chan struct{} // It is closed when one reference is left, and is nil while nobody waits.

	keys  []*Key      // keysMu guards it.
	keyed atomic.Bool // This says, without the lock, that keys is not empty.
	stale bool        // The block has been idle since the pool's last sweep.
}

// A Part is some bytes of a block. Whoever has retained it keeps the block alive.
// The zero Part is none.
type Part struct {
	Bytes []byte
	block *block
}

// Valid reports whether p is part of anything.
func (p Part) Valid() bool { return p.block != nil }

// ReadOnly reports whether writing to p would fault.
func (p Part) ReadOnly() bool { return p.block.readOnly }

// Cut returns some of p, without retaining it.
func (p Part) Cut(from, to int) Part { return Part{p.Bytes[from:to:to], p.block} }

// Retain adds a reference, for a caller that has one already.
func (p Part) Retain() Part {
	p.block.refs.Add(1)
	return p
}

// Release drops a reference. It does nothing for the zero Part.
func (p Part) Release() {
	b := p.block
	if b == nil {
		return
	}
	switch b.refs.Add(-1) {
	case 0:
		b.pool.put(b)
	case 1:
		b.mu.Lock()
		if b.alone != nil {
			close(b.alone)
			b.alone = nil
		}
		b.mu.Unlock()
	}
}

// Wait returns once the caller has the only reference, or ctx has ended.
func (p Part) Wait(ctx context.Context) error {
	for b := p.block; ; {
		b.mu.Lock()
		if b.refs.Load() <= 1 {
			b.mu.Unlock()
			return nil
		}
		if b.alone == nil {
			b.alone = make(chan struct{})
		}
		alone := b.alone
		b.mu.Unlock()
		select {
		case <-alone:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Mapping returns the whole mapping that p lies in, or nil if p is on the heap.
func (p Part) Mapping() Mapping { return p.block.mapping }

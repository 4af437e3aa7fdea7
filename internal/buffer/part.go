// Package buffer counts the references to memory that applications and devices
// share, and keeps the keys that peers have been given to it. It knows no device:
// a link supplies the [Mapper] and the [Opener].
package buffer

import (
	"context"
	"sync/atomic"
)

// A block is one allocation, or one mapping of the application's.
type block struct {
	pool     *Pool
	bytes    []byte
	mapping  Mapping // It is nil for a block on the heap.
	adopted  bool
	readOnly bool
	pinned   atomic.Bool // The application has pinned it, which ends when it is freed.
	references

	keys       []*Key      // These are kept, in order and apart. keysMu guards it.
	keyed      atomic.Bool // This says, without the lock, that keys is not empty.
	idleSweeps int         // The block has been idle at this many of the pool's sweeps.
}

// A section counts some of a block's references apart from the rest. While it has any,
// it holds one on its parent.
type section struct {
	references
	parent Part
}

// A Part is some bytes of a block. Whoever has retained it keeps the block alive.
// The zero Part is none.
type Part struct {
	Bytes   []byte
	block   *block
	section *section // If it is nil, the block counts the part's references.
}

// Valid reports whether p is part of anything.
func (p Part) Valid() bool { return p.block != nil }

// ReadOnly reports whether writing to p would fault.
func (p Part) ReadOnly() bool { return p.block.readOnly }

// Cut returns some of p, without retaining it.
func (p Part) Cut(from, to int) Part { return Part{p.Bytes[from:to:to], p.block, p.section} }

// Section returns a new reference to p. It and the parts that are cut from it are counted
// by themselves, so that [Part.Wait] on them ignores the rest of the block.
func (p Part) Section() Part { return Part{p.Bytes, p.block, &section{parent: p}}.Retain() }

func (p Part) counted() *references {
	if p.section != nil {
		return &p.section.references
	}
	return &p.block.references
}

// Retain adds a reference, for a caller that has one to the same block. That may be in
// another section, as when a key is used again.
func (p Part) Retain() Part {
	if p.counted().add() && p.section != nil {
		p.section.parent.Retain()
	}
	return p
}

// Release drops a reference. It does nothing for the zero Part.
func (p Part) Release() {
	if p.block == nil {
		return
	}
	switch last := p.counted().drop(); {
	case !last:
	case p.section != nil:
		p.section.parent.Release()
	default:
		p.block.pool.put(p.block)
	}
}

// Wait returns once the caller has the only reference in p's section, or in its block if
// it has none, or ctx has ended.
func (p Part) Wait(ctx context.Context) error { return p.counted().awaitAlone(ctx) }

// Allocation returns all of p's block.
func (p Part) Allocation() []byte { return p.block.bytes }

// MarkPinned keeps p's block from being reused, which would pass its registration on.
func (p Part) MarkPinned() { p.block.pinned.Store(true) }

// Mapping returns the whole mapping that p lies in, or nil if p is on the heap.
func (p Part) Mapping() Mapping { return p.block.mapping }

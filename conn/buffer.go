package conn

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/buffer"
)

// A Buffer is a reference to memory that a device can reach, so that it need not
// be copied. It is pinned when a connection first needs that, and within the
// budget; where it cannot be, every call works the same, by copying.
//
// Each Buffer has one owner, who must release it, or pass it to a call that takes
// it over. After either it is stale, and so is any copy of it. The memory lasts
// while any Buffer, or any connection, refers to it.
type Buffer struct {
	part buffer.Part
	t    *Transport

	// The Buffer and its copies are live while counter still holds generation.
	// Going stale advances the counter, which another Buffer may then reuse.
	counter    *atomic.Uint64
	generation uint64
}

var generationCounters = sync.Pool{New: func() any { return new(atomic.Uint64) }}

// newBuffer hands the caller's reference to part over to the application.
func (t *Transport) newBuffer(part buffer.Part) Buffer {
	t.buffers.Add(1)
	counter := generationCounters.Get().(*atomic.Uint64)
	return Buffer{part: part, t: t, counter: counter, generation: counter.Load()}
}

// Alloc returns a Buffer of n zeroed bytes, outside Go's heap and starting on a
// page. Released memory is kept for reuse, with its registration, for a second or two.
//
// Buffers under 2 MiB share mappings. Alloc fails once buffers have half the mappings that
// the kernel allows a process, as Go's runtime dies without any.
func (t *Transport) Alloc(n int) (Buffer, error) {
	if t.isZero() {
		return Buffer{}, errZeroTransport
	}
	if n < 0 {
		return Buffer{}, fmt.Errorf("verbline: cannot allocate %d bytes", n)
	}
	part, err := t.pool.Get(n)
	if err != nil {
		return Buffer{}, err
	}
	return t.newBuffer(part), nil
}

// Register returns a Buffer over the caller's own mapped memory. Before unmapping
// it, call [Buffer.Wait] and then [Buffer.Release].
//
// Go's own memory is accepted, and is copied instead of pinned. Only cgo's pointer
// check can recognise it, so under GODEBUG=cgocheck=0 it is pinned like any other.
// That is unsafe: with that setting, pass only memory that you have mapped.
func (t *Transport) Register(mem []byte) Buffer { return t.register(mem, false) }

// RegisterReadOnly is [Transport.Register] for memory that must not be written.
func (t *Transport) RegisterReadOnly(mem []byte) Buffer { return t.register(mem, true) }

func (t *Transport) register(mem []byte, readOnly bool) Buffer {
	if t.isZero() {
		panic(errZeroTransport)
	}
	return t.newBuffer(t.pool.Adopt(mem, readOnly))
}

func (b Buffer) live() bool { return b.counter != nil && b.counter.Load() == b.generation }

// Bytes returns the memory, or nil if b is stale. The slice must not be used once
// b is.
func (b Buffer) Bytes() []byte {
	if !b.live() {
		return nil
	}
	return b.part.Bytes
}

// Slice returns another Buffer, for b's bytes from one offset up to the other. b
// stays the caller's, so passing a slice to a call is the way to keep the memory.
// The slice is a reference of its own, which must be released or passed on too.
//
// It panics if the offsets are out of range, as slicing does. A slice of a stale
// Buffer is stale.
func (b Buffer) Slice(from, to int) Buffer {
	if !b.live() {
		return Buffer{}
	}
	return b.t.newBuffer(b.part.Cut(from, to).Retain())
}

// Section is [Buffer.Slice] for bytes that are to be waited for by themselves. Wait on a
// section ignores the rest of the allocation: it returns once the slices of that section
// have been released, and every connection is done with them.
//
// So to learn when one send, Put or Get is over, pass the call a slice of a section, and
// wait on the section. Making one allocates, so keep it for the next call.
func (b Buffer) Section(from, to int) Buffer {
	if !b.live() {
		return Buffer{}
	}
	return b.t.newBuffer(b.part.Cut(from, to).Section())
}

// Wait returns once b is the only reference to its memory: every slice has been
// released, and every connection is done with it. That is the whole allocation, unless b
// is a [Buffer.Section] or a slice of one.
func (b Buffer) Wait(ctx context.Context) error {
	if !b.live() {
		return ErrReleased
	}
	if ctx == nil {
		return errNilContext
	}
	return b.part.Wait(ctx)
}

// Release ends the reference. A second Release returns [ErrReleased], and does no harm.
func (b Buffer) Release() error {
	if !b.takeOver() {
		return ErrReleased
	}
	b.part.Release()
	return nil
}

// takeOver makes b stale, and reports whether its reference is now the caller's.
func (b Buffer) takeOver() bool {
	if b.counter == nil || !b.counter.CompareAndSwap(b.generation, b.generation+1) {
		return false
	}
	generationCounters.Put(b.counter)
	b.t.buffers.Add(-1)
	return true
}

// lendTo runs call on b's memory. If written is set, read-only memory is refused.
func (b Buffer) lendTo(written bool, call func(buffer.Part) error) error {
	switch {
	case !b.live():
		return ErrReleased
	case written && b.part.ReadOnly():
		return ErrReadOnly
	}
	// A Release that races with the call must not free the memory under it.
	defer b.part.Retain().Release()
	return call(b.part)
}

// passTo is lendTo for a call that retains what it needs of b. It releases b if call succeeds.
func (b Buffer) passTo(written bool, call func(buffer.Part) error) error {
	if err := b.lendTo(written, call); err != nil {
		return err
	}
	_ = b.Release() // If it lost a race with another, the call has still been made.
	return nil
}

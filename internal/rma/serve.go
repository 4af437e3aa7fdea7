package rma

import (
	"encoding/binary"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// serve carries out the peer's operation, and replies.
func (t *Target) serve(it *wire.Item, operand []byte) error {
	verb, offset, size := wire.Verb(it.Mode), it.Args[1], it.Args[2]
	function, number, known := wire.Reducer(it.Aux).Split()
	want, _ := sizes(verb, int(min(size, wire.MaxPiece)))
	if verb < wire.Put || verb > wire.Fence || !known || size > wire.MaxPiece || len(operand) != want || verb == wire.Swap && size != wordSize {
		return fmt.Errorf("operation %d/%#x on %d bytes, with an operand of %d", verb, it.Aux, size, len(operand))
	}
	items, done := t.conn.items, wire.Item{Tag: wire.Done}
	w := t.windows[it.Args[0]]
	switch {
	case items.Closed():
		return nil // After Close the memory is the application's alone.
	case verb == wire.Fence:
		items.Send(done, nil)
		return nil
	case w == nil || w.Closed():
		done.Mode = wire.WindowGone
		items.Send(done, nil)
		return nil
	}
	if err := checkAccess(verb, offset, size, uint64(len(w.part.Bytes)), w.rights); err != nil {
		return fmt.Errorf("an operation that is refused: %w", err)
	}

	mem := w.part.Bytes[offset:][:size]
	t.conn.Copied += int64(size)
	switch verb {
	case wire.Put:
		copy(mem, operand)
		items.Send(done, nil)
	case wire.Get:
		items.Send(done, mem)
	case wire.Swap:
		expected, next := binary.LittleEndian.Uint64(operand), binary.LittleEndian.Uint64(operand[wordSize:])
		binary.LittleEndian.PutUint64(t.word[:], swap(word(mem), expected, next))
		items.Send(done, t.word[:])
	default:
		old := stream.NewChunk(len(mem))
		for at := 0; at < len(mem); at += wordSize {
			was := accumulate(word(mem[at:]), binary.LittleEndian.Uint64(operand[at:]), function, number)
			if verb == wire.GetAccumulate {
				old.Data = binary.LittleEndian.AppendUint64(old.Data, was)
			}
		}
		items.Send(done, old.Data)
		old.Release()
	}
	return nil
}

// word returns the number at the start of mem. It is updated atomically, for the sake
// of other connections and of the application's own use of sync/atomic.
func word(mem []byte) *atomic.Uint64 { return (*atomic.Uint64)(unsafe.Pointer(&mem[0])) }

func swap(w *atomic.Uint64, expected, next uint64) uint64 {
	for {
		if old := w.Load(); old != expected || w.CompareAndSwap(old, next) {
			return old
		}
	}
}

// accumulate combines v into w, and returns what was there.
func accumulate(w *atomic.Uint64, v uint64, function, number wire.Reducer) uint64 {
	for {
		old := w.Load()
		var next uint64
		switch number {
		case wire.Int64:
			next = uint64(reduce(int64(old), int64(v), function))
		case wire.Uint64:
			next = reduce(old, v, function)
		default:
			next = math.Float64bits(reduce(math.Float64frombits(old), math.Float64frombits(v), function))
		}
		if w.CompareAndSwap(old, next) {
			return old
		}
	}
}

func reduce[T int64 | uint64 | float64](old, v T, function wire.Reducer) T {
	switch function {
	case wire.Sum:
		return old + v
	case wire.Min:
		return min(old, v)
	case wire.Max:
		return max(old, v)
	}
	return v
}

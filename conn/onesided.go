package conn

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/rma"
	"github.com/verbline/verbline/internal/wire"
)

// Put copies p to the peer's window at offset. It returns once p may be reused,
// and [MessageConn.Flush] says when the bytes are there.
//
// A one-sided operation takes effect after those on its connection whose calls had
// returned when it was made. On RDMA the peer's device does Put and Get, even while the
// peer's process is paused. The peer's library does the other operations.
//
// Flush serves one writer at a time. Goroutines that write on one connection without
// taking turns should use [MessageConn.PutBatch], which has a result of its own.
func (c *MessageConn) Put(ctx context.Context, h Handle, offset int, p []byte) error {
	return c.do(ctx, "put", &rma.Request{Verb: wire.Put, Window: h.id, Offset: offset, Size: len(p), Operand: p})
}

// Get fills p from the peer's window at offset.
func (c *MessageConn) Get(ctx context.Context, h Handle, offset int, p []byte) error {
	return c.do(ctx, "get", &rma.Request{Verb: wire.Get, Window: h.id, Offset: offset, Size: len(p), Result: p})
}

// PutBuffer starts a Put from b without copying it, and takes b over unless it
// fails. The memory must not change before [MessageConn.Flush] has returned.
func (c *MessageConn) PutBuffer(ctx context.Context, h Handle, offset int, b Buffer) error {
	return c.opError("put", b.passTo(false, func(part buffer.Part) error {
		_, err := c.operate(ctx, &rma.Request{
			Verb: wire.Put, Window: h.id, Offset: offset, Size: len(part.Bytes), Operand: part.Bytes, Part: part})
		return err
	}))
}

// GetBuffer starts a Get into b, and takes b over unless it fails; so pass a
// [Buffer.Slice]. The bytes are there once [MessageConn.Flush] has returned.
//
// It cannot be cancelled once it has started, as [MessageConn.GetBatch] can. If its Flush is cut
// short it goes on, but a later Get or GetBatch no longer waits for it.
func (c *MessageConn) GetBuffer(ctx context.Context, h Handle, offset int, b Buffer) error {
	return c.opError("get", b.passTo(true, func(part buffer.Part) error {
		_, err := c.operate(ctx, &rma.Request{
			Verb: wire.Get, Window: h.id, Offset: offset, Size: len(part.Bytes), Result: part.Bytes, Part: part})
		return err
	}))
}

func (c *MessageConn) do(ctx context.Context, name string, r *rma.Request) error {
	_, err := c.operate(ctx, r)
	return c.opError(name, err)
}

func (c *MessageConn) operate(ctx context.Context, r *rma.Request) (word uint64, err error) {
	if err := c.checkCall(ctx); err != nil {
		return 0, err
	}
	return c.s.engine.Messages.Do(ctx, r)
}

// Flush waits until the one-sided operations that were started before it have taken
// effect. It leaves out Get and the batches, whose own calls wait. If an operation has
// failed since its call returned, Flush says so, once for the whole connection: after
// a failover that is [ErrUnknownOutcome].
//
// So Flush serves one writer at a time. If two goroutines share it, one may be told of
// the other's loss, and the other then gets nil although its bytes never arrived.
// Such writers should use [MessageConn.PutBatch].
func (c *MessageConn) Flush(ctx context.Context) error {
	if err := c.checkCall(ctx); err != nil {
		return c.opError("flush", err)
	}
	return c.opError("flush", c.s.engine.Messages.Flush(ctx))
}

// FetchAdd adds delta to the number at offset, a multiple of 8, and returns what was
// there. It is atomic with every connection's updates, and with package sync/atomic
// in the peer's process, but not with Put or Get.
func (c *MessageConn) FetchAdd(ctx context.Context, h Handle, offset int, delta uint64) (old uint64, err error) {
	old, err = c.operate(ctx, &rma.Request{
		Verb: wire.GetAccumulate, Reducer: wire.Sum | wire.Uint64, Window: h.id, Offset: offset, Size: 8,
		Atomic: true, Words: [2]uint64{delta}})
	return old, c.opError("fetch-add", err)
}

// CompareAndSwap replaces the number at offset with next if it equals expected, and
// returns what was there. It is atomic as [MessageConn.FetchAdd] is.
func (c *MessageConn) CompareAndSwap(ctx context.Context, h Handle, offset int, expected, next uint64) (old uint64, err error) {
	old, err = c.operate(ctx, &rma.Request{
		Verb: wire.Swap, Window: h.id, Offset: offset, Size: 8, Atomic: true, Words: [2]uint64{expected, next}})
	return old, c.opError("compare-and-swap", err)
}

// A Number is what can be accumulated.
type Number interface{ int64 | uint64 | float64 }

// A Reduction combines a number in a window with one that is sent.
type Reduction uint8

// The reductions. Min and Max treat NaN as Go's min and max do.
const (
	Sum     Reduction = 0 // Sum adds the two numbers.
	Min     Reduction = 1 // Min keeps the smaller number.
	Max     Reduction = 2 // Max keeps the larger number.
	Replace Reduction = 3 // Replace keeps the number that is sent.
)

// Accumulate combines values into the numbers of the peer's window that start at
// offset, in bytes. Each number is updated atomically, as by [MessageConn.FetchAdd].
// It returns as [MessageConn.Put] does.
func Accumulate[T Number](ctx context.Context, c *MessageConn, h Handle, offset int, by Reduction, values []T) error {
	return accumulate(ctx, c, wire.Accumulate, h, offset, by, values, nil)
}

// GetAccumulate is like [Accumulate], but waits for the result. It stores each
// number's previous value in old, which must be as long as values.
func GetAccumulate[T Number](ctx context.Context, c *MessageConn, h Handle, offset int, by Reduction, values, old []T) error {
	if len(old) != len(values) {
		return c.opError("accumulate", fmt.Errorf("room for %d old numbers, with %d new", len(old), len(values)))
	}
	err := accumulate(ctx, c, wire.GetAccumulate, h, offset, by, values, old)
	if bigEndian && err == nil {
		reverseWords(bytesOf(old))
	}
	return err
}

func accumulate[T Number](ctx context.Context, c *MessageConn, verb wire.Verb, h Handle, offset int, by Reduction, values, old []T) error {
	if by > Replace {
		return c.opError("accumulate", fmt.Errorf("%d is not a reduction: use Sum, Min, Max or Replace", by))
	}
	reducer := wire.Reducer(by)
	switch any(T(0)).(type) {
	case uint64:
		reducer |= wire.Uint64
	case float64:
		reducer |= wire.Float64
	}
	operand := bytesOf(values)
	if bigEndian {
		operand = slices.Clone(operand)
		reverseWords(operand)
	}
	return c.do(ctx, "accumulate", &rma.Request{
		Verb: verb, Reducer: reducer, Window: h.id, Offset: offset, Size: len(operand), Operand: operand, Result: bytesOf(old)})
}

// Numbers cross the wire little-endian, and lie in a window in its host's order.
var bigEndian = binary.NativeEndian.Uint16([]byte{0, 1}) == 1

func reverseWords(b []byte) {
	for word := range slices.Chunk(b, 8) {
		slices.Reverse(word)
	}
}

func bytesOf[T Number](numbers []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(numbers))), 8*len(numbers))
}

package wire

import "fmt"

// A Tag is the type of an item. The stream of a message connection is a run of
// items, whichever link carries it.
type Tag uint8

// Items, with their arguments and what follows those.
const (
	Whole   Tag = 1  // a message: Aux bytes of header, then the body
	Begin   Tag = 2  // size of the body; the header. Mode 1 offers to write the body in place
	Body    Tag = 3  // more of the body that was begun
	Abort   Tag = 4  // the message that was begun is withdrawn
	Room    Tag = 5  // total of the message quota that has been freed
	Place   Tag = 6  // Begins so far, address, key. Mode 1 takes the offer, for link Aux
	Open    Tag = 7  // window, size. Mode is its Rights
	Key     Tag = 8  // window, address, key, for link Aux
	Revoke  Tag = 9  // window
	Revoked Tag = 10 // window
	Do      Tag = 11 // window, offset, size; the operand. Mode is a Verb, and Aux a Reducer
	Done    Tag = 12 // the result of the oldest Do. Mode 1 means that the window had gone
	KeySpan Tag = 13 // window, address, SpanKey, for link Aux. Mode is log2 of the span's size
	Settle  Tag = 14 // the Begins up to a queued offer. Mode says what becomes of its body
	End     Tag = 15 // no message follows
)

// A span is the part of a window that one key opens. Span i begins at byte i<<Mode.
const (
	MinSpanShift = 16
	MaxSpanShift = 62

	// MaxSpans bounds the spans that have a key, in all the open windows of one side.
	MaxSpans = 1 << 16
)

// SpanKey returns the last argument of a KeySpan.
func SpanKey(index, key uint32) uint64 { return uint64(index)<<32 | uint64(key) }

// SplitSpanKey is the reverse of [SpanKey].
func SplitSpanKey(arg uint64) (index, key uint32) { return uint32(arg >> 32), uint32(arg) }

// The modes of items that have two.
const (
	Offered    = 1 // A Begin offers to write the body in place.
	Taken      = 1 // A Place takes the offer.
	WindowGone = 1 // A Done found no window.
)

// Sizes in a message connection.
const (
	ItemSize  = 8 // of an item's head
	MaxArgs   = 3 // of 8 bytes each
	MaxHeader = 1 << 10

	// MaxPiece bounds the operand of a Do, and its result.
	MaxPiece = 32<<10 - 64

	// MaxItem bounds what follows the head of a Whole or a Body.
	MaxItem = 1 << 30
)

var itemShapes = [...]struct{ args, payload int }{
	Whole: {0, MaxItem}, Begin: {1, MaxHeader}, Body: {0, MaxItem}, Abort: {}, Room: {1, 0}, Place: {3, 0},
	Open: {2, 0}, Key: {3, 0}, Revoke: {1, 0}, Revoked: {1, 0}, Do: {3, MaxPiece}, Done: {0, MaxPiece},
	KeySpan: {3, 0}, Settle: {1, 0}, End: {},
}

// An Item is the head of an item, and its arguments.
type Item struct {
	Tag     Tag
	Mode    uint8
	Aux     uint16
	Payload int // bytes after the arguments
	Args    [MaxArgs]uint64
}

// ArgsSize returns how many bytes of arguments follow the head.
func (it *Item) ArgsSize() int { return 8 * itemShapes[it.Tag].args }

// Append appends the head and the arguments to b.
func (it *Item) Append(b []byte) []byte {
	b = AppendHead(b, it.Tag, it.Mode, it.Aux, it.Payload)
	for _, arg := range it.Args[:itemShapes[it.Tag].args] {
		b = order.AppendUint64(b, arg)
	}
	return b
}

// AppendHead appends the head of an item.
func AppendHead(b []byte, tag Tag, mode uint8, aux uint16, payload int) []byte {
	return order.AppendUint32(order.AppendUint16(append(b, byte(tag), mode), aux), uint32(payload))
}

// Parse decodes a head of ItemSize bytes.
func (it *Item) Parse(head []byte) error {
	payload := order.Uint32(head[4:])
	*it = Item{Tag: Tag(head[0]), Mode: head[1], Aux: order.Uint16(head[2:]), Payload: int(payload)}
	if it.Tag < Whole || int(it.Tag) >= len(itemShapes) || payload > uint32(itemShapes[it.Tag].payload) {
		return fmt.Errorf("an item of type %d with %d bytes", it.Tag, payload)
	}
	return nil
}

// ParseArgs decodes the arguments at the start of b, and returns the rest.
func (it *Item) ParseArgs(b []byte) []byte {
	for i := range itemShapes[it.Tag].args {
		it.Args[i], b = order.Uint64(b), b[8:]
	}
	return b
}

// Rights are what a window allows.
type Rights uint8

// The rights.
const (
	MayRead Rights = 1 << iota
	MayWrite
	MayUpdate // atomically
)

// A Verb is a one-sided operation.
type Verb uint8

// The verbs. Numbers in operands and results have 8 bytes, little-endian.
const (
	Put           Verb = 1
	Get           Verb = 2
	Accumulate    Verb = 3
	GetAccumulate Verb = 4
	Swap          Verb = 5 // the operand is the number expected, then the new one
	Fence         Verb = 6 // touches no window
)

// A Reducer says how to accumulate: one of the functions, plus one of the types.
type Reducer uint16

// The parts of a reducer.
const (
	Sum     Reducer = 0
	Min     Reducer = 1
	Max     Reducer = 2
	Replace Reducer = 3

	Int64   Reducer = 0 << 8
	Uint64  Reducer = 1 << 8
	Float64 Reducer = 2 << 8
)

// Split returns r's function and type, and whether both are known.
func (r Reducer) Split() (function, number Reducer, known bool) {
	function, number = r&0xff, r&^0xff
	return function, number, function <= Replace && number <= Float64
}

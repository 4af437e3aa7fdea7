package rma

import (
	"encoding/binary"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// A Request describes a one-sided operation on Size bytes of the peer's window.
type Request struct {
	Verb            wire.Verb
	Reducer         wire.Reducer
	Window          uint64
	Offset, Size    int
	Operand, Result []byte

	// Part, if it is valid, is the buffer that Operand or Result lies in. The operation
	// retains it, so its call need not wait.
	Part buffer.Part

	// Atomic makes an operation on one word take its operands from Words, and leave its
	// result for [Operation.Word].
	Atomic bool
	Words  [2]uint64
}

type operationState uint8

const (
	waiting  operationState = iota // Too many others are under way.
	started                        // It has its place in the order.
	finished                       // It has taken effect, has failed, or was refused.
)

// An Operation is a request that has been submitted. It goes in pieces, which are
// done in the order of their issue.
type Operation struct {
	request Request
	state   operationState
	node    fifo.Node[*Operation]
	caller  due.Caller    // It is nil once the call has returned.
	window  *remoteWindow // It is nil for a fence.

	issued, done int // These count bytes.
	err          error

	words [3 * wordSize]byte // An atomic has its two operands here, and then its result.
}

// Started reports whether the operation has got past waiting for its turn.
func (op *Operation) Started() bool { return op.state != waiting }

// CallMayReturn reports whether the operation has no more need of its caller's slices.
// Those of a Put are free once they have been copied, and those of a Get when it is over.
// The call of a fence waits for its reply.
func (op *Operation) CallMayReturn() bool {
	r := &op.request
	return op.state == finished ||
		op.state == started && (r.Part.Valid() || r.Verb != wire.Fence && r.Result == nil && op.issued == r.Size)
}

// Word returns what an atomic operation found.
func (op *Operation) Word() uint64 { return binary.LittleEndian.Uint64(op.words[2*wordSize:]) }

func (op *Operation) useWords() {
	r := &op.request
	operand, _ := sizes(r.Verb, wordSize)
	r.Operand, r.Result = op.words[:operand], op.words[2*wordSize:]
	binary.LittleEndian.PutUint64(op.words[:], r.Words[0])
	binary.LittleEndian.PutUint64(op.words[wordSize:], r.Words[1])
}

// notify wakes the caller, if its call may return now.
func (op *Operation) notify() {
	if op.caller != nil && op.CallMayReturn() {
		op.caller.Wake()
	}
}

// outcome returns the error of an operation that is cut short by cause.
func (op *Operation) outcome(cause error) error {
	if verb := op.request.Verb; op.issued > 0 && verb != wire.Get && verb != wire.Fence {
		return Unknown(cause)
	}
	return cause
}

func (op *Operation) next() *Operation {
	if n := op.node.Next(); n != nil {
		return n.Value
	}
	return nil
}

package rma

import (
	"encoding/binary"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// A Request describes a one-sided operation on Size bytes of the peer's window, at
// Offset or, after [Request.Batch], in segments.
type Request struct {
	Verb            wire.Verb
	Reducer         wire.Reducer
	Window          uint64
	Offset, Size    int
	Operand, Result []byte

	// Part, if it is valid, is the buffer that Operand or Result lies in. The operation
	// retains it, so its call need not wait, unless it is a batch.
	Part buffer.Part

	// Atomic makes an operation on one word take its operands from Words, and leave its
	// result for [Operation.Word].
	Atomic bool
	Words  [2]uint64

	batch    bool
	apart    bool // It is a batch whose destinations are known not to overlap.
	segments segments
	reach    uint64 // A batch fits in a window of this size.
}

// local returns the memory at this end of a Put or a Get.
func (r *Request) local() []byte {
	if r.Verb == wire.Get {
		return r.Result
	}
	return r.Operand
}

// returnsAtStart reports whether the call returns before any piece need have been issued.
func (r *Request) returnsAtStart() bool { return r.Part.Valid() && !r.batch }

// flushed reports whether a Flush waits for the operation. It does not if the call
// waits for the end and gives the whole result, so that a long one holds up no Flush.
func (r *Request) flushed() bool {
	return !r.batch && r.Verb != wire.Fence && (r.Verb != wire.Get || r.Part.Valid())
}

type operationState uint8

const (
	waiting  operationState = iota // Too many others are under way.
	issuing                        // It is in the schedule.
	issued                         // All its pieces have been issued.
	halted                         // No more of it will be issued, even after a failover.
	finished                       // It has taken effect, has failed, or was refused.
)

// An Operation is a request that has been submitted. It goes in pieces, which are
// done in the order of their issue.
type Operation struct {
	request Request
	state   operationState
	number  uint64        // Operations are numbered from 1 as they start.
	caller  due.Caller    // It is nil once the call has returned.
	window  *remoteWindow // It is nil for a fence.
	err     error

	node          fifo.Node[*Operation] // It is on one of the Initiator's lists,
	turn, barrier fifo.Node[*Operation] // and these on the schedule's.

	next     position // This is the first byte that has not been issued,
	unsure   position // and this the first that is not known to have arrived.
	sent     bool     // Some piece has been issued.
	fenceDue bool     // Once its bytes have been issued, a fence must follow.
	unfenced bool     // The device has finished writes of this batch that may not have landed.

	pieces, leasedPieces int // This many are under way, and so many of them in place.
	lease                buffer.Lease
	leaseAsked           bool

	only  [1]Segment         // Any operation but a batch has its segment here.
	words [3 * wordSize]byte // An atomic has its two operands here, and then its result.
}

func newOperation() *Operation {
	op := new(Operation)
	op.reset()
	return op
}

func (op *Operation) reset() {
	*op = Operation{}
	op.node.Value, op.turn.Value, op.barrier.Value = op, op, op
}

// adopt makes op the operation for r.
func (op *Operation) adopt(request *Request, caller due.Caller) {
	op.request, op.caller = *request, caller
	r := &op.request
	if !r.batch {
		op.only[0] = Segment{Remote: r.Offset, Size: r.Size}
		r.segments = op.only[:]
	}
	op.fenceDue = r.Verb == wire.Fence
	if r.Atomic {
		operand, _ := sizes(r.Verb, wordSize)
		r.Operand, r.Result = op.words[:operand], op.words[2*wordSize:]
		binary.LittleEndian.PutUint64(op.words[:], r.Words[0])
		binary.LittleEndian.PutUint64(op.words[wordSize:], r.Words[1])
	}
}

// Started reports whether the operation has got past waiting for its turn.
func (op *Operation) Started() bool { return op.state != waiting }

// CallMayReturn reports whether the operation has no more need of its caller's slices.
// Those of a Put are free once they have been copied, and those of a Get when it is over.
// The calls of a batch and of a fence wait for the end.
func (op *Operation) CallMayReturn() bool {
	switch r := &op.request; {
	case op.state == finished:
		return true
	case op.state == waiting || !r.flushed():
		return false
	default:
		return r.Part.Valid() || r.Result == nil && op.state != issuing
	}
}

// OnDevice returns how many of the operation's transfers may still touch its buffer.
func (op *Operation) OnDevice() int { return op.leasedPieces }

// Word returns what an atomic operation found.
func (op *Operation) Word() uint64 { return binary.LittleEndian.Uint64(op.words[2*wordSize:]) }

// hasBytes reports whether any have yet to be issued.
func (op *Operation) hasBytes() bool { return op.next.segment < len(op.request.segments) }

// notify wakes the caller, if its call may return now.
func (op *Operation) notify() {
	if op.caller != nil && op.CallMayReturn() {
		op.caller.Wake()
	}
}

// endLeasedPiece wakes a caller that is waiting only for the device to leave its buffer.
func (op *Operation) endLeasedPiece() {
	op.leasedPieces--
	if op.leasedPieces == 0 && op.state == halted && op.caller != nil {
		op.caller.Wake()
	}
}

// endLease lets go of the registration. A later piece would ask for it again.
func (op *Operation) endLease() {
	if op.lease != nil {
		op.lease.Release()
	}
	op.lease, op.leaseAsked = nil, false
}

// outcome returns the error of an operation that is cut short by cause.
func (op *Operation) outcome(cause error) error {
	if verb := op.request.Verb; op.sent && verb != wire.Get && verb != wire.Fence {
		return Unknown(cause)
	}
	return cause
}

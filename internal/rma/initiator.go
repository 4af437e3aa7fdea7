package rma

import (
	"cmp"
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// maxOperations bounds those that a Flush would wait for. Any more wait, each with a
// caller that is blocked. The other kinds have such a caller anyway.
const maxOperations = 256

// An Initiator is the side that starts one-sided operations. One never takes effect
// before another whose call had returned when it was submitted; see [schedule].
type Initiator struct {
	conn    *shared
	windows remoteWindows

	waiting            fifo.List[*Operation]
	flushed, unflushed fifo.List[*Operation] // These are running, by whether a Flush waits for them.
	flushedCount       int
	started            uint64
	spare              []*Operation
	schedule           schedule

	pieces       fifo.Queue[piece]
	libraryCost  int  // This is the cost of the pieces that the peer's library has.
	orderedReads int  // This counts the device's pieces that no write may overtake.
	unconfirmed  bool // The device has finished a Put's writes, which may not have landed.

	// A PutBatch that was cut short lands before any later operation. So until this many more
	// pieces have ended, the last of which shows that it has, none may be reordered.
	leftovers int

	chain buffer.Chain // This is kept so that giving it to the device does not allocate.

	// These are the failures of operations whose calls had returned.
	losses, reported uint64
	lastLoss         error
}

// Submit queues r. It wakes caller when [Operation.CallMayReturn] has become true.
// The caller must end with [Initiator.Return] or [Initiator.Abandon].
func (in *Initiator) Submit(r *Request, caller due.Caller) *Operation {
	var op *Operation
	if last := len(in.spare) - 1; last >= 0 {
		op, in.spare = in.spare[last], in.spare[:last]
	} else {
		op = newOperation()
	}
	op.adopt(r, caller)
	in.conn.due.Mark(due.Transmit)
	if r.flushed() {
		in.waiting.Push(&op.node)
		in.startWaiting()
	} else {
		in.start(op)
	}
	return op
}

// Return ends a call that may return, and gives its result. An operation that goes
// on reports any later failure to a Flush.
func (in *Initiator) Return(op *Operation) error {
	err := op.err
	op.caller = nil
	if op.state == finished {
		in.recycle(op)
	} else if !op.request.Part.Valid() {
		op.request.Operand = nil
	}
	return err
}

// Halt issues no more of an operation whose call is being cut short. It wakes the caller
// when [Operation.OnDevice] has fallen to 0, after which the call may be abandoned.
func (in *Initiator) Halt(op *Operation) {
	if op.state == issuing || op.state == issued {
		in.halt(op)
		in.finishIfDone(op)
	}
}

func (in *Initiator) halt(op *Operation) {
	in.unschedule(op, halted)
	in.conn.due.Mark(due.Transmit) // The operations behind it may be able to go.
}

// Abandon ends a call that cause has cut short, and gives its error. No more of the
// operation is issued, and the library never touches its caller's slices again.
func (in *Initiator) Abandon(op *Operation, cause error) error {
	err := op.outcome(cause)
	if op.sent && op.request.batch && op.request.Verb == wire.Put {
		in.leftovers = in.pieces.Len() + 1
	}
	if op.state == waiting || op.state == finished {
		in.recycle(op)
		return err
	}
	r := &op.request
	r.Part.Release()
	op.caller, r.Operand, r.Result, r.Part, r.segments = nil, nil, nil, buffer.Part{}, nil
	in.Halt(op)
	return err
}

func (in *Initiator) recycle(op *Operation) {
	op.node.Remove()
	op.reset()
	in.spare = append(in.spare, op)
}

// advance starts and issues what it can.
func (in *Initiator) advance() {
	in.startWaiting()
	in.issue()
}

func (in *Initiator) startWaiting() {
	for in.waiting.Front() != nil && in.flushedCount < maxOperations && in.conn.items.CanSend() {
		op := in.waiting.Front().Value
		op.node.Remove()
		in.start(op)
	}
}

// check finds the operation's window, and returns why that does not allow it, or nil.
func (in *Initiator) check(op *Operation) (err error) {
	r := &op.request
	if r.Verb == wire.Fence {
		return nil
	}
	op.window, err = in.windows.find(r.Window)
	switch {
	case err != nil:
		return err
	case r.batch:
		return cmp.Or(checkAccess(r.Verb, 0, 0, op.window.size, op.window.rights), r.checkSegments(op.window.size))
	}
	return checkAccess(r.Verb, uint64(r.Offset), uint64(r.Size), op.window.size, op.window.rights)
}

// start gives an operation its place in the order, unless it is refused or empty.
func (in *Initiator) start(op *Operation) {
	r := &op.request
	op.err = in.check(op)
	if op.err == nil {
		op.next = r.segments.advance(position{}, 0)
		op.unsure = op.next
	}
	if op.err != nil || !op.hasBytes() && !op.fenceDue {
		op.state = finished
		op.notify()
		return
	}

	if op.window != nil {
		op.window.operations++
	}
	if r.Part.Valid() {
		r.Part.Retain().Claim(in.conn.keys())
	}
	in.started++
	op.state, op.number = issuing, in.started
	if r.flushed() {
		in.flushed.Push(&op.node)
		in.flushedCount++
	} else {
		in.unflushed.Push(&op.node)
	}
	in.schedule.add(op)
	op.notify()
}

// unschedule moves an operation to a state in which it issues nothing.
func (in *Initiator) unschedule(op *Operation, state operationState) {
	op.state = state
	op.endLease()
	in.schedule.remove(op)
}

// finishIfDone finishes a running operation that has no piece to issue or under way.
func (in *Initiator) finishIfDone(op *Operation) {
	if op.state == issuing || op.pieces > 0 {
		return
	}
	r := &op.request
	op.node.Remove()
	op.state = finished
	in.conn.due.Mark(due.Transmit)
	if r.flushed() {
		in.flushedCount--
		in.conn.due.Mark(due.WakeFlushers)
	}
	r.Part.Release()
	if op.window != nil {
		op.window.operations--
		in.windows.returnIfIdle(op.window)
	}
	if op.caller != nil {
		op.caller.Wake()
		return
	}
	if r.flushed() {
		in.lose(op.err)
	}
	in.recycle(op)
}

func (in *Initiator) lose(err error) {
	if err != nil {
		in.losses, in.lastLoss = in.losses+1, err
	}
}

// running returns the operations that have started and not finished, oldest first.
func (in *Initiator) running() (all []*Operation) {
	for _, list := range [...]*fifo.List[*Operation]{&in.flushed, &in.unflushed} {
		for n := list.Front(); n != nil; n = n.Next() {
			all = append(all, n.Value)
		}
	}
	slices.SortFunc(all, func(a, b *Operation) int { return cmp.Compare(a.number, b.number) })
	return all
}

// FailAll fails all that is under way, once the connection has no link left.
func (in *Initiator) FailAll(cause error) {
	in.pieces = fifo.Queue[piece]{}
	for _, op := range in.running() {
		op.err, op.pieces, op.leasedPieces = op.outcome(in.blame(cause)), 0, 0
		in.halt(op)
		in.finishIfDone(op)
	}
}

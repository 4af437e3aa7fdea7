package rma

import (
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// maxOperations bounds those that have started and not finished. Any more wait, each
// with a caller that is blocked.
const maxOperations = 256

// An Initiator is the side that starts one-sided operations. They take effect, and
// finish, in the order that they were submitted.
type Initiator struct {
	conn    *shared
	windows remoteWindows

	waiting, running  fifo.List[*Operation]
	spare             []*Operation
	unissued          *Operation // This is the oldest running one that may have pieces to issue.
	started, finished uint64

	pieces      fifo.Queue[piece]
	libraryCost int  // This is the cost of the pieces that the peer's library has.
	unconfirmed bool // The device has finished writes that may not have landed.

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
		op = new(Operation)
		op.node.Value = op
	}
	op.request, op.caller = *r, caller
	if r.Atomic {
		op.useWords()
	}
	in.waiting.Push(&op.node)
	in.conn.due.Mark(due.Transmit)
	in.startWaiting()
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

// Abandon ends a call that cause has cut short, and gives its error. No more of the
// operation is issued, and its caller's slices are never touched again.
func (in *Initiator) Abandon(op *Operation, cause error) error {
	err := op.outcome(cause)
	if op.state == waiting {
		in.recycle(op)
		return err
	}
	op.request.Size, op.request.Operand, op.request.Result = op.issued, nil, nil
	op.caller = nil
	in.conn.due.Mark(due.Transmit) // The operations behind it may be able to go.
	in.finishDone()
	return err
}

func (in *Initiator) recycle(op *Operation) {
	op.node.Remove()
	*op = Operation{}
	op.node.Value = op
	in.spare = append(in.spare, op)
}

// advance starts and issues what it can.
func (in *Initiator) advance() {
	in.startWaiting()
	in.issue()
}

func (in *Initiator) startWaiting() {
	for in.waiting.Front() != nil && in.started-in.finished < maxOperations && in.conn.items.CanSend() {
		op := in.waiting.Front().Value
		op.node.Remove()
		op.err = in.check(op)
		if op.err == nil && op.request.Size > 0 {
			in.start(op)
		} else {
			op.state = finished
		}
		op.notify()
	}
}

// check finds the operation's window, and returns why that does not allow it, or nil.
func (in *Initiator) check(op *Operation) (err error) {
	r := &op.request
	if r.Verb == wire.Fence {
		return nil
	}
	op.window, err = in.windows.find(r.Window)
	if err != nil {
		return err
	}
	return checkAccess(r.Verb, uint64(r.Offset), uint64(r.Size), op.window.size, op.window.rights)
}

func (in *Initiator) start(op *Operation) {
	if op.window != nil {
		op.window.operations++
	}
	if part := op.request.Part; part.Valid() {
		part.Retain().Claim(in.conn.keys())
	}
	op.state = started
	in.running.Push(&op.node)
	in.started++
	if in.unissued == nil {
		in.unissued = op
	}
}

// finishDone finishes the oldest operations, as far as all their pieces are done.
func (in *Initiator) finishDone() {
	for n := in.running.Front(); n != nil && n.Value.done == n.Value.request.Size; n = in.running.Front() {
		op := n.Value
		if in.unissued == op {
			in.unissued = op.next()
		}
		n.Remove()
		op.state = finished
		in.finished++
		in.conn.due.Mark(due.Transmit | due.WakeFlushers)

		op.request.Part.Release()
		if op.window != nil {
			op.window.operations--
			in.windows.returnIfIdle(op.window)
		}
		if op.caller != nil {
			op.caller.Wake()
		} else {
			in.lose(op.err)
			in.recycle(op)
		}
	}
}

func (in *Initiator) lose(err error) {
	if err != nil {
		in.losses, in.lastLoss = in.losses+1, err
	}
}

// FailAll fails all that is under way, once the connection has no link left.
func (in *Initiator) FailAll(cause error) {
	for n := in.running.Front(); n != nil; n = n.Next() {
		op := n.Value
		op.err, op.done = op.outcome(cause), op.request.Size
	}
	in.pieces = fifo.Queue[piece]{}
	in.finishDone()
}

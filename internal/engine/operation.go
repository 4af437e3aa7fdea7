package engine

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"net"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/wire"
)

// maxOperations bounds those that are under way on one connection.
const maxOperations = 256

// An Operation is a one-sided operation on Size bytes of the peer's window.
//
// Do returns as soon as it has queued one on a Part, which it retains, and which
// stands for Operand or Result. It returns for any other without a Result when it
// has copied the Operand, and otherwise when the operation is over.
type Operation struct {
	Verb            wire.Verb
	Reducer         wire.Reducer
	Window          uint64
	Offset, Size    int
	Operand, Result []byte
	Part            buffer.Part
}

// A pending operation goes in pieces, which are done in the order of their issue.
type pending struct {
	Operation
	next         *pending
	window       *remoteWindow // nil for a fence
	issued, done int
	words        [3 * wordSize]byte // of an atomic: two operands and the result

	owned    bool // by a call, which will recycle it
	finished bool
	err      error
}

func (o *pending) writes() bool { return o.Verb != wire.Get && o.Verb != wire.Fence }

// initiator is the side that starts one-sided operations.
type initiator struct {
	remotes
	oldestOp, newestOp, unissued, spare *pending
	queued, finished                    uint64

	pieces      fifo.Queue[piece]
	owed        int  // the cost of the pieces that the peer's library has
	unconfirmed bool // an iWARP device has sent writes that may not have landed

	// Failures of operations whose calls had returned.
	losses, reported uint64
	loss             error
}

// Do carries out o.
func (e *Engine) Do(ctx context.Context, o *Operation) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	op, err := e.enqueue(ctx, o)
	if op == nil {
		return err
	}
	defer e.disown(op)
	if o.Part.Valid() {
		o.Part.Claim(e.keys())
		e.pump()
		return nil
	}
	return e.see(ctx, op)
}

// Atomic is Do for one word, with its operands as numbers. It returns what was there.
func (e *Engine) Atomic(ctx context.Context, o *Operation, first, second uint64) (uint64, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	op, err := e.enqueue(ctx, o)
	if op == nil {
		return 0, err
	}
	defer e.disown(op)
	operands, _ := shape(o.Verb, wordSize)
	op.Operand, op.Result = op.words[:operands], op.words[2*wordSize:]
	binary.LittleEndian.PutUint64(op.words[:], first)
	binary.LittleEndian.PutUint64(op.words[wordSize:], second)
	if err := e.see(ctx, op); err != nil {
		return 0, err
	}
	return binary.LittleEndian.Uint64(op.words[2*wordSize:]), nil
}

// enqueue checks o and queues it, owned. It returns nil if there is nothing to do.
func (e *Engine) enqueue(ctx context.Context, o *Operation) (*pending, error) {
	in := &e.m.initiator
	err := e.emitWhen(ctx, func() bool { return in.queued-in.finished < maxOperations })
	var w *remoteWindow
	if err == nil && o.Verb != wire.Fence {
		if w, err = in.find(o.Window); err == nil {
			err = checkAccess(o.Verb, uint64(o.Offset), uint64(o.Size), w.size, w.rights)
		}
	}
	if err != nil || o.Size == 0 {
		return nil, err
	}

	op := in.spare
	if op == nil {
		op = new(pending)
	}
	in.spare = op.next
	*op = pending{Operation: *o, window: w, owned: true}
	if w != nil {
		w.users++
	}
	if o.Part.Valid() {
		o.Part.Retain()
	}
	if in.newestOp == nil {
		in.oldestOp = op
	} else {
		in.newestOp.next = op
	}
	in.newestOp, in.unissued = op, cmp.Or(in.unissued, op)
	in.queued++
	return op, nil
}

// see waits until op has no more need of its caller's slices, or gives it up.
func (e *Engine) see(ctx context.Context, op *pending) error {
	for e.pump(); !op.finished && (op.Result != nil || op.issued < op.Size); e.awaitWith(ctx) {
		if err := e.mayAwait(ctx); err != nil {
			if op.writes() && op.issued > 0 {
				err = unknown(err)
			}
			op.Size, op.Operand, op.Result = op.issued, nil, nil
			e.reap()
			e.pump()
			return err
		}
	}
	op.Operand = nil
	return op.err
}

// mayAwait returns why a call that waits for the peer must give up, or nil.
func (e *Engine) mayAwait(ctx context.Context) error {
	switch {
	case e.closed:
		return net.ErrClosed
	case e.over:
		return e.failure
	}
	return ctx.Err()
}

func unknown(cause error) error { return fmt.Errorf("%w: %w", ErrUnknownOutcome, cause) }

func (e *Engine) disown(op *pending) {
	if op.owned = false; op.finished {
		e.m.recycle(op)
	}
}

func (in *initiator) recycle(op *pending) {
	*op = pending{next: in.spare}
	in.spare = op
}

// reap ends the operations that are done.
func (e *Engine) reap() {
	in := &e.m.initiator
	for op := in.oldestOp; op != nil && op.done == op.Size; op = in.oldestOp {
		if in.oldestOp = op.next; op == in.newestOp {
			in.newestOp = nil
		}
		if in.unissued == op {
			in.unissued = op.next
		}
		in.finished++
		op.Part.Release()
		if w := op.window; w != nil {
			w.users--
			e.giveBack(w)
		}
		if op.finished = true; !op.owned {
			in.lose(op.err)
			in.recycle(op)
		}
	}
}

func (in *initiator) lose(err error) {
	if err != nil {
		in.losses, in.loss = in.losses+1, err
	}
}

// dropOperations fails all that is under way when the connection has ended.
func (e *Engine) dropOperations() {
	in := &e.m.initiator
	for op := in.oldestOp; op != nil; op = op.next {
		if op.err = e.failure; op.writes() && op.issued > 0 {
			op.err = unknown(e.failure)
		}
		op.done = op.Size
	}
	in.pieces = fifo.Queue[piece]{}
	e.reap()
}

// Flush waits for the operations that were started before it. It reports the
// failure of any whose call had returned, if no earlier Flush has.
func (e *Engine) Flush(ctx context.Context) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	defer e.leave()
	in := &e.m.initiator
	reported := in.reported
	fenced := false
	for last := in.queued; in.finished < last || in.unconfirmed && (!fenced || e.liveLink() == nil); {
		var err error
		if l := e.liveLink(); l != nil && l.sends.iwarp && !fenced {
			// There a completion does not mean that a write has landed, but a reply does.
			var fence *pending
			if fence, err = e.enqueue(ctx, &Operation{Verb: wire.Fence, Size: 1}); err == nil {
				e.disown(fence)
				e.pump()
			}
			fenced, last = true, in.queued
		} else if err = e.mayAwait(ctx); err == nil {
			e.awaitWith(ctx)
		}
		if err != nil {
			return unknown(err)
		}
	}
	if in.reported = in.losses; in.losses > reported {
		return in.loss
	}
	return nil
}

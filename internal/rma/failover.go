package rma

import (
	"fmt"
	"net"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// deviceLost is called when a link has ended. Reads and batches are made again, from
// their first byte that is not known to have arrived. A Put is not, since it may have
// landed, and been overwritten since.
//
// What is made again goes in the stream or on a later link. Neither carries anything
// until the peer has stopped its end of this one, so no late write can follow it.
func (in *Initiator) deviceLost(cause error) {
	lost := Unknown(fmt.Errorf("a write was in flight when the RDMA link ended: %w", in.blame(cause)))
	if in.unconfirmed {
		in.unconfirmed = false
		in.lose(lost)
	}
	for in.AwaitsDevice() {
		op := in.pieces.Front().op
		in.dropPiece()
		if op.request.Verb == wire.Get || op.request.batch {
			op.rewind()
		} else {
			op.err, op.state = lost, halted
		}
	}
	// The library may have later pieces of a batch whose writes were lost, such as its fence.
	for i := range in.pieces.Len() {
		if p := in.pieces.At(i); p.op.unfenced {
			p.to = p.op.unsure
		}
	}

	in.schedule.clear()
	for _, op := range in.running() {
		op.endLease()
		if op.unfenced {
			op.rewind()
		}
		if op.state == issuing {
			in.schedule.add(op)
		}
		in.finishIfDone(op)
	}
	in.conn.due.Mark(due.Transmit | due.WakeFlushers)
}

// blame returns why operations have been cut short. After this side's Close that is the
// reason, though the first sign of it may be that the peer ends the link.
func (in *Initiator) blame(cause error) error {
	if in.conn.items.Closed() {
		return net.ErrClosed
	}
	return cause
}

// rewind has op issue again all that is not known to have arrived, unless it has been halted.
func (op *Operation) rewind() {
	op.unfenced = false
	if op.state != halted {
		op.state, op.next, op.fenceDue = issuing, op.unsure, false
	}
}

package rma

import (
	"cmp"
	"fmt"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// maxLibraryCost bounds the operands and results that the peer's library holds
	// for one connection. Each piece costs fixedCost besides.
	maxLibraryCost = 1 << 20
	fixedCost      = 64
)

// A lane is a way for a piece to go. Pieces in one lane take effect in order, and
// an operation in another waits for them, so all do.
type lane uint8

const (
	byLibrary lane = iota // It is an item in the stream.
	byWrite
	byRead
)

// A piece is part of an operation that is under way.
type piece struct {
	op   *Operation
	n    int
	lane lane
	cost int // This is its share of Initiator.libraryCost.

	mayNotLand bool // It is a write that can be done before its bytes have landed.
}

// issue starts as many pieces as may go now.
func (in *Initiator) issue() {
	for in.unissued != nil && in.conn.items.CanSend() {
		op := in.unissued
		if op.issued == op.request.Size {
			in.unissued = op.next()
			continue
		}
		p, onDevice := in.issueOnDevice(op)
		if !onDevice {
			p = in.issueToLibrary(op)
		}
		if p.n == 0 {
			return
		}
		op.issued += p.n
		in.pieces.Push(p)
		op.notify()
	}
}

func (in *Initiator) laneFree(next lane) bool {
	if in.pieces.Len() == 0 {
		return true
	}
	// A READ never overtakes a WRITE, though a WRITE may overtake a READ.
	last := in.pieces.Back().lane
	return last == next || last == byWrite && next == byRead
}

// issueToLibrary returns an empty piece if op must wait.
func (in *Initiator) issueToLibrary(op *Operation) piece {
	r := &op.request
	n := min(r.Size-op.issued, wire.MaxPiece)
	operand, result := sizes(r.Verb, n)
	p := piece{op: op, n: n, cost: fixedCost + operand + result}
	if !in.laneFree(byLibrary) || in.libraryCost+p.cost > maxLibraryCost {
		return piece{}
	}
	in.libraryCost += p.cost
	var payload []byte
	if operand > 0 {
		payload = r.Operand[op.issued:][:operand]
	}
	in.conn.items.Send(wire.Item{
		Tag: wire.Do, Mode: uint8(r.Verb), Aux: uint16(r.Reducer),
		Args: [wire.MaxArgs]uint64{r.Window, uint64(r.Offset + op.issued), uint64(n)},
	}, payload)
	return p
}

func (in *Initiator) doneArrived(it *wire.Item, result []byte) error {
	if in.pieces.Len() == 0 || in.pieces.Front().lane != byLibrary {
		return fmt.Errorf("a result of %d bytes for no operation", len(result))
	}
	p := in.pieces.Pop()
	_, want := sizes(p.op.request.Verb, p.n)
	if it.Mode != 0 {
		p.op.err, result = ErrRevoked, nil
	} else if len(result) != want {
		return fmt.Errorf("a result of %d bytes for an operation that has %d", len(result), want)
	}
	in.libraryCost -= p.cost
	in.pieceDone(p, result)
	return nil
}

// issueOnDevice reports false if op is for the library, and returns an empty piece
// if it must wait.
func (in *Initiator) issueOnDevice(op *Operation) (p piece, onDevice bool) {
	device, r, w := in.conn.device, &op.request, op.window
	if device == nil || r.Verb != wire.Put && r.Verb != wire.Get || !w.keyed || w.epoch != in.conn.epoch {
		return piece{}, false
	}
	p, onDevice = piece{op: op, lane: byWrite}, true
	if r.Verb == wire.Get {
		p.lane = byRead
	}
	switch place := w.place.Plus(r.Offset + op.issued); {
	case !in.laneFree(p.lane):
	case p.lane == byRead:
		p.n, onDevice = device.Get(place, r.Result[op.issued:r.Size], r.Part)
	default:
		p.n, onDevice = device.Put(place, r.Operand[op.issued:r.Size], r.Part)
		p.mayNotLand = device.NeedsFence()
	}
	return p, onDevice
}

// TransferDone takes in the end of the device's oldest piece. If the bytes of a Get
// are not in its result yet, they are in fetched.
func (in *Initiator) TransferDone(fetched []byte) { in.pieceDone(in.pieces.Pop(), fetched) }

func (in *Initiator) pieceDone(p piece, result []byte) {
	in.unconfirmed = p.mayNotLand // Any reply shows that the writes before it have landed.
	if op := p.op; op.request.Result != nil {
		copy(op.request.Result[op.done:], result)
	}
	p.op.done += p.n
	in.finishDone()
}

// AwaitsDevice reports whether the oldest piece under way is the device's.
func (in *Initiator) AwaitsDevice() bool {
	return in.pieces.Len() > 0 && in.pieces.Front().lane != byLibrary
}

// deviceLost is called when a link has ended. Reads are made again. Writes are
// not, since they may have landed, and been overwritten since.
func (in *Initiator) deviceLost(cause error) {
	lost := Unknown(fmt.Errorf("a write was in flight when the RDMA link ended: %w", cause))
	if in.unconfirmed {
		in.unconfirmed = false
		in.lose(lost)
	}
	var again *Operation
	for in.AwaitsDevice() {
		p := in.pieces.Pop()
		switch op := p.op; {
		case p.lane == byWrite:
			op.issued, op.done, op.err = op.request.Size, op.request.Size, lost
		case op.request.Result == nil: // Its caller has abandoned it.
			op.done = op.request.Size
		default:
			op.issued, again = op.done, cmp.Or(again, op)
		}
	}
	in.unissued = cmp.Or(again, in.unissued)
	in.conn.due.Mark(due.Transmit | due.WakeFlushers)
	in.finishDone()
}

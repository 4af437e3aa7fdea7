package rma

import (
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/wire"
)

const (
	// maxLibraryCost bounds the operands and results that the peer's library holds
	// for one connection. Each piece costs fixedCost besides.
	maxLibraryCost = 1 << 20
	fixedCost      = 64
)

// A lane is a way for a piece to go. Pieces in one lane take effect in order, and
// a piece in another waits for those that it could overtake.
type lane uint8

const (
	byLibrary lane = iota // It is an item in the stream.
	byWrite
	byRead
)

// A piece is part of an operation that is under way: one item, or one transfer.
type piece struct {
	op       *Operation
	from, to position
	lane     lane

	// These are for the library.
	cost, result int32 // This is its share of Initiator.libraryCost, and the size of its result.

	leased     bool // The device uses the operation's buffer.
	mayNotLand bool // It is a write that can be done before its bytes have landed.
	unordered  bool // It may take another rail, so its end says nothing of earlier writes.
}

// ordered reports whether p is a READ that a later WRITE must wait for. The call of a
// batch is blocked until its READs are over, so such a WRITE cannot be later for certain.
func (p *piece) ordered() bool { return p.lane == byRead && !p.op.request.batch }

// issue starts as many pieces as may go now. An operation that must wait keeps its
// turn, so that a busy lane cannot starve another.
func (in *Initiator) issue() {
	for op := in.schedule.next(); op != nil && in.conn.items.CanSend(); op = in.schedule.next() {
		p := piece{op: op, from: op.next, to: op.next}
		sent, onDevice := in.issueOnDevice(&p)
		if !onDevice {
			sent = in.issueToLibrary(&p)
		}
		if !sent {
			return
		}
		in.pieces.Push(p)
		op.pieces++
		op.next, op.sent, op.fenceDue = p.to, true, p.mayNotLand && op.request.batch
		if op.hasBytes() || op.fenceDue {
			in.schedule.endTurn(op)
		} else {
			in.unschedule(op, issued)
			op.notify()
		}
	}
}

func (in *Initiator) laneFree(next lane) bool {
	switch {
	case in.pieces.Len() == 0:
		return true
	case next == byLibrary || in.pieces.Back().lane == byLibrary:
		return next == in.pieces.Back().lane
	}
	// A READ never overtakes a WRITE, though a WRITE may overtake a READ.
	return next == byRead || in.orderedReads == 0
}

// issueToLibrary reports false if p must wait. Once its operation has no more bytes, p is a fence.
func (in *Initiator) issueToLibrary(p *piece) bool {
	if !in.laneFree(byLibrary) {
		return false
	}
	op, r := p.op, &p.op.request
	verb, run := wire.Fence, Segment{}
	if op.hasBytes() {
		most := wire.MaxPiece
		if at := r.segments.rest(p.from).Remote; r.Verb == wire.Put || r.Verb == wire.Get {
			most = min(most, op.window.keys.spanAt(at).to-at) // The next span may have a key.
		}
		verb, run = r.Verb, r.segments.merged(p.from, most)
	}
	operand, result := sizes(verb, run.Size)
	cost := fixedCost + operand + result
	if in.libraryCost+cost > maxLibraryCost {
		return false
	}
	in.libraryCost += cost
	p.lane, p.cost, p.result, p.to = byLibrary, int32(cost), int32(result), r.segments.advance(p.from, run.Size)
	var payload []byte
	if operand > 0 {
		payload = r.Operand[run.Local:][:operand]
		in.conn.Copied += int64(run.Size)
	}
	in.conn.items.Send(wire.Item{
		Tag: wire.Do, Mode: uint8(verb), Aux: uint16(r.Reducer),
		Args: [wire.MaxArgs]uint64{r.Window, uint64(run.Remote), uint64(run.Size)},
	}, payload)
	return true
}

func (in *Initiator) doneArrived(it *wire.Item, result []byte) error {
	if in.pieces.Len() == 0 || in.pieces.Front().lane != byLibrary {
		return fmt.Errorf("a result of %d bytes for no operation", len(result))
	}
	if p := in.pieces.Front(); it.Mode != 0 {
		p.op.err, result = ErrRevoked, nil
		in.halt(p.op)
	} else if len(result) != int(p.result) {
		return fmt.Errorf("a result of %d bytes for an operation that has %d", len(result), p.result)
	}
	in.pieceDone(result)
	return nil
}

// issueOnDevice reports whether p is for the device, and if so whether it could go now.
func (in *Initiator) issueOnDevice(p *piece) (sent, onDevice bool) {
	device, op, r := in.conn.device, p.op, &p.op.request
	if device == nil || r.Verb != wire.Put && r.Verb != wire.Get || !op.hasBytes() ||
		in.windows.keyring.epoch != in.conn.epoch || !op.window.keys.opens(r.segments[p.from.segment].Remote+p.from.offset) {
		return false, false
	}
	read := r.Verb == wire.Get
	if !op.leaseAsked && r.Part.Valid() {
		op.lease, op.leaseAsked = device.Lease(r.Part, r.Size, read)
		if !op.leaseAsked {
			return false, true
		}
	}
	runs, room, ok := device.Room(op.lease != nil)
	p.lane = byWrite
	if read {
		p.lane = byRead
	}
	if !ok || runs == 0 || !in.laneFree(p.lane) {
		return false, ok
	}

	c := &in.chain
	var size int
	c.Runs, size, p.to = r.segments.gather(slices.Grow(c.Runs[:0], runs)[:runs], room, p.from, &op.window.keys)
	p.unordered = in.mayReorder(op)
	c.Read, c.Local, c.Lease, c.Unordered = read, r.local(), op.lease, p.unordered
	n := device.Start(c)
	c.Local, c.Lease = nil, nil
	if n == 0 {
		return false, true
	}
	if n < size {
		p.to = r.segments.advance(p.from, n)
	}

	p.leased, p.mayNotLand = op.lease != nil, !read && device.NeedsFence()
	if p.leased {
		op.leasedPieces++
	} else if !read {
		in.conn.Copied += int64(n)
	}
	if p.ordered() {
		in.orderedReads++
	}
	return true, true
}

// TransferDone takes in the end of the device's oldest piece. If the bytes of a Get
// are not in its result yet, they are in fetched.
func (in *Initiator) TransferDone(fetched []byte) { in.pieceDone(fetched) }

// pieceDone takes in the end of the oldest piece.
func (in *Initiator) pieceDone(result []byte) {
	p := in.pieces.Front()
	op, r := p.op, &p.op.request
	in.passLeftovers(!p.mayNotLand && !p.unordered)
	switch {
	case !p.mayNotLand: // Any reply shows that the writes before it on its rail have landed.
		in.unconfirmed, op.unfenced, op.unsure = in.unconfirmed && p.unordered, false, p.to
	case r.batch:
		op.unfenced = true
	default:
		in.unconfirmed = true
	}
	if r.Result != nil && len(result) > 0 {
		r.segments.scatter(r.Result, p.from, result)
		if r.Verb == wire.Get {
			in.conn.Copied += int64(len(result))
		}
	}
	in.dropPiece()
	in.finishIfDone(op)
}

// dropPiece takes the oldest piece off all the counts.
func (in *Initiator) dropPiece() {
	p := in.pieces.Front()
	in.libraryCost -= int(p.cost)
	p.op.pieces--
	if p.leased {
		p.op.endLeasedPiece()
	}
	if p.ordered() {
		in.orderedReads--
	}
	in.pieces.Drop()
}

// AwaitsDevice reports whether the oldest piece under way is the device's.
func (in *Initiator) AwaitsDevice() bool {
	return in.pieces.Len() > 0 && in.pieces.Front().lane != byLibrary
}

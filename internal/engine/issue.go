package engine

import (
	"cmp"
	"fmt"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// maxOwedOperations bounds the operands and results that the peer's library holds
// for one connection. Each piece costs messageCost besides.
const maxOwedOperations = 1 << 20

// A lane is a way for a piece to go. Pieces in one lane take effect in order, and
// an operation in another waits for them, so all do.
type lane uint8

const (
	byLibrary lane = iota // an item in the stream
	byWrite
	byRead
)

// A piece is part of an operation that is under way.
type piece struct {
	op   *pending
	n    int
	lane lane
	cost int // by library

	request uint64
	pin     *rdma.Pin // of the operation's own buffer,
	landed  []byte    // or else its room in the landing
}

// issue starts as many pieces as may go now.
func (e *Engine) issue() {
	in := &e.m.initiator
	for in.unissued != nil && !e.shut && !e.over {
		op := in.unissued
		if op.issued == op.Size {
			in.unissued = op.next
			continue
		}
		p, byDevice := e.issueOnDevice(op)
		if !byDevice {
			p = e.issueToLibrary(op)
		}
		if p.n == 0 {
			return
		}
		op.issued += p.n
		in.pieces.Push(p)
	}
}

func (in *initiator) laneFree(next lane) bool {
	if in.pieces.Len() == 0 {
		return true
	}
	// A READ never overtakes a WRITE, though a WRITE may overtake a READ.
	last := in.pieces.Back().lane
	return last == next || last == byWrite && next == byRead
}

func (e *Engine) issueToLibrary(op *pending) piece {
	in := &e.m.initiator
	n := min(op.Size-op.issued, wire.MaxPiece)
	operand, result := shape(op.Verb, n)
	p := piece{op: op, n: n, cost: messageCost + operand + result}
	if !in.laneFree(byLibrary) || in.owed+p.cost > maxOwedOperations {
		return piece{}
	}
	in.owed += p.cost
	var payload []byte
	if operand > 0 {
		payload = op.Operand[op.issued:][:operand]
	}
	e.tell(wire.Item{
		Tag: wire.Do, Mode: uint8(op.Verb), Aux: uint16(op.Reducer),
		Args: [wire.MaxArgs]uint64{op.Window, uint64(op.Offset + op.issued), uint64(n)},
	}, payload)
	return p
}

func (e *Engine) doneArrived(it *wire.Item, result []byte) error {
	in := &e.m.initiator
	if in.pieces.Len() == 0 || in.pieces.Front().lane != byLibrary {
		return fmt.Errorf("a result of %d bytes for no operation", len(result))
	}
	p := in.pieces.Pop()
	if _, want := shape(p.op.Verb, p.n); it.Mode != 0 {
		p.op.err, result = ErrRevoked, nil
	} else if len(result) != want {
		return fmt.Errorf("a result of %d bytes for an operation that has %d", len(result), want)
	}
	in.owed -= p.cost
	in.unconfirmed = false
	e.pieceDone(p, result)
	return nil
}

func (e *Engine) pieceDone(p piece, result []byte) {
	if op := p.op; op.Result != nil {
		copy(op.Result[op.done:], result)
	}
	p.op.done += p.n
	e.reap()
}

// issueOnDevice reports false if op is for the library, and returns an empty piece
// if it must wait.
func (e *Engine) issueOnDevice(op *pending) (p piece, byDevice bool) {
	l, w := e.liveLink(), op.window
	if l == nil || op.Verb != wire.Put && op.Verb != wire.Get || !w.keyed || w.epoch != e.epoch {
		return piece{}, false
	}
	p = piece{op: op, lane: byWrite}
	send, local := rdma.Send{Op: rdma.OpWrite, RemoteAddr: w.addr + uint64(op.Offset+op.issued), RKey: w.key}, op.Operand
	if op.Verb == wire.Get {
		p.lane, send.Op, local = byRead, rdma.OpRead, op.Result
	}
	// Half the send queue is left for frames.
	if in := &e.m.initiator; !in.laneFree(p.lane) || !l.sends.ready() || in.pieces.Len() >= l.sends.depth/2 {
		return piece{}, true
	}

	// Short pieces are copied sooner than pinned.
	p.n = min(op.Size-op.issued, maxPlaced)
	if op.Part.Valid() && p.n > rdma.FloorSize && (p.lane == byWrite || !l.sends.iwarp) {
		p.pin = pin(l.qp, op.Part)
	}
	switch {
	case p.pin != nil:
		send.Addr, send.LKey = p.pin.Locate(local[op.issued:])
	case !l.landing.open(l.qp):
		return piece{}, false
	default:
		if p.landed, send.Addr, send.LKey = l.landing.take(p.n); len(p.landed) == 0 {
			return piece{}, true
		}
		if p.n = len(p.landed); p.lane == byWrite {
			copy(p.landed, local[op.issued:])
		}
	}

	p.request = l.sends.track(request{})
	send.ID, send.Len = p.request, uint32(p.n)
	l.sends.add(send)
	l.sends.holdsPool = true
	e.stats.OneSided.add(p.n)
	if l.sends.batchFull() {
		if err := l.post(); err != nil {
			e.stopLink(err)
		}
	}
	return p, true
}

// deviceDone takes in a request's completion, and returns the number up to which
// all are complete. On soft-iWARP a SEND can complete before an earlier READ, so
// there only its own completion ends a READ.
func (e *Engine) deviceDone(l *Link, id uint64) (through uint64) {
	in := &e.m.initiator
	l.sends.newest = max(l.sends.newest, id)
	for e.awaitsDevice() && in.pieces.Front().request <= l.sends.newest {
		if p := in.pieces.Front(); l.sends.iwarp && p.lane == byRead && p.request != id {
			return p.request - 1
		}
		p := in.pieces.Pop()
		if p.pin != nil {
			p.pin.Release()
		}
		l.landing.give(len(p.landed))
		l.completed++
		in.unconfirmed = p.lane == byWrite && l.sends.iwarp
		if p.lane == byWrite {
			p.landed = nil
		}
		e.pieceDone(p, p.landed)
	}
	return l.sends.newest
}

// deviceLost is called when a link has ended. Reads are made again. Writes are
// not, since they may have landed, and been overwritten since.
func (e *Engine) deviceLost() {
	in := &e.m.initiator
	lost := unknown(fmt.Errorf("a write was in flight when the RDMA link ended: %w", e.linkError))
	if take(&in.unconfirmed) {
		in.lose(lost)
	}
	var again *pending
	for e.awaitsDevice() {
		p := in.pieces.Pop()
		if p.pin != nil {
			p.pin.Release()
		}
		if op := p.op; p.lane == byWrite {
			op.issued, op.done, op.err = op.Size, op.Size, lost
		} else {
			op.issued, again = op.done, cmp.Or(again, op)
		}
	}
	in.unissued = cmp.Or(again, in.unissued)
	e.reap()
}

func (e *Engine) awaitsDevice() bool {
	return e.m != nil && e.m.pieces.Len() > 0 && e.m.pieces.Front().lane != byLibrary
}

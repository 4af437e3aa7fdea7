package engine

import (
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

const (
	maxRequests = 64 // in the send queue, if it is that deep
	maxBatch    = 8  // requests in one call to the device
	maxInline   = 128

	// maxControl is the longest frame that carries no payload.
	maxControl = wire.HeaderSize + 16
)

// A request is what a place in the send queue keeps from being reused.
type request struct {
	bounce *rdma.Buffer  // a large eager frame
	source *chunk        // of a WRITE
	grant  *buffer.Key // of a bind
	floor  bool          // the oldest of the floor's frames
}

// A sendQueue counts places in the device's send queue, which come back only
// with a polled completion, and gathers requests into a batch. Requests are
// numbered from 1; receives have the number 0.
type sendQueue struct {
	depth, inline int
	iwarp         bool
	floor         *rdma.Buffer

	requests        [maxRequests]request
	posted, retired uint64
	tracked         uint64 // the last that may hold something
	newest          uint64 // to have completed, on a connection with one-sided requests

	floorTaken, floorBack uint8 // frames, ever
	bounced               int
	refused               bool // a bounce buffer, since one last came back

	// Since the last signalled request.
	unsignalled, floorUnsignalled int
	holdsPool                     bool

	batch   []rdma.Send
	scratch []byte // the batch's inline frames

	lone       [1]rdma.Send // an inline frame that is posted by itself
	loneFrame  [maxInline]byte
	loneSignal int // one in so many is signalled
}

func (q *sendQueue) init(floor *rdma.Buffer, qp *rdma.QueuePair) {
	caps := qp.Caps()
	q.iwarp = qp.Port().IWARP
	q.depth, q.inline, q.floor = min(caps.SendDepth, maxRequests), min(caps.Inline, maxInline), floor
	// Frames that come singly need little of the queue, and each completion is a wake-up.
	q.lone[0].Op, q.loneSignal = rdma.OpSend, max(q.depth/2, q.depth-4)
}

// ready reports whether there is room for any frame but a large eager one, and
// for a request before it.
func (q *sendQueue) ready() bool {
	return q.hasRoom() && (q.inline >= maxControl || q.floorFree())
}

func (q *sendQueue) hasRoom() bool { return int(q.posted-q.retired)+2 <= q.depth }

// mayBind reports whether there is room for a bind, which is not signalled, that no
// frame follows at once.
func (q *sendQueue) mayBind() bool { return q.ready() && q.unsignalled < q.depth/2 }

func (q *sendQueue) floorFree() bool { return q.floorTaken-q.floorBack < floorSlots }

func (q *sendQueue) batchFull() bool { return len(q.batch)+2 > maxBatch }

// track gives r a place, and returns its number.
func (q *sendQueue) track(r request) uint64 {
	q.requests[q.posted%maxRequests] = r
	q.posted++
	q.tracked = q.posted
	q.unsignalled++
	return q.posted
}

// frame queues a SEND of n bytes, and returns them for the caller to fill. When
// memory is short they are fewer, or none if it is better to wait.
func (q *sendQueue) frame(qp *rdma.QueuePair, n int) (mem []byte) {
	send := rdma.Send{Op: rdma.OpSend}
	var r request
	if n > frameSize && !q.refused {
		r.bounce, _ = qp.Borrow(rdma.Slot)
		q.refused = r.bounce == nil
	}
	switch {
	case n <= q.inline:
		at := len(q.scratch)
		q.scratch = slices.Grow(q.scratch, n)[:at+n]
		mem, send.Addr, send.Flags = q.scratch[at:], uint64(at), rdma.Inline
	case r.bounce != nil:
		mem, send.Addr, send.LKey = r.bounce.Bytes()[:n], r.bounce.Addr(), r.bounce.LKey()
		q.bounced++
		q.holdsPool = true
	case !q.floorFree() || n > frameSize && q.bounced > 0:
		return nil
	default:
		at := (floorSlots + int(q.floorTaken%floorSlots)) * frameSize
		mem, send.Addr, send.LKey = q.floor.Bytes()[at:][:min(n, frameSize)], q.floor.Addr()+uint64(at), q.floor.LKey()
		r.floor = true
		q.floorTaken++
		q.floorUnsignalled++
	}
	send.ID, send.Len = q.track(r), uint32(len(mem))
	q.add(send)

	// A completion for each half keeps the other half in use meanwhile.
	if q.unsignalled >= q.depth/2 || q.floorUnsignalled >= floorSlots/2 {
		q.signal()
	}
	return mem
}

// trackLone gives the lone frame a place, while no batch is being gathered.
func (q *sendQueue) trackLone(n int) {
	q.posted++ // Its place holds nothing.
	send := &q.lone[0]
	send.ID, send.Len, send.Flags = q.posted, uint32(n), rdma.Inline
	if q.unsignalled++; q.unsignalled >= q.loneSignal {
		send.Flags |= rdma.Signalled
		q.unsignalled, q.floorUnsignalled = 0, 0
	}
}

// write queues a WRITE from an address in c. A frame must follow.
func (q *sendQueue) write(c *chunk, addr uint64, lkey uint32, to rendezvous.Target) {
	c.refs++
	q.holdsPool = true
	q.add(rdma.Send{
		ID: q.track(request{source: c}), Op: rdma.OpWrite,
		Addr: addr, LKey: lkey, Len: to.Size,
		RemoteAddr: to.Addr, RKey: to.Key,
	})
}

func (q *sendQueue) add(send rdma.Send) {
	// Soft-iWARP lends TCP the pages of a long request that is not signalled, and
	// no later completion says when TCP is done with them. A signalled one it copies.
	// See deviceDone for READs.
	if q.iwarp && (send.Len > frameSize || send.Op == rdma.OpRead) {
		send.Flags |= rdma.Signalled
	}
	q.batch = append(q.batch, send)
}

func (q *sendQueue) signal() {
	q.batch[len(q.batch)-1].Flags |= rdma.Signalled
	q.unsignalled, q.floorUnsignalled, q.holdsPool = 0, 0, false
}

func (q *sendQueue) takeBatch() (sends []rdma.Send, inline []byte) {
	if q.holdsPool && len(q.batch) > 0 {
		q.signal() // Or the pool would wait for traffic that may never come.
	}
	sends, inline = q.batch, q.scratch
	q.batch, q.scratch = q.batch[:0], q.scratch[:0]
	return sends, inline
}

// retire frees what the requests up to the given number held.
func (q *sendQueue) retire(through uint64) {
	next := q.retired
	for q.retired = max(next, through); next < min(through, q.tracked); next++ {
		switch r := &q.requests[next%maxRequests]; {
		case r.floor:
			r.floor = false
			q.floorBack++
		case r.bounce != nil:
			r.bounce.Release()
			r.bounce = nil
			q.bounced--
			q.refused = false
		case r.source != nil:
			r.source.release()
			r.source = nil
		case r.grant != nil:
			r.grant.Done()
			r.grant = nil
		}
	}
}

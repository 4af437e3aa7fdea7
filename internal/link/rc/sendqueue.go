package rc

import (
	"slices"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

const (
	maxRequests = 64 // The send queue is used this deep, if the device allows.
	maxBatch    = 8  // Frames go to the device once this many requests have gathered.

	// frameEntries are kept from transfers, so that frames seldom wait for a batch to end.
	frameEntries = 4

	// maxInline is the peer's smallest slot, which any frame may find.
	maxInline = frameSize

	// maxControl is the longest frame that carries no payload.
	maxControl = wire.HeaderSize + 16
)

// A request is what an entry of the send queue keeps from being reused.
type request struct {
	source *stream.Chunk // A WRITE reads this buffer of the application's,
	pin    *rdma.Pin     // under this registration.
	key    *buffer.Key   // A bind opens this.
}

// A sendQueue counts entries of the device's send queue, which come back only with
// a polled completion, and gathers requests into a batch. Requests are numbered
// from 1; receives have the number 0.
//
// Most requests ask for no completion, so nothing may wait for one that was not asked for.
// Three rules see to that. Frames leave fewer than singleSignalEvery requests unsignalled, so
// there is then room for a bind and a frame. At most one of the floor's frames lies after the
// last signalled request. And any other wait sets needsCompletion, which the next post honours.
type sendQueue struct {
	frames        frames
	depth, inline int
	iwarp         bool

	// Transfers may have so many requests. A completion for each half keeps the other on the wire.
	transferDepth, halfDepth int

	requests        [maxRequests]request
	posted, retired uint64
	tracked         uint64 // No later request holds anything.

	// These describe the requests since the last one that was signalled.
	unsignalled     int
	needsCompletion bool // Something waits for one of them to complete.

	batch   []rdma.Send
	scratch []byte // This holds the batch's inline frames.

	// A frame that is posted by itself needs no batch.
	single            [1]rdma.Send
	singleInline      [maxInline]byte
	singleSignalEvery int
}

func (q *sendQueue) init(qp *rdma.QueuePair, floor *rdma.Buffer) {
	caps := qp.Caps()
	q.frames.qp, q.frames.floor, q.iwarp = qp, floor, qp.Port().IWARP
	q.depth, q.inline = min(caps.SendDepth, maxRequests), min(caps.Inline, maxInline)
	q.transferDepth = max(q.depth-frameEntries, q.depth/2)
	q.halfDepth = (q.transferDepth + 1) / 2
	// Frames that come singly need little of the queue, and each completion is a wake-up.
	q.single[0].Op, q.singleSignalEvery = rdma.OpSend, max(q.depth/2, q.depth-4)
}

// ready reports whether there is room for any frame but a large one, and for a
// request before it.
func (q *sendQueue) ready() bool {
	return q.hasRoom() && (q.inline >= maxControl || q.frames.smallFree())
}

func (q *sendQueue) hasRoom() bool { return int(q.posted-q.retired)+2 <= q.depth }

// mayBind reports whether there is room for a bind that no frame follows at once.
// A bind is not signalled, so too many in a row could fill the queue for good.
func (q *sendQueue) mayBind() bool { return q.ready() && q.unsignalled < q.singleSignalEvery }

// signalled returns the number of the last request that asked for a completion. It
// leaves out those that did so only for [sendQueue.needsOwnCompletion].
func (q *sendQueue) signalled() uint64 { return q.posted - uint64(q.unsignalled) }

func (q *sendQueue) batchFull() bool { return len(q.batch)+2 > maxBatch }

// track gives r an entry, and returns its number.
func (q *sendQueue) track(r request) uint64 {
	q.requests[q.posted%maxRequests] = r
	q.posted++
	q.tracked = q.posted
	q.unsignalled++
	return q.posted
}

// frame queues a SEND of n bytes, and returns them for the caller to fill. When
// memory is short they are fewer, or none if it is better to wait.
func (q *sendQueue) frame(n int) (mem []byte) {
	f, send := &q.frames, rdma.Send{Op: rdma.OpSend, ID: q.posted + 1}
	if n > frameSize {
		if mem = f.takeLarge(&send); mem == nil && f.largeComing(q.signalled()) {
			return nil
		}
		// Without a large frame, those that are held are worth a wake-up.
		q.needsCompletion = q.needsCompletion || mem == nil && f.large.Len() > 0
	}
	switch {
	case mem != nil:
	case n <= q.inline:
		at := len(q.scratch)
		q.scratch = slices.Grow(q.scratch, n)[:at+n]
		mem, send.Addr, send.Flags = q.scratch[at:], uint64(at), rdma.Inline
	case f.smallFree():
		mem = f.takeSmall(&send)
	default:
		return nil
	}
	mem = mem[:min(n, len(mem))]
	send.Len = uint32(len(mem))
	q.posted++ // Its entry holds nothing.
	q.unsignalled++
	q.batch = append(q.batch, send)

	if q.unsignalled >= q.signalEvery() || q.frameNeedsCompletion(&send) {
		q.signal()
	}
	return mem
}

// signalEvery returns how many frames may share a completion.
func (q *sendQueue) signalEvery() int {
	switch f := &q.frames; {
	case f.large.Len() > q.depth/2:
		return q.depth / 4 // The queue's depth may be what bounds the bandwidth.
	case f.window.Acked() < f.window.Sent():
		return q.depth / 2 // A completion for each half keeps the other in use meanwhile.
	}
	return q.singleSignalEvery
}

// singleFrame returns the memory for a frame of n bytes that is posted by itself, or nil.
// The caller fills it, and calls trackSingle.
func (q *sendQueue) singleFrame(n int) []byte {
	send := &q.single[0]
	send.ID, send.Len, send.Addr, send.Flags = q.posted+1, uint32(n), 0, rdma.Inline
	if n <= q.inline {
		return q.singleInline[:n]
	}
	return q.singlePinned(send)
}

func (q *sendQueue) singlePinned(send *rdma.Send) (mem []byte) {
	f := &q.frames
	switch n := send.Len; {
	case n <= frameSize && f.smallFree():
		mem = f.takeSmall(send)
	case n > frameSize && n <= rdma.SlotSize:
		mem = f.takeLarge(send)
	}
	if mem == nil {
		return nil
	}
	send.Flags, q.needsCompletion = 0, q.frameNeedsCompletion(send)
	return mem[:send.Len]
}

func (q *sendQueue) frameNeedsCompletion(send *rdma.Send) bool {
	return q.frames.smallRunShort(q.signalled()) || q.needsOwnCompletion(send)
}

// trackSingle gives the single frame an entry, while no batch is being gathered.
func (q *sendQueue) trackSingle() {
	q.posted++ // Its entry holds nothing.
	q.unsignalled++
	if q.unsignalled >= q.singleSignalEvery || q.needsCompletion {
		q.single[0].Flags |= rdma.Signalled
		q.unsignalled, q.needsCompletion = 0, false
	}
}

// writeDirect queues a WRITE from the application's buffer, which the application may be waiting for.
func (q *sendQueue) writeDirect(send rdma.Send, r request) {
	send.ID = q.track(r)
	q.needsCompletion = true
	q.flag(&send)
	q.batch = append(q.batch, send)
}

// writeChunk queues a WRITE of bytes that count as sent already. If the process is pressed
// for memory, the chunk goes back to the pool as soon as it can.
func (q *sendQueue) writeChunk(c *chunk, from int, to rendezvous.Target, pressed bool) {
	f := &q.frames
	q.posted++ // Its entry holds nothing.
	q.unsignalled++
	f.chunks.hold(c, q.posted, f.window.Sent())
	f.idleTicks = 0
	q.needsCompletion = q.needsCompletion || pressed || f.chunks.borrowed > quietChunks
	send := rdma.Send{
		Op: rdma.OpWrite, ID: q.posted, Len: to.Size,
		Addr: c.loan.Addr() + uint64(from), LKey: c.loan.LKey(), RemoteAddr: to.Addr, RKey: to.Key,
	}
	q.flag(&send)
	q.batch = append(q.batch, send)
}

// free returns how many requests would leave room for a frame.
func (q *sendQueue) free() int { return q.depth - 1 - int(q.posted-q.retired) }

// chain returns room in the batch for n requests that hold nothing. The caller fills
// and numbers them, and passes those to addChain.
func (q *sendQueue) chain(n int) []rdma.Send {
	q.batch = slices.Grow(q.batch, n)
	return q.batch[len(q.batch):][:n]
}

// addChain queues the requests, and returns the number of the last.
func (q *sendQueue) addChain(sends []rdma.Send) uint64 {
	if q.iwarp {
		for i := range sends {
			q.flag(&sends[i])
		}
	}
	if len(sends) > q.halfDepth {
		sends[q.halfDepth-1].Flags |= rdma.Signalled
	}
	q.posted += uint64(len(sends))
	q.batch = q.batch[:len(q.batch)+len(sends)]
	q.unsignalled += len(sends)
	q.needsCompletion = true
	return q.posted
}

func (q *sendQueue) flag(send *rdma.Send) {
	if q.needsOwnCompletion(send) {
		send.Flags |= rdma.Signalled
	}
}

// needsOwnCompletion is true of some requests on iWARP. Soft-iWARP lends TCP the pages of a
// long one that is not signalled, and no later completion says when TCP is done with them.
// A signalled one it copies. For READs, see [Link.finishTransfers].
func (q *sendQueue) needsOwnCompletion(send *rdma.Send) bool {
	return q.iwarp && (send.Len > frameSize || send.Op == rdma.OpRead)
}

func (q *sendQueue) signal() {
	q.batch[len(q.batch)-1].Flags |= rdma.Signalled
	q.unsignalled, q.needsCompletion = 0, false
}

func (q *sendQueue) takeBatch() (sends []rdma.Send, inline []byte) {
	if q.needsCompletion && len(q.batch) > 0 {
		q.signal() // Otherwise it would wait for traffic that may never come.
	}
	sends, inline = q.batch, q.scratch
	q.batch, q.scratch = q.batch[:0], q.scratch[:0]
	return sends, inline
}

// retire frees what the requests up to the given number held. It reports whether
// that included a chunk of the stream.
func (q *sendQueue) retire(through uint64) (chunkFreed bool) {
	next := q.retired
	q.retired = max(next, through)
	q.frames.retire(through)
	chunkFreed = q.frames.chunks.retire(through, q.frames.idleFor())
	for ; next < min(through, q.tracked); next++ {
		switch r := &q.requests[next%maxRequests]; {
		case r.source != nil:
			r.pin.Release()
			r.source.Release()
			r.source, r.pin, chunkFreed = nil, nil, true
		case r.key != nil:
			r.key.Done()
			r.key = nil
		}
	}
	return chunkFreed
}

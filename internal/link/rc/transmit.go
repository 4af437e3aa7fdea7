package rc

import (
	"errors"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

const (
	// maxWrite is below the longest message of any device, and short enough for
	// acknowledgements to show progress.
	maxWrite = 1 << 20

	// maxWritten bounds the WRITEs that share a Written frame. It takes a chunk and a short end,
	// but not two chunks: the peer copies one out while the next is on the wire, and it would
	// take half its first byte window in one frame for a sign that its reader keeps up.
	maxWritten = rdma.ChunkSize * 7 / 4
)

// A draft is a frame in the send queue whose header is yet to be written.
type draft struct {
	frame       []byte // It is nil if there is none.
	op          wire.Op
	moreWaiting bool // More was waiting than this frame could take.
}

// Transmit implements [link.Link].
func (l *Link) Transmit() {
	if l.receives.replenishDue {
		l.receives.replenish()
	}
	w := l.conn.Stream.Window()
	if l.controlPending || w.Sent() != w.Written() || len(l.sends.batch) > 0 || l.credits.Owes() || w.ReportDue() {
		l.sendFrames()
	}
}

// sendFrames sends every frame that credits and the send queue allow.
func (l *Link) sendFrames() {
	for more := true; more && l.state == running; {
		more = l.sends.ready() && l.queueFrame()
		if l.state == running && (l.sends.batchFull() || !more && len(l.sends.batch) > 0) {
			l.post()
		}
	}
	stalled := l.conn.Stream.Out.Unsent() > 0 && l.credits.Room() == 0
	if stalled && !l.stalled {
		l.conn.Counters.CreditStalls++
	}
	l.stalled = stalled
}

// SendAtOnce implements [link.Polled]. A request or a reply usually finds its connection
// idle, and this takes a third of the instructions.
func (l *Link) SendAtOnce(p []byte) bool {
	q, out, n := &l.sends, &l.conn.Stream.Out, len(p)
	if n == 0 || n > l.conn.EagerLimit || wire.HeaderSize+n > l.credits.Room() || !out.CanSendAtOnce(n) ||
		l.state != running || l.controlPending || !q.hasRoom() || q.needsCompletion {
		return false
	}
	frame := q.singleFrame(wire.HeaderSize + n)
	if frame == nil {
		return false
	}
	offset := out.Sent()
	copy(frame[wire.HeaderSize:], p)
	out.AppendSent(p)
	l.conn.Counters.Eager.Add(n)

	l.seal(frame, wire.OpData, 0, offset)
	q.trackSingle()
	if err := l.qp.Post(l.receives.takeBatch(), q.single[:], q.singleInline[:]); err != nil {
		l.fail(err)
	}
	l.conn.Due.Mark(due.Tick)
	return true
}

// queueFrame queues the next frame, and reports whether there was one.
func (l *Link) queueFrame() bool {
	s := l.conn.Stream
	offset := s.Out.Sent()
	var d draft
	if l.credits.Room() > 0 {
		if l.controlPending {
			d = l.draftControl()
		}
		if d.frame == nil && !l.controlPending && s.Sendable() > 0 {
			d = l.draftPayload()
		}
	}
	switch eager.Next(&l.credits, s.Window(), d.frame != nil) {
	case eager.Nothing:
		return false
	case eager.Update:
		d = l.sends.draft(wire.OpUpdate, nil)
	case eager.Grant:
		d = l.sends.draft(wire.OpGrant, nil)
	}
	l.seal(d.frame, d.op, wire.MoreWaiting.If(d.moreWaiting), offset)
	return true
}

// seal spends a credit on a frame, and writes its header.
func (l *Link) seal(frame []byte, op wire.Op, flags wire.Flags, offset uint64) {
	stamp := l.credits.Spend(op == wire.OpGrant)
	reportFlags, ack, limit := l.conn.Stream.Report()
	h := wire.Header{
		Op: op, Flags: flags | reportFlags | wire.Grants.If(stamp.Grants),
		Credits: stamp.Credits, SlotSize: stamp.Size,
		Offset: uint32(offset), Ack: uint32(ack), Limit: uint32(limit),
	}
	h.Put(frame)
	if q := &l.sends; q.frames.holdsLoans() && l.credits.Room() == 0 {
		q.needsCompletion = true // Without a credit, no later frame could bring the loans back.
	}
	l.counts.FramesSent++
}

// draft queues a frame without payload.
func (q *sendQueue) draft(op wire.Op, body []byte) draft {
	frame := q.frame(wire.HeaderSize + len(body))
	copy(frame[wire.HeaderSize:], body)
	return draft{frame: frame, op: op}
}

func (q *sendQueue) draftCount(op wire.Op, n uint64) draft {
	var body [8]byte
	return q.draft(op, wire.AppendCount(body[:0], n))
}

// draftControl queues what the peer is waiting for, which goes before payload.
func (l *Link) draftControl() draft {
	receiver := &l.loans.receiver
	switch {
	case receiver.AnswerDue():
		t := l.lendStaging()
		receiver.Answer(t)
		var body [16]byte
		return l.sends.draft(wire.OpTarget, wire.AppendTarget(body[:0], t.Addr, t.Key, t.Size))
	case l.sender.ReturnDue():
		l.sender.Returned()
		return l.sends.draft(wire.OpReturn, nil)
	case l.loans.recallDue:
		l.loans.recallSent()
		return l.sends.draft(wire.OpRecall, nil)
	case l.loans.vacatedDue():
		return l.sends.draftCount(wire.OpVacated, receiver.Vacated())
	case l.conn.Notes != nil && l.conn.Notes.NextNote() != nil:
		return l.draftNote(l.conn.Notes.NextNote())
	case l.sends.frames.returnDue:
		// The frame has nothing to say. Its completion frees the loans before it.
		l.sends.frames.returnDue, l.sends.needsCompletion = false, true
		return l.sends.draft(wire.OpUpdate, nil)
	}
	l.controlPending = false
	return draft{}
}

// draftPayload queues the stream's next bytes, by the best route that is open to them.
func (l *Link) draftPayload() draft {
	out := &l.conn.Stream.Out
	switch c, from := out.Next(); c.Route() {
	case stream.Direct:
		if l.conn.Placer != nil {
			if n, ok := l.conn.Placer.Landed(c, from); ok {
				return l.draftLanded(n)
			}
		}
		part, place := c.Place()
		switch registered, err := l.pin(part); {
		case err == nil:
			return l.draftDirect(c, from, registered, place)
		case errors.Is(err, card.ErrNotYet):
			return draft{}
		}
		c.Unplace()
		l.conn.Counters.Copied += int64(len(c.Data) - from)
	case stream.Rendezvous:
		switch l.sender.Next() {
		case rendezvous.Wait:
			return draft{}
		case rendezvous.Announce:
			l.sender.Announced()
			return l.sends.draftCount(wire.OpAnnounce, uint64(out.Unsent()+out.Coming))
		case rendezvous.Write:
			return l.draftRendezvous()
		}
	}
	return l.draftData()
}

// draftData queues a frame with a copy of the next bytes.
func (l *Link) draftData() draft {
	out := &l.conn.Stream.Out
	room := min(l.credits.Room(), rdma.SlotSize) - wire.HeaderSize
	frame := l.sends.frame(wire.HeaderSize + out.Run(room))
	if frame == nil {
		return draft{}
	}
	payload := frame[wire.HeaderSize:]
	out.Send(payload)
	l.sender.SentEagerly(len(payload))
	l.conn.Counters.Eager.Add(len(payload))
	return draft{frame: frame, op: wire.OpData, moreWaiting: len(payload) == room && out.Unsent() > 0}
}

// draftRendezvous queues WRITEs into the peer's staging, and the frame that adds their
// bytes to the stream. A chunk and a short piece beside it share that frame.
func (l *Link) draftRendezvous() draft {
	out := &l.conn.Stream.Out
	written := l.writeToStaging()
	for l.mayJoin(written) {
		written += l.writeToStaging()
	}
	d := l.sends.draftCount(wire.OpWritten, uint64(written))
	d.moreWaiting = out.Unsent()+out.Coming > 0
	return d
}

// mayJoin reports whether the next WRITE can share the frame of those before it, which have
// written so many bytes.
func (l *Link) mayJoin(written int) bool {
	out := &l.conn.Stream.Out
	if out.Unsent() == 0 || !l.sender.Adjoins() || !l.sends.hasRoom() {
		return false
	}
	c, from := out.Next()
	return c.Route() == stream.Rendezvous && written+len(c.Data)-from <= maxWritten
}

// writeToStaging queues a WRITE from the next chunk, and returns its length.
func (l *Link) writeToStaging() int {
	out := &l.conn.Stream.Out
	c, from := out.Next()
	to := l.sender.Place(min(len(c.Data)-from, out.Unsent()))
	out.SentFromChunk(int(to.Size)) // This comes first, as the chunk is held until that offset is acknowledged.
	l.sends.writeChunk(c.Pinned().(*chunk), from, to, l.receives.pressed())
	l.conn.Counters.Rendezvous.Add(int(to.Size))
	return int(to.Size)
}

// draftDirect is draftRendezvous for a WRITE from the application's buffer into the peer's.
func (l *Link) draftDirect(c *stream.Chunk, from int, registered *rdma.Pin, place buffer.Remote) draft {
	n := min(len(c.Data)-from, l.conn.Stream.Out.Unsent(), maxWrite)
	to := place.Plus(from)
	send := rdma.Send{Op: rdma.OpWrite, Len: uint32(n), RemoteAddr: to.Addr, RKey: to.Key}
	send.Addr, send.LKey = registered.Locate(c.Data[from:])
	c.Retain()
	l.sends.writeDirect(send, request{source: c, pin: registered})
	l.conn.Stream.Out.SentFromChunk(n)
	l.conn.Counters.Direct.Add(n)
	return l.draftPlaced(n)
}

func (l *Link) draftPlaced(n int) draft {
	d := l.sends.draftCount(wire.OpPlaced, uint64(n))
	if l.stalled {
		// The floor's credits carry one body at a time, and as few of the peer's answers to offers.
		d.moreWaiting, l.loans.used = true, true
		l.receives.grow(l.receives.largeSlots > 0)
	}
	return d
}

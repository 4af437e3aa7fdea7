package tcp

import (
	"slices"
	"sync"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// recordsPerWrite amortises the system call.
const recordsPerWrite = 4

// A Batch is the records of one write to the socket.
type Batch struct {
	records []byte
	closes  bool // It has the Fin of Close.
	memory  [(recordsPerWrite + 1) * (wire.RecordSize + wire.MaxBody)]byte
}

var batches = sync.Pool{New: func() any { return new(Batch) }}

// NewBatch returns a batch, which the caller must release.
func NewBatch() *Batch { return batches.Get().(*Batch) }

// Release gives the batch's memory back.
func (b *Batch) Release() { batches.Put(b) }

// Bytes returns the batch's records.
func (b *Batch) Bytes() []byte { return b.records }

// Fill puts in b all that is due, except that payload is rationed. It reports
// whether there was anything.
func (l *Link) Fill(b *Batch) bool {
	if !l.HasRecords() {
		return false
	}
	s := l.conn.Stream
	b.records, b.closes = b.memory[:0], false
	for _, c := range l.control {
		l.appendHeader(b, c.record)
		b.records = append(b.records, c.body...)
	}
	l.control, l.lines = nil, 0
	for i := 0; i < recordsPerWrite && l.payloadDue(); i++ {
		l.appendPayload(b, wire.Data, s.Out.Sent(), s.Out.Unsent())
	}
	if flags, ok := s.End.TakeFin(); ok {
		b.closes = flags.Has(wire.Closed)
		l.appendHeader(b, wire.Record{Type: wire.Fin, Flags: flags, Offset: s.Out.Written()})
	}
	for i := 0; i < recordsPerWrite && l.tailDue(); i++ {
		from, n := s.Out.TailFrom(l.carried)
		l.appendPayload(b, wire.Tail, from, n)
	}
	finAckDue := s.End.TakeFinAck()
	if finAckDue && (l.acked == 0 || l.acked != s.Received() || l.conn.Features.Has(wire.Tethers)) {
		// Otherwise it would say nothing new, and the end of the socket does as well. The end
		// of a tether does not.
		l.appendHeader(b, wire.Record{Type: wire.FinAck})
	}
	if l.reportDue() {
		l.appendHeader(b, wire.Record{Type: wire.Update})
	}
	return len(b.records) > 0
}

func (l *Link) appendHeader(b *Batch, r wire.Record) {
	flags, ack, limit := l.conn.Stream.Report()
	r.Flags, r.Ack, r.Limit = r.Flags|flags, ack, limit
	l.acked = ack
	b.records = r.Append(b.records)
}

// appendPayload copies the payload before it writes the header, whose report must
// count that payload as sent.
func (l *Link) appendPayload(b *Batch, kind wire.Type, offset uint64, most int) {
	out := &l.conn.Stream.Out
	n, at := min(most, wire.MaxBody), len(b.records)
	whole := slices.Grow(b.records, wire.RecordSize+n)[:at+wire.RecordSize+n]
	if payload := whole[at+wire.RecordSize:]; kind == wire.Tail {
		out.SendTail(offset, payload)
	} else {
		out.Send(payload)
	}
	l.carried = offset + uint64(n)
	b.records = whole[:at]
	l.appendHeader(b, wire.Record{Type: kind, Length: uint32(n), Offset: offset})
	b.records = whole

	l.conn.Counters.TCP.Add(n)
	l.conn.Due.Mark(due.Tick)
}

// Write is called without the lock, and blocks until the kernel has the batch.
func (l *Link) Write(b *Batch) error {
	_, err := l.socket.Write(b.records)
	return err
}

// Written takes in the result of [Link.Write]. A failure does not end the
// connection: the reader does, once it has seen all that the peer said.
func (l *Link) Written(b *Batch, err error) {
	if err != nil {
		l.dead = true
	}
	if b.closes {
		l.conn.Stream.FinWritten()
	}
}

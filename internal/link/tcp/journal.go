package tcp

import (
	"bytes"
	"fmt"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// maxJournal is where no more records are made until a receipt comes. It has room for a
	// stream's whole byte window, and for that again as a tail.
	maxJournal = 5 << 20

	// receiptEvery is how much may arrive before a receipt goes without waiting for a tick.
	receiptEvery = 256 << 10

	// keptRoom is the most memory that an empty journal keeps beyond a tick.
	keptRoom = 512
)

// A Journal lets a link's records take several routes at once, of which any may fail.
// It keeps each record until the peer has given a receipt for it, and passes on each of the
// peer's once and in order. So the layers above see one socket that never loses a record.
//
// A record's position is the size of all those before it. Each batch begins with a Mark,
// which gives the position of the next record, and the receipt.
type Journal struct {
	link *Link

	kept  bytes.Buffer
	start uint64 // This is the position of the first record that is kept.

	received uint64 // This is the position of the peer's next record.
	owed     uint64 // A receipt up to here is worth a batch of its own.
}

// A Route is one way for records, both in and out. The zero value is a new one.
type Route struct {
	sent, receipt uint64 // It has been given the records up to sent, and this receipt.
	next          uint64 // This is the position of the next record to come in.
	dead          bool
}

// Stop gives the route nothing more to write.
func (r *Route) Stop() { r.dead = true }

// NewJournal returns the journal of a link that has sent and received nothing.
func NewJournal(l *Link) *Journal { return &Journal{link: l} }

// Receipted returns the position up to which the peer has all records.
func (j *Journal) Receipted() uint64 { return j.start }

// AwaitsReceipt reports whether any record is not known to have arrived.
func (j *Journal) AwaitsReceipt() bool { return j.kept.Len() > 0 }

// Gave reports whether r has been given every record that has been made.
func (j *Journal) Gave(r *Route) bool { return !r.dead && !j.behind(r) }

func (j *Journal) behind(r *Route) bool { return max(r.sent, j.start) < j.start+uint64(j.kept.Len()) }

func (j *Journal) mayGrow() bool { return j.kept.Len() < maxJournal && j.link.HasRecords() }

// Due reports whether there is anything to write to r.
func (j *Journal) Due(r *Route) bool {
	return !r.dead && (j.behind(r) || j.mayGrow() || r.receipt < j.owed && !j.link.conn.Stream.End.Ended())
}

// Fill is [Link.Fill] for one route. New records are made only for a route that has had all
// the others, so the fastest one sets the pace.
func (j *Journal) Fill(r *Route, b *Batch) bool {
	if !j.Due(r) {
		return false
	}
	if !j.behind(r) {
		j.Keep(b)
	}
	r.sent, r.receipt = max(r.sent, j.start), j.received
	records := j.kept.Bytes()[r.sent-j.start:]
	records = records[:wholeRecords(records, len(b.memory)-wire.RecordSize)]
	mark := wire.Record{Type: wire.Mark, Offset: r.sent, Ack: r.receipt}
	b.records, b.closes = append(mark.Append(b.memory[:0]), records...), false
	r.sent += uint64(len(records))
	return true
}

// Keep makes the records that are due, with b for room, and keeps them for the routes.
func (j *Journal) Keep(b *Batch) {
	if !j.mayGrow() {
		return
	}
	j.link.Fill(b)
	j.kept.Write(b.records)
	j.link.Written(b, nil)
	j.link.conn.Due.Mark(due.Tick | due.WriteSocket)
}

// wholeRecords returns the size of as many of our own records as fit in limit bytes.
func wholeRecords(records []byte, limit int) (size int) {
	for size < len(records) {
		var r wire.Record
		_ = r.Parse((*[wire.RecordSize]byte)(records[size:])) // The link has made it.
		end := size + wire.RecordSize + int(r.Length)
		if end > limit {
			break
		}
		size = end
	}
	return size
}

// Arrived takes in the header of a record that has come by r, and reports whether it is for
// [Link.Process]. An error means that the peer broke the rules.
func (j *Journal) Arrived(r *Route, record *wire.Record) (fresh bool, err error) {
	if record.Type == wire.Mark {
		return false, j.markArrived(r, record)
	}
	at := r.next
	r.next += wire.RecordSize + uint64(record.Length)
	switch {
	case r.next <= j.received:
		return false, nil
	case at != j.received:
		return false, fmt.Errorf("a record at position %d when those up to %d had arrived", at, j.received)
	}
	j.received = r.next
	j.link.conn.Due.Mark(due.Tick)
	if j.received-j.owed >= receiptEvery {
		j.oweReceipt()
	}
	return true, nil
}

func (j *Journal) markArrived(r *Route, mark *wire.Record) error {
	if mark.Offset > j.received {
		return fmt.Errorf("a mark for position %d when the records up to %d had arrived", mark.Offset, j.received)
	}
	r.next = mark.Offset
	if mark.Ack <= j.start {
		return nil // Another route has been faster.
	}
	n := mark.Ack - j.start
	if n > uint64(j.kept.Len()) || wholeRecords(j.kept.Bytes(), int(n)) != int(n) {
		return fmt.Errorf("a receipt for position %d, at which no record ends", mark.Ack)
	}
	j.kept.Next(int(n))
	j.start = mark.Ack
	j.link.conn.Due.Mark(due.Tick | due.WriteSocket | due.WakeAckWaiters)
	return nil
}

func (j *Journal) oweReceipt() {
	j.owed = j.received
	j.link.conn.Due.Mark(due.WriteSocket)
}

// Tick is called within 10 ms of a [due.Tick].
func (j *Journal) Tick() {
	if j.owed < j.received {
		j.oweReceipt()
	}
	if j.kept.Len() == 0 && j.kept.Cap() > keptRoom {
		j.kept = bytes.Buffer{}
	}
}

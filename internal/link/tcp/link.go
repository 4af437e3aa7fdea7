package tcp

import (
	"fmt"
	"net"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wire"
)

// maxLines is more than a handshake has, so reaching it means that the peer is not reading.
const maxLines = 9

// A Role says what the socket carries besides control records.
type Role uint8

const (
	// ControlOnly leaves payload and reports to another link.
	ControlOnly Role = iota

	// Carrying sends and takes payload.
	Carrying

	// Paused takes payload and reports on it, but sends none except a tail.
	Paused
)

// A Link is a connection's socket.
type Link struct {
	Role Role

	// PayloadRecords counts the Data records that have arrived.
	PayloadRecords int64

	socket   net.Conn
	conn     *link.Conn
	vanished func() bool

	control []control // These go before any payload, oldest first.
	lines   int       // This many of them are lines of a handshake.
	acked   uint64    // A record has acknowledged the peer's stream up to this offset.
	carried uint64    // Payload up to this offset has been put in records, or had arrived otherwise.
	dead    bool      // A write has failed, or the socket is being closed.
}

var _ link.Link = (*Link)(nil)

type control struct {
	record wire.Record
	body   []byte
}

// New returns the link on socket. vanished, which may be nil, reports whether the
// peer's host has ignored the socket for too long.
func New(socket net.Conn, conn *link.Conn, vanished func() bool) *Link {
	return &Link{socket: socket, conn: conn, vanished: vanished}
}

// Send queues a control record, in place of any of its type that is still waiting.
func (l *Link) Send(r wire.Record, body []byte) {
	l.control = slices.DeleteFunc(l.control, func(c control) bool { return c.record.Type == r.Type })
	l.queue(r, body)
}

// SendLine queues a line of a handshake. It reports false if too many are waiting.
func (l *Link) SendLine(line []byte) bool {
	if l.lines == maxLines {
		return false
	}
	l.lines++
	l.queue(wire.Record{Type: wire.Handshake}, line)
	return true
}

func (l *Link) queue(r wire.Record, body []byte) {
	r.Length = uint32(len(body))
	l.control = append(l.control, control{r, body})
	l.conn.Due.Mark(due.WriteSocket)
}

// Transmit implements [link.Link]. The engine's writer does the sending.
func (l *Link) Transmit() {
	if l.payloadDue() || l.reportDue() || l.tailDue() {
		l.conn.Due.Mark(due.WriteSocket)
	}
}

func (l *Link) payloadDue() bool {
	return l.Role == Carrying && l.conn.Stream.Sendable() > 0 && !l.conn.Stream.End.Ended()
}

func (l *Link) reportDue() bool {
	return l.Role != ControlOnly && l.conn.Stream.ReportDue() && !l.conn.Stream.End.Ended()
}

// HasRecords reports whether there is anything to write.
func (l *Link) HasRecords() bool {
	return !l.dead && (len(l.control) > 0 || l.conn.Stream.End.RecordDue() || l.payloadDue() || l.reportDue() || l.tailDue())
}

// NeedsTicks implements [link.Link]. Payload in flight silences the kernel's
// keep-alive, so the link must watch for a vanished host itself.
func (l *Link) NeedsTicks() bool { return l.vanished != nil && l.conn.Stream.Out.Unacked() > 0 }

// SlowTick implements [link.Link].
func (l *Link) SlowTick() {
	if l.NeedsTicks() && l.vanished() {
		l.conn.Stream.Fail(syscall.ETIMEDOUT)
	}
}

// Process takes in a record's report, and all of one that concerns the stream. The
// others are the engine's to pass on. A Tail must wait until no other link can deliver.
// An error means that the peer broke the rules.
func (l *Link) Process(r *wire.Record, body []byte) error {
	s := l.conn.Stream
	var payload []byte
	switch r.Type {
	case wire.Data:
		if l.Role == ControlOnly || r.Offset != s.Received() {
			return fmt.Errorf("payload over TCP for offset %d when %d bytes had arrived", r.Offset, s.Received())
		}
		payload = body
		l.PayloadRecords++
	case wire.Tail:
		var err error
		payload, err = s.Unseen(r.Offset, body)
		if err != nil {
			return err
		}
	}
	if err := s.Arrived(len(payload), r.Flags, r.Ack, r.Limit); err != nil {
		return err
	}
	switch r.Type {
	case wire.Data, wire.Tail:
		s.Deliver(payload, false)
	case wire.Fin:
		return s.FinArrived(r.Offset, r.Flags)
	case wire.FinAck:
		return s.FinAckArrived()
	}
	return nil
}

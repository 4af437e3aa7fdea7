package wire

import "fmt"

// A Type is the type of a record: a frame on the TCP link.
type Type uint8

// Records, with what their Offset means.
const (
	Data      Type = 1 // Offset of the payload that follows
	Update    Type = 2
	Fin       Type = 3 // Offset at which the stream ends
	FinAck    Type = 4 // everything up to a Fin that was marked Closed has arrived
	Switch    Type = 5 // Offset received when the RDMA link stopped; the body says why it did
	Probe     Type = 6 // how many frames have arrived over RDMA?
	Arrivals  Type = 7 // Offset is the answer
	Handshake Type = 8 // the body is a handshake line, for going back to RDMA
	Tail      Type = 9 // Offset of the payload that follows, which may have arrived before; needs TailAtClose

	// Mark needs Tethers. Its Offset is the position of the next record among all that its
	// sender has made, and its Ack the position that has been received. It has no report.
	Mark Type = 10
)

// Sizes of records.
const (
	RecordSize = 32
	MaxBody    = 32 << 10
)

// A Record is the header of a frame on the TCP link.
type Record struct {
	Type   Type
	Flags  Flags
	Epoch  uint16 // counts the connection's RDMA links
	Length uint32 // of the body
	Offset uint64
	Ack    uint64
	Limit  uint64
}

// Append appends the encoding of r to b.
func (r *Record) Append(b []byte) []byte {
	b = append(b, byte(r.Type), byte(r.Flags))
	b = order.AppendUint16(b, r.Epoch)
	b = order.AppendUint32(b, r.Length)
	b = order.AppendUint64(b, r.Offset)
	b = order.AppendUint64(b, r.Ack)
	return order.AppendUint64(b, r.Limit)
}

// Parse decodes b into r.
func (r *Record) Parse(b *[RecordSize]byte) error {
	*r = Record{
		Type: Type(b[0]), Flags: Flags(b[1]), Epoch: order.Uint16(b[2:]), Length: order.Uint32(b[4:]),
		Offset: order.Uint64(b[8:]), Ack: order.Uint64(b[16:]), Limit: order.Uint64(b[24:]),
	}
	var limit uint32
	if r.Type == Data || r.Type == Switch || r.Type == Handshake || r.Type == Tail {
		limit = MaxBody
	}
	if r.Type < Data || r.Type > Mark || r.Length > limit {
		return fmt.Errorf("a record of type %d with a body of %d bytes", r.Type, r.Length)
	}
	return nil
}

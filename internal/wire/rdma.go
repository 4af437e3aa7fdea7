package wire

import "fmt"

// An Op is the type of a frame on the RDMA link.
type Op uint8

// Frames of the RDMA link, and their bodies.
const (
	OpData     Op = 1  // payload
	OpUpdate   Op = 2  // none
	OpGrant    Op = 3  // none
	OpAnnounce Op = 4  // uint64: bytes waiting
	OpTarget   Op = 5  // uint64 address, uint32 key, uint32 size
	OpWritten  Op = 6  // uint64: bytes just written to the target
	OpVacated  Op = 7  // uint64: total moved out of the target
	OpRecall   Op = 8  // none
	OpReturn   Op = 9  // none
	OpPlaced   Op = 10 // uint64: bytes of a message just written to the place given for it
	OpNote     Op = 11 // a Note; needs Stripes
)

var bodySizes = [...]int{OpAnnounce: 8, OpTarget: 16, OpWritten: 8, OpVacated: 8, OpPlaced: 8}

// HeaderSize is small enough that 64 bytes of payload still go inline on a
// device that takes 80.
const HeaderSize = 16

// A Header starts every frame on the RDMA link. Offsets are cut to their low 32
// bits; see [Widen].
type Header struct {
	Op       Op
	Flags    Flags
	Credits  uint8
	SlotSize uint8
	Offset   uint32 // This is the stream's offset before the frame's bytes.
	Ack      uint32
	Limit    uint32
}

// Put encodes h at the start of b.
func (h *Header) Put(b []byte) {
	_ = b[HeaderSize-1]
	b[0], b[1], b[2], b[3] = byte(h.Op), byte(h.Flags), h.Credits, h.SlotSize
	order.PutUint32(b[4:8], h.Offset)
	order.PutUint32(b[8:12], h.Ack)
	order.PutUint32(b[12:16], h.Limit)
}

// Parse decodes frame into h and returns its body, whose length suits h.Op.
func (h *Header) Parse(frame []byte) (body []byte, err error) {
	if len(frame) < HeaderSize {
		return nil, fmt.Errorf("a frame of %d bytes", len(frame))
	}
	h.Op, h.Flags, h.Credits, h.SlotSize = Op(frame[0]), Flags(frame[1]), frame[2], frame[3]
	h.Offset, h.Ack, h.Limit = order.Uint32(frame[4:8]), order.Uint32(frame[8:12]), order.Uint32(frame[12:16])
	body = frame[HeaderSize:]
	if (h.Op == OpData || h.Op == OpNote) && len(body) > 0 || h.Op > OpData && int(h.Op) < len(bodySizes) && len(body) == bodySizes[h.Op] {
		return body, nil
	}
	return nil, fmt.Errorf("a frame of type %d with a body of %d bytes", h.Op, len(body))
}

// Widen restores an offset from its low bits, given the highest seen so far.
// Byte windows are far below 2 GiB, so one that seems to lie behind is merely stale,
// and comes back as known.
func Widen(low uint32, known uint64) uint64 {
	return known + uint64(max(int32(low-uint32(known)), 0))
}

// AppendCount appends a body that is one number.
func AppendCount(b []byte, n uint64) []byte { return order.AppendUint64(b, n) }

// Count decodes a body that is one number.
func Count(body []byte) uint64 { return order.Uint64(body) }

// AppendTarget appends the body of an OpTarget frame.
func AppendTarget(b []byte, addr uint64, key, size uint32) []byte {
	return order.AppendUint32(order.AppendUint32(order.AppendUint64(b, addr), key), size)
}

// Target decodes the body of an OpTarget frame.
func Target(body []byte) (addr uint64, key, size uint32) {
	return order.Uint64(body), order.Uint32(body[8:]), order.Uint32(body[12:])
}

package rdma

import "github.com/verbline/verbline/internal/verbs"

// The types of this file are the driver's own, so that a batch reaches C without a
// copy. Documentation cannot show an alias's fields, so each comment lists them, and
// TestRequestFieldsAreDocumented keeps the lists true.
type (
	driverSend       = verbs.Send
	driverRecv       = verbs.Recv
	driverCompletion = verbs.Completion
	driverCaps       = verbs.QPCaps
	opcode           = verbs.Opcode
	sendFlags        = verbs.SendFlags
)

// A Send is a work request for the send queue, with one scatter entry. Unless it is
// inline, its memory belongs to the device until the request is known to have
// completed. It is a struct with these fields:
//
//	ID         uint64 // ID comes back in the request's Completion.
//	Addr       uint64 // Addr is the local address or, with Inline, an offset into Post's inline bytes.
//	RemoteAddr uint64 // RemoteAddr is the peer's address, for OpWrite and OpRead.
//	Len        uint32 // Len is the number of bytes, and may be 0.
//	LKey       uint32 // LKey is the key of the local memory. An inline request needs none.
//	RKey       uint32 // RKey is the key of the peer's memory, for OpWrite and OpRead.
//	Op         uint16 // Op is OpSend, OpWrite or OpRead.
//	Flags      uint16 // Flags may hold Signalled and Inline.
//
// Op and Flags have defined types of that size, as their constants do.
type Send = driverSend

// The operations of a [Send], numbered as in ibv_wr_opcode.
const (
	OpWrite = opcode(0) // OpWrite is an RDMA WRITE to the peer's memory.
	OpSend  = opcode(2) // OpSend is a SEND, which uses up one of the peer's receives.
	OpRead  = opcode(4) // OpRead is an RDMA READ from the peer's memory.
)

// The flags of a [Send], numbered as in ibv_send_flags. They can be combined with |.
const (
	Signalled = sendFlags(1 << 1) // Signalled asks for a Completion even on success.
	Inline    = sendFlags(1 << 3) // Inline copies the bytes while posting, so they need not be pinned.
)

// A Recv is a work request for the receive queue, with one scatter entry. Its memory
// belongs to the device until it has completed. It is a struct with these fields:
//
//	ID   uint64 // ID comes back in the request's Completion.
//	Addr uint64 // Addr is the address at which the peer's SEND will arrive.
//	Len  uint32 // Len is the room there, in bytes.
//	LKey uint32 // LKey is the key of that memory.
type Recv = driverRecv

// A Completion reports on one work request. It is a struct with these fields:
//
//	ID     uint64 // ID is that of the Send or Recv.
//	Status uint32 // Status is an ibv_wc_status, and 0 on success.
//	Vendor uint32 // Vendor is the device's own code for a failure.
//	Len    uint32 // Len is the size of the message that a successful Recv took in.
//
// Status has a defined type of that size. [QueuePair.Explain] turns a failure into
// an error.
type Completion = driverCompletion

// Caps are the sizes of a queue pair. They are a struct with these fields:
//
//	SendDepth int // SendDepth is the most requests that the send queue holds.
//	RecvDepth int // RecvDepth is the most requests that the receive queue holds.
//	Inline    int // Inline is the most bytes that a Send with that flag may carry.
type Caps = driverCaps

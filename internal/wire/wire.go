// Package wire encodes and decodes what verbline peers send each other: the
// handshake's lines, and the frames of the RDMA and TCP links. It checks form,
// not meaning. docs/protocol.md is the specification.
package wire

import "encoding/binary"

// Flags qualify a frame. A receiver ignores those it does not know.
type Flags uint8

// The flags.
const (
	AckNow  Flags = 1 << 0 // The sender asks for an acknowledgement without delay.
	Blocked Flags = 1 << 1 // The sender has used up the byte window.

	MoreWaiting Flags = 1 << 2 // On RDMA, more bytes were waiting than the slot could hold.
	Grants      Flags = 1 << 3 // On RDMA, this flips each time the grant credit is returned.

	Closed Flags = 1 << 4 // On a Fin, the sender will not read either.
	Unread Flags = 1 << 5 // On a Fin, the sender closed with bytes unread.
)

// If returns f when on is true, and no flags otherwise.
func (f Flags) If(on bool) Flags {
	if on {
		return f
	}
	return 0
}

// Has reports whether flag is among f.
func (f Flags) Has(flag Flags) bool { return f&flag != 0 }

var order = binary.LittleEndian

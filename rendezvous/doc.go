// Package rendezvous decides where large transfers are written.
//
// It is a pair of state machines with no I/O, goroutine or clock, one for each
// end of one direction of a queue pair:
//
//	Sender                         Receiver
//	  | -- announce ------------------> |
//	  | <------------ target, or none - |
//	  | == WRITE, then "written n" ===> |   again and again
//	  | <------------------- vacated -- |
//	  | <-------------------- recall -- |
//	  | -- return --------------------> |
//
// A target is staging memory that the two sides use as a ring. It stays lent
// while the connection is busy, so only the first transfer waits for a round
// trip. Only the frame that follows a WRITE adds bytes to the stream, so an
// announcement binds nobody, and a sender that is given no target sends eagerly.
//
// The package is for those who build a transport of their own on package rdma, or
// who study or model verbline's large transfers. A service imports conn instead.
package rendezvous

// A Target is a stretch of the receiver's memory that the sender may write.
type Target struct {
	Addr uint64 // Addr is the address of its first byte.
	Key  uint32 // Key is the remote key that opens it.
	Size uint32 // Size is its length in bytes. An answer of size 0 declines.
}

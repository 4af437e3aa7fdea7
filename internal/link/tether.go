package link

import "io"

// A Tether is a second way for a connection's records, made when the socket seems to have
// no path. It carries bytes once and in order, until it fails.
//
// One goroutine must keep reading, since that is what lets a Write go on. One at a time may
// write or flush. Port, Heard and Stop never block, and may be called at any time.
type Tether interface {
	io.ReadWriter

	// Flush waits until the peer has read all that was written, or the tether has failed.
	Flush() error

	// Port describes this end.
	Port() Port

	// Heard counts the frames that have arrived.
	Heard() uint64

	// Stop makes every call fail, including those that are under way.
	Stop()

	// Destroy stops and frees the tether. No Read may be under way.
	Destroy()
}

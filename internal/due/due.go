package due

// Work is a set of things for the engine to do.
type Work uint16

const (
	// Transmit is marked when the link in use may have something new to send: payload,
	// a report, or a frame of its own.
	Transmit Work = 1 << iota

	// WakeReader is marked when a Read or a Receive may be able to go on.
	WakeReader

	// WakeWriter is marked when a Write or a Send may be able to go on.
	WakeWriter

	// WakeAckWaiters is marked when the peer has acknowledged more of the stream.
	WakeAckWaiters

	// WakeFlushers is marked when one-sided operations have finished.
	WakeFlushers

	// WakeAll is marked for a change that concerns every caller, such as Close.
	WakeAll

	// Tick asks for the timer to fire within 10 ms.
	Tick

	// WriteSocket is marked when there may be records to write to the socket.
	WriteSocket

	// LinkFailed is marked by a polled link that can no longer be used.
	LinkFailed

	// StreamEnded is marked once, when nothing more will be sent.
	StreamEnded
)

// A Set holds the work that is due on one connection. The engine's lock guards it.
type Set struct{ work Work }

// Mark adds work to the set.
func (s *Set) Mark(work Work) { s.work |= work }

// Has reports whether any of work is due.
func (s *Set) Has(work Work) bool { return s.work&work != 0 }

// Take removes work from the set, and returns the part of it that was due.
func (s *Set) Take(work Work) Work {
	taken := s.work & work
	s.work &^= work
	return taken
}

// A Caller is one blocked call among many of its kind, which a layer wakes by name.
type Caller interface {
	// Wake makes the call check its condition again. It never blocks, and does no
	// harm if the call has already returned.
	Wake()
}

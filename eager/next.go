package eager

// A Kind is a kind of frame to send.
type Kind uint8

// The answers of [Next].
const (
	// Nothing means that no frame is due, or none may be sent, until the state changes.
	Nothing Kind = iota

	// Own is the frame that the caller has ready, of at most [Credits.Room] bytes.
	Own

	// Update is an empty frame on an ordinary credit.
	Update

	// Grant is an empty frame on the grant credit.
	Grant
)

// Next says which frame to send. ready is whether the caller has a frame of its
// own: payload, or a step of a rendezvous.
//
// The last ordinary credit is spent like any other. Holding it back would
// deadlock, as the peer could not tell that a grant is needed.
func Next(c *Credits, w *Window, ready bool) Kind {
	switch {
	case c.ordinary > 0 && ready:
		return Own
	case c.ordinary > 0 && (c.recalled > 0 || w.ReportDue()):
		return Update
	case c.grantDue():
		return Grant
	}
	return Nothing
}

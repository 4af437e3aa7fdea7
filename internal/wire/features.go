package wire

// Features is a set of additions to version 1 of the protocol. Each new record, frame
// or item gets a bit, and is sent only if both sides have set that in their terms.
// A bit is never given a second meaning.
type Features uint64

const (
	// LateRDMA lets a connection begin on the TCP link, and move to RDMA later.
	LateRDMA Features = 1 << 0

	// TailAtClose lets Close send what is unacknowledged over the socket.
	TailAtClose Features = 1 << 1

	// MorePairs lets a dialler send several Pair lines in one handshake, and name a GID in them.
	MorePairs Features = 1 << 2

	// KeySpans lets a window have several keys, each given by a KeySpan item.
	KeySpans Features = 1 << 3

	// QueuedOffers lets several offers of a message's body be open at once, and lets a side
	// end its messages while its other items go on.
	QueuedOffers Features = 1 << 4

	// Rails lets an offer describe the listener's ports, and a handshake have several rounds.
	Rails Features = 1 << 6

	// Tethers lets a connection move to another rail, and its records take a queue pair of their
	// own. A dialler sets it only if it has several ports, and a listener only if both have.
	Tethers Features = 1 << 7

	// Stripes lets a message connection that has Tethers open further rails, and send notes.
	Stripes Features = 1 << 8
)

// Supported is every feature that this code has.
const Supported = LateRDMA | MorePairs | KeySpans | QueuedOffers | Rails | Tethers | Stripes | systemFeatures

// Has reports whether all of features are in f.
func (f Features) Has(features Features) bool { return f&features == features }

package link

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
)

// RemoteMemory is met by a [Polled] link whose device can reach the peer's memory.
// On any other link, message bodies are copied and the peer's library does every
// one-sided operation. Packages message and rma each use their own part of it.
//
// A call that needs a long registration returns [card.ErrNotYet], and is made again after
// [due.Transmit], [due.WakeReader] and [due.WakeWriter] have been marked. After any other
// error the bytes are copied.
type RemoteMemory interface {
	// Keys returns the keys that the peer holds on this link.
	Keys() *buffer.Keys

	// Register lets the device send from part.
	Register(part buffer.Part) error

	// CanOpen reports whether the link has room to make a key now. If not, it will
	// once more arrivals have been processed.
	CanOpen() bool

	// OpenForMessage returns a key, in use, with which the peer can write a body of
	// size bytes to part.
	OpenForMessage(part buffer.Part, size int) (*buffer.Key, error)

	// KeyBits returns 0 if one key should open all of part. Otherwise every 1<<KeyBits
	// bytes of it should have their own.
	KeyBits(part buffer.Part) int

	// OpenForWindow is OpenForMessage for a window, or a span of one.
	OpenForWindow(part buffer.Part, g card.Grant) (*buffer.Key, error)

	// Lease lets the device use part in place, for an operation that moves size bytes.
	// It returns nil if those are to be copied through the link's own memory instead.
	// It is not ready where another call would return [card.ErrNotYet].
	Lease(part buffer.Part, size int, read bool) (lease buffer.Lease, ready bool)

	// Room returns how many runs and bytes the next chain may have. If they are 0 the
	// caller tries again later, and if ok is false it uses the library.
	Room(leased bool) (runs, bytes int, ok bool)

	// Start queues a transfer of c, which fits the room, for the next Transmit. It returns
	// how many bytes it took: those of all the runs, of the first few, or of none for now.
	// Transfers end in order, each with a call of [Conn.TransferDone], and where two
	// runs have one destination the later wins.
	Start(c *buffer.Chain) int

	// NeedsFence reports whether a write can be done before its bytes have landed, as
	// on iWARP. Only a reply that follows it then shows that they have.
	NeedsFence() bool
}

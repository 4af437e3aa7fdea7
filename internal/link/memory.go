package link

import "github.com/verbline/verbline/internal/buffer"

// RemoteMemory is met by a [Polled] link whose device can reach the peer's memory.
// On any other link, message bodies are copied and the peer's library does every
// one-sided operation. Packages message and rma each use their own part of it.
type RemoteMemory interface {
	// Keys returns the keys that the peer holds on this link.
	Keys() *buffer.Keys

	// CanPin reports whether the device can send from part, and registers it if so.
	CanPin(part buffer.Part) bool

	// CanOpen reports whether the link has room to make a key now. If not, it will
	// once more arrivals have been processed.
	CanOpen() bool

	// OpenForMessage returns a key, in use, with which the peer can write a body of
	// size bytes to part. It returns nil if that cannot be had.
	OpenForMessage(part buffer.Part, size int) *buffer.Key

	// OpenForWindow is OpenForMessage for a window with the given rights.
	OpenForWindow(part buffer.Part, read, write bool) *buffer.Key

	// Put starts to write the first n bytes of p, which lies in part if that is valid.
	// If n is 0 the caller tries again later, and if ok is false it uses the library.
	// Transfers end in order, each with a call of [Conn.TransferDone].
	Put(to buffer.Remote, p []byte, part buffer.Part) (n int, ok bool)

	// Get is Put for reading into p. It keeps p only if that lies in part.
	Get(from buffer.Remote, p []byte, part buffer.Part) (n int, ok bool)

	// NeedsFence reports whether a Put can be done before its bytes have landed, as
	// on iWARP. Only a reply that follows it then shows that they have.
	NeedsFence() bool
}

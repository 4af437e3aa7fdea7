package conn

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rma"
)

// ErrMismatch means that a stream has met a listener for messages, or the reverse.
var ErrMismatch = errMismatch

// A call that is refused with one of these errors has no effect: it touches no
// memory, and leaves the connection as it was.
var (
	// ErrTooLarge means that a message's body is longer than either end's
	// Config.MaxMessage, or that its header is longer than MaxHeader.
	ErrTooLarge = errors.New("over the limit")

	// ErrReleased means that a Buffer is stale: it was released, or was passed to
	// a call that took it over.
	ErrReleased = errors.New("the buffer has been released")

	// ErrReadOnly means that a call would write to a Buffer from RegisterReadOnly,
	// or would let the peer do so.
	ErrReadOnly = errors.New("the buffer's memory is read-only")

	// ErrOutOfBounds means that an operation reaches outside its window, or that a
	// segment of a batch reaches outside that or its local buffer.
	ErrOutOfBounds = errOutOfBounds

	// ErrMisaligned means that an atomic operation's offset is not a multiple of 8,
	// or that memory exposed with MayUpdate does not start at one.
	ErrMisaligned = errMisaligned

	// ErrNoRights means that the window was exposed without the right that the
	// operation needs.
	ErrNoRights = errNoRights

	// ErrRevoked means that the peer has revoked the window.
	ErrRevoked = errRevoked

	// ErrForeignHandle means that a Handle does not come from this connection's peer.
	ErrForeignHandle = errForeignHandle

	// ErrTooManyWindows means that the connection already exposes 4,096 windows.
	ErrTooManyWindows = errTooManyWindows
)

// ErrUnknownOutcome means that an operation that changes a window was under way
// when its link, its connection or its context ended. It may have taken effect
// wholly, in part, or not at all.
var ErrUnknownOutcome = errUnknownOutcome

// These keep the names of internal packages out of the documentation.
var (
	errMismatch       = handshake.ErrMismatch
	errOutOfBounds    = rma.ErrOutOfBounds
	errMisaligned     = rma.ErrMisaligned
	errNoRights       = rma.ErrNoRights
	errRevoked        = rma.ErrRevoked
	errForeignHandle  = rma.ErrForeignHandle
	errTooManyWindows = rma.ErrTooManyWindows
	errUnknownOutcome = rma.ErrUnknownOutcome
)

// A ShortBufferError says that the next message is longer than the room given for
// it. The message stays queued, so a call with more room receives it.
type ShortBufferError struct {
	Size int // Size is the length of the message's body, in bytes.
	Room int // Room is the length of the slice or Buffer that was given.
}

// Error gives both lengths.
func (e *ShortBufferError) Error() string {
	if e == nil {
		return "<nil>"
	}
	return fmt.Sprintf("a message of %d bytes does not fit in %d; it is kept for a larger buffer", e.Size, e.Room)
}

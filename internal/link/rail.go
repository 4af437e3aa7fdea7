package link

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// A Rail is a link that can be one of several under a connection. Package stripe joins them.
type Rail interface {
	Polled
	RemoteMemory

	// NoteDue says that [Notes.NextNote] has something for the next Transmit.
	NoteDue()

	// OpenAlias returns a key that opens on this link what of opens on another, and dies with
	// it. The peer can use it once a later note has arrived. CanOpen must be true.
	OpenAlias(of *buffer.Key) (*buffer.Key, error)
}

// Notes is the source and the consumer of a [Rail]'s notes. They arrive in order, and go
// after the transfers that have been started and before any payload that is still unsent.
type Notes interface {
	// NextNote returns the oldest note that is due, or nil. NoteSent removes that.
	NextNote() *wire.Note
	NoteSent()

	// NoteArrived must not keep the note's text. An error means that the peer broke the rules.
	NoteArrived(wire.Note) error
}

// A Placer writes bodies to their places, so that a [Rail] need only say that they are there.
type Placer interface {
	// Landed is asked about the stream's next unsent bytes, which begin at c.Data[from]. It
	// returns how many are in their place, or false if the link is to write them itself.
	Landed(c *stream.Chunk, from int) (n int, ok bool)
}

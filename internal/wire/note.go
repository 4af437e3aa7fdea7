package wire

import "fmt"

// A NoteKind is the type of a note: the body of an [OpNote] frame, which needs [Stripes].
type NoteKind uint8

// These go on a connection's first rail.
const (
	NoteWant   NoteKind = 1 // The listener has traffic for more rails. Text names the ports near its memory.
	NoteLine   NoteKind = 2 // Text is part of a handshake's line. Value is 1 if it is the last.
	NoteAsk    NoteKind = 3 // It asks for an alias of Key on the rail that Value names.
	NoteForget NoteKind = 4 // The aliases of Key are dead.
	NoteDown   NoteKind = 5 // The sender has stopped its end of the rail that Value names.

	NoteMarker NoteKind = 11 // It only follows WRITEs, so that a probe has a frame to ask about.
)

// These go on a further rail.
const (
	NoteReady     NoteKind = 6  // The sender has the rail in use.
	NoteAlias     NoteKind = 7  // Value is the alias that the Ask with this Key and Serial asked for.
	NoteRefuse    NoteKind = 8  // That Ask gets none. Value is 1 if memory was refused, and 0 if the key was idle.
	NoteConfirm   NoteKind = 9  // It asks for a NoteConfirmed with the same Serial.
	NoteConfirmed NoteKind = 10 // The WRITEs before that NoteConfirm have landed.
)

const (
	noteSize = 13

	// MaxNoteText keeps a note's frame within the smallest slot.
	MaxNoteText = 480
)

// A Note is what the two ends tell each other about further rails.
type Note struct {
	Kind               NoteKind
	Key, Serial, Value uint32
	Text               []byte
}

// Size returns the length of the note's encoding.
func (n *Note) Size() int { return noteSize + len(n.Text) }

// Append appends that encoding to b.
func (n *Note) Append(b []byte) []byte {
	b = order.AppendUint32(append(b, byte(n.Kind)), n.Key)
	b = order.AppendUint32(order.AppendUint32(b, n.Serial), n.Value)
	return append(b, n.Text...)
}

// ParseNote decodes a note, whose Text then lies in body.
func ParseNote(body []byte) (Note, error) {
	if len(body) < noteSize {
		return Note{}, fmt.Errorf("a note of %d bytes", len(body))
	}
	n := Note{NoteKind(body[0]), order.Uint32(body[1:]), order.Uint32(body[5:]), order.Uint32(body[9:]), body[noteSize:]}
	most := 0
	if n.Kind == NoteWant || n.Kind == NoteLine {
		most = MaxNoteText
	}
	if n.Kind < NoteWant || n.Kind > NoteMarker || len(n.Text) > most {
		return Note{}, fmt.Errorf("a note of type %d with %d bytes of text", n.Kind, len(n.Text))
	}
	return n, nil
}

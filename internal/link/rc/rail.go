package rc

import (
	"errors"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

var _ link.Rail = (*Link)(nil)

// NoteDue implements [link.Rail].
func (l *Link) NoteDue() { l.controlPending = true }

// OpenAlias implements [link.Rail].
func (l *Link) OpenAlias(of *buffer.Key) (*buffer.Key, error) {
	alias, fresh, err := l.registrar.keys.Alias(of)
	if fresh {
		l.bind(alias.Target.(*rdma.Target), alias)
		alias.Done()
	}
	return alias, err
}

// draftNote queues the next note. If the send queue has no memory for it, it stays due.
func (l *Link) draftNote(note *wire.Note) draft {
	frame := l.sends.frame(wire.HeaderSize + note.Size())
	if frame == nil {
		return draft{}
	}
	note.Append(frame[:wire.HeaderSize])
	l.conn.Notes.NoteSent()
	return draft{frame: frame, op: wire.OpNote}
}

func (l *Link) noteArrived(body []byte) error {
	note, err := wire.ParseNote(body)
	switch {
	case err != nil:
		return err
	case l.conn.Notes == nil:
		return errors.New("a note on further rails, which were not agreed on")
	}
	return l.conn.Notes.NoteArrived(note)
}

// draftLanded queues the frame that adds n bytes to the stream, which are in their place already.
func (l *Link) draftLanded(n int) draft {
	out := &l.conn.Stream.Out
	n = min(n, out.Unsent())
	if n == 0 {
		return draft{}
	}
	out.SentFromChunk(n)
	return l.draftPlaced(n)
}

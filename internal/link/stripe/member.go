package stripe

import (
	"time"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wire"
)

// A member is what the first rail and the further ones have alike.
type member struct {
	link.Rail
	notes       fifo.Queue[wire.Note]
	pending     fifo.Queue[share] // These are under way, oldest first.
	outstanding int               // This counts their bytes.
	gauge       gauge
}

// A share is one transfer of a member's.
type share struct {
	transfer *transfer // It is nil if nothing waits for the end.
	size     int
	gauged   bool
}

func (m *member) send(note wire.Note) {
	m.notes.Push(note)
	m.NoteDue()
}

func (m *member) nextNote() *wire.Note {
	if m.notes.Len() == 0 {
		return nil
	}
	return m.notes.Front()
}

func (m *member) push(s share) {
	if s.gauged {
		m.gauge.begin(time.Now())
	}
	m.pending.Push(s)
	m.outstanding += s.size
}

func (m *member) pop() *transfer {
	s := m.pending.Pop()
	m.outstanding -= s.size
	if s.gauged {
		m.gauge.end(time.Now(), s.size)
	}
	return s.transfer
}

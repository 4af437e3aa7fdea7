package stripe

import (
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// worthRails is how much must have moved that could be striped, before each request for rails.
	worthRails = 1 << 20

	// maxLine is the longest line of a handshake, with its word and its length.
	maxLine = wire.MaxLine + 32

	// maxBacklog is more notes than a peer that takes them leaves waiting, besides those about keys.
	maxBacklog = 4096
)

// growth is the state of asking for further rails, and of their handshakes.
type growth struct {
	moved int  // This many bytes could have been striped since the last request.
	asked bool // There has been a request since the last slow tick.
	line  []byte
}

// countTraffic takes in n bytes of memory that could be striped, and asks for rails if they are due.
func (l *Link) countTraffic(memory []byte, n int) {
	g := &l.growth
	g.moved = min(g.moved+n, worthRails)
	if g.moved < worthRails || g.asked || len(l.further)+1 >= l.cfg.Most || l.first.notes.Len() > 0 {
		return
	}
	g.moved, g.asked = 0, true
	l.conn.Due.Mark(due.Tick)
	near := l.cfg.Owner.Near(memory)
	if l.cfg.Dialler {
		l.cfg.Owner.Wanted(near, false)
		return
	}
	names := strings.Join(near, ",")
	l.tell(wire.Note{Kind: wire.NoteWant, Text: []byte(names[:min(len(names), wire.MaxNoteText)])})
}

func (l *Link) wantArrived(names []byte) error {
	if !l.cfg.Dialler {
		return errors.New("a request for rails, though it is the dialler")
	}
	l.cfg.Owner.Wanted(strings.FieldsFunc(string(names), func(c rune) bool { return c == ',' }), true)
	return nil
}

// SendLine is called without the lock, and sends a line of the handshake for a further rail.
func (l *Link) SendLine(line []byte) (err error) {
	l.conn.Locked(func() {
		if l.stopped || l.first.notes.Len() > maxBacklog+l.aliased.sweepAt {
			err = net.ErrClosed
			return
		}
		for text := range slices.Chunk(line, wire.MaxNoteText) {
			l.tell(wire.Note{Kind: wire.NoteLine, Text: text})
		}
		l.first.notes.Back().Value = 1
	})
	return err
}

func (l *Link) lineArrived(note wire.Note) error {
	g := &l.growth
	g.line = append(g.line, note.Text...)
	switch {
	case len(g.line) > maxLine:
		return errors.New("a handshake's line that does not end")
	case note.Value == 0:
		return nil
	}
	line := g.line
	g.line = nil
	return l.cfg.Owner.Line(line)
}

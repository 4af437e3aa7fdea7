package stripe

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// Whole connections are tested in test/stripes. These tests are for the orders of events
// and the floods that two real ends do not produce.

// A muteRail has no credit, so its notes stay queued, and it has no keys.
type muteRail struct {
	link.Rail
	conn    link.Conn
	keys    buffer.Keys
	stopped bool
}

func (m *muteRail) Attach(conn link.Conn) { m.conn = conn }
func (m *muteRail) Port() link.Port       { return link.Port{Device: "mute"} }
func (m *muteRail) NeedsFence() bool      { return false }
func (m *muteRail) NoteDue()              {}
func (m *muteRail) CanOpen() bool         { return true }
func (m *muteRail) Keys() *buffer.Keys    { return &m.keys }
func (m *muteRail) StopSending()          { m.stopped = true }
func (m *muteRail) SlowTick()             {}
func (m *muteRail) NeedsTicks() bool      { return false }
func (m *muteRail) Interrupt()            {}

func (m *muteRail) hears(note wire.Note) error { return m.conn.Notes.NoteArrived(note) }

type idleOwner struct{ Owner }

func (idleOwner) Changed([]link.Port) {}

// newMuteLink returns a link on which no goroutine is started.
func newMuteLink() (*Link, *muteRail) {
	first, work := new(muteRail), new(due.Set)
	l := New(first, Config{Owner: idleOwner{}, Most: 4})
	l.Attach(link.Conn{Stream: stream.New(1, 1, work), Due: work, Locked: func(f func()) { f() }, Background: func(_, _ func()) {}})
	return l, first
}

func (l *Link) addMute() *muteRail {
	further := new(muteRail)
	l.Add(further)
	return further
}

// floodUntilError returns how many notes it took.
func floodUntilError(t *testing.T, on *muteRail, note wire.Note) int {
	for n := 1; n < 1000; n++ {
		if on.hears(note) != nil {
			return n
		}
	}
	require.FailNow(t, "the flood was never refused")
	return 0
}

func TestFloodsAreBounded(t *testing.T) {
	l, first := newMuteLink()
	further := l.addMute()
	assert.Greater(t, floodUntilError(t, first, wire.Note{Kind: wire.NoteAsk, Value: 1}), maxAsks)
	assert.Greater(t, floodUntilError(t, first, wire.Note{Kind: wire.NoteLine, Text: make([]byte, 400)}), wire.MaxLine/400)

	queued := l.further[0].notes.Len()
	for serial := range uint32(1000) {
		require.NoError(t, further.hears(wire.Note{Kind: wire.NoteConfirm, Serial: serial}))
	}
	assert.Equal(t, queued, l.further[0].notes.Len())

	var err error
	for n := 0; err == nil; n++ {
		require.LessOrEqual(t, n, 2*maxBacklog)
		err = l.SendLine([]byte("a reply that is never taken"))
	}
}

func TestTheEndOfARailMayOvertakeItsHandshake(t *testing.T) {
	l, first := newMuteLink()
	require.NoError(t, first.hears(wire.Note{Kind: wire.NoteDown, Value: 1}))
	require.Error(t, first.hears(wire.Note{Kind: wire.NoteDown, Value: 1}))
	assert.True(t, l.addMute().stopped)
	assert.False(t, l.addMute().stopped)
}

// If the path dies after every frame has arrived, only the marker can show it.
func TestAMarkerFollowsABodyThatAwaitsTheFirstRail(t *testing.T) {
	l, first := newMuteLink()
	l.SlowTick()
	require.Nil(t, first.conn.Notes.NextNote())
	require.False(t, l.NeedsTicks())

	piece := &transfer{shares: 1}
	l.bodies.pieces.Push(piece)
	l.first.push(share{transfer: piece, size: minPiece})
	require.True(t, l.NeedsTicks())
	l.SlowTick()
	l.SlowTick()
	require.Equal(t, &wire.Note{Kind: wire.NoteMarker}, first.conn.Notes.NextNote())
	first.conn.Notes.NoteSent()
	require.Nil(t, first.conn.Notes.NextNote(), "markers must not pile up")
	require.NoError(t, first.hears(wire.Note{Kind: wire.NoteMarker}))

	first.conn.TransferDone(nil)
	require.False(t, l.NeedsTicks())
}

func TestAnAnswerAboutAForgottenKeyIsIgnored(t *testing.T) {
	l, first := newMuteLink()
	further, r := l.addMute(), l.further[0]
	require.False(t, r.hasAlias(7, true))
	require.NoError(t, first.hears(wire.Note{Kind: wire.NoteForget, Key: 7}))
	require.False(t, r.hasAlias(7, true))

	require.NoError(t, further.hears(wire.Note{Kind: wire.NoteAlias, Key: 7, Serial: 1, Value: 100}))
	require.False(t, r.hasAlias(7, true))
	require.NoError(t, further.hears(wire.Note{Kind: wire.NoteAlias, Key: 7, Serial: 2, Value: 200}))
	runs := []buffer.Run{{Remote: buffer.Remote{Key: 7}}, {Remote: buffer.Remote{Key: 8}}, {Remote: buffer.Remote{Key: 7}}}
	assert.Equal(t, []buffer.Run{{Remote: buffer.Remote{Key: 200}}}, r.aliases.translate(nil, runs))
}

func TestOnIWARPATransferNeedsItsCompletionAndItsConfirmation(t *testing.T) {
	const base = 1<<32 - 1
	rs := receipts{needed: true, started: base, completed: base, ended: base, asked: base, confirmed: base}
	rs.started += 2
	rs.completed++
	require.False(t, rs.takeLanded())
	note, due := rs.takeNote()
	require.True(t, due)
	require.Error(t, rs.confirmedArrived(note.Serial+1))
	require.NoError(t, rs.confirmedArrived(note.Serial))
	require.Error(t, rs.confirmedArrived(note.Serial-1))
	assert.True(t, rs.takeLanded())
	assert.False(t, rs.takeLanded())
}

func TestASlowRailGetsAnotherChance(t *testing.T) {
	var g gauge
	began := time.Unix(1, 0)
	g.begin(began)
	g.end(began.Add(time.Millisecond), maxPiece)
	const fastest = 12.5
	g.expire(began.Add(retryAfter / 2))
	assert.Less(t, g.weight(fastest), 0.1)
	g.expire(began.Add(2 * retryAfter))
	assert.EqualValues(t, 1, g.weight(fastest))
}

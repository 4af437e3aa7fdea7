package stream

import (
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
)

func TestEachReportWakesOnlyThoseItCanHelp(t *testing.T) {
	a, b := newPair(t, MaxWindow)
	require.Equal(t, MaxWindow, a.write(pattern(MaxWindow+1), false))
	a.wantDue(due.Transmit | due.Tick)
	a.send(10)
	b.wantDue(due.Transmit | due.WakeReader | due.Tick)

	b.report()
	a.wantDue(due.Transmit | due.WakeWriter | due.WakeAckWaiters)
	assert.Zero(t, a.Out.Room(), "nothing has been read")

	b.read(4)
	b.report()
	a.wantDue(due.Transmit | due.WakeWriter)
	assert.Equal(t, 4, a.Out.Room())

	b.report()
	require.NoError(t, a.Arrived(0, 0, 3, MaxWindow), "reports may overtake each other")
	a.wantDue(due.Transmit)
	assert.Equal(t, 4, a.Out.Room())
}

func TestWhateverMayNeedAFrameMarksTransmit(t *testing.T) {
	for name, event := range map[string]func(*end){
		"Write":       func(e *end) { e.Out.Write([]byte("x"), false) },
		"Append":      func(e *end) { e.Out.Append([]byte("x"), false) },
		"AppendChunk": func(e *end) { e.Out.AppendChunk(NewChunk(1)) },
		"AppendPart":  func(e *end) { e.Out.AppendPart(newPart(t, []byte("x")), buffer.Remote{}, false) },
		"AskAck":      func(e *end) { e.Out.AskAck() },
		"a Read":      func(e *end) { e.read(1) },
		"TakeChunk":   func(e *end) { e.reader.TakeChunk() },
	} {
		a, b := newPair(t, 100)
		b.write([]byte("x"), false)
		b.send(1)
		a.takeDue()
		event(a)
		assert.Equal(t, due.Transmit, a.takeDue(), name)
	}
}

func TestLoneBytesAreAcknowledgedAtTheSecondTick(t *testing.T) {
	a, b := newPair(t, InitialWindow)
	a.write([]byte("x"), false)
	a.send(1)
	b.takeDue()

	b.Tick()
	assert.False(t, b.ReportDue(), "a reply may still carry the acknowledgement")
	b.wantDue(due.Transmit | due.Tick)
	b.Tick()
	assert.True(t, b.ReportDue())
	b.wantDue(due.Transmit)
}

func TestFramesThatBreakTheRulesAreRefused(t *testing.T) {
	a, _ := newPair(t, 100)
	assert.Error(t, a.Arrived(101, 0, 0, 100), "past the byte window")
	assert.Error(t, a.Arrived(0, 0, 1, 100), "an acknowledgement of what was never sent")
	assert.Zero(t, a.Received()+a.Out.Acked())
	a.takeDue()

	err := a.DeliverPlaced(1)
	require.Error(t, err)
	a.ProtocolError(err)
	a.wantDue(due.StreamEnded | due.WakeAll)
	assert.ErrorIs(t, a.End.Cause(), syscall.EPROTO)
	assert.True(t, a.End.Violated())
}

func TestProtocolErrorNeverPassesForACleanEnd(t *testing.T) {
	a, _ := newPair(t, 100)
	a.ProtocolError(io.EOF)
	a.Drained()
	assert.ErrorIs(t, a.EndOfInput(), syscall.EPROTO)
	assert.NotErrorIs(t, a.EndOfInput(), io.EOF)
}

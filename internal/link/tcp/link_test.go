package tcp

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

func TestRoleDecidesWhatIsSent(t *testing.T) {
	for role, want := range map[Role]struct{ reports, payload []wire.Type }{
		ControlOnly: {},
		Paused:      {reports: []wire.Type{wire.Update}},
		Carrying:    {reports: []wire.Type{wire.Update}, payload: []wire.Type{wire.Data}},
	} {
		a, b := newPair(t)
		b.write("question")
		b.stream.Out.AskAck()
		b.send()
		a.Role = role
		assert.Equal(t, want.reports != nil, a.wantsWriter(), "role %d", role)
		assert.Equal(t, want.reports, types(a.send()), "role %d", role)

		a.write("answer")
		assert.Equal(t, want.payload != nil, a.wantsWriter(), "role %d", role)
		assert.Equal(t, want.payload, types(a.send()), "role %d", role)
		assert.False(t, a.wantsWriter(), "role %d", role)
	}
}

func TestEndedStreamSendsNoPayloadOrReport(t *testing.T) {
	a, _ := newPair(t)
	a.write("sent")
	a.send()
	a.stream.Out.AskAck()
	a.write("unsent")
	a.stream.Fail(net.ErrClosed)
	assert.False(t, a.wantsWriter())
	assert.Empty(t, a.send())
}

func TestNewerControlRecordReplacesOneThatIsWaiting(t *testing.T) {
	a, _ := newPair(t)
	a.Role = ControlOnly
	a.Send(wire.Record{Type: wire.Arrivals, Offset: 1}, nil)
	assert.Equal(t, due.WriteSocket, a.takeDue())
	a.Send(wire.Record{Type: wire.Switch}, []byte("why"))
	a.Send(wire.Record{Type: wire.Arrivals, Offset: 2}, nil)

	sent := a.send()
	require.Equal(t, []wire.Type{wire.Switch, wire.Arrivals}, types(sent))
	assert.Equal(t, "why", sent[0].body)
	assert.EqualValues(t, 2, sent[1].Offset)
	assert.False(t, a.HasRecords())
}

func TestLinesAreBoundedWhileThePeerDoesNotRead(t *testing.T) {
	a, _ := newPair(t)
	for range maxLines {
		require.True(t, a.SendLine([]byte("line")))
	}
	assert.Equal(t, due.WriteSocket, a.takeDue())
	assert.False(t, a.SendLine([]byte("line")))
	assert.Len(t, a.send(), maxLines)
	assert.True(t, a.SendLine([]byte("line")))
}

func TestPayloadIsTakenOnlyInTurn(t *testing.T) {
	a, _ := newPair(t)
	assert.Error(t, a.Process(&wire.Record{Type: wire.Data, Offset: 1}, []byte("gap")))
	a.Role = ControlOnly
	assert.Error(t, a.Process(&wire.Record{Type: wire.Data}, []byte("early")))
	a.Role = Paused
	assert.NoError(t, a.Process(&wire.Record{Type: wire.Data}, []byte("due")))
	assert.Equal(t, due.Transmit|due.WakeReader|due.Tick, a.takeDue())
	assert.Equal(t, "due", a.read(100))
	assert.Error(t, a.Process(&wire.Record{Type: wire.Update, Ack: 1}, nil), "its report is false")
}

func TestVanishedHostMattersOnlyWithBytesInFlight(t *testing.T) {
	a, _ := newPair(t)
	gone := true
	a.vanished = func() bool { return gone }
	assert.False(t, a.NeedsTicks())
	a.SlowTick()

	gone = false
	a.write("x")
	assert.True(t, a.NeedsTicks())
	a.SlowTick()
	assert.Equal(t, due.Transmit, a.takeDue())

	gone = true
	a.SlowTick()
	assert.Equal(t, due.StreamEnded|due.WakeAll, a.takeDue())
	assert.Equal(t, syscall.ETIMEDOUT, a.stream.End.Cause())
}

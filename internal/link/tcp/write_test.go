package tcp

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wire"
)

func TestBatchHasControlThenItsRationOfPayloadThenTheFin(t *testing.T) {
	a, b := newPair(t)
	data := strings.Repeat("0123456", 20_000)
	a.write(data)
	a.stream.CloseWrite()
	// These two make the batch outgrow its own memory.
	a.SendLine(make([]byte, wire.MaxBody))
	a.Send(wire.Record{Type: wire.Probe}, nil)
	a.takeDue()

	sent := a.send()
	require.Equal(t, []wire.Type{wire.Handshake, wire.Probe, wire.Data, wire.Data, wire.Data, wire.Data, wire.Fin}, types(sent))
	assert.EqualValues(t, len(data), sent[6].Offset, "the Fin overtakes payload")
	assert.Equal(t, due.Tick, a.takeDue())

	assert.Equal(t, []wire.Type{wire.Data}, types(a.send()))
	assert.Equal(t, data, b.read(len(data)))
	assert.Equal(t, link.Traffic{Transfers: 5, Bytes: int64(len(data))}, a.conn.Counters.TCP)
}

func TestReportCountsThePayloadThatItTravelsWith(t *testing.T) {
	a, b := newPair(t)
	a.write("x")
	a.stream.Out.AskAck()
	sent := a.send()
	require.Len(t, sent, 1)
	assert.Equal(t, wire.AckNow, sent[0].Flags)

	b.Role = ControlOnly
	b.Send(wire.Record{Type: wire.Probe}, nil)
	b.send()
	assert.Zero(t, a.stream.Out.Unacked(), "a control record carries a report too")
}

func TestOnlyTheFinOfCloseWakesTheCloser(t *testing.T) {
	a, _ := newPair(t)
	a.stream.CloseWrite()
	a.takeDue()
	assert.Equal(t, []wire.Type{wire.Fin}, types(a.send()))
	assert.Zero(t, a.takeDue())

	a.stream.Close()
	a.takeDue()
	assert.Equal(t, []wire.Type{wire.Fin}, types(a.send()))
	assert.Equal(t, due.WakeAll, a.takeDue())
	assert.True(t, a.stream.End.FinIsWritten())
}

func TestFailedWriteStopsWritingAndLeavesTheEndToTheReader(t *testing.T) {
	a, _ := newPair(t)
	a.socket.failure = syscall.EPIPE
	a.write("x")
	require.True(t, a.writeBatch())
	a.write("y")
	assert.False(t, a.writeBatch())
	assert.False(t, a.stream.End.Ended())
}

package tcp

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

func TestTailFollowsTheFinAndRepeatsNothingThatTheSocketHasCarried(t *testing.T) {
	a, b := newPair(t)
	a.write("socket, ")
	a.send()
	a.Role = Paused
	a.write("link, unsent")
	a.stream.Out.Send(make([]byte, 6))
	require.NoError(t, b.stream.Arrived(6, 0, 0, 0))
	b.stream.Deliver([]byte("link, "), false)

	a.stream.Close()
	a.stream.BeginTail()
	assert.False(t, a.TailWritten())
	sent := a.send()
	require.Equal(t, []wire.Type{wire.Fin, wire.Tail}, types(sent))
	assert.Equal(t, "link, unsent", sent[1].body)
	assert.True(t, a.TailWritten())
	assert.Equal(t, "socket, link, unsent", b.read(99))
	assert.Equal(t, io.EOF, b.stream.EndOfInput())
	assert.Equal(t, []wire.Type{wire.FinAck}, types(b.send()))
}

func TestTailGoesOnFromAnAcknowledgementThatOvertakesIt(t *testing.T) {
	const size = 10 * wire.MaxBody
	a, _ := newPair(t)
	a.Role = Paused
	a.write(strings.Repeat("a", size-1) + "z")
	a.stream.Out.SentFromChunk(size)
	a.stream.Close()
	a.stream.BeginTail()
	a.writeBatch()
	require.False(t, a.TailWritten())

	a.socket.out.Reset()
	require.NoError(t, a.stream.Arrived(0, 0, size-1, 0))
	a.writeBatch()
	assert.Equal(t, "z", a.socket.out.String()[wire.RecordSize:])
	assert.True(t, a.TailWritten())
}

func TestTailWhoseWriteFailedIsNotWritten(t *testing.T) {
	a, _ := newPair(t)
	a.Role, a.socket.failure = Paused, io.ErrClosedPipe
	a.write("lost")
	a.stream.Close()
	a.stream.BeginTail()
	a.writeBatch()
	assert.False(t, a.TailWritten())
}

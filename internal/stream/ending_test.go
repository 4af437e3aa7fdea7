package stream

import (
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

func TestCloseWriteLeavesTheOtherDirectionOpen(t *testing.T) {
	a, b := newPair(t, 100)
	a.CloseWrite()
	a.wantDue(due.WakeAll | due.WriteSocket)
	a.sendFin()
	a.CloseWrite()
	assert.False(t, a.End.RecordDue(), "one Fin is enough")

	assert.Equal(t, syscall.EPIPE, a.End.WriteError())
	assert.Equal(t, io.EOF, b.EndOfInput())
	assert.True(t, b.End.Writable())
	assert.NoError(t, a.EndOfInput())
}

// The last bytes may be an item that concerns no Receive, so delivery need not wake it.
func TestReaderIsWokenWhenPayloadCatchesUpWithTheFin(t *testing.T) {
	a, _ := newPair(t, 100)
	require.NoError(t, a.FinArrived(2, 0))
	a.wantDue(due.WakeAll)
	require.NoError(t, a.Arrived(1, 0, 0, 0))
	a.wantDue(due.Transmit | due.Tick)
	require.NoError(t, a.Arrived(1, 0, 0, 0))
	a.wantDue(due.Transmit | due.Tick | due.WakeReader)
	a.Consumed(2)
	assert.Equal(t, io.EOF, a.EndOfInput())
}

func TestCloserIsWokenWhenTheKernelHasItsFin(t *testing.T) {
	a, _ := newPair(t, 100)
	a.Close()
	a.wantDue(due.WakeAll | due.WriteSocket | due.Tick)
	assert.Equal(t, net.ErrClosed, a.End.WriteError())
	a.sendFin()
	assert.False(t, a.End.FinIsWritten())
	a.FinWritten()
	a.wantDue(due.WakeAll)
	assert.True(t, a.End.FinIsWritten())
}

func TestOneWriteIsDiscardedAfterThePeerCloses(t *testing.T) {
	a, b := newPair(t, 100)
	assert.False(t, b.DiscardWrite(1))
	a.Close()
	a.sendFin()
	assert.False(t, b.DiscardWrite(101), "TCP would have no room for it")
	assert.True(t, b.DiscardWrite(0), "an empty write does not count")
	assert.True(t, b.DiscardWrite(100))
	assert.False(t, b.DiscardWrite(1))
	assert.Equal(t, syscall.EPIPE, b.End.WriteError())
}

func TestBytesThatCrossACloseCountAsTheDiscardedWrite(t *testing.T) {
	a, b := newPair(t, 100)
	b.write([]byte("x"), false)
	a.Close()
	a.sendFin()
	assert.Zero(t, b.Sendable())
	assert.False(t, b.DiscardWrite(1))
}

func TestCloseWithBytesUnreadIsAReset(t *testing.T) {
	a, b := newPair(t, 100)
	b.write([]byte("x"), false)
	b.send(1)
	a.report()
	a.Close()
	a.sendFin()
	assert.False(t, b.DiscardWrite(1))
	assert.Equal(t, syscall.ECONNRESET, b.End.WriteError())
}

func TestCloseGivesUpOnASilentPeer(t *testing.T) {
	a, _ := newPair(t, 100)
	a.CloseWrite()
	a.SlowTick() // It does not count before Close.
	a.Close()
	a.takeDue()
	for range lingerTicks {
		a.SlowTick()
	}
	a.wantDue(0)
	a.SlowTick()
	a.wantDue(due.StreamEnded | due.WakeAll)
	assert.Equal(t, syscall.ETIMEDOUT, a.End.Cause())
}

func TestReaderGetsTheFirstFailureOnceTheLinkIsDrained(t *testing.T) {
	a, _ := newPair(t, 100)
	a.Fail(syscall.ECONNRESET)
	a.Fail(syscall.ETIMEDOUT)
	assert.Equal(t, syscall.ECONNRESET, a.End.WriteError())
	assert.NoError(t, a.EndOfInput(), "the link may still hold bytes")
	a.Drained()
	assert.Equal(t, syscall.ECONNRESET, a.EndOfInput())
}

func TestDishonestEndsAreRefused(t *testing.T) {
	for name, lie := range map[string]func(*end) error{
		"an end before what has arrived": func(e *end) error {
			require.NoError(t, e.Arrived(2, 0, 0, 0))
			return e.FinArrived(1, 0)
		},
		"payload past the end": func(e *end) error {
			require.NoError(t, e.FinArrived(1, 0))
			return e.Arrived(2, 0, 0, 0)
		},
		"an end that moves": func(e *end) error {
			require.NoError(t, e.FinArrived(1, 0))
			return e.FinArrived(2, wire.Closed)
		},
		"a Fin after Close": func(e *end) error {
			require.NoError(t, e.FinArrived(1, wire.Closed))
			return e.FinArrived(1, 0)
		},
		"a FinAck before Close": func(e *end) error {
			e.CloseWrite()
			return e.FinAckArrived()
		},
		"a FinAck with bytes missing": func(e *end) error {
			e.write([]byte("x"), false)
			e.Close()
			return e.FinAckArrived()
		},
	} {
		a, _ := newPair(t, 100)
		assert.Error(t, lie(a), name)
	}
}

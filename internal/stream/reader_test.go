package stream

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
)

func TestWaitingReadGetsStoredBytesAndThenArrivals(t *testing.T) {
	a, b := newPair(t, 100)
	a.write([]byte("abcdefgh"), false)
	a.send(2)
	b.takeDue()
	p := make([]byte, 5)
	b.reader.Begin(p)
	assert.Equal(t, 3, b.reader.Room())
	assert.True(t, b.reader.Reading())
	a.send(1)
	assert.NotZero(t, b.takeDue()&due.WakeReader)
	a.send(5)
	assert.True(t, b.reader.Reading(), "a Read that is full has not ended")
	b.reader.End()
	assert.False(t, b.reader.Reading())

	assert.Equal(t, "abcde", string(p))
	assert.Equal(t, 3, b.Window().Unread())
	assert.Equal(t, "fgh", string(b.read(10)))
}

func TestSliceOfAFinishedReadIsLeftAlone(t *testing.T) {
	a, b := newPair(t, 100)
	p := make([]byte, 5)
	b.reader.Begin(p)
	b.reader.End()
	a.write([]byte("abc"), false)
	a.send(3)
	assert.Equal(t, make([]byte, 5), p)
}

func TestLinkMayKeepWhatAReadHasNoRoomFor(t *testing.T) {
	_, b := newPair(t, 100)
	require.NoError(t, b.Arrived(5, 0, 0, 100))
	b.reader.Begin(make([]byte, 2))
	assert.Equal(t, "cde", string(b.Deliver([]byte("abcde"), true)))
	b.wantDue(due.Transmit | due.WakeReader | due.Tick)
	assert.Empty(t, b.read(10), "nothing was stored")
	assert.Equal(t, 3, b.Window().Unread())
}

func TestTakeChunkGoesOnWhereAReadStopped(t *testing.T) {
	a, b := newPair(t, InitialWindow)
	data := pattern(2*LargeChunk + 10)
	a.write(data, false)
	a.send(len(data))

	got := b.read(7)
	for c, unread := b.reader.TakeChunk(); c != nil; c, unread = b.reader.TakeChunk() {
		got = append(got, unread...)
		c.Release()
	}
	assert.Equal(t, data, got)
	assert.Zero(t, b.Window().Unread())
}

func TestClosedReaderStoresNothing(t *testing.T) {
	a, b := newPair(t, 100)
	a.write([]byte("abcd"), false)
	a.send(2)
	b.Close()
	a.send(2)
	assert.Empty(t, b.read(10))
}

func TestInboxDiscardsAcrossChunks(t *testing.T) {
	var in Inbox
	data := pattern(3 * smallChunk)
	for piece := range slices.Chunk(data, 1000) {
		in.Store(piece)
	}
	got := make([]byte, len(data))
	in.Take(got[:5])
	in.Discard(2 * smallChunk)
	assert.Equal(t, data[2*smallChunk+5:], got[:in.Take(got)])
}

package stream

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

// blockedByte is the arrival of one byte from a sender that has used up the byte window.
func (e *end) blockedByte() { require.NoError(e.t, e.Arrived(1, wire.Blocked, 0, 0)) }

func TestByteWindowDoublesUpToItsBoundAndIsReturnedOnce(t *testing.T) {
	before := growth.Load()
	a, b := newPair(t, InitialWindow)
	for _, want := range []int{2 * InitialWindow, 4 * InitialWindow, MaxWindow, MaxWindow} {
		b.blockedByte()
		assert.Equal(t, want, b.Window().Size())
	}
	assert.EqualValues(t, MaxWindow-InitialWindow, growth.Load()-before)
	assert.True(t, b.ReportDue(), "the sender must hear of it")

	b.Fail(net.ErrClosed)
	b.Fail(net.ErrClosed)
	b.Close()
	a.Fail(net.ErrClosed)
	a.blockedByte() // Nothing would return what an ended stream took.
	assert.Equal(t, before, growth.Load())
}

func TestByteWindowGrowsOnlyIfTheReaderKeepsUp(t *testing.T) {
	for read, want := range map[int]int{48: 100, 49: 200} {
		a, b := newPair(t, 100)
		a.write(pattern(100), false)
		a.send(99)
		b.read(read)
		a.send(1)
		assert.Equal(t, want, b.Window().Size(), "with %d bytes read", read)

		b.read(100)
		a.report()
		assert.Equal(t, want, b.Window().Size(), "a report without payload is no reason to grow")
	}
}

func TestStreamsShareOneAllowanceForGrowth(t *testing.T) {
	const size = MaxWindow / 2
	var grown *end
	for range maxGrowth / size {
		grown, _ = newPair(t, size)
		grown.blockedByte()
		require.Equal(t, MaxWindow, grown.Window().Size())
	}
	late, _ := newPair(t, size)
	late.blockedByte()
	assert.Equal(t, size, late.Window().Size())

	grown.Fail(net.ErrClosed)
	late.blockedByte()
	assert.Equal(t, MaxWindow, late.Window().Size())
}

package rc

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const quarter = minStaging / 4

// stage sends n bytes through staging, and reports whether the peer then sent any frame.
func (e *end) stage(n int) (answered bool) {
	e.t.Helper()
	before := e.peer.Counts().FramesSent
	e.stream.Out.Append(pattern(n), true)
	e.settle()
	e.peer.wantRead(pattern(n))
	return e.peer.Counts().FramesSent > before
}

// withLeastStaging leaves e with credit to spare, and a quarter of the least staging written.
func (e *end) withLeastStaging() {
	e.withLargeSlots()
	e.stage(quarter)
	require.Len(e.t, e.peer.loans.staging.Bytes(), minStaging)
}

func TestSenderWithNothingWaitingHearsOfItsRoomOnlyPastHalf(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, _ *end) {
		a.withLeastStaging()
		assert.False(t, a.stage(quarter))
		assert.True(t, a.stage(1))
	})
}

func TestSenderWithMoreComingHearsOfEachQuarter(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, _ *end) {
		a.withLeastStaging()
		a.stream.Out.Coming = 1
		assert.True(t, a.stage(1))
	})
}

func TestSenderHearsOfRoomThatWasStillBeingReadAtTheLastWord(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		a.withLeastStaging()
		a.stream.Out.Append(pattern(3*quarter), true)
		a.Transmit()
		require.True(t, b.Poll())
		b.Process(true)
		require.True(t, b.Backlog())
		b.SlowTick()
		b.Transmit() // This tells of the first quarter alone.
		b.Process(false)
		b.wantRead(pattern(3 * quarter))

		a.stage(quarter)
		a.stage(quarter)
	})
}

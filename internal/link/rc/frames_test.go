package rc

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/rdma"
)

// rally makes round trips, and returns how many of e's requests asked for a completion.
func (e *end) rally(size, trips int) (completions int) {
	for range trips {
		for _, side := range []*end{e, e.peer} {
			if !side.SendAtOnce(pattern(size)) {
				side.write(pattern(size))
			}
			side.holdsSends = true
			side.settle()
			side.peer.wantRead(pattern(size))
			if side == e {
				completions += len(e.held)
			}
			side.complete(side.held...)
			side.holdsSends, side.held = false, nil
		}
	}
	return completions
}

func TestPingpongNeedsFewCompletionsAndReusesItsFrames(t *testing.T) {
	for size, frames := range map[int]int{300: 1, 700: 1, 8 << 10: 1, 24000: 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, b *end) {
				a.deliverAll(pattern(size))
				b.deliverAll(pattern(size))
				a.rally(size, 20)
				assert.LessOrEqual(t, a.rally(size, 100), 100*frames/(a.sends.depth/2))
				assert.LessOrEqual(t, a.sends.frames.large.Len(), frames)
			})
		})
	}
}

func TestPingpongByRendezvousNeedsFewCompletionsAndReusesItsChunks(t *testing.T) {
	for size, chunks := range map[int]int{eagerLimit + 1: 1, rdma.ChunkSize + 1: 2, 2 * rdma.ChunkSize: 2} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, _ *end) {
				a.rally(size, 20)
				assert.LessOrEqual(t, a.rally(size, 100), 100*3*chunks/(a.sends.depth/2))
				assert.LessOrEqual(t, a.sends.frames.chunks.borrowed, chunks)
			})
		})
	}
}

func TestChunkIsNotReusedBeforeItIsAcknowledged(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		a.deliverAll(pattern(rdma.ChunkSize))
		data := pattern(2 * rdma.ChunkSize)
		a.write(data[:rdma.ChunkSize])
		a.Transmit()
		a.stream.Out.MoveToHeap() // The outbox lets go of the chunk, and the WRITE does not.
		a.write(data[rdma.ChunkSize:])
		assert.Equal(t, 2, a.sends.frames.chunks.borrowed)
		a.settle()
		b.wantRead(data)
	})
}

func TestHeldChunksGoBackWhenIdleOrUnderPressure(t *testing.T) {
	for _, pressed := range []bool{false, true} {
		onMLX5(t, func(t *testing.T, a, _ *end) {
			a.deliverAll(pattern(rdma.ChunkSize))
			if pressed {
				a.press()
			} else {
				a.slowTicks(maxIdleTicks)
			}
			require.Equal(t, 1, a.sends.frames.chunks.borrowed)
			assert.True(t, a.NeedsTicks())
			a.slowTicks(1)
			assert.Zero(t, a.sends.frames.chunks.borrowed)
			assert.False(t, a.NeedsTicks())
		})
	}
}

func TestLongWriteKeepsNoChunks(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, _ *end) {
		a.deliverAll(pattern((quietChunks + 1) * rdma.ChunkSize))
		assert.Zero(t, a.sends.frames.chunks.borrowed)
	})
}

func TestFrozenPeerKeepsNoChunks(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, _ *end) {
		a.deliverAll(pattern(rdma.ChunkSize))
		require.Equal(t, 1, a.sends.frames.chunks.borrowed)
		for a.SendAtOnce(pattern(1)) {
			a.poll()
		}
		require.Zero(t, a.credits.Room())
		assert.Zero(t, a.sends.frames.chunks.borrowed)
	})
}

// withLargeSlots leaves e with credit for large frames, and none of them held.
func (e *end) withLargeSlots() {
	e.deliverAll(pattern(eagerLimit))
	e.deliverAll(pattern(eagerLimit))
	e.sends.frames.returnDue, e.controlPending = true, true
	e.settle()
	require.Zero(e.t, e.sends.frames.large.Len())
	require.Equal(e.t, rdma.SlotSize, e.credits.Room())
}

func TestFrameIsNotReusedBeforeItIsAcknowledged(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		a.withLargeSlots()
		data := pattern(2000)
		require.True(t, a.SendAtOnce(data[:1000]))
		require.True(t, a.SendAtOnce(data[1000:]))
		assert.Equal(t, 2, a.sends.frames.large.Len())
		a.settle()
		b.wantRead(data)
	})
}

func TestHeldFramesGoBackWhenIdleOrUnderPressure(t *testing.T) {
	for _, pressed := range []bool{false, true} {
		onMLX5(t, func(t *testing.T, a, _ *end) {
			a.withLargeSlots()
			a.deliverAll(pattern(1000))
			if pressed {
				a.press()
			} else {
				a.slowTicks(maxIdleTicks)
			}
			require.Equal(t, 1, a.sends.frames.large.Len())
			assert.True(t, a.NeedsTicks())
			a.slowTicks(1)
			assert.Zero(t, a.sends.frames.large.Len())
			assert.False(t, a.NeedsTicks())
		})
	}
}

func TestFrozenPeerKeepsNoFrames(t *testing.T) {
	for _, last := range []int{1, 1000} {
		onMLX5(t, func(t *testing.T, a, _ *end) {
			a.withLargeSlots()
			require.True(t, a.SendAtOnce(pattern(1000)))
			for a.SendAtOnce(pattern(last)) {
				a.poll()
			}
			require.Zero(t, a.credits.Room())
			assert.Zero(t, a.sends.frames.large.Len())
		})
	}
}

func TestWriteWhoseFrameIsRefusedDoesNotWaitForAnAcknowledgement(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		a.withLargeSlots()
		data := pattern(3000)
		require.True(t, a.SendAtOnce(data[:1000]))
		a.sends.frames.refused = true
		a.write(data[1000:])
		a.settle()
		b.wantRead(data)
	})
}

func TestLongFrameOnIWARPHasItsOwnCompletion(t *testing.T) {
	simulate(t, simdev.CXGB4(), func(t *testing.T, a, b *end) {
		a.withLargeSlots()
		b.withLargeSlots()
		assert.Equal(t, 10, a.rally(1000, 10))
	})
}

func TestLateCompletionsStopFramesWhenTheQueueIsFull(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		data := pattern(2 * maxSlots * rdma.SlotSize)
		a.stream.Out.Append(data, false)
		a.settle()
		b.wantRead(data)
		require.Equal(t, b.receives.depth, b.receives.wantLargeSlots)

		a.holdsSends = true
		a.stream.Out.Append(data, false)
		a.settle()
		assert.EqualValues(t, a.sends.depth-1, a.sends.posted-a.sends.retired)
		assert.Positive(t, a.credits.Room(), "credit is not what holds it up")

		a.holdsSends = false
		a.complete(a.held...)
		a.settle()
		b.wantRead(data)
	})
}

func TestChunkThatHasGoneBackCostsNoFrameOnIWARP(t *testing.T) {
	simulate(t, simdev.CXGB4(), func(t *testing.T, a, _ *end) {
		a.deliverAll(pattern(rdma.ChunkSize))
		require.Zero(t, a.sends.frames.chunks.borrowed)
		sent := a.Counts().FramesSent
		a.slowTicks(maxIdleTicks + 1)
		assert.Equal(t, sent, a.Counts().FramesSent)
	})
}

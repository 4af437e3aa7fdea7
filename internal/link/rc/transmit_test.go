package rc

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

func TestShortWritesGoEagerlyAndLongOnesThroughStaging(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		var eager int64
		for _, n := range []int{1, frameSize - wire.HeaderSize, frameSize, rdma.SlotSize, eagerLimit} {
			a.deliverAll(pattern(n))
			eager += int64(n)
		}
		a.deliverAll(pattern(eagerLimit + 1))
		a.deliverAll(pattern(6 * rdma.ChunkSize)) // It is more than the staging that was lent.

		assert.Equal(t, eager, a.counters.Eager.Bytes)
		assert.EqualValues(t, eagerLimit+1+6*rdma.ChunkSize, a.counters.Rendezvous.Bytes)
		assert.False(t, a.stream.Out.HoldsPinned())
		assert.Equal(t, a.Counts().FramesSent, b.Counts().FramesArrived)
		assert.Equal(t, b.Counts().FramesSent, a.Counts().FramesArrived)
	})
}

func TestShortEndSharesTheFrameOfItsChunk(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		for range 4 {
			a.deliverAll(pattern(rdma.ChunkSize))
		}
		require.Len(t, b.loans.staging.Bytes(), 4*rdma.ChunkSize)
		// Staging wraps in the third write, whose WRITEs then lie apart.
		for _, c := range []struct{ size, writes, frames int }{
			{rdma.ChunkSize + 1, 2, 1},
			{2*rdma.ChunkSize - 1, 2, 2},
			{rdma.ChunkSize + stream.ShortEnd, 2, 2},
			{rdma.ChunkSize + stream.ShortEnd, 2, 1},
		} {
			data, writes, frames := pattern(c.size), a.counters.Rendezvous.Transfers, a.Counts().FramesSent
			a.write(data)
			a.stream.Out.AskAck()
			a.Transmit()
			assert.EqualValues(t, c.writes, a.counters.Rendezvous.Transfers-writes, "%+v", c)
			assert.EqualValues(t, c.frames, a.Counts().FramesSent-frames, "%+v", c)
			a.settle()
			b.wantRead(data)
		}
	})
}

func TestFloorAloneCarriesEverythingBothWays(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		a.refuseRegistrations()
		b.refuseRegistrations()
		data := pattern(2 * eagerLimit)
		b.write(data)
		a.deliverAll(data)
		a.wantRead(data)
		assert.Zero(t, a.receives.largeSlots+b.receives.largeSlots)
		assert.EqualValues(t, len(data), a.counters.Eager.Bytes)
	})
}

func TestBytesGoEagerlyWhenStagingIsDeclined(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		b.refuseRegistrations()
		a.deliverAll(pattern(2 * eagerLimit))
		assert.Zero(t, a.counters.Rendezvous)
		assert.False(t, a.stream.Out.PinnedSource.WantsPinned(), "the next write would only be declined too")
	})
}

func TestShortWriteGoesAtOnceOnlyWithNothingInItsWay(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		assert.False(t, a.SendAtOnce(nil))
		assert.False(t, a.SendAtOnce(pattern(maxInline-wire.HeaderSize+1)))
		require.True(t, a.SendAtOnce([]byte("a")))
		assert.Equal(t, due.Tick, a.takeDue())

		a.write([]byte("b"))
		assert.False(t, a.SendAtOnce([]byte("?")), "it would overtake")
		a.Transmit()
		assert.Equal(t, due.Transmit|due.Tick, a.takeDue())
		require.True(t, a.SendAtOnce([]byte("c")))
		assert.False(t, a.SendAtOnce([]byte("?")), "it has no credit")

		b.poll()
		assert.Equal(t, due.Transmit|due.WakeReader|due.Tick, b.takeDue())
		b.wantRead([]byte("abc"))
	})
}

func TestPingpongNeverFillsTheSendQueue(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		for range 3 * maxRequests {
			for _, e := range []*end{a, b} {
				require.True(t, e.SendAtOnce([]byte("ball")))
				e.peer.poll()
				e.peer.wantRead([]byte("ball"))
			}
		}
		assert.EqualValues(t, 3*maxRequests, a.Counts().FramesSent)
	})
}

func TestStallIsCountedOnceAndEndsWithCredit(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		data := pattern(3*(frameSize-wire.HeaderSize) + 1)
		a.write(data)
		a.Transmit()
		a.Transmit()
		assert.Equal(t, 1, a.stream.Sendable())
		a.settle()
		b.wantRead(data)
		assert.EqualValues(t, 1, a.counters.CreditStalls)
	})
}

func TestWriterIsWokenWhenALateCompletionFreesItsChunk(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, _ *end) {
		a.holdsSends = true
		a.deliverAll(pattern((quietChunks + 1) * rdma.ChunkSize))
		a.takeDue()
		a.complete(a.held...)
		assert.Equal(t, due.WakeWriter, a.takeDue())
	})
}

// placeCounter is a consumer that also takes placed bytes.
type placeCounter struct {
	*stream.Reader
	placed int
}

func (c *placeCounter) ConsumePlaced(n int) error {
	c.placed += n
	return nil
}

func TestPlacedBytesGoFromBufferToBuffer(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		consumer := &placeCounter{Reader: b.reader}
		b.stream.Consumer = consumer
		data := pattern(maxWrite + 5)
		from, to := a.newPart(data), b.newPart(make([]byte, len(data)))
		place := b.announce(b.messageKey(to, len(data)))

		a.write([]byte("before "))
		a.stream.Out.AppendPart(from, place, true)
		a.write([]byte("after"))
		a.stream.Out.AskAck()
		a.settle()

		b.wantRead([]byte("before after"))
		assert.Equal(t, data, to.Bytes)
		assert.Equal(t, len(data), consumer.placed)
		assert.Equal(t, link.Traffic{Transfers: 2, Bytes: int64(len(data))}, a.counters.Direct)
		assert.False(t, retained(from))
	})
}

func TestBufferThatCannotBePinnedGoesAsPayload(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		part := a.newPart(pattern(1000))
		a.refuseRegistrations()
		assert.Error(t, a.Register(part))
		a.stream.Out.AppendPart(part, buffer.Remote{}, true)
		a.settle()
		b.wantRead(part.Bytes)
		assert.EqualValues(t, 1000, a.counters.Copied)
	})
}

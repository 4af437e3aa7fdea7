package rc

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/rdma"
)

// Put starts to write the first n bytes of p, which lies in part if that is valid.
func (e *end) Put(to buffer.Remote, p []byte, part buffer.Part) (n int, ok bool) {
	return e.startChain(false, p, part, buffer.Run{Size: len(p), Remote: to})
}

// Get is Put for reading into p.
func (e *end) Get(from buffer.Remote, p []byte, part buffer.Part) (n int, ok bool) {
	return e.startChain(true, p, part, buffer.Run{Size: len(p), Remote: from})
}

// startChain cuts the first run down to the link's room.
func (e *end) startChain(read bool, local []byte, part buffer.Part, runs ...buffer.Run) (n int, ok bool) {
	c := buffer.Chain{Read: read, Local: local, Runs: runs}
	if part.Valid() {
		c.Lease, _ = e.Lease(part, len(local), read)
	}
	if c.Lease != nil {
		defer c.Lease.Release()
	}
	most, room, ok := e.Room(c.Lease != nil)
	if most == 0 {
		return 0, ok
	}
	runs[0].Size = min(runs[0].Size, room)
	return e.Start(&c), true
}

// takes returns a check that a Put or a Get has started on n bytes.
func (e *end) takes(n int) func(int, bool) {
	return func(got int, ok bool) {
		e.t.Helper()
		require.True(e.t, ok, "the device was refused")
		require.Equal(e.t, n, got)
	}
}

func TestHeapBytesBounceAndTransfersEndInOrder(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		memory, place := b.expose([]byte("......"))
		operand := []byte("abc")
		a.takes(3)(a.Put(place.Plus(1), operand, buffer.Part{}))
		clear(operand) // It is the caller's again.
		a.takes(6)(a.Get(place, make([]byte, 6), buffer.Part{}))
		a.settle()

		assert.Equal(t, ".abc..", string(memory))
		assert.Equal(t, []string{"", ".abc.."}, a.fetched)
		assert.EqualValues(t, 2, a.Counts().Transfers)
		assert.Equal(t, a.qp.Port().IWARP, a.NeedsFence())
	})
}

func TestBufferIsUsedInPlaceExceptByAnIWARPRead(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		data := pattern(rdma.FloorSize + 1)
		_, place := b.expose(make([]byte, len(data)))
		from, to := a.newPart(data), a.newPart(make([]byte, len(data)))
		a.takes(len(data))(a.Put(place, from.Bytes, from))
		a.takes(len(data))(a.Get(place, to.Bytes, to))
		assert.True(t, retained(from))
		a.settle()

		assert.False(t, retained(from) || retained(to))
		if a.qp.Port().IWARP {
			assert.Equal(t, []string{"", string(data)}, a.fetched)
		} else {
			assert.Equal(t, []string{"", ""}, a.fetched)
			assert.Equal(t, data, to.Bytes)
		}
	})
}

func TestOnIWARPOnlyItsOwnCompletionEndsARead(t *testing.T) {
	simulate(t, simdev.IRDMA(), func(t *testing.T, a, b *end) {
		_, place := b.expose([]byte("ab"))
		a.holdsSends = true
		a.takes(1)(a.Get(place, make([]byte, 1), buffer.Part{}))
		a.takes(1)(a.Get(place.Plus(1), make([]byte, 1), buffer.Part{}))
		a.deliverAll([]byte("a SEND"))
		require.Len(t, a.held, 3)
		first, second, send := a.held[0], a.held[1], a.held[2]

		a.complete(send)
		assert.Empty(t, a.fetched)
		assert.Equal(t, first.ID-1, a.sends.retired, "the READs still have their entries")
		a.complete(first)
		assert.Equal(t, []string{"a"}, a.fetched)
		a.complete(second)
		assert.Equal(t, []string{"a", "b"}, a.fetched)
		assert.Equal(t, send.ID, a.sends.retired)
	})
}

func TestTransfersLeavePartOfTheSendQueueForFrames(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		_, place := b.expose([]byte("."))
		a.holdsSends = true
		for range a.sends.depth - frameEntries {
			a.takes(1)(a.Put(place, []byte("x"), buffer.Part{}))
		}
		a.takes(0)(a.Put(place, []byte("x"), buffer.Part{}))
		a.deliverAll([]byte("a frame"))

		a.complete(a.held...)
		assert.Len(t, a.fetched, a.sends.depth-frameEntries)
		a.takes(1)(a.Put(place, []byte("x"), buffer.Part{}))
	})
}

func TestBounceRingWrapsWithoutOverwritingWhatIsInFlight(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		data := pattern(maxBounceRing + 3*maxBouncePiece)
		_, place := b.expose(data)
		a.holdsSends = true
		waits := 0
		for at := 0; at < len(data); {
			n, ok := a.Get(place.Plus(at), make([]byte, min(len(data)-at, 50_000)), buffer.Part{})
			require.True(t, ok)
			at += n
			a.settle()
			if n == 0 {
				a.complete(a.held[waits])
				waits++
			}
		}
		a.complete(a.held[waits:]...)
		assert.Positive(t, waits)
		assert.True(t, string(data) == strings.Join(a.fetched, ""))
	})
}

func TestBounceRingIsALoan(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		_, place := b.expose([]byte("."))
		a.takes(1)(a.Put(place, []byte("x"), buffer.Part{}))
		for range 2 * maxIdleTicks {
			a.SlowTick()
		}
		assert.True(t, a.NeedsTicks(), "a transfer is using it")
		a.settle()
		a.SlowTick()
		assert.False(t, a.NeedsTicks())

		a.refuseRegistrations()
		_, ok := a.Put(place, []byte("x"), buffer.Part{})
		assert.False(t, ok, "the library must do it")
		assert.True(t, a.NeedsTicks(), "only a tick forgets the refusal")
	})
}

package rc

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// readWaiting is a Read of n bytes that polls for itself.
func (e *end) readWaiting(n int) []byte {
	p := make([]byte, n)
	e.reader.Begin(p)
	defer e.reader.End()
	if !e.Backlog() {
		e.Poll()
	}
	e.Process(true)
	return p[:n-e.reader.Room()]
}

func TestWaitingReadLeavesWhatItHasNoRoomFor(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		for _, word := range []string{"abcde", "fg", "hij"} {
			require.True(t, a.SendAtOnce([]byte(word)))
		}
		for _, want := range []string{"ab", "cd", "ef"} {
			assert.Equal(t, want, string(b.readWaiting(2)))
			assert.True(t, b.Backlog())
			b.wantRead(nil)
		}

		b.takeDue()
		b.Process(false)
		assert.False(t, b.Backlog())
		assert.True(t, b.work.Has(due.WakeReader))
		b.wantRead([]byte("ghij"))
	})
}

func TestMemoryOfABacklogIsNotGivenToThePeer(t *testing.T) {
	for name, large := range map[string]bool{"slots": false, "staging": true} {
		t.Run(name, func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, b *end) {
				a.deliverAll(pattern(eagerLimit + 1)) // That borrows staging of a few chunks.
				data := pattern(6 * rdma.ChunkSize)
				a.stream.Out.Append(data, large)

				var got []byte
				for range len(data) / 1000 {
					a.poll()
					a.Transmit()
					got = append(got, b.readWaiting(5000)...)
					b.Transmit()
				}
				assert.Equal(t, data, got)
			})
		})
	}
}

func TestFrameThatBreaksTheRulesIsTheLastToBeBelieved(t *testing.T) {
	count := func(n uint64) []byte { return wire.AppendCount(nil, n) }
	for name, c := range map[string]struct {
		op     wire.Op
		body   []byte
		offset uint64
	}{
		"an unknown type":           {op: 99},
		"payload out of turn":       {wire.OpData, []byte("x"), 1},
		"a target nobody asked for": {op: wire.OpTarget, body: wire.AppendTarget(nil, 1, 1, 1)},
		"a write with no staging":   {op: wire.OpWritten, body: count(1)},
		"bytes with no place":       {op: wire.OpPlaced, body: count(1)},
		"more than an int holds":    {op: wire.OpPlaced, body: count(1 << 63)},
		"vacating no staging":       {op: wire.OpVacated, body: count(1)},
		"a return with no recall":   {op: wire.OpReturn},
	} {
		t.Run(name, func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, b *end) {
				a.seal(a.sends.draft(c.op, c.body).frame, c.op, 0, c.offset)
				a.write([]byte("honest"))
				a.Transmit()
				b.poll()
				assert.ErrorIs(t, b.stream.End.Cause(), syscall.EPROTO)
				assert.Equal(t, due.StreamEnded, b.takeDue()&(due.StreamEnded|due.LinkFailed))
				b.wantRead(nil)
			})
		})
	}
}

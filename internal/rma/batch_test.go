package rma

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/wire"
)

// fuzzedSegments decodes three bytes for each. Most lie within 256 bytes, a few do not,
// and many follow on from the one before.
func fuzzedSegments(script []byte) (all []Segment) {
	var s Segment
	for b := range slices.Chunk(script[:len(script)/3*3], 3) {
		s = Segment{Local: s.Local + s.Size, Remote: s.Remote + s.Size, Size: int(b[2]&63) - int(b[2]/255)*64}
		if b[2]&64 == 0 {
			s.Local, s.Remote = int(b[0])-1, int(b[1])-1
		}
		all = append(all, s)
	}
	return all
}

// FuzzBatch compares a batch with plain copies, whatever its segments, its device, and
// the moment at which that is lost.
func FuzzBatch(f *testing.F) {
	honest := []byte{1, 101, 40, 0, 0, 64 + 9, 0, 0, 64, 30, 1, 63, 200, 120, 1, 20, 110, 33, 150, 7, 50, 99, 190, 60}
	for setup := range byte(16) {
		f.Add(setup, 3*setup, setup%5, honest)
		f.Add(setup, byte(255), byte(255), honest)
		f.Add(setup, setup, setup, append(slices.Clone(honest), 16*setup, 250, 255-15*setup))
	}
	f.Fuzz(func(t *testing.T, setup, piece, stepsBeforeLoss byte, script []byte) {
		const size = 256
		a, b := newLinkedPair(t)
		a.device.pins, a.device.iwarp, b.device.refuses = setup&1 != 0, setup&2 != 0, setup&4 != 0
		a.device.piece, a.device.depth = 1+int(piece), 2
		w, memory := b.expose(size, allRights)
		local := newPart(make([]byte, size))
		for i := range size {
			memory.Bytes[i], local.Bytes[i] = byte(i), byte(7*i+3)
		}
		wantMemory, wantLocal := slices.Clone(memory.Bytes), slices.Clone(local.Bytes)

		r := Request{Verb: wire.Get, Window: w.ID(), Part: local, Result: local.Bytes}
		if setup&8 != 0 {
			r.Verb, r.Operand, r.Result = wire.Put, local.Bytes, nil
		}
		segments := fuzzedSegments(script)
		r.Batch(segments)
		c := a.submit(r)
		for range stepsBeforeLoss {
			a.complete(min(1, len(a.device.pending)))
		}
		a.loseLink()
		a.settle()
		err := a.result(c)

		bad := slices.IndexFunc(segments, func(s Segment) bool {
			return min(s.Local, s.Remote, s.Size) < 0 || max(s.Local, s.Remote)+s.Size > size
		})
		if bad >= 0 {
			require.ErrorIs(t, err, ErrOutOfBounds)
			require.ErrorContains(t, err, fmt.Sprintf("segment %d ", bad))
			segments = nil
		} else {
			require.NoError(t, err)
		}
		for _, s := range segments {
			if r.Verb == wire.Put {
				copy(wantMemory[s.Remote:][:s.Size], wantLocal[s.Local:])
			} else {
				copy(wantLocal[s.Local:][:s.Size], wantMemory[s.Remote:])
			}
		}
		require.True(t, bytes.Equal(wantMemory, memory.Bytes) && bytes.Equal(wantLocal, local.Bytes))
		require.False(t, retained(local))
		a.wantIdle()
	})
}

func TestRunsStopAtEachSpanAndAtOneWithoutAKey(t *testing.T) {
	const span = 1 << wire.MinSpanShift
	keys := windowKeys{shift: wire.MinSpanShift}
	keys.set(0, buffer.Remote{Addr: 0, Key: 10})
	keys.set(1, buffer.Remote{Addr: span, Key: 11})
	keys.set(3, buffer.Remote{Addr: 500, Key: 13})
	ss := segments{{0, span + 5, 1}, {10, span - 2, 6}, {20, 3*span + 1, 2}, {30, 2*span - 1, 9}}

	runs, size, end := ss.gather(make([]buffer.Run, 8), 100, position{}, &keys)
	require.Equal(t, []buffer.Run{
		{Local: 0, Size: 1, Remote: buffer.Remote{Addr: span + 5, Key: 11}},
		{Local: 10, Size: 2, Remote: buffer.Remote{Addr: span - 2, Key: 10}},
		{Local: 12, Size: 4, Remote: buffer.Remote{Addr: span, Key: 11}},
		{Local: 20, Size: 2, Remote: buffer.Remote{Addr: 501, Key: 13}},
		{Local: 30, Size: 1, Remote: buffer.Remote{Addr: 2*span - 1, Key: 11}},
	}, runs)
	require.Equal(t, 10, size)
	require.Equal(t, position{segment: 3, offset: 1}, end)
}

// On iWARP a WRITE completes once it has left, and may yet be lost with its link.
func TestPutBatchRepeatsWritesThatNoFenceHasConfirmed(t *testing.T) {
	for completed := 1; completed <= 3; completed++ {
		a, b := newLinkedPair(t)
		a.device.iwarp, a.device.piece = true, 2
		w, memory := b.expose(6, allRights)
		r := inBuffer(put(w, 0, "abcdef"))
		r.Batch([]Segment{{0, 3, 3}, {3, 0, 3}})
		c := a.submit(r)
		require.Len(t, a.device.pending, 3)
		for range completed {
			a.Initiator.TransferDone(nil) // Its bytes have not moved.
			a.Advance()
		}
		require.False(t, c.CallMayReturn())

		a.loseLink()
		a.settle()
		require.NoError(t, a.result(c))
		require.Equal(t, "defabc", string(memory.Bytes), "after %d completions", completed)
		a.wantIdle()
	}
}

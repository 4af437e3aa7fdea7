package conformance

import (
	"bytes"
	"context"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var windowPromises = []messagePromise{
	{"Put and Get move every size", putAndGetMoveEverySize},
	{"operations take effect in order", operationsTakeEffectInOrder},
	{"operations pass messages that nobody receives", operationsPassUnreceivedMessages},
	{"Get is not passed by messages", getIsNotPassedByMessages},
	{"atomics are exact across connections", atomicsAreExact},
	{"every reduction of every type", everyReduction},
	{"honest mistakes touch nothing", honestMistakesTouchNothing},
	{"Revoke ends the peer's writes", revokeEndsWrites},
}

func putAndGetMoveEverySize(r *rig.MessageRig) {
	a, b := r.Pair()
	memory, h := r.Expose(b, MiB+100, conn.MayGet|conn.MayPut)
	total := 0
	for _, n := range []int{0, 1, 63, 4097, 32 * KiB, 100 * KiB, MiB + 1} {
		got := make([]byte, n)
		require.NoError(r, a.Put(r.Ctx, h, 7, testbed.Bytes(1, n)))
		require.NoError(r, a.Flush(r.Ctx))
		require.NoError(r, rig.CheckBytes(memory.Bytes()[7:7+n], 1, n))
		require.NoError(r, a.Get(r.Ctx, h, 7, got))
		require.NoError(r, rig.CheckBytes(got, 1, n))

		back := r.Kept(r.Client, 3, n)
		require.NoError(r, a.PutBuffer(r.Ctx, h, 7, r.Alloc(r.Client, 2, n)))
		require.NoError(r, a.GetBuffer(r.Ctx, h, 7, rig.Whole(back)))
		require.NoError(r, a.Flush(r.Ctx))
		require.NoError(r, rig.CheckBytes(back.Bytes(), 2, n))
		assert.Zero(r, memory.Bytes()[6]|memory.Bytes()[7+n], "the neighbours are untouched")
		total += 4 * n
	}
	if r.Pins {
		assert.EqualValues(r, total, a.Stats().OneSided.Bytes, "the device did it all")
	}
}

func operationsTakeEffectInOrder(r *rig.MessageRig) {
	a, b := r.Pair()
	memory, h := r.Expose(b, 8*300, conn.MayGet|conn.MayPut|conn.MayUpdate)
	before := r.Kept(r.Client, 0, 8)
	for i := range 300 { // More than may be under way.
		require.NoError(r, a.Put(r.Ctx, h, 8*i, bytes.Repeat([]byte{1}, 8)))
		require.NoError(r, a.Put(r.Ctx, h, 8*i, make([]byte, 8)))
		if i%30 == 0 {
			require.NoError(r, conn.Accumulate(r.Ctx, a, h, 8*i, conn.Sum, []int64{5}))
			require.NoError(r, a.GetBuffer(r.Ctx, h, 8*i, rig.Whole(before)))
			require.NoError(r, a.Put(r.Ctx, h, 8*i, make([]byte, 8)))
		}
	}
	require.NoError(r, a.Flush(r.Ctx))
	assert.Equal(r, make([]int64, 300), rig.Numbers[int64](memory))
	assert.Equal(r, []int64{5}, rig.Numbers[int64](before))
}

func operationsPassUnreceivedMessages(r *rig.MessageRig) {
	a, b := r.Pair()
	_, h := r.Expose(b, 8, conn.MayUpdate)
	stuck := rig.Start(func() error { return a.Send(r.Ctx, testbed.Bytes(1, MiB)) })
	testbed.Eventually(r, "the window is full", func() bool { return b.Stats().BytesCopied > 448*KiB })

	for want := range uint64(3) {
		old, err := a.FetchAdd(r.Ctx, h, 0, 1)
		require.NoError(r, err)
		require.Equal(r, want, old)
	}
	assert.LessOrEqual(r, b.Stats().BytesCopied, int64(512*KiB))
	require.NoError(r, r.Expect(b, 1, MiB))
	require.NoError(r, stuck())
}

// On siw a SEND can complete before a READ that was posted ahead of it.
func getIsNotPassedByMessages(r *rig.MessageRig) {
	a, b := r.Pair()
	const gets, n = 150, 16
	memory := r.Kept(r.Server, 1, gets*n)
	_, h := r.Open(b, memory, conn.MayGet)
	got, p := r.Kept(r.Client, 2, gets*n), make([]byte, KiB)
	for at := 0; at < gets*n; at += n {
		require.NoError(r, errors.Join(a.GetBuffer(r.Ctx, h, at, got.Slice(at, at+n)), a.Send(r.Ctx, p), a.Flush(r.Ctx)))
		require.Equal(r, memory.Bytes()[at:at+n], got.Bytes()[at:at+n], "at %d", at)
	}
}

func atomicsAreExact(r *rig.MessageRig) { addTogether(r, 3, 60) }

// addTogether has each client add to a counter, a locked counter and a vector. The
// server adds to the counter too.
func addTogether(r *rig.MessageRig, clients, times int) {
	const counter, lock, locked, vector, length = 0, 8, 16, 24, 64
	memory := r.Kept(r.Server, 0, vector+8*length)
	clear(memory.Bytes())
	ones := make([]float64, length)
	for i := range ones {
		ones[i] = float64(i)
	}

	work := []func() error{func() error {
		for range times {
			atomic.AddUint64(&rig.Numbers[uint64](memory)[counter], 1)
			time.Sleep(10 * time.Microsecond)
		}
		return nil
	}}
	var sumOfOld atomic.Uint64
	for range clients {
		a, b := r.Pair()
		_, h := r.Open(b, memory, conn.MayUpdate)
		work = append(work, func() (err error) {
			err = rig.InParallel(times, min(times/20, 64), func(int) error {
				old, err := a.FetchAdd(r.Ctx, h, counter, 1<<32)
				sumOfOld.Add(old >> 32)
				return errors.Join(err, conn.Accumulate(r.Ctx, a, h, vector, conn.Sum, ones))
			})
			for held := uint64(1); held != 0 && err == nil; {
				held, err = a.CompareAndSwap(r.Ctx, h, lock, 0, 1)
			}
			was := make([]uint64, 1)
			return errors.Join(err,
				conn.GetAccumulate(r.Ctx, a, h, locked, conn.Max, []uint64{0}, was),
				conn.Accumulate(r.Ctx, a, h, locked, conn.Replace, []uint64{was[0] + 1}),
				conn.Accumulate(r.Ctx, a, h, lock, conn.Replace, []uint64{0}), a.Flush(r.Ctx))
		})
	}
	require.NoError(r, rig.All(work...))

	total := uint64(clients * times)
	assert.Equal(r, []uint64{total<<32 + uint64(times), 0, uint64(clients)}, rig.Numbers[uint64](memory)[:3])
	assert.Equal(r, total*(total-1)/2, sumOfOld.Load(), "each value was fetched once")
	for i, got := range rig.Numbers[float64](memory)[3:] {
		require.Equal(r, float64(i)*float64(total), got)
	}
}

func everyReduction(r *rig.MessageRig) {
	a, b := r.Pair()
	memory, h := r.Expose(b, 16, conn.MayUpdate)
	reduces(r, a, h, memory, []int64{-3, 4}, []int64{2, -9}, []int64{-1, -5}, []int64{-3, -9}, []int64{2, 4})
	reduces(r, a, h, memory, []uint64{math.MaxUint64, 4}, []uint64{2, 9}, []uint64{1, 13}, []uint64{2, 4}, []uint64{math.MaxUint64, 9})
	reduces(r, a, h, memory, []float64{-0.5, 4}, []float64{-2, 0.25}, []float64{-2.5, 4.25}, []float64{-2, 0.25}, []float64{-0.5, 4})
}

func reduces[T conn.Number](r *rig.MessageRig, c *conn.MessageConn, h conn.Handle, memory conn.Buffer, there, sent, sum, least, most []T) {
	for by, want := range map[conn.Reduction][]T{conn.Sum: sum, conn.Min: least, conn.Max: most, conn.Replace: sent} {
		copy(rig.Numbers[T](memory), there)
		old := make([]T, len(sent))
		require.NoError(r, conn.GetAccumulate(r.Ctx, c, h, 0, by, sent, old))
		assert.Equal(r, there, old)
		assert.Equal(r, want, rig.Numbers[T](memory), "reduction %d", by)
	}
}

func honestMistakesTouchNothing(r *rig.MessageRig) {
	a, b := r.Pair()
	other, otherServer := r.Pair()
	memory, h := r.Expose(b, 64, conn.MayGet|conn.MayPut|conn.MayUpdate)
	_, readOnly := r.Open(b, memory, conn.MayGet)
	_, writeOnly := r.Open(b, memory, conn.MayPut)
	_, foreign := r.Open(otherServer, memory, conn.MayPut)
	w, revoked := r.Open(b, memory, conn.MayPut)
	require.NoError(r, w.Revoke(r.Ctx))
	require.NoError(r, w.Revoke(r.Ctx))

	ones := bytes.Repeat([]byte{1}, 8)
	second := func(_ uint64, err error) error { return err }
	exposing := func(part conn.Buffer, rights conn.Rights) error {
		_, err := b.Expose(r.Ctx, part, rights)
		_ = part.Release()
		return err
	}
	released := rig.Whole(memory)
	require.NoError(r, released.Release())
	for i, c := range []struct{ want, got error }{
		{conn.ErrOutOfBounds, a.Put(r.Ctx, h, 57, ones)},
		{conn.ErrOutOfBounds, a.Put(r.Ctx, h, -1, ones)},
		{conn.ErrOutOfBounds, a.Get(r.Ctx, h, math.MaxInt, ones)},
		{conn.ErrOutOfBounds, second(a.FetchAdd(r.Ctx, h, 64, 1))},
		{conn.ErrMisaligned, second(a.FetchAdd(r.Ctx, h, 4, 1))},
		{conn.ErrMisaligned, conn.Accumulate(r.Ctx, a, h, 1, conn.Sum, []int64{1})},
		{conn.ErrMisaligned, exposing(memory.Slice(4, 20), conn.MayUpdate)},
		{conn.ErrNoRights, a.Put(r.Ctx, readOnly, 0, ones)},
		{conn.ErrNoRights, a.Get(r.Ctx, writeOnly, 0, ones)},
		{conn.ErrNoRights, second(a.CompareAndSwap(r.Ctx, writeOnly, 0, 0, 1))},
		{conn.ErrRevoked, a.Put(r.Ctx, revoked, 0, ones)},
		{conn.ErrForeignHandle, a.Put(r.Ctx, foreign, 0, ones)},
		{conn.ErrForeignHandle, other.Put(r.Ctx, h, 0, ones)},
		{conn.ErrForeignHandle, b.Put(r.Ctx, h, 0, ones)},
		{conn.ErrForeignHandle, a.Put(r.Ctx, conn.Handle{}, 0, ones)},
		{conn.ErrReleased, a.PutBuffer(r.Ctx, h, 0, released)},
		{conn.ErrReleased, released.Release()},
		{conn.ErrReadOnly, exposing(r.Server.RegisterReadOnly(make([]byte, 8)), conn.MayPut)},
	} {
		assert.ErrorIs(r, c.got, c.want, "mistake %d", i)
	}
	assert.ErrorContains(r, exposing(rig.Whole(memory), 0), "not rights")
	assert.ErrorContains(r, conn.Accumulate(r.Ctx, a, h, 0, 9, []int64{1}), "not a reduction")
	assert.ErrorContains(r, conn.GetAccumulate(r.Ctx, a, h, 0, conn.Sum, []int64{1}, nil), "room for 0")

	require.NoError(r, a.Flush(r.Ctx))
	assert.Equal(r, make([]byte, 64), memory.Bytes())
	assert.Equal(r, bytes.Repeat([]byte{1}, 8), ones)
	require.NoError(r, errors.Join(a.Put(r.Ctx, h, 56, ones), a.Flush(r.Ctx)))
	assert.Equal(r, ones, memory.Bytes()[56:])
}

func revokeEndsWrites(r *rig.MessageRig) {
	a, b := r.Pair()
	memory := r.Kept(r.Server, 0, 20*KiB)
	w, h := r.Open(b, memory, conn.MayPut)
	var puts atomic.Int64
	putting := rig.Start(func() (err error) {
		for ; err == nil; puts.Add(1) {
			err = a.Put(r.Ctx, h, 0, bytes.Repeat([]byte{byte(puts.Load()%255 + 1)}, 20*KiB))
		}
		return err
	})
	testbed.Eventually(r, "the peer is writing", func() bool { return puts.Load() > 10 })

	require.NoError(r, w.Revoke(r.Ctx))
	clear(memory.Bytes())
	require.ErrorIs(r, putting(), conn.ErrRevoked)
	require.NoError(r, a.Flush(r.Ctx), "the writes before the revocation took effect")
	assert.Equal(r, make([]byte, 20*KiB), memory.Bytes())
	ended, cancel := context.WithCancel(r.Ctx)
	cancel()
	require.NoError(r, memory.Wait(ended), "the window has let go")

	require.NoError(r, a.Send(r.Ctx, testbed.Bytes(1, 5)))
	require.NoError(r, r.Expect(b, 1, 5))
}

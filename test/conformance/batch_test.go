package conformance

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

var batchPromises = []messagePromise{
	{"batches of every shape", batchesOfEveryShape},
	{"batches of 100,000 segments", batchesOfManySegments},
	{"a refused batch touches nothing", refusedBatchTouchesNothing},
	{"batches share a connection", batchesShareAConnection},
	{"a cancelled batch leaves its buffer alone", cancelledBatchLeavesItsBufferAlone},
	{"Revoke waits for a batch", revokeWaitsForABatch},
	{"BytesCopied counts one-sided operations", bytesCopiedCountsOperations},
}

func refill(b conn.Buffer, seed int) { _, _ = testbed.NewStream(seed).Read(b.Bytes()) }

func batchesOfEveryShape(r *rig.MessageRig) {
	const n = 320 * KiB
	a, b := r.Pair()
	memory := r.Kept(r.Server, 0, n)
	_, h := r.Open(b, memory, conn.MayGet|conn.MayPut)
	onHeap := r.Client.Register(make([]byte, n))
	defer func() { assert.NoError(r, onHeap.Release()) }()

	seed := 0
	for _, local := range []conn.Buffer{r.Kept(r.Client, 0, n), onHeap} {
		for name, segments := range map[string][]conn.Segment{
			"none":          nil,
			"empty ones":    {{}, {Local: n, Remote: n}, {Local: 5, Remote: 9}},
			"one byte":      {{}, {Local: n - 1, Size: 1}, {}},
			"everything":    {{Size: n}},
			"neighbours":    {{Local: 1, Remote: 2, Size: 5000}, {Local: 7}, {Local: 5001, Remote: 5002, Size: 70_000}, {Local: 75_001, Size: 3}},
			"unordered":     rig.Scattered(20, 8*KiB+1),
			"one on top":    {{Size: 40 * KiB}, {Local: 9 * KiB, Remote: 99 * KiB, Size: 10}, {Local: 99 * KiB, Remote: 9 * KiB, Size: 10}},
			"one under":     {{Local: 9 * KiB, Remote: 99 * KiB, Size: 10}, {Local: 99 * KiB, Remote: 9 * KiB, Size: 10}, {Size: 40 * KiB}},
			"many overlaps": rig.RandomSegments(rand.New(rand.NewPCG(1, 2)), 100, 2*KiB, 8*KiB),
		} {
			for _, batch := range rig.Batches {
				seed++
				refill(local, seed)
				given := slices.Clone(segments)
				require.NoError(r, batch.Checked(r.Ctx, a, h, memory.Bytes(), local, given), name)
				require.Equal(r, segments, given)
				r.RequireSoleOwner(local)
			}
		}
	}
	if r.Pins {
		assert.Zero(r, b.Stats().BytesCopied, "the target's device did it all")
	}
}

// Each run of neighbours takes one request, which keeps this short in a guest.
var neighbours = flag.Int("neighbours", 20, "how many of a batch's 100,000 segments in a row can be merged")

func batchesOfManySegments(r *rig.MessageRig) { moveManySegments(r, *neighbours) }

// oneOfEachKind returns RoCE, iWARP and TCP.
func oneOfEachKind() map[string]medium {
	return map[string]medium{
		"mlx5":  {newRig: rig.Simulated(simdev.MLX5()), pins: true},
		"cxgb4": {newRig: rig.Simulated(simdev.CXGB4()), pins: true},
		"TCP":   {newRig: rig.TCPOnly},
	}
}

func TestBatchesOfManySegmentsThatCannotMerge(t *testing.T) {
	onEach(t, oneOfEachKind(), func(t *testing.T, m medium) {
		moveManySegments(rig.NewMessageRig(m.newRig(t, conn.Config{}), m.pins), 1)
	})
}

// A batch needs nothing on the wire that the first release lacks.
func TestBatchConformanceWithoutFeatures(t *testing.T) {
	onEach(t, oneOfEachKind(), func(t *testing.T, m medium) {
		for _, promise := range batchPromises {
			t.Run(promise.name, func(t *testing.T) {
				r := m.newRig(t, conn.Config{})
				r.Server.Lack(wire.Supported)
				promise.test(rig.NewMessageRig(r, m.pins))
			})
		}
	})
}

func moveManySegments(r *rig.MessageRig, run int) {
	const count, size = 100_000, 3
	a, b := r.Pair()
	memory, local := r.Kept(r.Server, 1, count*size), r.Kept(r.Client, 0, count*size)
	_, h := r.Open(b, memory, conn.MayGet|conn.MayPut)
	var segments []conn.Segment
	for _, s := range rig.Scattered(count/run, run*size) {
		for at := 0; at < s.Size; at += size {
			segments = append(segments, conn.Segment{Local: s.Local + at, Remote: s.Remote + at, Size: size})
		}
	}
	for i, batch := range rig.Batches {
		refill(local, 2+i)
		require.NoError(r, batch.Checked(r.Ctx, a, h, memory.Bytes(), local, segments))
	}
	if moved := a.Stats().OneSided; r.Pins {
		assert.EqualValues(r, 2*count*size, moved.Bytes)
		assert.Less(r, moved.Transfers, int64(2*count/run+20), "neighbours are merged")
	}
}

func refusedBatchTouchesNothing(r *rig.MessageRig) {
	const near, far = 8 * KiB, 12 * KiB
	a, b := r.Pair()
	memory, local := r.Kept(r.Server, 1, far), r.Kept(r.Client, 2, near)
	_, h := r.Open(b, memory, conn.MayGet|conn.MayPut)
	_, atomicsOnly := r.Open(b, memory, conn.MayUpdate)
	w, revoked := r.Open(b, memory, conn.MayGet|conn.MayPut)
	require.NoError(r, w.Revoke(r.Ctx))
	stale, readOnly := rig.Whole(local), r.Client.RegisterReadOnly(testbed.Bytes(3, near))
	require.NoError(r, stale.Release())
	defer func() { assert.NoError(r, readOnly.Release()) }()
	ended, cancel := context.WithCancel(r.Ctx)
	cancel()

	good := rig.Scattered(8, KiB)
	for _, batch := range rig.Batches {
		for i, bad := range []conn.Segment{
			{Local: near - 1, Size: 2}, {Remote: far - 1, Size: 2}, {Local: near + 1}, {Remote: far + 1},
			{Local: -1, Size: 1}, {Remote: -1, Size: 1}, {Local: 9, Remote: 9, Size: -1}, {Local: -1},
			{Local: math.MaxInt, Size: 1}, {Remote: math.MaxInt, Size: math.MaxInt}, {Local: 1, Remote: 1, Size: math.MaxInt},
			{Local: math.MinInt, Remote: math.MinInt, Size: math.MinInt},
		} {
			at := i % (len(good) + 1)
			for _, later := range [][]conn.Segment{nil, {{Size: -1}}} {
				err := batch.Call(a, r.Ctx, h, local, slices.Concat(good[:at], []conn.Segment{bad}, good[at:], later))
				require.ErrorIs(r, err, conn.ErrOutOfBounds, "%+v", bad)
				require.ErrorContains(r, err, fmt.Sprintf("segment %d ", at))
			}
		}
		for _, segments := range [][]conn.Segment{good, nil} {
			assert.ErrorIs(r, batch.Call(a, r.Ctx, atomicsOnly, local, segments), conn.ErrNoRights)
			assert.ErrorIs(r, batch.Call(a, r.Ctx, revoked, local, segments), conn.ErrRevoked)
			assert.ErrorIs(r, batch.Call(a, r.Ctx, conn.Handle{}, local, segments), conn.ErrForeignHandle)
			assert.ErrorIs(r, batch.Call(a, r.Ctx, h, stale, segments), conn.ErrReleased)
			assert.ErrorIs(r, batch.Call(a, r.Ctx, h, conn.Buffer{}, segments), conn.ErrReleased)
		}
		err := batch.Call(a, ended, h, local, good)
		assert.ErrorIs(r, err, context.Canceled)
		assert.NotErrorIs(r, err, conn.ErrUnknownOutcome)
	}
	assert.ErrorIs(r, a.GetBatch(r.Ctx, h, readOnly, good), conn.ErrReadOnly)

	require.NoError(r, a.Flush(r.Ctx))
	require.NoError(r, errors.Join(rig.CheckBytes(memory.Bytes(), 1, far), rig.CheckBytes(local.Bytes(), 2, near)))
	assert.Zero(r, a.Stats().OneSided.Bytes+a.Stats().BytesCopied)
	r.RequireSoleOwner(local)
	assert.NoError(r, rig.PutBatch.Checked(r.Ctx, a, h, memory.Bytes(), readOnly, good))
}

func batchesShareAConnection(r *rig.MessageRig) {
	const callers, count, size = 6, 12, 5 * KiB
	const share = count * size
	a, b := r.Pair()
	_, h := r.Expose(b, callers*share+8, rig.MayAll)
	require.NoError(r, rig.InParallel(callers, callers, func(i int) error {
		out, in := r.Kept(r.Client, i, share), r.Kept(r.Client, 0, share)
		segments := rig.Scattered(count, size)
		for j := range segments {
			segments[j].Remote += 8 + i*share
		}
		for round := range 3 {
			refill(out, 10*i+round)
			_, err := a.FetchAdd(r.Ctx, h, 0, 1)
			err = errors.Join(err, a.PutBatch(r.Ctx, h, out, segments), a.GetBatch(r.Ctx, h, in, segments))
			if err := errors.Join(err, rig.CheckBytes(in.Bytes(), 10*i+round, share)); err != nil {
				return err
			}
		}
		return nil
	}))
}

// endless returns segments that would take minutes, all within n bytes at each end.
func endless(n int) []conn.Segment { return slices.Repeat(rig.Scattered(2, n/2), 50_000) }

func cancelledBatchLeavesItsBufferAlone(r *rig.MessageRig) {
	const n = MiB
	a, b := r.Pair()
	memory, local := r.Kept(r.Server, 1, n), r.Kept(r.Client, 2, n)
	_, h := r.Open(b, memory, rig.MayAll)
	for _, batch := range rig.Batches {
		segments, before := endless(n), a.Stats()
		ctx, cancel := context.WithCancel(r.Ctx)
		done := rig.Start(func() error { return batch.Call(a, ctx, h, local, segments) })
		testbed.Eventually(r, "the batch is under way", func() bool {
			now := a.Stats()
			return now.OneSided.Bytes+now.BytesCopied > before.OneSided.Bytes+before.BytesCopied
		})
		require.NoError(r, a.Get(r.Ctx, h, 0, make([]byte, 64)), "a small operation has its turn")
		cancel()
		err := done()
		require.ErrorIs(r, err, context.Canceled)
		assert.Equal(r, batch.Puts, errors.Is(err, conn.ErrUnknownOutcome))

		mark := bytes.Repeat([]byte{0xEE}, n)
		copy(local.Bytes(), mark)
		clear(segments)
		r.RequireSoleOwner(local)
		_, err = a.FetchAdd(r.Ctx, h, 0, 0) // This follows all that was sent.
		require.NoError(r, errors.Join(err, a.Flush(r.Ctx)))
		assert.True(r, bytes.Equal(mark, local.Bytes()), "the buffer was written")
		assert.False(r, bytes.Contains(memory.Bytes(), mark[:16]), "the buffer was read")
		refill(local, 2)
	}
	assert.Zero(r, a.Stats().Failovers)
}

func revokeWaitsForABatch(r *rig.MessageRig) {
	const n = 256 * KiB
	a, b := r.Pair()
	memory, local := r.Kept(r.Server, 0, n), r.Kept(r.Client, 1, n)
	w, h := r.Open(b, memory, conn.MayPut)
	segments := rig.Scattered(16, n/16)
	require.NoError(r, a.PutBatch(r.Ctx, h, local, segments))
	putting := rig.Start(func() (err error) {
		for err == nil {
			err = a.PutBatch(r.Ctx, h, local, segments)
		}
		return err
	})
	time.Sleep(time.Millisecond)

	require.NoError(r, w.Revoke(r.Ctx))
	clear(memory.Bytes())
	require.ErrorIs(r, putting(), conn.ErrRevoked)
	assert.True(r, bytes.Equal(make([]byte, n), memory.Bytes()))
	assert.Zero(r, a.Stats().Failovers)
}

func bytesCopiedCountsOperations(r *rig.MessageRig) {
	const n = 100 * KiB
	a, b := r.Pair()
	local := r.Kept(r.Client, 1, n)
	_, h := r.Expose(b, n, rig.MayAll)
	segments := rig.Scattered(10, n/10)
	for _, c := range []struct {
		name    string
		inPlace bool // The initiator's device can use the memory.
		do      func() error
	}{
		{"Put", false, func() error { return a.Put(r.Ctx, h, 0, local.Bytes()) }},
		{"Get", false, func() error { return a.Get(r.Ctx, h, 0, local.Bytes()) }},
		{"PutBuffer", true, func() error { return a.PutBuffer(r.Ctx, h, 0, rig.Whole(local)) }},
		{"GetBuffer", !readsBounce(a), func() error { return a.GetBuffer(r.Ctx, h, 0, rig.Whole(local)) }},
		{"PutBatch", true, func() error { return a.PutBatch(r.Ctx, h, local, segments) }},
		{"GetBatch", !readsBounce(a), func() error { return a.GetBatch(r.Ctx, h, local, segments) }},
		{"Accumulate", false, func() error { return conn.Accumulate(r.Ctx, a, h, 0, conn.Sum, rig.Numbers[int64](local)) }},
	} {
		initiator, target := a.Stats(), b.Stats()
		require.NoError(r, errors.Join(c.do(), a.Flush(r.Ctx)))
		byDevice := a.Stats().OneSided.Bytes - initiator.OneSided.Bytes
		assert.EqualValues(r, n-byDevice, b.Stats().BytesCopied-target.BytesCopied, "%s, at the target", c.name)
		want := int64(n)
		if c.inPlace && r.Pins {
			want = 0
		}
		assert.Equal(r, want, a.Stats().BytesCopied-initiator.BytesCopied, "%s, at the initiator", c.name)
	}
}

// readsBounce reports whether c's READs can land only in the bounce ring.
func readsBounce(c *conn.MessageConn) bool { return c.Info().Protocol == "iWARP" }

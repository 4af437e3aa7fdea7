package rig

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

// A Batch is GetBatch or PutBatch, for a test that tries both.
type Batch struct {
	Name string
	Call func(*conn.MessageConn, context.Context, conn.Handle, conn.Buffer, []conn.Segment) error
	Puts bool
}

// The two batches.
var (
	GetBatch = Batch{"GetBatch", (*conn.MessageConn).GetBatch, false}
	PutBatch = Batch{"PutBatch", (*conn.MessageConn).PutBatch, true}
	Batches  = []Batch{GetBatch, PutBatch}
)

// Checked makes the call, and compares both memories with what plain copies would leave.
// window is the memory behind h, which nothing else may be changing.
func (b Batch) Checked(ctx context.Context, c *conn.MessageConn, h conn.Handle, window []byte, local conn.Buffer, segments []conn.Segment) error {
	wantLocal, wantWindow := slices.Clone(local.Bytes()), slices.Clone(window)
	for _, s := range segments {
		if b.Puts {
			copy(wantWindow[s.Remote:][:s.Size], wantLocal[s.Local:])
		} else {
			copy(wantLocal[s.Local:][:s.Size], wantWindow[s.Remote:])
		}
	}
	if err := b.Call(c, ctx, h, local, segments); err != nil {
		return err
	}
	localRight, windowRight := bytes.Equal(wantLocal, local.Bytes()), bytes.Equal(wantWindow, window)
	if !localRight || !windowRight {
		return fmt.Errorf("%s of %d segments: the local bytes are right: %t; the window's: %t", b.Name, len(segments), localRight, windowRight)
	}
	return nil
}

// RequireSoleOwner checks, without waiting, that no connection holds any of b.
func (r *MessageRig) RequireSoleOwner(b conn.Buffer) {
	r.Helper()
	ended, cancel := context.WithCancel(r.Ctx)
	cancel()
	require.NoError(r, b.Wait(ended), "the buffer is still borrowed")
}

// Scattered returns segments that cover count*size bytes at each end, in unrelated orders.
func Scattered(count, size int) []conn.Segment {
	r := rand.New(rand.NewPCG(uint64(count), uint64(size)))
	local, remote := r.Perm(count), r.Perm(count)
	segments := make([]conn.Segment, count)
	for i := range segments {
		segments[i] = conn.Segment{Local: local[i] * size, Remote: remote[i] * size, Size: size}
	}
	return segments
}

// RandomSegments returns segments of up to most bytes within the first length at each end.
// They overlap freely, some are empty, and many follow on from the one before.
func RandomSegments(r *rand.Rand, count, most, length int) []conn.Segment {
	segments := make([]conn.Segment, count)
	var s conn.Segment
	for i := range segments {
		s = conn.Segment{Local: s.Local + s.Size, Remote: s.Remote + s.Size, Size: r.IntN(min(most, length) + 1)}
		if r.IntN(4) == 0 || max(s.Local, s.Remote)+s.Size > length {
			s.Local, s.Remote = r.IntN(length-s.Size+1), r.IntN(length-s.Size+1)
		}
		segments[i] = s
	}
	return segments
}

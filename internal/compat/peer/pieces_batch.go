//go:build !release1

package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/verbline/verbline/conn"
)

func pin(ctx context.Context, t *conn.Transport, b conn.Buffer) error { return t.Pin(ctx, b) }

func (e *windowEnd) putPieces(ctx context.Context, local conn.Buffer, places []int) error {
	return e.batch(ctx, e.conn.PutBatch, local, places)
}

func (e *windowEnd) getPieces(ctx context.Context, local conn.Buffer, places []int) error {
	return e.batch(ctx, e.conn.GetBatch, local, places)
}

type batchCall func(context.Context, conn.Handle, conn.Buffer, []conn.Segment) error

// batch moves the pieces, after a batch that is refused and one that is given up.
func (e *windowEnd) batch(ctx context.Context, call batchCall, local conn.Buffer, places []int) error {
	segments := []conn.Segment{{Remote: windowSize}} // An empty segment may lie at the very end.
	for i, place := range places {
		segments = append(segments, conn.Segment{Local: i * pieceSize, Remote: scattered.offset + place*pieceSize, Size: pieceSize})
	}
	beyond := []conn.Segment{{Size: 8}, {Remote: windowSize, Size: 1}} // The first would damage the numbers.
	if err := expectError("a batch beyond the end", call(ctx, e.remote, local, beyond), conn.ErrOutOfBounds); err != nil {
		return err
	}

	// Only on TCP does the peer's library see a cancelled batch. On RDMA it could cost the link.
	if !e.conn.Info().RDMA {
		brief, cancel := context.WithTimeout(ctx, 2*time.Millisecond)
		defer cancel()
		if err := call(brief, e.remote, local, slices.Repeat(segments, 1000)); err != nil && !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}

	before := e.conn.Stats().OneSided.Bytes
	err := call(ctx, e.remote, local, segments)
	e.batches.Bytes += int64(scattered.size)
	e.batches.OnDevice += e.conn.Stats().OneSided.Bytes - before
	return err
}

//go:build release1

package main

import (
	"context"

	"github.com/verbline/verbline/conn"
)

// Release 1 has neither Pin nor batches.

func pin(context.Context, *conn.Transport, conn.Buffer) error { return nil }

func (e *windowEnd) putPieces(ctx context.Context, local conn.Buffer, places []int) error {
	for i, place := range places {
		r := region{offset: scattered.offset + place*pieceSize, size: pieceSize}
		if err := e.putSurely(ctx, r, local.Bytes()[i*pieceSize:][:pieceSize]); err != nil {
			return err
		}
	}
	return nil
}

func (e *windowEnd) getPieces(ctx context.Context, local conn.Buffer, places []int) error {
	for i, place := range places {
		if err := e.conn.Get(ctx, e.remote, scattered.offset+place*pieceSize, local.Bytes()[i*pieceSize:][:pieceSize]); err != nil {
			return err
		}
	}
	return nil
}

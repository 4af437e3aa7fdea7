package main

import (
	"context"
	"errors"
	"math/rand/v2"
)

// The end of the lasting window is moved in scattered pieces: by batches in a build that
// has them, and otherwise one piece at a time.
const (
	pieces    = 24
	pieceSize = 5*kib + 1
)

var scattered = region{offset: 192 * kib, size: pieces * pieceSize}

// places returns where in the region each piece of a round's data goes.
func places(round int) []int { return rand.New(rand.NewPCG(uint64(round), 0)).Perm(pieces) }

// scatter returns a round's data as it must lie in the window.
func scatter(data []byte, round int) []byte {
	result := make([]byte, len(data))
	for i, place := range places(round) {
		copy(result[place*pieceSize:][:pieceSize], data[i*pieceSize:])
	}
	return result
}

// exchangePieces writes the peer's region, checks its own, refills that, and reads the peer's.
func (e *windowEnd) exchangePieces(ctx context.Context, round int) error {
	const written, read = 1, 2 // These name the two payloads.
	local, err := e.transport.Alloc(scattered.size)
	if err != nil {
		return err
	}
	copy(local.Bytes(), e.side.payload(round, written, scattered.size))
	if err := errors.Join(e.putPieces(ctx, local, places(round)), e.meet(ctx, "pieces written")); err != nil {
		return err
	}
	own := scattered.in(e.memory)
	if err := expectBytes(own, scatter(e.side.other().payload(round, written, scattered.size), round)); err != nil {
		return err
	}
	copy(own, scatter(e.side.payload(round, read, scattered.size), round))
	if err := errors.Join(e.meet(ctx, "pieces refilled"), e.getPieces(ctx, local, places(round))); err != nil {
		return err
	}
	return errors.Join(expectBytes(local.Bytes(), e.side.other().payload(round, read, scattered.size)), local.Release())
}

package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/verbline/verbline/conn"
)

// These are the offsets of the numbers in the lasting window. Each is a function of
// the number of rounds done, so an update that is lost or repeated shows.
const (
	counterOffset  = 0  // FetchAdd raises a uint64 by counterStep.
	swappedOffset  = 8  // CompareAndSwap raises a uint64 by 1.
	minimumOffset  = 16 // Min lowers an int64 by 1.
	maximumOffset  = 24 // Max raises a float64 by 0.5.
	replacedOffset = 32 // Replace raises a uint64 by 3.
	vectorOffset   = 40 // Sum adds the vector of int64 twice.
)

// counterStep has different bytes throughout, so that their order matters.
const counterStep = 0x0001020304050607

// vector returns the vector that is accumulated, multiplied by a factor.
func vector(factor int) []int64 {
	v := make([]int64, 300)
	for i := range v {
		v[i] = int64(factor * (i - 100))
	}
	return v
}

// updateNumbers takes the peer's numbers through one round, and checks the old values.
func (e *windowEnd) updateNumbers(ctx context.Context, round int) error {
	c, h, n := e.conn, e.remote, uint64(round)
	counter, addErr := c.FetchAdd(ctx, h, counterOffset, counterStep)
	swapped, swapErr := c.CompareAndSwap(ctx, h, swappedOffset, n, n+1)
	unswapped, staleSwapErr := c.CompareAndSwap(ctx, h, swappedOffset, n, math.MaxUint64)
	oldVector := vector(0)
	err := errors.Join(addErr, swapErr, staleSwapErr,
		// The second Min and the second Max must change nothing, which Replace would.
		conn.Accumulate(ctx, c, h, minimumOffset, conn.Min, []int64{int64(-round - 1)}),
		conn.Accumulate(ctx, c, h, minimumOffset, conn.Min, []int64{1}),
		conn.Accumulate(ctx, c, h, maximumOffset, conn.Max, []float64{float64(round+1) / 2}),
		conn.Accumulate(ctx, c, h, maximumOffset, conn.Max, []float64{-1}),
		conn.Accumulate(ctx, c, h, replacedOffset, conn.Replace, []uint64{math.MaxUint64}),
		conn.Accumulate(ctx, c, h, replacedOffset, conn.Replace, []uint64{3 * (n + 1)}),
		conn.Accumulate(ctx, c, h, vectorOffset, conn.Sum, vector(1)),
		conn.GetAccumulate(ctx, c, h, vectorOffset, conn.Sum, vector(1), oldVector),
		c.Flush(ctx))
	if err != nil {
		return err
	}
	got, want := []uint64{counter, swapped, unswapped}, []uint64{n * counterStep, n, n + 1}
	if !slices.Equal(got, want) {
		return fmt.Errorf("FetchAdd and two CompareAndSwaps returned %v, want %v", got, want)
	}
	if !slices.Equal(oldVector, vector(2*round+1)) {
		return fmt.Errorf("GetAccumulate returned %v, want %v", oldVector, vector(2*round+1))
	}
	return nil
}

// checkNumbers checks the target's own memory after the peer's updateNumbers.
func checkNumbers(memory []byte, round int) error {
	done := uint64(round + 1)
	want := map[int]uint64{
		counterOffset:  done * counterStep,
		swappedOffset:  done,
		minimumOffset:  -done,
		maximumOffset:  math.Float64bits(float64(done) / 2),
		replacedOffset: 3 * done,
	}
	for i, sum := range vector(2 * (round + 1)) {
		want[vectorOffset+8*i] = uint64(sum)
	}
	for offset, number := range want {
		if got := binary.NativeEndian.Uint64(memory[offset:]); got != number {
			return fmt.Errorf("the number at offset %d is %#x, want %#x", offset, got, number)
		}
	}
	return nil
}

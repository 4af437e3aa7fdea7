package rma

import (
	"encoding/binary"
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

func TestAtomicsReturnWhatWasThereAndKnowTheirTypes(t *testing.T) {
	a, b := newPair(t)
	w, memory := b.expose(8, wire.MayUpdate)
	const minusOne = math.MaxUint64
	float := math.Float64bits
	swap := func(expected, next uint64) Request {
		return Request{Verb: wire.Swap, Window: w.ID(), Size: wordSize, Atomic: true, Words: [2]uint64{expected, next}}
	}
	for i, c := range []struct {
		was  uint64
		r    Request
		want uint64
	}{
		{5, fetchAndOp(w, wire.Sum|wire.Int64, minusOne), 4},
		{5, fetchAndOp(w, wire.Min|wire.Int64, minusOne), minusOne},
		{5, fetchAndOp(w, wire.Min|wire.Uint64, minusOne), 5},
		{5, fetchAndOp(w, wire.Max|wire.Int64, minusOne), 5},
		{5, fetchAndOp(w, wire.Max|wire.Uint64, minusOne), minusOne},
		{5, fetchAndOp(w, wire.Replace|wire.Uint64, 7), 7},
		{float(1.5), fetchAndOp(w, wire.Sum|wire.Float64, float(2)), float(3.5)},
		{float(-1), fetchAndOp(w, wire.Min|wire.Float64, float(-2)), float(-2)},
		{5, swap(5, 7), 7},
		{5, swap(6, 7), 5},
	} {
		binary.NativeEndian.PutUint64(memory.Bytes, c.was)
		word, err := a.do(c.r)
		require.NoError(t, err)
		assert.Equal(t, c.was, word, "case %d", i)
		assert.Equal(t, c.want, binary.NativeEndian.Uint64(memory.Bytes), "case %d", i)
	}
}

func TestAccumulateCoversEveryWordOfEveryPiece(t *testing.T) {
	a, b := newPair(t)
	operand := []byte(pattern(wire.MaxPiece + 2*wordSize))
	w, memory := b.expose(len(operand), wire.MayUpdate)
	r := Request{Verb: wire.Accumulate, Reducer: wire.Sum | wire.Uint64, Window: w.ID(), Size: len(operand), Operand: operand}
	a.start(r)
	r.Verb, r.Result = wire.GetAccumulate, make([]byte, len(operand))
	_, err := a.do(r)
	require.NoError(t, err)
	assert.Equal(t, operand, r.Result)
	last := len(operand) - wordSize
	assert.Equal(t, 2*binary.LittleEndian.Uint64(operand[last:]), binary.NativeEndian.Uint64(memory.Bytes[last:]))
}

func TestTargetDoesNotTrustTheInitiatorsChecks(t *testing.T) {
	_, b := newPair(t)
	w, memory := b.expose(2*wire.MaxPiece, wire.MayRead|wire.MayUpdate)
	for name, c := range map[string]struct {
		verb         wire.Verb
		reducer      wire.Reducer
		offset, size uint64
		operand      int
	}{
		"no verb":                  {},
		"an unknown verb":          {verb: wire.Fence + 1},
		"an unknown reducer":       {verb: wire.Accumulate, reducer: 9, size: 8, operand: 8},
		"no rights":                {verb: wire.Put, size: 1, operand: 1},
		"past the end":             {verb: wire.Get, offset: 2 * wire.MaxPiece, size: 1},
		"an offset that wraps":     {verb: wire.Get, offset: math.MaxUint64, size: 2},
		"too long a piece":         {verb: wire.Get, size: wire.MaxPiece + 1},
		"a short operand":          {verb: wire.Accumulate, size: 16, operand: 8},
		"half a word":              {verb: wire.Accumulate, size: 4, operand: 4},
		"a misaligned word":        {verb: wire.Accumulate, offset: 4, size: 8, operand: 8},
		"a swap of no word at all": {verb: wire.Swap, operand: 16},
	} {
		it := wire.Item{Tag: wire.Do, Mode: uint8(c.verb), Aux: uint16(c.reducer), Args: [wire.MaxArgs]uint64{w.ID(), c.offset, c.size}}
		assert.Error(t, b.ItemArrived(&it, []byte(pattern(c.operand))), name)
	}
	assert.Empty(t, b.out.sent)
	assert.Equal(t, make([]byte, len(memory.Bytes)), memory.Bytes)
}

func TestNothingIsServedOrStartedAfterClose(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(8, allRights)
	a.submit(add(w, 1))
	b.out.closed = true
	a.settle()
	assert.Equal(t, make([]byte, 8), memory.Bytes)

	a.out.closed = true
	assert.False(t, a.submit(put(w, 0, "x")).Started())
}

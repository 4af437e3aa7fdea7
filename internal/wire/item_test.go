package wire

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGoldenItemNumbers(t *testing.T) {
	assert.Equal(t, []Rights{1, 2, 4}, []Rights{MayRead, MayWrite, MayUpdate})
	assert.Equal(t, []Verb{1, 2, 3, 4, 5, 6}, []Verb{Put, Get, Accumulate, GetAccumulate, Swap, Fence})
	assert.Equal(t, []Reducer{0, 1, 2, 3, 0, 0x100, 0x200}, []Reducer{Sum, Min, Max, Replace, Int64, Uint64, Float64})
	assert.Equal(t, []int{8, 1024, 32704, 1 << 30}, []int{ItemSize, MaxHeader, MaxPiece, MaxItem})
}

const argA, argB, argC = 0x0102030405060708, 0x1112131415161718, 0x2122232425262728

// goldenItems have the longest payload that their type allows.
var goldenItems = map[string]Item{
	"01 00 0004 00000040":                  {Tag: Whole, Aux: MaxHeader, Payload: MaxItem},
	"02 01 0000 00040000 0807060504030201": {Tag: Begin, Mode: 1, Payload: MaxHeader, Args: [MaxArgs]uint64{argA}},
	"03 00 0000 00000040":                  {Tag: Body, Payload: MaxItem},
	"04 00 0000 00000000":                  {Tag: Abort},
	"05 00 0000 00000000 0807060504030201": {Tag: Room, Args: [MaxArgs]uint64{argA}},
	"09 00 0000 00000000 0807060504030201": {Tag: Revoke, Args: [MaxArgs]uint64{argA}},
	"0a 00 0000 00000000 0807060504030201": {Tag: Revoked, Args: [MaxArgs]uint64{argA}},
	"0e 02 0000 00000000 0807060504030201": {Tag: Settle, Mode: Forced, Args: [MaxArgs]uint64{argA}},
	"0f 00 0000 00000000":                  {Tag: End},
	"0c 01 0000 c07f0000":                  {Tag: Done, Mode: 1, Payload: MaxPiece},

	"07 05 0000 00000000 0807060504030201 1817161514131211": {Tag: Open, Mode: uint8(MayRead | MayUpdate), Args: [MaxArgs]uint64{argA, argB}},

	"06 01 0201 00000000 0807060504030201 1817161514131211 2827262524232221": {Tag: Place, Mode: 1, Aux: 0x0102, Args: [MaxArgs]uint64{argA, argB, argC}},
	"08 00 0201 00000000 0807060504030201 1817161514131211 2827262524232221": {Tag: Key, Aux: 0x0102, Args: [MaxArgs]uint64{argA, argB, argC}},
	"0b 04 0102 c07f0000 0807060504030201 1817161514131211 2827262524232221": {
		Tag: Do, Mode: uint8(GetAccumulate), Aux: uint16(Min | Float64), Payload: MaxPiece, Args: [MaxArgs]uint64{argA, argB, argC}},
	"0d 1e 0201 00000000 0807060504030201 1817161514131211 2827262524232221": {
		Tag: KeySpan, Mode: 30, Aux: 0x0102, Args: [MaxArgs]uint64{argA, argB, SpanKey(0x21222324, 0x25262728)}},
}

func TestGoldenItems(t *testing.T) {
	require.Len(t, goldenItems, len(itemShapes)-1, "one of each type")
	for text, want := range goldenItems {
		golden := unhex(t, text)
		assert.Equal(t, golden, want.Append(nil))

		var got Item
		require.NoError(t, got.Parse(golden[:ItemSize]))
		assert.Equal(t, len(golden)-ItemSize, got.ArgsSize())
		assert.Equal(t, []byte("rest"), got.ParseArgs(append(golden[ItemSize:], "rest"...)))
		assert.Equal(t, want, got)

		want.Payload++
		assert.Error(t, got.Parse(want.Append(nil)), "a byte too many in %s", text)
	}
}

func TestUnknownItemsAndReducersAreRefused(t *testing.T) {
	for _, head := range []string{"00 00 0000 00000000", "fe 00 0000 00000000", "ff 00 0000 00000000", "01 00 0000 ffffffff"} {
		assert.Error(t, new(Item).Parse(unhex(t, head)), head)
	}
	for r, want := range map[Reducer]bool{Sum | Int64: true, Replace | Float64: true, Replace + 1: false, Float64 + Uint64: false} {
		function, number, known := r.Split()
		assert.Equal(t, want, known, "%#x", r)
		assert.Equal(t, r, function|number)
	}
}

func FuzzItem(f *testing.F) {
	for text := range goldenItems {
		f.Add(unhex(f, text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		it := Item{Args: [MaxArgs]uint64{1, 2, 3}} // as the item before left it
		if len(b) < ItemSize || it.Parse(b[:ItemSize]) != nil || len(b) < ItemSize+it.ArgsSize() {
			return
		}
		rest := it.ParseArgs(b[ItemSize:])
		require.Equal(t, b, append(it.Append(nil), rest...))
		require.Equal(t, make([]uint64, MaxArgs-it.ArgsSize()/8), it.Args[it.ArgsSize()/8:])
		require.GreaterOrEqual(t, it.Payload, 0)
		if it.Tag != Whole && it.Tag != Body {
			require.LessOrEqual(t, it.ArgsSize()+it.Payload, 32<<10, "an item that is gathered must fit a chunk")
		}
	})
}

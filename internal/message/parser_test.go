package message

import (
	"io"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/wire"
)

// item returns the encoding of an item.
func item(tag wire.Tag, payload string, args ...uint64) []byte {
	it := wire.Item{Tag: tag, Payload: len(payload)}
	copy(it.Args[:], args)
	return append(it.Append(nil), payload...)
}

func head(it wire.Item) []byte { return it.Append(nil) }

// inject delivers bytes that no Sender made. It then spoils them, as a link would.
func (e *end) inject(p []byte) {
	p = slices.Clone(p)
	require.NoError(e.t, e.stream.Arrived(len(p), 0, 0, 0))
	e.stream.Deliver(p, false)
	clear(p)
}

func TestItemsMayBeCutAnywhere(t *testing.T) {
	items := slices.Concat(
		head(wire.Item{Tag: wire.Whole, Aux: 2, Payload: 5}), []byte("h1one"),
		item(wire.Whole, ""),
		item(wire.Begin, "gone", 9), item(wire.Body, "half"), item(wire.Abort, ""),
		item(wire.Begin, "h2", 5), item(wire.Body, "th"),
		item(wire.Do, "operand", 1, 2, 3),
		item(wire.Body, "ree"),
		item(wire.Done, ""),
	)
	check := func(pieces ...[]byte) {
		_, b := newPair(t)
		for _, piece := range pieces {
			b.inject(piece)
		}
		require.NoError(t, b.stream.End.Cause())
		require.Zero(t, b.stream.Window().Unread())
		require.Equal(t, []operation{
			{wire.Item{Tag: wire.Do, Payload: 7, Args: [wire.MaxArgs]uint64{1, 2, 3}}, "operand"},
			{wire.Item{Tag: wire.Done}, ""},
		}, b.operations)
		b.wantMessage("h1", []byte("one"))
		b.wantMessage("", nil)
		b.wantMessage("h2", []byte("three"))
		require.Equal(t, b.Receiver.charged, b.Receiver.freed)
	}
	for n := range len(items) {
		check(items[:n], items[n:])
		check(slices.Collect(slices.Chunk(items, n+1))...)
	}
}

func TestItemsThatBreakTheRulesEndTheStreamWithoutAnEOF(t *testing.T) {
	begin := item(wire.Begin, "", 4)
	offer := head(wire.Item{Tag: wire.Begin, Mode: wire.Offered, Args: [wire.MaxArgs]uint64{4}})
	for name, items := range map[string][][]byte{
		"an unknown tag":               {make([]byte, wire.ItemSize)},
		"a header longer than all":     {head(wire.Item{Tag: wire.Whole, Aux: 2, Payload: 1})},
		"a header over the limit":      {head(wire.Item{Tag: wire.Whole, Aux: wire.MaxHeader + 1, Payload: 2 * wire.MaxHeader})},
		"a body over the limit":        {item(wire.Begin, "", maxMessage+1)},
		"a message inside another":     {begin, item(wire.Whole, "")},
		"a body with no message":       {item(wire.Body, "x")},
		"too much body":                {begin, item(wire.Body, "12345")},
		"a body before the answer":     {offer, item(wire.Body, "1234")},
		"a body after the withdrawal":  {begin, item(wire.Abort, ""), item(wire.Body, "1")},
		"the withdrawal of a whole":    {item(wire.Whole, "x"), item(wire.Abort, "")},
		"a message past the quota":     {head(wire.Item{Tag: wire.Whole, Payload: quota - fixedCost + 1})},
		"a body past the quota":        {item(wire.Begin, "", quota), head(wire.Item{Tag: wire.Body, Payload: quota - fixedCost + 1})},
		"quota that was never charged": {item(wire.Room, "", 1)},
	} {
		_, b := newPair(t)
		last := len(items) - 1
		b.inject(slices.Concat(items[:last]...))
		require.NoError(t, b.stream.End.Cause(), name)
		b.inject(items[last])
		assert.ErrorIs(t, b.stream.End.Cause(), syscall.EPROTO, name)

		require.NoError(t, b.stream.FinArrived(b.stream.Received(), 0))
		assert.NotErrorIs(t, b.stream.EndOfInput(), io.EOF, name)
	}
}

func TestPlacedBytesNeedAPlaceAndAnItem(t *testing.T) {
	_, b := newPair(t)
	b.inject(slices.Concat(item(wire.Begin, "", 4), head(wire.Item{Tag: wire.Body, Payload: 4})))
	assert.Error(t, b.Parser.ConsumePlaced(4), "the message was given no place")

	a, b := newPair(t)
	a.offer(pattern(200))
	b.begin(b.intoBuffer(200))
	assert.Error(t, b.Parser.ConsumePlaced(1), "no Body has begun")
	b.inject(head(wire.Item{Tag: wire.Body, Payload: 100}))
	assert.Error(t, b.Parser.ConsumePlaced(0))
	assert.Error(t, b.Parser.ConsumePlaced(101))
	assert.NoError(t, b.Parser.ConsumePlaced(100))
}

func TestPeerThatTakesNoRepliesIsCutOff(t *testing.T) {
	_, b := newPair(t)
	b.stream.Out.AppendPart(b.Pool.Adopt(make([]byte, maxUnacked+1), false), buffer.Remote{}, false)
	b.inject(item(wire.Done, ""))
	require.NoError(t, b.stream.End.Cause(), "the application's own buffer is no reply")

	b.stream.Out.Append(make([]byte, maxUnacked+1), false)
	b.inject(item(wire.Done, ""))
	assert.ErrorIs(t, b.stream.End.Cause(), syscall.EPROTO)
	assert.Len(t, b.operations, 1)
}

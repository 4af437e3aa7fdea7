package message

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// sendAtOnce does what the engine and a link would, and reports whether the message could be gathered.
func (e *end) sendAtOnce(header string, body []byte) bool {
	m := &Outgoing{Header: []byte(header), Size: len(body)}
	item := e.Sender.Gather(m, [][]byte{body[:len(body)/2], nil, body[len(body)/2:]})
	if item == nil {
		return false
	}
	e.stream.Out.Append(item, false)
	e.Sender.SentAtOnce(m)
	e.carryAll()
	return true
}

func (e *end) wantNothingHanded(p []byte) {
	e.t.Helper()
	_, _, handed := e.Receiver.StopExpecting()
	assert.False(e.t, handed)
	assert.Equal(e.t, make([]byte, len(p)), p)
}

func TestGatheredMessageIsAnOrdinaryOne(t *testing.T) {
	a, b := newPair(t)
	const longest = maxAtOnce - wire.ItemSize - len("head")
	for _, size := range []int{0, 1, longest} {
		require.True(t, a.sendAtOnce("head", pattern(size)))
		b.wantMessage("head", pattern(size))
	}
	b.wantEmpty()
	assert.EqualValues(t, 1+longest, a.Copied)
	assert.False(t, a.sendAtOnce("head", pattern(longest+1)))
}

func TestMessageIsNotGatheredWhenStepsHaveWorkToDo(t *testing.T) {
	for name, prepare := range map[string]func(a, b *end){
		"another is under way": func(a, _ *end) { a.offer(pattern(2 * eagerLimit)) },
		"the quota is used up": func(a, _ *end) {
			for a.sendAtOnce("", nil) {
			}
			assert.Zero(a.t, a.Sender.room())
		},
		"the peer should hear of its room": func(a, b *end) {
			b.sendBytes("", pattern(quota/16))
			b.carryAll()
			a.wantMessage("", pattern(quota/16))
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newPair(t)
			prepare(a, b)
			assert.False(t, a.sendAtOnce("", pattern(1)))
		})
	}
	a, _ := newPair(t)
	assert.Nil(t, a.Sender.Gather(&Outgoing{Part: a.Pool.Adopt(pattern(1), false), Size: 1}, nil), "its body is a buffer")
}

func TestRoomRidesOnAMessage(t *testing.T) {
	a, b := newPair(t)
	a.sendBytes("", pattern(quota/16))
	a.carryAll()
	b.wantMessage("", pattern(quota/16))
	require.Zero(t, b.stream.Sendable(), "that is not worth a frame")

	b.sendBytes("", pattern(1))
	b.carryAll()
	a.wantMessage("", pattern(1))
	assert.Equal(t, quota, a.Sender.room())
	assert.True(t, b.sendAtOnce("", pattern(1)))
}

func TestOnlyTheFirstMessageIsHandedToTheCallThatExpectsIt(t *testing.T) {
	a, b := newPair(t)
	p := make([]byte, 10)
	b.Receiver.Expect(p)
	a.sendBytes("first", []byte("one"))
	a.sendBytes("second", []byte("two"))
	a.carryAll()
	assert.Equal(t, due.WakeReader, b.woken())
	assert.True(t, b.Receiver.Handed())

	header, size, handed := b.Receiver.StopExpecting()
	require.True(t, handed)
	assert.Equal(t, "first", string(header))
	assert.Equal(t, 3, size)
	assert.Equal(t, "one\x00\x00\x00\x00\x00\x00\x00", string(p))
	b.wantMessage("second", []byte("two"))
	b.wantEmpty()
	assert.EqualValues(t, len("onetwo"), b.Copied)
}

func TestMessageThatCannotBeHandedOverIsQueued(t *testing.T) {
	body := pattern(8)
	for name, arrive := range map[string]func(a, b *end){
		"the call has given up": func(a, b *end) {
			b.Receiver.StopExpecting()
			a.sendAtOnce("h", body)
		},
		"it comes in two pieces": func(a, _ *end) {
			a.sendBytes("h", body)
			a.carry(a.stream.Sendable() - 1)
			a.carryAll()
		},
		"one that is too long is before it": func(a, b *end) {
			a.sendAtOnce("", pattern(len(body)+1))
			a.sendAtOnce("h", body)
			b.wantMessage("", pattern(len(body)+1))
		},
		"a discard is owed": func(a, b *end) {
			b.Receiver.DiscardOneInAnyCase()
			a.sendAtOnce("", pattern(1))
			a.sendAtOnce("h", body)
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newPair(t)
			p := make([]byte, len(body))
			b.Receiver.Expect(p)
			arrive(a, b)
			b.wantNothingHanded(p)
			b.wantMessage("h", body)
			b.wantEmpty()
		})
	}
}

func TestNothingIsHandedOverAfterClose(t *testing.T) {
	a, b := newPair(t)
	p := make([]byte, 8)
	b.Receiver.Expect(p)
	b.stream.Close()
	a.sendAtOnce("", pattern(8))
	b.wantNothingHanded(p)
}

func TestMessageThatBreaksARuleIsNotHandedOver(t *testing.T) {
	for name, c := range map[string]struct {
		header, bytes int
		prepare       func(*end)
	}{
		"a header longer than it": {9, 8, func(*end) {}},
		"a header over the limit": {wire.MaxHeader + 1, wire.MaxHeader + 2, func(*end) {}},
		"a body over the limit":   {0, 8, func(e *end) { e.MaxMessage = 7 }},
		"beyond the quota":        {0, 8, func(e *end) { e.Receiver.charged = quota }},
		"after the last":          {0, 8, func(e *end) { e.Receiver.ended = true }},
	} {
		t.Run(name, func(t *testing.T) {
			_, b := newPair(t)
			c.prepare(b)
			p := make([]byte, 8)
			b.Receiver.Expect(p)
			b.stream.Deliver(append(wire.AppendHead(nil, wire.Whole, 0, uint16(c.header), c.bytes), pattern(c.bytes)...), false)
			assert.True(t, b.stream.End.Violated())
			b.wantNothingHanded(p)
		})
	}
}

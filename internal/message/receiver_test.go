package message

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

func TestReceiveIsWokenForTheHeaderAndTheEndButNotBetween(t *testing.T) {
	a, b := newPair(t)
	a.sendBytes("head", []byte("body"))
	a.carry(wire.ItemSize + 3)
	_, _, ok := b.Receiver.Header()
	assert.False(t, ok)
	b.woken()

	a.carry(1)
	assert.Equal(t, due.WakeReader, b.woken())
	dst := intoSlice(10)
	require.Equal(t, Incomplete, b.begin(dst))
	a.carry(3)
	assert.Zero(t, b.woken())
	a.carry(1)
	assert.Equal(t, due.WakeReader, b.woken())
	require.Equal(t, Received, b.Receiver.Step(dst))
	assert.Equal(t, "body", string(dst.Bytes))

	a.sendBytes("", nil)
	a.carryAll()
	assert.Equal(t, due.WakeReader, b.woken(), "an empty message has only its head")
}

func TestWithdrawalWakesTheReceiveAndFreesItsSlice(t *testing.T) {
	a, b := newPair(t)
	a.sendBytes("lost", pattern(quota))
	a.carryAll()
	dst := intoSlice(quota)
	require.Equal(t, Incomplete, b.begin(dst))
	b.woken()

	a.Sender.Abandon()
	a.carryAll()
	assert.Equal(t, due.WakeReader, b.woken())
	a.sendBytes("next", []byte("body"))
	a.carryAll()
	assert.Equal(t, Withdrawn, b.Receiver.Step(dst))
	b.wantMessage("next", []byte("body"))
	b.wantEmpty()
}

func TestCopiedMessageSurvivesGivingUpAtAnyByte(t *testing.T) {
	body := []byte("0123456789")
	for arrived := range len(body) {
		for _, inBuffer := range []bool{false, true} {
			a, b := newPair(t)
			a.sendBytes("h", body)
			a.sendBytes("next", body)
			a.carry(wire.ItemSize + 1 + arrived)
			first, second := intoSlice(len(body)), intoSlice(len(body))
			if inBuffer {
				first = b.intoBuffer(len(body))
			}
			for _, dst := range []*Destination{first, second} {
				require.Equal(t, Incomplete, b.begin(dst))
				b.Receiver.GiveUp(dst)
			}
			if inBuffer {
				assert.Equal(t, arrived > 0, retained(first.Part))
			} else {
				clear(first.Bytes)
			}

			a.carryAll()
			b.wantMessage("h", body)
			b.wantMessage("next", body)
			b.wantEmpty()
			assert.Equal(t, make([]byte, len(body)), second.Bytes)
			if inBuffer {
				assert.False(t, retained(first.Part))
			} else {
				assert.Equal(t, make([]byte, len(body)), first.Bytes, "the slice was its caller's again")
			}
		}
	}
}

func TestGivingUpBeforeAKeyLeavesTheOfferOpen(t *testing.T) {
	a, b := newPair(t)
	m, first := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
	b.device.full = true
	b.begin(first)
	b.Receiver.GiveUp(first)
	assert.False(t, retained(first.Part))
	b.device.full = false
	b.woken()
	b.Receiver.Advance()
	assert.Zero(t, b.woken(), "nobody is waiting")

	second := b.intoBuffer(offerSize)
	b.begin(second)
	a.finish(m, second)
	assert.Zero(t, b.Copied)
}

func TestPlaceStaysInUseAfterGivingUp(t *testing.T) {
	a, b := newPair(t)
	m, first := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
	b.begin(first)
	b.Receiver.GiveUp(first)
	assert.True(t, retained(first.Part))

	second := intoSlice(offerSize)
	require.Equal(t, Incomplete, b.begin(second))
	a.finish(m, second)
	assert.False(t, retained(first.Part))
}

func TestKeptMessageCanStillBeWithdrawn(t *testing.T) {
	a, b := newPair(t)
	a.offer(pattern(offerSize))
	dst := b.intoBuffer(offerSize)
	b.begin(dst)
	b.Receiver.GiveUp(dst)
	a.Sender.Abandon()
	a.settle()
	b.wantEmpty()
	assert.False(t, retained(dst.Part))
}

func TestGivingUpWithNowhereToKeepTheBodyEndsTheStream(t *testing.T) {
	for _, closed := range []bool{false, true} {
		a, b := newPair(t)
		a.sendBytes("", pattern(maxItemBody))
		a.carry(100)
		dst := intoSlice(maxItemBody)
		b.begin(dst)
		b.mapper.refusal = syscall.ENOMEM
		want := b.mapper.refusal
		if closed {
			b.stream.Close()
			want = nil // Nobody will ask for the body.
		}
		b.Receiver.GiveUp(dst)
		assert.Equal(t, want, b.stream.End.Cause())
		assert.Empty(t, b.Receiver.inbox.Room)
	}
}

func TestPlaceIsReleasedOnlyWhenClosedAndDetached(t *testing.T) {
	closeIt := func(e *end) { assert.True(t, e.Parser.Close(), "a message is unread") }
	detach := func(e *end) { e.Receiver.Detach() }
	for _, steps := range [][2]func(*end){{closeIt, detach}, {detach, closeIt}} {
		a, b := newPair(t)
		a.offer(pattern(offerSize))
		dst := b.intoBuffer(offerSize)
		b.begin(dst)
		b.Receiver.GiveUp(dst)
		steps[0](b)
		assert.True(t, retained(dst.Part))
		steps[1](b)
		assert.False(t, retained(dst.Part))
	}
}

func TestClosedReceiverStoresNothing(t *testing.T) {
	a, b := newPair(t)
	assert.False(t, b.Parser.Close())
	a.sendBytes("h", []byte("body"))
	a.carryAll()
	assert.Zero(t, b.Receiver.inbox.Take(make([]byte, 1)))
}

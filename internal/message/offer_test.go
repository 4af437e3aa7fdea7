package message

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
)

const offerSize = 200

// finish carries the answer to m's offer and then its body, which must end up in dst.
func (e *end) finish(m *Outgoing, dst *Destination) {
	e.t.Helper()
	e.peer.carryAll()
	require.Equal(e.t, Sent, e.send(m))
	e.settle()
	require.Equal(e.t, Received, e.peer.Receiver.Step(dst))
	require.Equal(e.t, m.Part.Bytes, dst.Bytes)
	e.peer.wantEmpty()
}

func TestTakenOfferIsNeverCopied(t *testing.T) {
	a, b := newPair(t)
	m, dst := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
	assert.Equal(t, Blocked, a.send(m))
	require.Equal(t, Incomplete, b.begin(dst))
	assert.True(t, retained(dst.Part))
	b.carryAll()
	assert.Equal(t, due.WakeWriter, a.woken())

	a.Sender.WithdrawOffer() // It is too late for that.
	require.Equal(t, Sent, a.send(m))
	a.frame(0) // This acknowledges the answer.
	b.woken()
	a.carry(a.stream.Sendable() - 1)
	assert.Zero(t, b.woken())
	a.carry(1)
	assert.Equal(t, due.WakeReader, b.woken())
	assert.True(t, b.stream.ReportDue(), "the sender wants its buffer back")
	assert.True(t, retained(m.Part))

	a.settle()
	require.Equal(t, Received, b.Receiver.Step(dst))
	assert.Equal(t, m.Part.Bytes, dst.Bytes)
	assert.Zero(t, a.Copied+b.Copied)
	assert.False(t, retained(m.Part) || retained(dst.Part))
	b.wantEmpty()
}

func TestOnlyALongBodyThatCanBePinnedIsOffered(t *testing.T) {
	send := func(size int, change func(*end)) SendStatus {
		a, _ := newPair(t)
		change(a)
		return a.send(&Outgoing{Part: a.Pool.Adopt(make([]byte, size), false), Size: size})
	}
	assert.Equal(t, Sent, send(eagerLimit, func(*end) {}))
	assert.Equal(t, OfferedBriefly, send(eagerLimit+1, func(*end) {}))
	assert.Equal(t, OfferedBriefly, send(quota-2*fixedCost, func(*end) {}))
	assert.Equal(t, Blocked, send(quota-2*fixedCost+1, func(*end) {}), "a copy would block too")
	assert.Equal(t, Sent, send(offerSize, func(e *end) { e.device.cannotPin = true }))
	assert.Equal(t, Sent, send(offerSize, func(e *end) { e.SetDevice(nil, 0) }))
}

func TestOfferThatCannotBePlacedIsCopied(t *testing.T) {
	for name, change := range map[string]func(a, b *end, dst *Destination){
		"into a slice":                 func(_, _ *end, dst *Destination) { *dst = *intoSlice(offerSize) },
		"no key can be had":            func(_, b *end, _ *Destination) { b.device.cannotOpen = true },
		"the receiver's link has gone": func(_, b *end, _ *Destination) { b.SetDevice(nil, 0) },
		"the sender's link has gone":   func(a, _ *end, _ *Destination) { a.SetDevice(nil, firstEpoch) },
		"the place is on an old link":  func(a, _ *end, _ *Destination) { a.SetDevice(&a.device, firstEpoch+1) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newPair(t)
			m, dst := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
			change(a, b, dst)
			require.Equal(t, Incomplete, b.begin(dst))
			a.finish(m, dst)
			assert.EqualValues(t, offerSize, a.Copied)
			assert.EqualValues(t, offerSize, b.Copied)
		})
	}
}

func TestLibraryPinsOnlySoMuchOnThePeersWord(t *testing.T) {
	for size, keys := range map[int]int{maxOwnPlace: 1, maxOwnPlace + 1: 0} {
		a, b := newPair(t)
		a.offer(make([]byte, size))
		require.Equal(t, Incomplete, b.begin(&Destination{Own: true}))
		assert.Len(t, b.device.opened, keys, "for %d bytes", size)
	}
}

func TestPlacedBodyGoesOnAsPayloadAfterAFailover(t *testing.T) {
	a, b := newPair(t)
	m, dst := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
	b.begin(dst)
	b.carryAll()
	require.Equal(t, Sent, a.send(m))
	a.carry(a.stream.Sendable() - 70)
	a.stream.Out.LinkEnded()
	a.carryAll()

	require.Equal(t, Received, b.Receiver.Step(dst))
	assert.Equal(t, m.Part.Bytes, dst.Bytes)
	assert.EqualValues(t, 70, b.Copied)
	b.wantEmpty()
}

func TestWithdrawnOfferArrivesOnceAsACopy(t *testing.T) {
	for _, answerCrosses := range []bool{false, true} {
		a, b := newPair(t)
		m, dst := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
		if answerCrosses {
			b.begin(dst)
		}
		a.Sender.WithdrawOffer()
		require.Equal(t, Sent, a.send(m))
		a.settle()
		if answerCrosses {
			require.Equal(t, Withdrawn, b.Receiver.Step(dst))
		}
		assert.False(t, retained(dst.Part))
		b.wantMessage("offer", m.Part.Bytes)
		b.wantEmpty()
	}
}

func TestLateAnswerIsNotTakenForTheNextOffers(t *testing.T) {
	a, b := newPair(t)
	a.offer(pattern(offerSize))
	old := b.intoBuffer(offerSize)
	b.begin(old)
	a.Sender.Abandon()
	m := a.offer(pattern(offerSize + 1))
	require.Equal(t, Withdrawn, b.Receiver.Step(old))
	b.carryAll()
	require.Equal(t, Blocked, a.send(m))

	dst := b.intoBuffer(offerSize + 1)
	b.begin(dst)
	a.finish(m, dst)
	assert.Equal(t, make([]byte, offerSize), old.Bytes)
}

func TestReceiveIsWokenWhenTheLinkHasRoomForAKey(t *testing.T) {
	a, b := newPair(t)
	m, dst := a.offer(pattern(offerSize)), b.intoBuffer(offerSize)
	b.device.full = true
	require.Equal(t, Incomplete, b.begin(dst))
	assert.Zero(t, b.stream.Sendable())
	b.woken()
	b.Receiver.Advance()
	assert.Zero(t, b.woken())

	b.device.full = false
	b.Receiver.Advance()
	assert.Equal(t, due.WakeReader, b.woken())
	require.Equal(t, Incomplete, b.Receiver.Step(dst))
	b.Receiver.Advance()
	assert.Zero(t, b.woken())
	a.finish(m, dst)
	assert.Zero(t, b.Copied)
}

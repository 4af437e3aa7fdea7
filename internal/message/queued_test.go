package message

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

func newQueuingPair(t *testing.T) (a, b *end) {
	a, b = newPair(t)
	a.QueuesOffers, b.QueuesOffers = true, true
	return a, b
}

// queue makes a queued offer of n bytes, and carries it to the peer.
func (e *end) queue(n int) *Outgoing {
	e.t.Helper()
	m := &Outgoing{Header: []byte("offer"), Part: e.Pool.Adopt(pattern(n), false), Size: n}
	require.Equal(e.t, Queued, e.send(m))
	e.carryAll()
	return m
}

// feed carries the peer's answers, and then every body that is due.
func (e *end) feed() {
	e.t.Helper()
	for e.settle(); ; e.settle() {
		if e.Sender.Offers.Advance(); e.stream.Sendable() == 0 {
			return
		}
	}
}

// deliver has the peer receive m, which is its oldest message, into dst.
func (e *end) deliver(m *Outgoing, dst *Destination) {
	e.t.Helper()
	if e.peer.begin(dst) != Received {
		e.feed()
		require.Equal(e.t, Received, e.peer.Receiver.Step(dst))
	}
	require.True(e.t, string(m.Part.Bytes) == string(dst.Bytes), "the body differs")
	require.True(e.t, m.Offer.Committed())
	e.Sender.Offers.Leave(m.Offer)
}

// beginRun leaves the pair in a run, with one offer of it not yet received.
func (e *end) beginRun(n int, into func() *Destination) *Outgoing {
	first, second, third := e.queue(n), e.queue(n), e.queue(n)
	e.deliver(first, into())
	require.False(e.t, third.Offer.Committed(), "one answer does not make a run")
	e.deliver(second, into())
	require.True(e.t, third.Offer.Committed())
	return third
}

func (e *end) chosen() *Destination { return e.intoBuffer(offerSize) }

func own() *Destination { return &Destination{Own: true} }

func TestMessagesFollowAnOpenOfferInOrder(t *testing.T) {
	a, b := newQueuingPair(t)
	first := a.queue(offerSize)
	require.Equal(t, Sent, a.sendBytes("between", nil))
	second := a.queue(2*maxPlacedItem + 1)
	assert.False(t, first.Offer.Committed())

	a.deliver(first, b.chosen())
	b.wantMessage("between", nil)
	a.deliver(second, b.intoBuffer(second.Size))
	assert.Zero(t, a.Copied+b.Copied)
	assert.False(t, retained(first.Part) || retained(second.Part))
	b.wantEmpty()
}

func TestShortEndOfACopiedOfferSharesItsLastItem(t *testing.T) {
	overhead := func(end int) int {
		a, b := newQueuingPair(t)
		m := a.queue(2*maxItemBody + end)
		a.deliver(m, intoSlice(m.Size))
		b.wantEmpty()
		return int(a.stream.Out.Written()) - m.Size
	}
	assert.Equal(t, overhead(0), overhead(stream.ShortEnd))
	assert.Equal(t, overhead(0)+wire.ItemSize, overhead(stream.ShortEnd+1))
}

func TestOffersBodyPassesAMessageThatIsBeingCopied(t *testing.T) {
	a, b := newQueuingPair(t)
	offered, copied := a.queue(offerSize), pattern(quota+1)
	require.Equal(t, Blocked, a.sendBytes("copied", copied))
	a.deliver(offered, intoSlice(offerSize))

	dst := intoSlice(len(copied))
	a.carryAll()
	require.Equal(t, Incomplete, b.begin(dst))
	a.settle()
	require.Equal(t, Sent, a.sendBytes("copied", copied))
	a.carryAll()
	require.Equal(t, Received, b.Receiver.Step(dst))
	assert.True(t, string(copied) == string(dst.Bytes))
	b.wantEmpty()
}

func TestSendWaitsWhileTheMostOffersAreOpen(t *testing.T) {
	a, b := newQueuingPair(t)
	first := a.queue(offerSize)
	for range wire.MaxOffers - 1 {
		a.queue(offerSize)
	}
	extra := &Outgoing{Part: first.Part, Size: offerSize}
	require.Equal(t, Blocked, a.send(extra))
	a.woken()
	a.deliver(first, b.chosen())
	assert.NotZero(t, a.woken()&due.WakeWriter)
	assert.Equal(t, Queued, a.send(extra))
	a.carryAll()
}

func TestOfferThatIsLeftIsNeverReceived(t *testing.T) {
	for _, answerCrosses := range []bool{false, true} {
		a, b := newQueuingPair(t)
		left, next, dst := a.queue(offerSize), a.queue(offerSize+1), b.chosen()
		if answerCrosses {
			b.begin(dst)
		}
		a.Sender.Offers.Leave(left.Offer)
		a.feed()
		if answerCrosses {
			require.Equal(t, Withdrawn, b.Receiver.Step(dst))
		}
		assert.False(t, retained(left.Part) || retained(dst.Part) || next.Offer.Committed())
		a.deliver(next, b.intoBuffer(next.Size))
		b.wantEmpty()
	}
}

func TestOverdueBodyGoesUnaskedIfItFitsTheQuota(t *testing.T) {
	for _, answerCrosses := range []bool{false, true} {
		a, b := newQueuingPair(t)
		fits, tooLong, dst := a.queue(offerSize), a.queue(quota), b.chosen()
		if answerCrosses {
			b.begin(dst)
		}
		a.Sender.Offers.Overdue()
		a.Sender.Offers.Advance()
		assert.True(t, fits.Offer.Committed())
		assert.False(t, tooLong.Offer.Committed())
		a.feed()
		a.deliver(fits, dst)
		a.deliver(tooLong, b.intoBuffer(quota))
		assert.EqualValues(t, offerSize, a.Copied)
		b.wantEmpty()
	}
}

func TestCloseForcesWhatWasCommittedAndWithdrawsTheRest(t *testing.T) {
	a, b := newQueuingPair(t)
	third := a.beginRun(offerSize, b.chosen)
	most, beyond := a.queue(wire.MaxForced-offerSize), a.queue(offerSize)
	assert.True(t, most.Offer.Committed())
	assert.False(t, beyond.Offer.Committed())
	assert.Equal(t, wire.MaxForced, a.Sender.Offers.Owed())

	a.Parser.Close()
	assert.Zero(t, a.Sender.Offers.Owed())
	for a.stream.Sendable() > 0 {
		a.settle()
	}
	b.wantMessage("offer", third.Part.Bytes)
	b.wantMessage("offer", most.Part.Bytes)
	b.wantEmpty()
}

func TestRunEndsWhenItsOffersAreOver(t *testing.T) {
	a, b := newQueuingPair(t)
	a.deliver(a.beginRun(offerSize, b.chosen), b.chosen())
	assert.False(t, a.queue(offerSize).Offer.Committed())
}

func TestPlacesAreFoundAheadUntilOneIsUnwanted(t *testing.T) {
	a, b := newQueuingPair(t)
	const n = 64 << 10 // The library keeps a short body on the heap, where it has no place.
	third := a.beginRun(n, own)
	var later []*Outgoing
	for range maxAhead + 2 {
		later = append(later, a.queue(n))
	}
	a.deliver(third, own())
	assert.False(t, retained(later[maxAhead-1].Part), "it has gone before its Receive")
	assert.True(t, retained(later[maxAhead].Part))
	assert.Zero(t, b.Copied)

	a.deliver(later[0], b.intoBuffer(n))
	assert.EqualValues(t, n, b.Copied)
	for _, m := range later[1 : maxAhead+1] {
		a.deliver(m, own())
	}
	assert.True(t, retained(later[maxAhead+1].Part), "the library does not guess again")
}

func TestPlaceAheadKeepsItsBufferWhileTheKeyIsMade(t *testing.T) {
	const n = 64 << 10
	for name, into := range map[string]*Destination{"the library's buffer": own(), "a slice": intoSlice(n)} {
		a, b := newQueuingPair(t)
		third, dst := a.beginRun(n, own), own()
		require.Equal(t, Incomplete, b.begin(dst))
		next := a.queue(n)
		b.device.notYet = map[*byte]bool{}
		for range 3 {
			require.Equal(t, Incomplete, b.Receiver.Step(dst))
		}
		assert.Len(t, b.device.notYet, 1, name)
		a.deliver(third, dst)

		b.device.notYet = nil
		a.deliver(next, into)
		b.wantEmpty()
	}
}

func TestGivingUpOnAnOffersBodyLosesNoneOfIt(t *testing.T) {
	a, b := newQueuingPair(t)
	m, dst := a.queue(offerSize), intoSlice(offerSize)
	b.begin(dst)
	b.carryAll()
	a.Sender.Offers.Advance()
	a.carry(a.stream.Sendable() - 70)
	b.Receiver.GiveUp(dst)
	clear(dst.Bytes)

	a.carryAll()
	b.wantMessage("offer", m.Part.Bytes)
	assert.Equal(t, make([]byte, offerSize), dst.Bytes)
	b.wantEmpty()
}

func TestUnaskedBodyWithNoMemoryEndsTheStream(t *testing.T) {
	a, b := newQueuingPair(t)
	a.queue(quota / 2)
	b.mapper.refusal = syscall.ENOMEM
	settle := (&wire.Item{Tag: wire.Settle, Mode: wire.Pushed, Args: [wire.MaxArgs]uint64{1}}).Append(nil)
	a.frame(len(settle))
	b.stream.Deliver(settle, false)

	assert.ErrorIs(t, b.stream.End.Cause(), syscall.ENOMEM)
	b.Receiver.Header()
	assert.ErrorIs(t, b.Receiver.Prepare(intoSlice(quota/2)), syscall.ENOMEM)
}

// discard drops the oldest message, whose header has arrived, and takes the first step.
func (e *end) discard() ReceiveStatus {
	e.t.Helper()
	_, _, ok := e.Receiver.Header()
	require.True(e.t, ok, "no message has begun")
	e.Receiver.Discard()
	status, _ := e.Receiver.DiscardStep()
	return status
}

func TestDiscardedOfferIsNotTransferred(t *testing.T) {
	for _, bodyCrosses := range []bool{false, true} {
		a, b := newQueuingPair(t)
		m := a.queue(offerSize)
		require.Equal(t, Incomplete, b.discard())
		if bodyCrosses {
			a.Sender.Offers.Overdue()
			a.Sender.Offers.Advance()
		}
		a.feed()
		assert.True(t, m.Offer.Committed())
		assert.False(t, retained(m.Part))
		assert.Equal(t, bodyCrosses, a.Copied > 0)
		assert.Zero(t, b.Copied)
		b.wantEmpty()
	}
}

func TestDiscardDropsABodyWhereverItHasGot(t *testing.T) {
	for arrived := 0; arrived <= offerSize; arrived += 50 {
		a, b := newPair(t)
		a.sendBytes("dropped", pattern(offerSize))
		a.carry(a.stream.Sendable() - offerSize + arrived)
		assert.Equal(t, arrived == offerSize, b.discard() == Received)
		a.sendBytes("next", pattern(9))
		a.carryAll()
		b.wantMessage("next", pattern(9))
		b.wantEmpty()
	}
}

func TestUnfinishedDiscardPassesFromAWithdrawnMessageToTheNext(t *testing.T) {
	a, b := newQueuingPair(t)
	m := a.queue(offerSize)
	require.Equal(t, Incomplete, b.discard())
	b.Receiver.DiscardOneInAnyCase()
	a.Sender.Offers.Leave(m.Offer)
	a.sendBytes("dropped", pattern(9))
	a.sendBytes("kept", nil)
	a.carryAll()
	b.wantMessage("kept", nil)
	b.wantEmpty()
}

func TestDiscardKnowsTheCopyOfAWithdrawnOffer(t *testing.T) {
	for _, resent := range []bool{false, true} {
		a, b := newPair(t)
		m := a.offer(pattern(offerSize))
		b.Receiver.Header()
		a.Sender.WithdrawOffer()
		if !resent {
			m.Header = []byte("other")
		}
		require.Equal(t, Sent, a.send(m))
		a.carryAll()

		require.True(t, b.Receiver.Shown())
		b.Receiver.Discard()
		status, sentAgain := b.Receiver.DiscardStep()
		assert.Equal(t, Withdrawn, status)
		assert.Equal(t, resent, sentAgain)
	}
}

func TestEndComesAfterCommittedOffers(t *testing.T) {
	a, b := newQueuingPair(t)
	third := a.beginRun(offerSize, b.chosen)
	require.Equal(t, Blocked, a.sendBytes("unfinished", pattern(quota)))
	a.Sender.End()
	a.carryAll()
	assert.False(t, b.Receiver.AtEnd())
	a.deliver(third, b.chosen())
	b.wantEmpty()
	assert.True(t, b.Receiver.AtEnd())
}

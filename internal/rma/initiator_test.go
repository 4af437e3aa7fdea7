package rma

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

func TestCallReturnsAsSoonAsItsSlicesAreFree(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(8, allRights)
	a.device.full = true
	buffered := inBuffer(put(w, 4, "5678"))
	a.start(buffered)
	assert.True(t, retained(buffered.Part))

	got := make([]byte, 8)
	write, read := a.submit(put(w, 0, "1234")), a.submit(get(w, 0, got))
	assert.Zero(t, write.wakes, "its bytes have not been copied")
	a.device.full = false
	a.Advance()
	require.NoError(t, a.result(write))

	a.complete(2)
	assert.False(t, retained(buffered.Part))
	assert.Zero(t, read.wakes)
	a.complete(1)
	require.NoError(t, a.result(read))
	assert.Equal(t, "12345678", string(memory.Bytes))
	assert.Equal(t, "12345678", string(got))
	a.wantIdle()
}

func TestOperationsPastTheBoundWaitInOrderAndAreWokenSingly(t *testing.T) {
	a, b := newPair(t)
	w, _ := b.expose(8, allRights)
	calls := make([]*call, maxOperations+50)
	for i := range calls {
		calls[i] = a.submit(add(w, 1))
	}
	for i, c := range calls {
		require.Len(t, a.out.sent, min(maxOperations, len(calls)-i))
		if next := i + maxOperations; next < len(calls) {
			require.False(t, calls[next].Started())
		}
		require.Zero(t, c.wakes, "call %d was woken for another's result", i)
		a.deliver(1)
		b.deliver(1)
		require.Equal(t, 1, c.wakes)
		require.EqualValues(t, i, c.Word())
		require.NoError(t, a.result(c))
	}
	a.wantIdle()
}

func TestWaitingCallIsWokenWhenItStartsOrIsRefused(t *testing.T) {
	a, b := newPair(t)
	w, _ := b.expose(8, allRights)
	for range maxOperations {
		a.start(put(w, 0, "x"))
	}
	refused, next, last := a.submit(put(w, 8, "x")), a.submit(inBuffer(put(w, 0, "y"))), a.submit(put(w, 0, "z"))
	assert.Zero(t, refused.wakes+next.wakes)

	a.deliver(1)
	b.deliver(1)
	assert.ErrorIs(t, a.result(refused), ErrOutOfBounds)
	assert.NoError(t, a.result(next))
	assert.Zero(t, last.wakes)
}

func TestAbandonWhileWaitingLeavesNothingBehind(t *testing.T) {
	a, b := newPair(t)
	w, memory := b.expose(2, allRights)
	for range maxOperations {
		a.start(put(w, 0, "x"))
	}
	r := inBuffer(put(w, 1, "!"))
	abandoned, next := a.submit(r), a.submit(put(w, 0, "y"))
	assert.Equal(t, errCause, a.Initiator.Abandon(abandoned.Operation, errCause))
	assert.False(t, retained(r.Part))

	a.settle()
	assert.NoError(t, a.result(next))
	assert.Zero(t, abandoned.wakes)
	assert.Equal(t, "y\x00", string(memory.Bytes))
	assert.EqualValues(t, maxOperations+1, a.Initiator.Finished())
	a.wantIdle()
}

func TestAbandonedOperationIssuesNoMoreAndLeavesItsSlicesAlone(t *testing.T) {
	a, b := newPair(t)
	w, memory := b.expose(2*maxLibraryCost, allRights)
	copy(memory.Bytes, "old")
	got := make([]byte, 3)
	read := a.submit(get(w, 0, got))
	partial := a.submit(put(w, 0, pattern(2*maxLibraryCost)))
	unissued := a.submit(put(w, 2*maxLibraryCost-1, "!"))
	require.True(t, unissued.Started())

	assert.Equal(t, errCause, a.Initiator.Abandon(read.Operation, errCause))
	assert.Equal(t, errCause, a.Initiator.Abandon(unissued.Operation, errCause))
	err := a.Initiator.Abandon(partial.Operation, errCause)
	assert.ErrorIs(t, err, ErrUnknownOutcome)
	assert.ErrorIs(t, err, errCause)

	a.settle()
	assert.Equal(t, make([]byte, 3), got)
	assert.Equal(t, "012", string(memory.Bytes[:3]))
	assert.Equal(t, make([]byte, maxLibraryCost), memory.Bytes[maxLibraryCost:])
	assert.Zero(t, read.wakes+partial.wakes+unissued.wakes)
	a.wantIdle()
}

func TestAbandoningTheOldestOperationWakesFlushersAndLetsTheNextGo(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	a.device.full = true
	c := a.submit(put(w, 0, "x"))
	a.submit(add(w, 1))
	require.Empty(t, a.out.sent)

	assert.Equal(t, errCause, a.Initiator.Abandon(c.Operation, errCause))
	assert.True(t, a.flushersWoken())
	a.advanceIfDue()
	assert.Equal(t, []wire.Tag{wire.Do}, a.out.tags())
}

func TestOperationThatIsRefusedOrEmptySendsNothing(t *testing.T) {
	a, b := newPair(t)
	readOnly, _ := b.expose(16, wire.MayRead)
	noRead, _ := b.expose(16, wire.MayWrite|wire.MayUpdate)
	misaligned := add(noRead, 1)
	misaligned.Offset = 4
	for _, c := range []struct {
		r    Request
		want error
	}{
		{put(noRead, 16, ""), nil},
		{put(readOnly, 0, "x"), ErrNoRights},
		{add(readOnly, 1), ErrNoRights},
		{get(noRead, 0, make([]byte, 1)), ErrNoRights},
		{put(noRead, 15, "xx"), ErrOutOfBounds},
		{put(noRead, -1, "xx"), ErrOutOfBounds},
		{put(noRead, math.MaxInt, "xx"), ErrOutOfBounds},
		{misaligned, ErrMisaligned},
		{put(&Window{id: readOnly.ID() - 1}, 0, "x"), ErrForeignHandle},
		{put(&Window{id: noRead.ID() + 1}, 0, "x"), ErrForeignHandle},
	} {
		assert.ErrorIs(t, a.result(a.submit(c.r)), c.want, "%+v", c.r)
	}
	assert.Empty(t, a.out.sent)
	a.wantIdle()
}

func TestFailAllWakesEveryCallerAndReleasesEveryBuffer(t *testing.T) {
	a, b := newPair(t)
	w, _ := b.expose(8, allRights)
	buffered := inBuffer(put(w, 0, "x"))
	a.start(buffered)
	read, update := a.submit(get(w, 0, make([]byte, 8))), a.submit(add(w, 1))
	flush := a.Initiator.Flush()

	a.Initiator.FailAll(errCause)
	assert.Equal(t, errCause, a.result(read))
	assert.ErrorIs(t, a.result(update), ErrUnknownOutcome)
	assert.False(t, retained(buffered.Part))
	assert.True(t, a.flushersWoken())
	assert.True(t, flush.Done())
	assert.ErrorIs(t, flush.Result(), ErrUnknownOutcome)
}

func TestAbandoningALaterOperationLetsTheNextGo(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	a.submit(get(w, 0, make([]byte, 1)))
	blocked := a.submit(put(w, 0, "x"))
	a.submit(get(w, 0, make([]byte, 1)))
	require.Equal(t, errCause, a.Initiator.Abandon(blocked.Operation, errCause))
	a.advanceIfDue()
	assert.Len(t, a.device.pending, 2)
}

func TestLinkEndedWakesAFlushOfAnUnconfirmedWrite(t *testing.T) {
	a, _ := unconfirmedWrite(t)
	flush := a.Initiator.Flush()
	a.LinkStopped()
	require.False(t, flush.Done())
	a.LinkEnded(errCause)
	require.True(t, flush.Done())
	assert.True(t, a.flushersWoken())
}

func TestLinkEndedAsksForReadsToBeRepeated(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	a.submit(get(w, 0, make([]byte, 1)))
	a.LinkStopped()
	a.LinkEnded(errCause)
	a.advanceIfDue()
	assert.Len(t, a.out.sent, 1)
}

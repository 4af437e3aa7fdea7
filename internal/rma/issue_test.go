package rma

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/wire"
)

func TestOperationWaitsForAnotherLaneUnlessItCannotOvertake(t *testing.T) {
	request := func(l lane, w *Window) Request {
		return map[lane]Request{byLibrary: add(w, 1), byWrite: put(w, 0, "x"), byRead: get(w, 0, make([]byte, 1))}[l]
	}
	for order, inFlight := range map[[2]lane]int{
		{byLibrary, byLibrary}: 2, {byLibrary, byWrite}: 1, {byLibrary, byRead}: 1,
		{byWrite, byLibrary}: 1, {byWrite, byWrite}: 2, {byWrite, byRead}: 2,
		{byRead, byLibrary}: 1, {byRead, byWrite}: 1, {byRead, byRead}: 2,
	} {
		a, b := newLinkedPair(t)
		w, _ := b.expose(8, allRights)
		first, second := a.submit(request(order[0], w)), a.submit(request(order[1], w))
		assert.Equal(t, inFlight, len(a.out.sent)+len(a.device.pending), "lanes %v", order)
		assert.Equal(t, order[0] != byLibrary, a.Initiator.AwaitsDevice())
		a.settle()
		assert.NoError(t, a.result(first))
		assert.NoError(t, a.result(second))
		a.wantIdle()
	}
}

func TestOperationsTakeEffectInOrderAcrossLanes(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(8, allRights)
	got := make([]byte, 1)
	a.submit(put(w, 0, "\x05"))
	first := a.submit(add(w, 1))
	a.submit(get(w, 0, got))
	a.submit(put(w, 0, "\x09"))
	second := a.submit(add(w, 1))
	a.settle()
	assert.Equal(t, []uint64{5, 6, 9, 10}, []uint64{first.Word(), uint64(got[0]), second.Word(), uint64(memory.Bytes[0])})
}

func TestLongOperationsKeepWithinTheLibrarysBound(t *testing.T) {
	a, b := newPair(t)
	data := pattern(maxLibraryCost + 3*wire.MaxPiece + 1)
	w, _ := b.expose(len(data)+5, allRights)
	got := make([]byte, len(data))
	for _, r := range []Request{put(w, 5, data), get(w, 5, got)} {
		c := a.submit(r)
		assert.Len(t, a.out.sent, maxLibraryCost/(fixedCost+wire.MaxPiece))
		assert.Zero(t, c.wakes)
		a.settle()
		require.NoError(t, a.result(c))
	}
	assert.True(t, data == string(got))
	a.wantIdle()
}

func TestLibraryDoesWhatTheDeviceCannot(t *testing.T) {
	for name, change := range map[string]func(a *end){
		"the device refuses":        func(a *end) { a.device.refuses = true },
		"the link has stopped":      func(a *end) { a.LinkStopped() },
		"the key is an older one's": func(a *end) { a.LinkAttached(&a.device, 2) },
	} {
		a, b := newLinkedPair(t)
		w, memory := b.expose(1, allRights)
		change(a)
		a.start(put(w, 0, "x"))
		assert.Equal(t, []wire.Tag{wire.Do}, a.out.tags(), name)
		a.settle()
		assert.Equal(t, "x", string(memory.Bytes), name)
	}
}

func TestLostLinkRepeatsReadsAndNeverWrites(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(12, allRights)
	copy(memory.Bytes, "............")
	a.device.piece = 2
	got, unwanted := make([]byte, 6), make([]byte, 2)
	a.start(put(w, 0, "abcd"))
	abandoned, read := a.submit(get(w, 0, unwanted)), a.submit(get(w, 0, got))
	later := a.submit(put(w, 8, "late"))
	require.Equal(t, errCause, a.Initiator.Abandon(abandoned.Operation, errCause))
	a.complete(1)

	a.loseLink()
	assert.True(t, a.flushersWoken())
	assert.Len(t, a.out.sent, 2)
	a.settle()
	assert.NoError(t, a.result(read))
	assert.NoError(t, a.result(later))
	assert.Equal(t, "ab....", string(got))
	assert.Equal(t, "ab......late", string(memory.Bytes))
	flush := a.Initiator.Flush()
	assert.ErrorIs(t, flush.Result(), ErrUnknownOutcome)
	a.wantIdle()
}

func TestRepeatedReadGoesOnFromItsLastPiece(t *testing.T) {
	a, b := newLinkedPair(t)
	w, memory := b.expose(6, allRights)
	copy(memory.Bytes, "abcdef")
	a.device.piece = 2
	got := make([]byte, 6)
	read := a.submit(get(w, 0, got))
	a.complete(1)
	a.loseLink()
	copy(memory.Bytes, "ABCDEF")
	a.settle()
	assert.NoError(t, a.result(read))
	assert.Equal(t, "abCDEF", string(got))
}

func TestCallerOfALostWriteHearsOfItInsteadOfAFlush(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	write := a.submit(put(w, 0, "x"))
	write.wakes = 0
	a.loseLink()
	err := a.result(write)
	assert.ErrorIs(t, err, ErrUnknownOutcome)
	assert.ErrorIs(t, err, errCause)
	flush := a.Initiator.Flush()
	assert.NoError(t, flush.Result())
}

func TestResultsThatWereNotAskedForAreRefused(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	done := &wire.Item{Tag: wire.Done}
	assert.Error(t, a.ItemArrived(done, nil), "nothing is under way")
	a.start(put(w, 0, "x"))
	assert.Error(t, a.ItemArrived(done, nil), "the device has the operation")
	a.settle()
	a.submit(add(w, 1))
	assert.Error(t, a.ItemArrived(done, make([]byte, wordSize-1)))
}

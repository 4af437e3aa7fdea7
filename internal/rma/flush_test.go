package rma

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlushWaitsOnlyForEarlierOperations(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	a.device.piece = 1
	a.start(put(w, 0, "ab"))
	flush := a.Initiator.Flush()
	a.start(put(w, 2, "c"))
	assert.Nil(t, flush.Fence())

	a.complete(1)
	assert.False(t, flush.Done())
	assert.False(t, a.flushersWoken())
	a.complete(1)
	assert.True(t, flush.Done())
	assert.True(t, a.flushersWoken())
	assert.Equal(t, flush.Through(), a.Initiator.Finished())
	assert.NoError(t, flush.Result())
}

// unconfirmedWrite returns an end whose device is done with a write that may not have landed.
func unconfirmedWrite(t *testing.T) (*end, *Window) {
	a, b := newLinkedPair(t)
	a.device.iwarp = true
	w, _ := b.expose(8, allRights)
	a.start(put(w, 0, "x"))
	a.complete(1)
	a.flushersWoken()
	return a, w
}

func TestWriteThatMayNotHaveLandedNeedsAFence(t *testing.T) {
	a, w := unconfirmedWrite(t)
	flush := a.Initiator.Flush()
	require.False(t, flush.Done())
	fence := a.submit(*flush.Fence())
	assert.False(t, fence.CallMayReturn())

	a.start(inBuffer(put(w, 0, "y")))
	a.settle()
	require.NoError(t, a.result(fence))
	flush.Fenced()
	assert.Nil(t, flush.Fence(), "one is enough")
	assert.True(t, flush.Done(), "a later write is not its concern")
	assert.NoError(t, flush.Result())

	a.LinkStopped()
	assert.False(t, flush.Done(), "a stopped link must end first, to show what was lost")
}

func TestAnyReplyConfirmsTheWritesBeforeIt(t *testing.T) {
	a, w := unconfirmedWrite(t)
	_, err := a.do(get(w, 0, make([]byte, 1)))
	require.NoError(t, err)
	a.loseLink()
	flush := a.Initiator.Flush()
	assert.True(t, flush.Done())
	assert.NoError(t, flush.Result())
}

func TestUnconfirmedWriteFailsWithItsLink(t *testing.T) {
	a, _ := unconfirmedWrite(t)
	flush := a.Initiator.Flush()
	a.LinkStopped()
	assert.Nil(t, flush.Fence(), "a fence on the socket would show nothing")
	assert.False(t, flush.Done())
	a.LinkEnded(errCause)
	assert.True(t, flush.Done())
	assert.ErrorIs(t, flush.Result(), ErrUnknownOutcome)
}

func TestLossIsReportedToEachFlushThatHadBegunAndToNoLaterOne(t *testing.T) {
	a, b := newLinkedPair(t)
	w, _ := b.expose(8, allRights)
	a.start(put(w, 0, "x"))
	first, second := a.Initiator.Flush(), a.Initiator.Flush()
	a.loseLink()
	assert.ErrorIs(t, first.Result(), errCause)
	later := a.Initiator.Flush()
	assert.ErrorIs(t, second.Result(), errCause)
	assert.NoError(t, later.Result())
}

func TestWhatIsLostAfterCloseIsBlamedOnClose(t *testing.T) {
	for name, end := range map[string]func(*end){
		"the link ends":       func(a *end) { a.LinkStopped(); a.LinkEnded(errCause) },
		"the connection ends": func(a *end) { a.Initiator.FailAll(errCause) },
	} {
		t.Run(name, func(t *testing.T) {
			a, b := newLinkedPair(t)
			w, _ := b.expose(8, allRights)
			a.start(put(w, 0, "x"))
			flush := a.Initiator.Flush()
			a.out.closed = true
			end(a)
			assert.ErrorIs(t, flush.Result(), ErrUnknownOutcome)
			assert.ErrorIs(t, flush.Result(), net.ErrClosed)
		})
	}
}

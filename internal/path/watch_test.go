package path

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

const watchLimit = 40

func tickWatch(w *Watch, n int, s Signs) (heartbeat bool) {
	for range n {
		heartbeat = w.SlowTick(s)
	}
	return heartbeat
}

// tethered returns a watch whose socket has been lost while a tether stood in for it.
func tethered() *Watch {
	w := NewWatch(watchLimit)
	w.Tethered()
	w.LoseSocket()
	return &w
}

func TestRecordsAreOverdueOnlyWithoutProgress(t *testing.T) {
	w := NewWatch(watchLimit)
	tickWatch(&w, 100, Signs{})
	assert.False(t, w.Overdue(), "nothing is waiting")
	for progress := range uint64(100) {
		w.SlowTick(Signs{Waiting: true, Progress: 1 + progress})
	}
	assert.False(t, w.Overdue())

	tickWatch(&w, overdueTicks, Signs{Waiting: true, Progress: 7})
	assert.True(t, w.Overdue(), "a count that falls is no progress")
}

func TestSocketIsTrustedAgainOnceHeardWithNoTether(t *testing.T) {
	w := NewWatch(watchLimit)
	w.SocketHeard()
	w.Tethered()
	w.Untethered()
	assert.False(t, w.Trusted())
	w.SocketHeard()
	w.Untethered()
	assert.True(t, w.Trusted())

	w.LoseSocket()
	w.SocketHeard()
	w.Untethered()
	assert.True(t, w.Lost())
}

func TestSilentPeerIsGivenUpOnlyWithoutItsSocket(t *testing.T) {
	w := NewWatch(watchLimit)
	assert.False(t, tickWatch(&w, 10*watchLimit, Signs{}))
	assert.False(t, w.SearchFailed(NoAnswer, true))

	w.LoseSocket() // The socket's keep-alive has had the time already.
	assert.False(t, w.SearchFailed(NoAnswer, true))
	tickWatch(&w, lastChanceTicks, Signs{})
	assert.True(t, w.SearchFailed(NoAnswer, true))
}

func TestTetherTakesOverTheKeepAlive(t *testing.T) {
	w := tethered()
	assert.False(t, tickWatch(w, watchLimit/2-1, Signs{}))
	assert.True(t, tickWatch(w, 1, Signs{}))
	assert.False(t, w.SearchFailed(NoAnswer, true))

	tickWatch(w, watchLimit, Signs{Waiting: true})
	assert.False(t, w.SearchFailed(HostAnswers, true), "its process may be paused")
	tickWatch(w, watchLimit, Signs{Waiting: true})
	assert.True(t, w.SearchFailed(NoAnswer, true))
}

func TestRefusalsShowThatThePeerHasGone(t *testing.T) {
	w := tethered()
	for range 10 {
		assert.False(t, w.SearchFailed(Refused, true), "its link is still there")
	}
	assert.False(t, w.SearchFailed(Refused, false))
	assert.False(t, w.SearchFailed(NoAnswer, false))
	assert.False(t, w.SearchFailed(Refused, false))
	assert.True(t, w.SearchFailed(Refused, false))

	trusting := NewWatch(watchLimit)
	for range 10 {
		assert.False(t, trusting.SearchFailed(Refused, false), "the socket would have been reset")
	}
	tickWatch(&trusting, trustedTicks, Signs{Waiting: true})
	assert.True(t, trusting.SearchFailed(Refused, false))
}

func TestSearchesSlowDown(t *testing.T) {
	w := NewWatch(watchLimit)
	for _, pause := range []int{1, 2, 3, maxPauseTicks, maxPauseTicks} {
		w.SearchFailed(NoAnswer, true)
		tickWatch(&w, pause-1, Signs{})
		assert.False(t, w.MaySearch())
		tickWatch(&w, 1, Signs{})
		assert.True(t, w.MaySearch())
	}
}

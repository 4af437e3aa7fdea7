package path

import "math"

// These are counted in slow ticks.
const (
	// overdueTicks is how long records go without a receipt before a tether is sought.
	overdueTicks = 2

	// lastChanceTicks is the least that the rails are given once the socket has been lost.
	lastChanceTicks = 4

	// maxPauseTicks is the longest between two searches.
	maxPauseTicks = 4

	// trustedTicks is how long a socket that has never needed a tether counts for more than
	// a rail's refusals. Soft-iWARP refuses for a device that has been deleted.
	trustedTicks = 20
)

// refusalsToEnd is how many searches in a row must be refused. A peer that is short of memory refuses too.
const refusalsToEnd = 2

type socketState uint8

const (
	trusted socketState = iota

	// A socket is doubted from a tether's arrival until it is heard without one. The peer
	// may have lost it, so a reset no longer shows that the peer has gone.
	doubted

	lost
)

// A Watch decides when a connection's records need a tether, and when the peer is beyond
// reach. Like a [Path], it is a plain value whose methods are events.
type Watch struct {
	socket      socketState
	socketHeard bool // Something has come by the socket since records last were overdue or a tether came.

	limit    int    // With the socket lost, the peer may be silent for this many slow ticks.
	silent   int    // It has been for this many.
	overdue  int    // Records have waited for this many, with no progress.
	progress uint64 // This was Signs.Progress at the last tick.
	heard    uint64 // This was Signs.Heard.

	failures, refusals int // This many searches in a row have failed, and been refused.
	pause              int // The next is due after this many slow ticks.
}

// Signs are what a slow tick finds.
type Signs struct {
	// Waiting is set if there are records that neither the peer's library nor its kernel is
	// known to have. A paused peer's kernel still takes them.
	Waiting bool

	// Progress rises when records arrive at the peer, and Heard when anything comes from it.
	// They fall when a tether or a link ends, which shows nothing.
	Progress, Heard uint64
}

// A Finding is the result of a search for a tether that has made none.
type Finding uint8

const (
	// NoAnswer means that nothing came back on any rail.
	NoAnswer Finding = iota

	// HostAnswers means that the peer's kernel did answer, so its process may be paused.
	HostAnswers

	// Refused means that an endpoint of the peer's does not know the connection.
	Refused
)

// NewWatch returns the watch of a socket that works. limit stands for its keep-alive, in slow ticks.
func NewWatch(limit int) Watch { return Watch{limit: max(limit, 2*lastChanceTicks)} }

// Trusted reports whether the socket's word can be taken: that it has carried what the kernel
// says, and that its end is the peer's.
func (w *Watch) Trusted() bool { return w.socket == trusted }

// Lost reports whether the socket has been given up.
func (w *Watch) Lost() bool { return w.socket == lost }

// SocketWorks reports whether the socket is known to have a path.
func (w *Watch) SocketWorks() bool { return w.socket != lost && w.socketHeard }

// SocketHeard records that a record has come by the socket.
func (w *Watch) SocketHeard() { w.socketHeard = true }

// LoseSocket gives the socket up. Its keep-alive has run out already, so unless a tether has
// been standing in for it, the rails have little time to answer.
func (w *Watch) LoseSocket() {
	if w.socket == trusted {
		w.silent = w.limit - lastChanceTicks
	}
	w.socket, w.pause = lost, 0
}

// Tethered records that there is a new tether.
func (w *Watch) Tethered() {
	w.socket, w.socketHeard = max(w.socket, doubted), false
	w.silent, w.overdue, w.failures, w.refusals = 0, 0, 0, 0
}

// Untethered records that the connection has no tether.
func (w *Watch) Untethered() {
	if w.SocketWorks() {
		w.socket = trusted
	}
}

// SlowTick is called four times a second. It reports whether to send a record, only to
// see whether that is receipted.
func (w *Watch) SlowTick(s Signs) (heartbeat bool) {
	w.pause = max(w.pause-1, 0)
	w.overdue++
	if !s.Waiting || s.Progress > w.progress {
		w.overdue = 0
	}
	if w.Overdue() {
		w.socketHeard = false
	}
	w.silent = min(w.silent+1, math.MaxInt32)
	if s.Heard > w.heard {
		w.silent = 0
	}
	w.progress, w.heard = s.Progress, s.Heard
	return w.socket == lost && !s.Waiting && w.silent >= w.limit/2
}

// Overdue reports whether the routes that there are seem to carry nothing.
func (w *Watch) Overdue() bool { return w.overdue >= overdueTicks }

// MaySearch reports whether the last search was long enough ago.
func (w *Watch) MaySearch() bool { return w.pause == 0 }

// SearchFailed takes in a search's finding, and reports whether the peer is beyond reach.
// A peer that has gone cannot have kept its link, which linkActive tells of.
func (w *Watch) SearchFailed(found Finding, linkActive bool) (gone bool) {
	w.failures = min(w.failures+1, maxPauseTicks)
	w.pause = w.failures
	if found == Refused && !linkActive {
		w.refusals++
		return w.refusals >= refusalsToEnd && (w.socket != trusted || w.overdue >= trustedTicks)
	}
	w.refusals = 0
	if found == HostAnswers {
		w.silent = 0
	}
	return w.socket == lost && w.silent >= w.limit
}

package simdev

import "github.com/verbline/verbline/internal/verbs"

// A cable is what lies between one adapter and the fabric. Its zero value carries everything.
type cable struct {
	path    pathState
	link    *Link // Nil leaves the timing to the fabric.
	largest int   // If it is not zero, packets with more payload are dropped.

	repliesToLose int
}

// Cut is [Fabric.Cut] for one device. Its port stays active.
func (h *Host) Cut(device string) { h.changeCable(device, func(c *cable) { c.path = pathCut }) }

// Mute is [Fabric.Mute] for one device.
func (h *Host) Mute(device string) { h.changeCable(device, func(c *cable) { c.path = pathMuted }) }

// Repair ends a device's cut or silence, and what [Host.DropOver] and
// [Host.LoseConnectReplies] began.
func (h *Host) Repair(device string) {
	h.changeCable(device, func(c *cable) { *c = cable{link: c.link} })
}

// DropOver drops a device's packets, both ways, that have more payload than size. So
// rdma_cm connects, and the proof fails.
func (h *Host) DropOver(device string, size int) {
	h.changeCable(device, func(c *cable) { c.largest = size })
}

// LoseConnectReplies makes the device's next n answers to rdma_cm requests vanish.
// Negative n means for ever, and 0 cancels.
func (h *Host) LoseConnectReplies(device string, n int) {
	h.changeCable(device, func(c *cable) { c.repliesToLose = n })
}

// SetLink gives what a device sends from now on a latency, jitter and rate of its own, in
// place of the fabric's. The rate that its port reports stays as it is.
func (h *Host) SetLink(device string, l Link) {
	h.changeCable(device, func(c *cable) { c.link = &l })
}

// Sent counts the payload bytes of the sends and writes that were posted to a device, and
// of the reads that it has asked for.
func (h *Host) Sent(device string) int64 {
	a := h.mustFind(device)
	h.f.mu.Lock()
	defer h.f.unlock()
	return a.sent
}

func (h *Host) changeCable(device string, change func(*cable)) {
	a := h.mustFind(device)
	h.f.mu.Lock()
	defer h.f.unlock()
	change(&a.cable)
	h.f.paced = h.f.paced || a.timing().takesTime()
	h.f.retryStalled()
}

// timing returns how long the adapter's packets take.
func (a *adapter) timing() Link {
	if a.cable.link != nil {
		return *a.cable.link
	}
	l := a.host.f.link
	if l.BitsPerSecond == 0 {
		l.BitsPerSecond = a.Rate
	}
	return l
}

// pathTo returns the worst state on the way to b, which is nil if it is not known.
func (a *adapter) pathTo(b *adapter) pathState {
	state := max(a.host.f.path, a.cable.path)
	if b != nil {
		state = max(state, b.cable.path)
	}
	return state
}

// passes reports whether a packet with this much payload gets through the adapter's port and cable.
func (a *adapter) passes(payload int) bool {
	return payload <= a.MTU && (a.cable.largest == 0 || payload <= a.cable.largest)
}

// path returns the state of the way to q's peer.
func (q *qp) path() pathState {
	peer := q.peer
	if peer == nil && !q.d.a.IWARP && q.attr.State >= verbs.StateRTR {
		peer = q.target()
	}
	if peer == nil {
		return q.d.a.pathTo(nil)
	}
	return q.d.a.pathTo(peer.d.a)
}

// takeOne counts down a number of faults, of which a negative one is endless, and reports
// whether one was left.
func takeOne(left *int) bool {
	had := *left != 0
	if *left > 0 {
		*left--
	}
	return had
}

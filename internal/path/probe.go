package path

import "errors"

// ErrSilent is why a link is given up that has reported no error.
var ErrSilent = errors.New("the RDMA path has gone silent: the peer answers over TCP, but frames do not reach it")

// ErrStalled is why a link is given up whose requests keep a cancelled call from returning.
var ErrStalled = errors.New("the RDMA path stalled while a cancelled batch was waiting for its buffer")

// These are counted in slow ticks.
const (
	// quietTicks is the longest that frames go unconfirmed before the peer is asked about them.
	quietTicks = 4

	// againTicks is the longest between the peer's answer and asking again.
	againTicks = 3

	// railsQuietTicks stands for quietTicks where there may be another rail to move to.
	railsQuietTicks = 2
)

// spareRepeats is how many answers must repeat the one before, while another rail is known to work.
const spareRepeats = 2

// A schedule says when to probe, and when to give up.
type schedule struct {
	quiet, again int // These stand for quietTicks and againTicks.
	repeats      int // The path is dead when this many answers have repeated the one before.
	stall        int // The length of a stall is counted up to this.
}

func (p *Path) schedule() schedule {
	if !p.rails {
		return scheduleFor(p.timeout)
	}
	s := schedule{quiet: min(p.timeout, railsQuietTicks), again: 1, repeats: p.timeout + 1, stall: p.timeout}
	if p.spare {
		s.repeats = min(s.repeats, spareRepeats)
	}
	return s
}

// SetSpare says whether a rail other than the link's has just been shown to work. Only then
// is a link given up early, so one whose every rail stalls has its whole time-out.
func (p *Path) SetSpare(spare bool) { p.spare = spare }

// Stalled reports whether the peer's last answer had frames missing, and nothing has come since.
func (p *Path) Stalled() bool { return p.state == Active && p.probe.missing }

// scheduleFor returns a schedule that takes a little more than timeout slow ticks. A long
// one asks more often rather than later, since an answer also lets an idle link stop ticking.
func scheduleFor(timeout int) schedule {
	again := min(max(timeout-1, 1), againTicks)
	s := schedule{quiet: min(timeout, quietTicks), again: again, repeats: timeout / again}
	if timeout > quietTicks {
		s.repeats++ // The first probe may follow the loss at once, if earlier frames were unconfirmed.
	}
	return s
}

// Traffic is what a link has done so far.
type Traffic struct {
	FramesSent uint64

	// Heard counts frames that arrived, and anything else that shows the path to work.
	Heard uint64
}

// A probe tells a silent path from a paused peer, by asking over the socket how many
// frames have arrived. A paused peer does not answer, and is waited for.
type probe struct {
	confirmed uint64 // This many frames are known to have arrived.
	heard     uint64 // This was Traffic.Heard at the last tick.
	quiet     int    // This counts slow ticks with nothing from the peer.
	stalled   int    // So does this, but no answer sets it back.

	asking      bool
	sentAtProbe uint64
	missing     bool // By the last answer, frames were missing.
	lastAnswer  uint64
	repeats     int // This many answers in a row have shown no progress.
}

// tick is called every slow tick.
func (p *probe) tick(link Traffic, s schedule) Action {
	heard := link.Heard != p.heard
	p.heard = link.Heard
	if heard || p.confirmed >= link.FramesSent {
		p.quiet, p.stalled, p.missing, p.repeats = 0, 0, false, 0
		return 0
	}
	p.quiet, p.stalled = min(p.quiet+1, s.quiet), min(p.stalled+1, s.stall)
	if p.asking || p.quiet < s.quiet {
		return 0
	}
	p.asking, p.sentAtProbe = true, link.FramesSent
	return SendProbe
}

// recordAnswer takes in the peer's count, and reports whether the path is dead: enough
// answers in a row had frames missing, and showed no progress.
func (p *probe) recordAnswer(arrived uint64, s schedule) (dead bool) {
	if !p.asking {
		return false
	}
	p.repeats++
	if !p.missing || arrived != p.lastAnswer {
		p.repeats = 0
	}
	p.asking, p.confirmed = false, min(arrived, p.sentAtProbe)
	p.missing, p.lastAnswer, p.quiet = arrived < p.sentAtProbe, arrived, s.quiet-s.again
	return p.repeats >= s.repeats
}

// Unconfirmed reports whether the link has sent frames that are not known to have arrived.
func (p *Path) Unconfirmed(link Traffic) bool { return p.probe.confirmed < link.FramesSent }

// Quiet reports whether the link has heard nothing since the last slow tick.
func (p *Path) Quiet(link Traffic) bool { return link.Heard == p.probe.heard }

// ArrivalsArrived takes in the peer's answer to a probe.
func (p *Path) ArrivalsArrived(epoch uint16, frames uint64) Action {
	if p.state != Active || epoch != p.epoch {
		return 0
	}
	dead := p.probe.recordAnswer(frames, p.schedule())
	if !dead {
		return 0
	}
	return p.LinkFailed(Cause{ErrSilent, Local})
}

// An answer is what this side owes to the peer's probe.
type answer struct {
	epoch      uint16
	awaitsPoll bool
}

// ProbeArrived takes in the peer's probe. The answer waits for a poll, since frames
// may lie in the completion queue of a process that is short of time.
func (p *Path) ProbeArrived(epoch uint16) Action {
	aboutToAttach := p.state == StandingBy && epoch == p.epoch+1
	p.answer = answer{epoch: epoch, awaitsPoll: p.state == Active || aboutToAttach}
	if p.answer.awaitsPoll {
		return Poll
	}
	return SendArrivals
}

// WantsPoll reports whether a [Poll] has been asked for and not yet made.
func (p *Path) WantsPoll() bool { return p.answer.awaitsPoll }

// Polled records that it has been made.
func (p *Path) Polled() Action {
	p.answer.awaitsPoll = false
	return SendArrivals
}

// ProbedEpoch returns the link that the peer's last probe asked about.
func (p *Path) ProbedEpoch() uint16 { return p.answer.epoch }

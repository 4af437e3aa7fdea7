package progress

import "sync/atomic"

// A Source is what a poller waits on. One goroutine at a time calls Poll and Wait,
// without the engine's lock. Interrupt may overlap them.
type Source interface {
	// Poll takes what has arrived, and reports whether there was anything, or a failure.
	Poll() bool

	// Wait is Poll, but parks the goroutine while there is nothing.
	Wait()

	// Interrupt ends the current Wait, and every later one until Resume.
	Interrupt()
	Resume()
}

// A Mode says how long a poller looks for arrivals.
type Mode uint8

const (
	// Once polls and returns at once.
	Once Mode = iota

	// SpinThenPark is for a caller, who gains from an answer that needs no wake-up.
	SpinThenPark

	// Park is for the background poller.
	Park
)

// A Poller is the role of polling one connection.
type Poller struct {
	source      Source      // It is set while a goroutine is polling.
	resumeDue   bool        // The source has been interrupted.
	interrupted atomic.Bool // This is the same, for the goroutine that spins without the lock.
	spinner     spinner

	background bool // The background poller's goroutine is running.
	swept      bool // The connection is on the sweeper's list.

	polls, pollsAtSweep uint32
}

// Polling reports whether a goroutine has the role.
func (p *Poller) Polling() bool { return p.source != nil }

// Swept reports whether the connection is on the sweeper's list.
func (p *Poller) Swept() bool { return p.swept }

// InBackground reports whether the background poller is running.
func (p *Poller) InBackground() bool { return p.background }

// Begin takes the role, which must be free. The caller then unlocks, calls
// [Poller.Poll], locks, and calls [Poller.End].
func (p *Poller) Begin(source Source) {
	p.source = source
	p.polls++
}

// Poll returns when something has arrived, the mode's time is up, or
// [Poller.Interrupt] is called.
func (p *Poller) Poll(mode Mode, policy SpinPolicy) {
	switch {
	case mode == Once:
		p.source.Poll()
	case mode == SpinThenPark && policy.neighbour != nil && policy.maxSpinning > 0:
		p.spinBesideThenPark(policy)
	case mode == SpinThenPark && policy.spins():
		p.spinThenPark(policy)
	default:
		p.source.Wait()
	}
}

// End gives the role up.
func (p *Poller) End() {
	if p.resumeDue {
		p.resume()
	}
	p.source = nil
}

func (p *Poller) resume() {
	p.resumeDue = false
	p.interrupted.Store(false)
	p.source.Resume()
}

// Interrupt makes the goroutine that is polling, if there is one, return.
func (p *Poller) Interrupt() {
	if p.source != nil && !p.resumeDue {
		p.resumeDue = true
		p.interrupted.Store(true)
		p.source.Interrupt()
	}
}

// An Action is what the engine must do so that a link is polled.
type Action uint8

const (
	// None means that it is seen to already.
	None Action = iota

	// StartBackground asks for a goroutine that polls, and ends with [Poller.BackgroundDone].
	StartBackground

	// JoinSweep asks for the connection to be added to the sweeper.
	JoinSweep
)

// Unattended is called when the role is free and no caller is blocked. If bytes are
// waiting for credit it is urgent, as the next sweep is too far off.
func (p *Poller) Unattended(urgent bool) Action {
	switch {
	case p.background:
	case urgent:
		p.background = true
		return StartBackground
	case !p.swept:
		p.swept = true
		return JoinSweep
	}
	return None
}

// BackgroundDone records that the background poller's goroutine is ending.
func (p *Poller) BackgroundDone() { p.background = false }

// Sweep reports whether anybody has polled since the last sweep. If so the
// connection stays on the sweeper's list, and otherwise it leaves.
func (p *Poller) Sweep() (polled bool) {
	p.swept, p.pollsAtSweep = p.polls != p.pollsAtSweep, p.polls
	return p.swept
}

package path

import (
	"cmp"
	"errors"
	"fmt"
)

// A State says what has become of the connection's newest polled link.
type State uint8

const (
	// OnSocket has no such link, and payload goes over the socket.
	OnSocket State = iota

	// StandingBy lasts from our accepting a new link until the peer's verdict. No
	// payload is sent, so that our yes marks where the socket's part of the stream ends.
	StandingBy

	// Active has payload going over the link.
	Active

	// Draining has stopped the link, which may still hold frames that arrived.
	Draining

	// AwaitingOffset has sent its Switch, and needs the peer's.
	AwaitingOffset

	// Stranded is OnSocket for a strict path with several rails: payload waits for a new link.
	Stranded

	// Closing is Draining for a connection that has ended, or whose tail has begun.
	Closing

	// Closed has no link, and never will.
	Closed
)

// An Action is a set of things that the engine must do, in the order of their values.
type Action uint8

const (
	// StopLink asks for the link to be stopped and drained, and then for [Path.Drained].
	StopLink Action = 1 << iota

	// SendSwitch asks for a Switch record with the offset that has been received.
	SendSwitch

	// Rewind asks for the stream to be sent again from [Path.PeerOffset].
	Rewind

	// AnnounceFailover says that payload now goes over the socket, or waits for another rail.
	AnnounceFailover

	// EndConnection asks for the connection to be ended with [Path.Cause].
	EndConnection

	// SendProbe asks for a Probe record.
	SendProbe

	// Poll asks for a fresh poll of the link, and then for [Path.Polled].
	Poll

	// SendArrivals asks for an Arrivals record about [Path.ProbedEpoch].
	SendArrivals
)

// These are counted in slow ticks.
const (
	// defaultTimeout is for a path that is given none.
	defaultTimeout = 4

	// graceTicks is the least that a strict path waits for a Fin to explain why its link ended.
	graceTicks = 4

	// searchTicks is the least that a strict path waits for another rail.
	searchTicks = 8
)

// A Cause is why a link ended.
type Cause struct {
	Err       error
	Authority Authority
}

// An Authority says how much a cause is worth. A later one explains more.
type Authority uint8

const (
	// Symptom only shows that the link has ended, as a flushed request does.
	Symptom Authority = iota

	// Peer is the peer's own account.
	Peer

	// Local is a failure that this side found.
	Local
)

// A Path is the state of one connection's links.
type Path struct {
	state  State
	strict bool   // Payload never goes over the socket.
	rails  bool   // Both hosts have several ports.
	spare  bool   // See SetSpare.
	epoch  uint16 // This counts the connection's polled links.
	cause  Cause  // It is zero while the link is active.
	onLink bool   // See OnLink.

	peerSwitched bool // The peer's Switch has come, and the failover is not complete.
	peerOffset   uint64
	peerCause    Cause

	timeout           int // The link may deliver nothing for this many slow ticks.
	ticksSinceFailure int
	probe             probe
	answer            answer
}

// New returns a path that is on the socket. A strict one must be given a link at once.
// Its links may deliver nothing for timeout slow ticks, or for a second if that is 0.
func New(strict bool, timeout int) Path {
	return Path{strict: strict, timeout: cmp.Or(timeout, defaultTimeout)}
}

// OnRails is [New] between hosts that have several ports. Such a path notices a stall sooner,
// and a strict one outlives its link if it is given another within the time-out.
func OnRails(strict bool, timeout int) Path {
	p := New(strict, timeout)
	p.rails = true
	return p
}

// State returns the path's state.
func (p *Path) State() State { return p.state }

// Epoch returns the number of the newest link. The first is 1.
func (p *Path) Epoch() uint16 { return p.epoch }

// Cause returns why the newest link ended.
func (p *Path) Cause() Cause { return p.cause }

// PeerOffset returns what the peer had received when that link ended.
func (p *Path) PeerOffset() uint64 { return p.peerOffset }

// OnLink reports whether to tell the application that the link carries the
// connection, or did when it ended. That stops being so when a failover is complete,
// or as soon as a strict path knows that it is lost.
func (p *Path) OnLink() bool { return p.onLink }

// AwaitsExplanation reports whether to put off draining a link that has shown only
// a symptom. An event that tells more may be close behind.
func (p *Path) AwaitsExplanation() bool {
	return p.state == Draining && p.cause.Authority == Symptom && !p.peerSwitched
}

// Accept records that this side has said yes to a new link.
func (p *Path) Accept() {
	if p.CanAttach() {
		p.state = StandingBy
	}
}

// Decline records that a handshake has ended without a link. An error means that
// the peer broke the rules.
func (p *Path) Decline() error {
	if p.state != StandingBy {
		return nil
	}
	p.state = OnSocket
	if p.strict {
		p.state = Stranded
	}
	if p.peerSwitched {
		return errors.New("a switch from a link that was never agreed")
	}
	return nil
}

// CanAttach reports whether the path can take a new link.
func (p *Path) CanAttach() bool {
	return p.state == OnSocket || p.state == StandingBy || p.state == Stranded
}

// Attach makes a new link the active one. [Path.CanAttach] must be true.
func (p *Path) Attach() Action {
	p.state, p.onLink, p.cause, p.probe = Active, true, Cause{}, probe{}
	p.ticksSinceFailure = 0
	p.epoch++
	if p.peerSwitched {
		return p.LinkFailed(p.peerCause) // The peer has lost this link already.
	}
	return 0
}

// LinkFailed takes in a reason to give the link up. While it drains, a better
// reason takes the place of the first.
func (p *Path) LinkFailed(cause Cause) (todo Action) {
	switch p.state {
	case Active:
		p.state, p.cause, p.answer.awaitsPoll = Draining, cause, false
		todo = StopLink
	case Draining, AwaitingOffset:
		if cause.Authority > p.cause.Authority {
			p.cause = cause
		}
	default:
		return 0
	}
	// A symptom alone may only mean that the peer has closed.
	if p.strict && !p.rails && (p.cause.Authority != Symptom || p.peerSwitched) {
		p.onLink = false
	}
	return todo
}

// SwitchArrived takes in the peer's Switch. An error means that the peer broke the rules.
func (p *Path) SwitchArrived(epoch uint16, offset uint64, cause Cause) (Action, error) {
	current := epoch == p.epoch && (p.state == Active || p.state == Draining || p.state == AwaitingOffset)
	// The peer may be done with a link that this side is about to attach.
	next := epoch == p.epoch+1 && p.state == StandingBy
	if p.peerSwitched || !current && !next {
		return 0, fmt.Errorf("a switch from link %d, which is not in use", epoch)
	}
	p.peerSwitched, p.peerOffset, p.peerCause = true, offset, cause
	todo := p.LinkFailed(cause)
	if p.state == AwaitingOffset {
		todo |= p.complete()
	}
	return todo, nil
}

// Drained records that the link has stopped, and that all it held has been taken in.
func (p *Path) Drained() Action {
	if p.state == Closing {
		p.state = Closed
		return 0
	}
	p.state = AwaitingOffset
	if p.peerSwitched {
		return SendSwitch | p.complete()
	}
	return SendSwitch
}

// complete acts once both offsets are known. Until then the link may have ended
// only because the peer has closed, or died.
func (p *Path) complete() Action {
	p.peerSwitched, p.peerCause = false, Cause{}
	switch {
	case !p.strict:
		p.state, p.onLink = OnSocket, false
	case p.rails:
		p.state = Stranded
	default:
		p.state, p.onLink = Closed, false
		return Rewind | EndConnection
	}
	return Rewind | AnnounceFailover
}

// ErrAborted is why a strict path has lost a link that had reported nothing.
var ErrAborted = errors.New("the connection broke off, and its RDMA link with it")

// StrictAndPeerLeft reports whether a strict path has heard that the peer has left the link. Its
// cause then explains the connection's end better than the socket can.
func (p *Path) StrictAndPeerLeft() bool { return p.strict && (p.peerSwitched || p.betweenRails()) }

// BetweenLinks reports whether payload is waiting for a failover, or for a new link.
func (p *Path) BetweenLinks() bool {
	return p.state == Draining || p.state == AwaitingOffset || p.betweenRails()
}

func (p *Path) betweenRails() bool { return p.state == Stranded || p.state == StandingBy }

// End records that the connection has ended. If either side had called Close it is
// orderly, which explains whatever the link has reported meanwhile.
func (p *Path) End(orderly bool) Action {
	if !orderly && p.strict {
		p.onLink, p.cause.Err = false, cmp.Or(p.cause.Err, ErrAborted)
	} else if p.inGrace() && p.ticksSinceFailure <= p.grace() {
		p.onLink = true
	}
	return p.Leave()
}

// Leave gives up polled links for good, with no Switch, because a side that has closed
// sends its tail over the socket. The peer's records about links no longer matter.
func (p *Path) Leave() (todo Action) {
	switch p.state {
	case Active:
		p.state, todo = Closing, StopLink
	case Draining, Closing:
		p.state = Closing
	default:
		p.state = Closed
	}
	return todo
}

// NeedsTicks reports whether [Path.SlowTick] has anything to look after.
func (p *Path) NeedsTicks(link Traffic) bool {
	return p.state == Active && p.Unconfirmed(link) || p.inGrace()
}

func (p *Path) inGrace() bool { return p.strict && p.BetweenLinks() }

// grace returns how many slow ticks a strict path waits for a Fin. After a mere symptom the
// peer may have closed, and the socket may be stalled for as long as a link may be. A known
// failure has had its time already. Another rail has what the stall has left of the time-out.
func (p *Path) grace() int {
	if p.rails {
		return max(p.timeout-p.probe.stalled, searchTicks)
	}
	if p.cause.Authority == Symptom {
		return max(p.timeout, graceTicks)
	}
	return graceTicks
}

// SlowTick is called four times a second, with the active link's counts if there is one.
func (p *Path) SlowTick(link Traffic) Action {
	if p.state == Active {
		return p.probe.tick(link, p.schedule())
	}
	if p.inGrace() {
		p.ticksSinceFailure++
		if p.ticksSinceFailure > p.grace() {
			p.onLink = false
			return EndConnection
		}
	}
	return 0
}

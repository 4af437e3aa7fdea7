package shm

import (
	"errors"
	"time"
)

const (
	// The netpoller reports each new byte whether or not earlier ones have been read, so
	// the socket is emptied only after this many naps. It holds several times as many.
	napsPerSweep = 32

	// maxReceives bounds one emptying of the socket, which a peer could keep full.
	maxReceives = 16

	// starvedPause lies between attempts to map a ring while the process has no room for it.
	starvedPause = 5 * time.Millisecond
)

var noDeadline, longAgo = time.Time{}, time.Unix(1, 0)

// A sleeper is the state of a link's Wait.
type sleeper struct {
	naps    uint64
	napping bool               // This Wait has slept already.
	look    func(uintptr) bool // It is bound once, so that Wait does not allocate.
	receipt receipt
}

// wakePeer follows the store of something that the peer may be waiting for. It makes a system
// call only if the peer is asleep, and then once for each nap.
func (l *Link) wakePeer() {
	if nap := l.peers.nap.Load(); nap != 0 && nap != l.rungFor {
		l.rungFor = nap
		l.socket.ring()
	}
}

// BeginSpin implements [progress.Neighbour].
func (l *Link) BeginSpin() { l.setSpins(1) }

// PeerSpins implements [progress.Neighbour].
func (l *Link) PeerSpins() bool { return l.peers.spins.Load() != 0 }

// setSpins stores only a change, since the peer keeps that cache line.
func (l *Link) setSpins(to uint64) {
	if l.own.spins.Load() != to {
		l.own.spins.Store(to)
	}
}

// Poll implements [progress.Source].
func (l *Link) Poll() bool {
	return l.in.head().number() == l.in.number && !l.in.starved || l.roomHasCome()
}

// Wait implements [progress.Source].
func (l *Link) Wait() {
	switch {
	case l.Poll():
	case l.in.starved:
		time.Sleep(starvedPause)
	default:
		l.setSpins(0)
		l.sleeper.napping = false
		_ = l.raw.Read(l.sleeper.look) // The only error is the deadline that Interrupt sets.
		l.own.nap.Store(0)
	}
}

// lookBeforeSleeping reports whether Wait is over. If not, it is called again when the socket
// has had a byte since before this call.
func (l *Link) lookBeforeSleeping(uintptr) bool {
	s := &l.sleeper
	if s.napping && l.Poll() {
		return true
	}
	s.naps++
	if s.napping || s.naps%napsPerSweep == 0 {
		_ = l.emptySocket() // A shortage is met again with the frame that needs the file.
	}
	// A byte that was late for an earlier nap may have used up this one's, so each has a new number.
	s.napping = true
	l.own.nap.Store(s.naps)
	return l.Poll() || l.in.offence != nil || l.interrupted.Load()
}

// emptySocket discards the bytes that were sent to wake this side, and keeps a ring's file.
func (l *Link) emptySocket() error {
	r := &l.in
	for range maxReceives {
		p, fd, err := l.socket.receive(&l.sleeper.receipt)
		switch {
		case errors.Is(err, errSeveralFiles):
			r.offence = err
			return nil
		case fd >= 0 && r.file >= 0:
			dropFile(fd)
			r.offence = errors.New("a second ring before the first was used")
			return nil
		case fd >= 0:
			r.file = fd
		case len(p) < len(l.sleeper.receipt.bytes):
			return err
		}
	}
	return nil
}

// Interrupt implements [progress.Source].
func (l *Link) Interrupt() {
	l.interrupted.Store(true)
	_ = l.file.SetReadDeadline(longAgo) // The socket is open while anyone polls.
}

// Resume implements [progress.Source].
func (l *Link) Resume() {
	l.interrupted.Store(false)
	_ = l.file.SetReadDeadline(noDeadline)
}

package handshake

import (
	"time"

	"github.com/verbline/verbline/internal/wire"
)

const (
	// quickPathTimeout is for a connection that can go on over TCP. It is what a device's
	// seven tries take at 134 ms each.
	quickPathTimeout = 939 * time.Millisecond

	// patientPathTimeout is for one that cannot. It outlasts a storm of pause frames, a
	// link that flaps and a fabric that is rerouted.
	patientPathTimeout = 30 * time.Second

	// A shorter time-out would resend packets that are only queued, and no device can count
	// much further than the longest.
	minPathTimeout = 100 * time.Millisecond
	maxPathTimeout = 12 * time.Hour
)

// statedPathTimeout returns this side's value for [wire.Terms.PathTimeout].
func (s *Side) statedPathTimeout() int64 {
	if s.PathTimeout == 0 {
		return 0
	}
	return max(s.PathTimeout, minPathTimeout).Milliseconds()
}

// PathTimeoutWith returns how long the path to a peer with these terms may be silent.
// Both sides reach the same answer, because either can give the link up.
func (s *Side) PathTimeoutWith(peer wire.Terms) time.Duration {
	own, theirs := s.statedPathTimeout(), max(peer.PathTimeout, 0)
	chosen := min(own, theirs)
	if chosen == 0 {
		chosen = max(own, theirs)
	}
	switch {
	case chosen > 0:
		return max(time.Duration(min(chosen, maxPathTimeout.Milliseconds()))*time.Millisecond, minPathTimeout)
	case s.Strict || peer.Strict:
		return patientPathTimeout
	}
	return quickPathTimeout
}

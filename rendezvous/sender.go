package rendezvous

import (
	"errors"
	"fmt"
)

// declinedBytes is how much goes eagerly after a refusal. It spreads the round
// trip of asking again over enough bytes not to matter.
const declinedBytes = 1 << 20

// A Step is what a [Sender] does next with a large transfer.
type Step uint8

// The answers of [Sender.Next].
const (
	Wait     Step = iota // Wait for an answer, or for room in the target.
	Announce             // Send an announcement, and call Announced.
	Write                // Call Place, and write there.
	Eager                // Send the bytes eagerly, and call SentEagerly.
)

// A Sender is the writing end. The zero value is ready to use.
type Sender struct {
	target           Target
	written, vacated uint64
	announced        bool
	returnDue        bool
	declined         int // This many bytes go eagerly before the next announcement.
}

// Next says what to do with a large transfer.
func (s *Sender) Next() Step {
	switch {
	case s.target.Size > 0 && s.room() > 0:
		return Write
	case s.target.Size > 0 || s.announced || s.returnDue:
		return Wait
	case s.declined > 0:
		return Eager
	}
	return Announce
}

func (s *Sender) room() uint64 { return uint64(s.target.Size) - (s.written - s.vacated) }

// Announced records that an announcement was sent.
func (s *Sender) Announced() { s.announced = true }

// Answered takes in the answer to an announcement. An error means that the peer
// broke the rules.
func (s *Sender) Answered(t Target) error {
	if !s.announced {
		return errors.New("a target that nobody asked for")
	}
	*s = Sender{target: t}
	if t.Size == 0 {
		s.declined = declinedBytes
	}
	return nil
}

// Place claims room for up to n bytes, and returns where they go.
func (s *Sender) Place(n int) Target {
	size := uint64(s.target.Size)
	at := s.written % size
	take := min(uint64(n), s.room(), size-at)
	s.written += take
	return Target{Addr: s.target.Addr + at, Key: s.target.Key, Size: uint32(take)}
}

// Adjoins reports whether the next place would directly follow the last, so that
// the receiver can be told of both as one write.
func (s *Sender) Adjoins() bool { return s.room() > 0 && s.written%uint64(s.target.Size) != 0 }

// SentEagerly records that n bytes were sent eagerly instead.
func (s *Sender) SentEagerly(n int) { s.declined = max(s.declined-n, 0) }

// Vacated takes in the total that the receiver has moved out of the target. An
// error means that the peer broke the rules.
func (s *Sender) Vacated(total uint64) error {
	if s.target.Size == 0 || total < s.vacated || total > s.written {
		return fmt.Errorf("%d bytes vacated of %d written to the target", total, s.written)
	}
	s.vacated = total
	return nil
}

// Recalled gives up the target, if there is one.
func (s *Sender) Recalled() {
	if s.target.Size > 0 {
		*s = Sender{returnDue: true}
	}
}

// ReturnDue reports whether the receiver is waiting to hear that its target is
// no longer in use.
func (s *Sender) ReturnDue() bool { return s.returnDue }

// Returned records that the return of the target was sent.
func (s *Sender) Returned() { s.returnDue = false }

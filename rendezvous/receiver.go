package rendezvous

import (
	"errors"
	"fmt"
)

// A Receiver is the end that lends memory. The zero value is ready to use.
type Receiver struct {
	size uint64 // This is the target's size, or 0 while none is lent.

	// These count the bytes that were written to the target, that have left it, and
	// that the sender has been told have left it.
	written, vacated, told uint64

	answerDue bool
	recalled  bool
}

// Announced takes in an announcement. An error means that the peer broke the
// rules.
func (r *Receiver) Announced() error {
	if r.answerDue || r.size > 0 {
		return errors.New("an announcement while another stands")
	}
	r.answerDue = true
	return nil
}

// AnswerDue reports whether an announcement is waiting for its answer.
func (r *Receiver) AnswerDue() bool { return r.answerDue }

// Answer records that the announcement was answered with t.
func (r *Receiver) Answer(t Target) { *r = Receiver{size: uint64(t.Size)} }

// Written records that the sender has written n more bytes, and returns their offset
// in the target. An error means that the peer broke the rules.
func (r *Receiver) Written(n uint64) (int, error) {
	if r.size == 0 {
		return 0, errors.New("a write without a target")
	}
	at := r.written % r.size
	if room := min(r.size-r.Taken(), r.size-at); n == 0 || n > room {
		return 0, fmt.Errorf("a write of %d bytes with room for %d in the target", n, room)
	}
	r.written += n
	return int(at), nil
}

// Taken returns how much of the target the sender does not know to be free.
func (r *Receiver) Taken() uint64 { return r.written - r.told }

// Vacate records that every byte written so far has left the target.
func (r *Receiver) Vacate() { r.vacated = r.written }

// VacatedDue reports whether to tell the sender of the room it has regained. A
// quarter of the target keeps such frames rare and the pipeline full.
func (r *Receiver) VacatedDue() bool {
	return r.vacated > r.told && r.vacated-r.told >= r.size/4 && !r.recalled
}

// Vacated returns the total to tell the sender, and records that it was told.
func (r *Receiver) Vacated() uint64 {
	r.told = r.vacated
	return r.told
}

// Recall records that a recall was sent. Writes may still arrive until the
// target is returned.
func (r *Receiver) Recall() { r.recalled = r.size > 0 }

// Returned takes in the return of the target, whose key may then be revoked. An
// error means that the peer broke the rules.
func (r *Receiver) Returned() error {
	if !r.recalled {
		return errors.New("the return of a target that was not recalled")
	}
	*r = Receiver{}
	return nil
}

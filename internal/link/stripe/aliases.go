package stripe

import (
	"errors"
	"fmt"
	"maps"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// A key gets aliases once it has carried worthAlias bytes. On a card each costs the peer a
	// command to the firmware, which a key for one short transfer would never repay.
	worthAlias = 1 << 20
	maxCounted = 8192

	// maxAsks bounds the requests for an alias that one rail has unanswered.
	maxAsks = 16

	// maxAliases is more than a peer has keys, so only one that never says Forget reaches it.
	maxAliases = 2 * wire.MaxSpans
)

type aliasState uint8

const (
	asked aliasState = iota
	known
	refused // It is asked for again after the next slow tick.
)

type alias struct {
	state  aliasState
	serial uint32 // This tells the answer from one about an earlier key of the same number.
	key    uint32
}

// aliases are what the peer's keys are called on one further rail.
type aliases struct {
	byKey       map[uint32]alias
	serial      uint32
	unanswered  int
	someRefused bool
}

// keyUse counts the bytes that the first rail has carried under the peer's keys, up to worthAlias.
type keyUse map[uint32]int

func (u *keyUse) add(key uint32, n int) {
	if *u == nil || len(*u) >= maxCounted {
		*u = keyUse{} // Most of them have died by now.
	}
	(*u)[key] = min((*u)[key]+n, worthAlias)
}

// hasAlias reports whether the rail has an alias of key. If not, it may ask for one.
func (r *rail) hasAlias(key uint32, ask bool) bool {
	a := &r.aliases
	entry, listed := a.byKey[key]
	if listed || !ask || a.unanswered == maxAsks {
		return entry.state == known
	}
	if a.byKey == nil || len(a.byKey) >= maxAliases {
		a.byKey = map[uint32]alias{}
	}
	a.serial++
	a.unanswered++
	a.byKey[key] = alias{state: asked, serial: a.serial}
	r.link.tell(wire.Note{Kind: wire.NoteAsk, Key: key, Serial: a.serial, Value: r.number})
	return false
}

// translate appends to out the first of runs, with their aliases, as far as they have any.
func (a *aliases) translate(out, runs []buffer.Run) []buffer.Run {
	var entry alias
	for i, run := range runs {
		if i == 0 || run.Remote.Key != runs[i-1].Remote.Key {
			entry = a.byKey[run.Remote.Key]
		}
		if entry.state != known {
			break
		}
		run.Remote.Key = entry.key
		out = append(out, run)
	}
	return out
}

func (a *aliases) answerArrived(note wire.Note) error {
	if a.unanswered == 0 {
		return errors.New("an answer about an alias that was not asked for")
	}
	a.unanswered--
	switch entry, listed := a.byKey[note.Key]; {
	case !listed || entry.serial != note.Serial:
	case note.Kind == wire.NoteAlias:
		a.byKey[note.Key] = alias{state: known, key: note.Value}
	case note.Value == 0:
		a.forget(note.Key)
	default:
		a.byKey[note.Key], a.someRefused = alias{state: refused}, true
	}
	return nil
}

func (a *aliases) forget(key uint32) { delete(a.byKey, key) }

func (a *aliases) forgetRefusals() {
	if a.someRefused {
		maps.DeleteFunc(a.byKey, func(_ uint32, entry alias) bool { return entry.state == refused })
		a.someRefused = false
	}
}

// aliased are this side's keys that the peer may know aliases of, by their numbers.
type aliased struct {
	byNumber map[uint32]*buffer.Key
	sweepAt  int // Dead keys are looked for when there are this many.
}

// OpenForMessage implements [link.RemoteMemory].
func (l *Link) OpenForMessage(part buffer.Part, size int) (*buffer.Key, error) {
	key, err := l.Rail.OpenForMessage(part, size)
	l.retireNumber(key)
	return key, err
}

// OpenForWindow implements [link.RemoteMemory].
func (l *Link) OpenForWindow(part buffer.Part, g card.Grant) (*buffer.Key, error) {
	key, err := l.Rail.OpenForWindow(part, g)
	l.retireNumber(key)
	return key, err
}

// retireNumber has the peer forget any earlier key that had the same number as key, which
// may be nil. The note arrives before the item that gives the new one.
func (l *Link) retireNumber(key *buffer.Key) {
	if key == nil || len(l.aliased.byNumber) == 0 {
		return
	}
	number := key.Remote().Key
	if old := l.aliased.byNumber[number]; old != nil && old != key {
		l.retire(number)
	}
}

func (l *Link) retire(number uint32) {
	delete(l.aliased.byNumber, number)
	l.tell(wire.Note{Kind: wire.NoteForget, Key: number})
}

func (l *Link) recordAliased(number uint32, key *buffer.Key) {
	a := &l.aliased
	if a.byNumber == nil {
		a.byNumber = map[uint32]*buffer.Key{}
	}
	if len(a.byNumber) >= a.sweepAt {
		for number, key := range a.byNumber {
			if key.Dead() {
				l.retire(number)
			}
		}
		a.sweepAt = 2*len(a.byNumber) + maxAsks
	}
	a.byNumber[number] = key
}

// askArrived answers at once if it can, since a message's key may be idle after the next frame.
func (l *Link) askArrived(note wire.Note) error {
	switch r := l.find(note.Value); {
	case r == nil || r.peerStopped:
		return fmt.Errorf("a request for an alias on rail %d, which is not open", note.Value)
	case r.state > ready:
	case r.asks.Len()+r.notes.Len() > maxAsks+railNotes:
		return fmt.Errorf("more than %d requests for an alias at once", maxAsks)
	default:
		r.asks.Push(wire.Note{Key: note.Key, Serial: note.Serial})
		r.answerAsks()
	}
	return nil
}

// answerAsks makes aliases, while the rail has room and no long registration is under way.
func (r *rail) answerAsks() {
	l := r.link
	for r.asks.Len() > 0 && r.CanOpen() {
		answer := *r.asks.Front()
		answer.Kind = wire.NoteRefuse
		if key := l.Keys().InUse(answer.Key); key != nil {
			switch alias, err := r.OpenAlias(key); {
			case errors.Is(err, card.ErrNotYet):
				return
			case err != nil:
				answer.Value = 1
			default:
				answer.Kind, answer.Value = wire.NoteAlias, alias.Remote().Key
				if alias.Binding() {
					r.binding = alias
				}
				l.recordAliased(answer.Key, key)
			}
		}
		r.asks.Pop()
		r.send(answer)
		l.conn.Due.Mark(due.Transmit)
	}
}

package stream

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// The search visits every state that two honest ends can reach while they close.
// Records cross a socket in order. Payload crosses a link of its own, so a Fin can
// overtake it. Each end may write one byte, and either may fail at any time. One that has
// closed may send its byte again as a tail, after which the link may lose it.

var errBroken = errors.New("broken")

// A record is a Fin, a FinAck or a Tail. Its type is 0 if there is none.
type record struct {
	kind     wire.Type
	flags    wire.Flags
	end, ack uint8
}

// A side is all the state of one end, as a comparable value.
type side struct {
	ending  Ending
	offsets eager.Window
	carried uint64    // The socket has carried its payload up to here.
	socket  [3]record // These are on their way to the peer, oldest first.
}

func (s *side) post(r record) { s.socket[slices.Index(s.socket[:], record{})] = r }

// hungUp reports whether the engine would have closed the socket.
func (s *side) hungUp() bool { return s.ending.Ended() && !s.ending.RecordDue() }

type world [2]side

func (w *world) broken() bool {
	return errors.Is(w[0].ending.cause, errBroken) || errors.Is(w[1].ending.cause, errBroken)
}

// A worldSet takes a world and its mirror image for the same, which halves the search.
type worldSet struct {
	sides map[side]int
	pairs map[[2]int]bool
}

func newWorldSet() worldSet { return worldSet{map[side]int{}, map[[2]int]bool{}} }

func (s worldSet) number(of *side) int {
	n, ok := s.sides[*of]
	if !ok {
		n = len(s.sides)
		s.sides[*of] = n
	}
	return n
}

// add reports whether w is new.
func (s worldSet) add(w *world) bool {
	a, b, before := s.number(&w[0]), s.number(&w[1]), len(s.pairs)
	s.pairs[[2]int{min(a, b), max(a, b)}] = true
	return len(s.pairs) > before
}

// A turn is one end about to move. Its stream has been loaded from its side.
type turn struct {
	*Stream
	own, peer *side
}

// A move happens only when it is enabled. An error from it is a protocol error.
type move struct {
	name    string
	chosen  bool // The application or chance decides on it, so it may never happen.
	enabled func(turn) bool
	do      func(turn) error
}

func always(do func(turn)) func(turn) error {
	return func(t turn) error {
		do(t)
		return nil
	}
}

var moves = []move{
	{"writes", true,
		func(t turn) bool { return t.End.Writable() && t.Out.Written() == 0 },
		always(func(t turn) { t.window.Write(1); t.window.Send(1) })},
	{"calls CloseWrite", true,
		func(t turn) bool { return !t.End.Closed() },
		always(turn.CloseWrite)},
	{"calls Close", true,
		func(t turn) bool { return !t.End.Closed() },
		always(turn.Close)},
	{"fails", true,
		func(t turn) bool { return !t.End.Ended() },
		always(func(t turn) { t.Fail(errBroken) })},
	{"reads", false,
		func(t turn) bool { return !t.End.Closed() && t.window.Unread() > 0 },
		always(func(t turn) { t.Consumed(1) })},
	{"gets payload", false,
		func(t turn) bool { return t.linkHoldsPayload() && !t.peer.ending.InTail() },
		func(t turn) error { return t.Arrived(1, 0, 0, 0) }},
	{"gets payload that the peer has given up on", true,
		func(t turn) bool { return t.linkHoldsPayload() && t.peer.ending.InTail() },
		func(t turn) error { return t.Arrived(1, 0, 0, 0) }},
	{"begins its tail", true,
		func(t turn) bool { return t.End.Closed() && !t.End.Ended() && !t.End.InTail() && t.Out.Unacked() > 0 },
		always(turn.BeginTail)},
	{"sends its tail", false,
		func(t turn) bool { return t.End.SendsTail() && t.tailLeft() > 0 },
		always(func(t turn) { t.own.carried = 1; t.own.post(record{kind: wire.Tail, ack: uint8(t.Received())}) })},
	{"leaves its tail to the kernel", true,
		func(t turn) bool { return t.End.SendsTail() && t.tailLeft() == 0 },
		always(turn.TailEntrusted)},
	{"sends records", false,
		func(t turn) bool { return t.End.RecordDue() },
		always(turn.sendRecords)},
	{"gets a record", false,
		func(t turn) bool { return !t.End.Ended() && t.peer.socket[0].kind != 0 },
		turn.getRecord},
	{"sees the socket end", false,
		func(t turn) bool { return !t.End.Ended() && t.peer.socket[0].kind == 0 && t.peer.hungUp() },
		always(func(t turn) { t.Fail(syscall.ECONNRESET) })},
	{"drains its link", false,
		func(t turn) bool { return t.End.phase == lastArrivals },
		always(turn.Drained)},
}

// linkHoldsPayload relies on the engine, which drains the link before it takes a tail.
func (t turn) linkHoldsPayload() bool {
	return t.End.phase != finished && t.End.tail != takingTail && t.Received() < t.peer.offsets.Sent()
}

func (t turn) tailLeft() int {
	_, n := t.Out.TailFrom(t.own.carried)
	return n
}

func (t turn) getTail(ack uint64) error {
	if err := t.TailArrived(); err != nil {
		return err
	}
	unseen, err := t.Unseen(0, []byte{1})
	if err != nil {
		return err
	}
	return t.Arrived(len(unseen), 0, ack, 0)
}

func (t turn) enabledMoves() []*move {
	enabled := make([]*move, 0, len(moves))
	for i := range moves {
		if moves[i].enabled(t) {
			enabled = append(enabled, &moves[i])
		}
	}
	return enabled
}

func (t turn) sendRecords() {
	ack := uint8(t.Received())
	if flags, ok := t.End.TakeFin(); ok {
		t.own.post(record{wire.Fin, flags, uint8(t.Out.Written()), ack})
	}
	if t.End.TakeFinAck() {
		t.own.post(record{kind: wire.FinAck, ack: ack})
	}
}

func (t turn) getRecord() error {
	socket := &t.peer.socket
	r := socket[0]
	*socket = [3]record{socket[1], socket[2]}
	if r.kind == wire.Tail {
		return t.getTail(uint64(r.ack))
	}
	if err := t.Arrived(0, 0, uint64(r.ack), 0); err != nil {
		return err
	}
	if r.kind == wire.FinAck {
		return t.FinAckArrived()
	}
	return t.FinArrived(uint64(r.end), r.flags)
}

// play makes a move, and returns the promise that it broke, or nil.
func (t turn) play(m *move) error {
	was, couldRead := t.End, t.EndOfInput() == nil
	if err := m.do(t); err != nil {
		return fmt.Errorf("a protocol error: %w", err)
	}
	t.own.ending, t.own.offsets = t.End, t.window
	work := t.due.Take(^due.Work(0))

	switch input := t.EndOfInput(); {
	case errors.Is(input, io.EOF) && (t.peer.ending.local == open || t.Received() != t.peer.offsets.Written() || t.window.Unread() > 0):
		return errors.New("a false EOF")
	case couldRead && input != nil && m.name != "reads" && work&(due.WakeReader|due.WakeAll) == 0:
		return errors.New("the reader was not woken")
	case was.Writable() && !t.End.Writable() && work&due.WakeAll == 0:
		return errors.New("the writers were not woken")
	case !was.RecordDue() && t.End.RecordDue() && work&(due.WriteSocket|due.StreamEnded) == 0:
		return errors.New("nobody will write the record")
	case (was.Ended() != t.End.Ended()) != (work&due.StreamEnded != 0):
		return errors.New("StreamEnded was not marked exactly once")
	case t.End.Writable() != (t.End.WriteError() == nil):
		return errors.New("Writable and WriteError disagree")
	}
	return nil
}

// atRest returns the promise that is broken if nothing more happens, or nil.
func (t turn) atRest(broken bool) error {
	switch over := t.End.Closed() || t.peer.ending.Closed() || broken; {
	case over != (t.End.phase == finished):
		return errors.New("the stream must end just if an end has closed or failed")
	case broken:
	case errors.Is(t.End.Cause(), syscall.ECONNRESET):
		return errors.New("a clean close became a reset")
	case t.peer.ending.local != open && !t.End.Closed() && !errors.Is(t.EndOfInput(), io.EOF):
		return errors.New("the reader never gets EOF")
	}
	return nil
}

// A step is how the search first came to a world.
type step struct {
	from, side int
	move       *move
}

func story(steps []step, last step) string {
	if last.move == nil {
		return ""
	}
	return fmt.Sprintf("%s%c %s\n", story(steps, steps[last.from]), 'A'+last.side, last.move.name)
}

func TestEveryHonestWayOfClosingEndsWell(t *testing.T) {
	s := New(InitialWindow, InitialWindow, new(due.Set))
	NewReader(s)
	load := func(w *world, i int) turn {
		s.End, s.window = w[i].ending, w[i].offsets
		return turn{s, &w[i], &w[1-i]}
	}
	start := &world{{offsets: s.window}, {offsets: s.window}}
	worlds, steps := []*world{start}, []step{{}}
	seen, played := newWorldSet(), map[*move]bool{}
	seen.add(start)

	var next world
	for at := 0; at < len(worlds); at++ {
		w, resting := worlds[at], true
		for i := range w {
			for _, m := range load(w, i).enabledMoves() {
				next, resting, played[m] = *w, resting && m.chosen, true
				if err := load(&next, i).play(m); err != nil {
					t.Fatalf("%v, after:\n%s", err, story(steps, step{at, i, m}))
				}
				if next != *w && seen.add(&next) {
					found := next
					worlds, steps = append(worlds, &found), append(steps, step{at, i, m})
				}
			}
		}
		for i := 0; resting && i < len(w); i++ {
			if err := load(w, i).atRest(w.broken()); err != nil {
				t.Fatalf("%v, after:\n%s", err, story(steps, steps[at]))
			}
		}
	}
	assert.Len(t, played, len(moves))
	t.Logf("%d states", len(worlds))
}

package path

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The search joins two paths by a socket and a series of links, and tries every order
// of what can happen to them. The world is a comparable value, so each state is
// visited once.

type kind uint8

const (
	none kind = iota
	data
	switched
	yes
	no
	probed
	arrivals
	tail
	hangUp
)

// A record is on the socket. Each byte of payload is one record, or one frame.
type record struct {
	kind   kind
	epoch  uint16
	offset uint8
}

// A pipe carries records or frames in order.
type pipe struct {
	items [8]record
	n     int
}

func (p *pipe) push(r record) {
	p.items[p.n] = r
	p.n++
}

func (p *pipe) pop() record {
	first := p.items[0]
	copy(p.items[:], p.items[1:])
	p.n--
	p.items[len(p.items)-1] = record{}
	return first
}

// A side is a path, and as much of an engine as it takes to drive one.
type side struct {
	path           Path
	sent, received uint8
	frames         Traffic
	hasLink        bool // The link has been attached, and not drained.
	ended          bool
	inTail         bool // It has sent a tail, or begun to take one.

	// These are the two verdicts of the handshake under way.
	said, heard kind

	socket, link pipe // These lead to this side.
}

// A bounds limits what may happen in one run.
type bounds struct {
	strict                              bool
	rails                               bool // The hosts have two, and a cut takes only the one in use.
	cuts                                uint8
	late                                bool // The connection begins on the socket.
	tail                                bool // Side closer may close, and send all its bytes again.
	closer                              int
	bytes                               [2]uint8
	failures, handshakes, ticks, aborts uint8
}

type world struct {
	sides [2]side
	left  bounds
	cut   uint16 // The link of this epoch carries nothing, and neither side is told.
	fault string // It is set by the first thing that goes wrong.
}

var (
	errLocal   = errors.New("the device failed")
	errSymptom = errors.New("flushed")
)

func (w *world) require(ok bool, what string) {
	if !ok && w.fault == "" {
		w.fault = what
	}
}

// act is the engine's part.
func (w *world) act(i int, todo Action) {
	s, toPeer := &w.sides[i], &w.sides[1-i].socket
	if todo&StopLink != 0 {
		w.require(s.hasLink, "stopped a link that it does not have")
	}
	if todo&SendSwitch != 0 {
		w.require(!s.hasLink, "gave its offset before the link was drained")
		toPeer.push(record{switched, s.path.Epoch(), s.received})
	}
	if todo&Rewind != 0 {
		w.require(s.path.PeerOffset() <= uint64(s.sent), "rewound past what was sent")
		s.sent = uint8(s.path.PeerOffset())
	}
	if todo&AnnounceFailover != 0 {
		w.require((!w.left.strict || w.left.rails) && s.path.Cause().Err != nil, "failed over with nowhere to go, or with no cause")
	}
	if todo&EndConnection != 0 {
		w.require(w.left.strict && s.path.Cause().Err != nil && !s.path.OnLink(), "failed when not strict, with no cause, or on its link")
		w.end(i)
	}
	if todo&SendProbe != 0 {
		toPeer.push(record{kind: probed, epoch: s.path.Epoch()})
	}
	if todo&SendArrivals != 0 {
		answer := record{kind: arrivals, epoch: s.path.ProbedEpoch()}
		if s.hasLink && answer.epoch == s.path.Epoch() {
			answer.offset = uint8(s.frames.Heard)
		}
		toPeer.push(answer)
	}
}

func (w *world) end(i int) {
	s := &w.sides[i]
	s.ended = true
	w.act(i, s.path.End(false))
	w.sides[1-i].socket.push(record{kind: hangUp})
}

func (w *world) leave(i int) {
	w.sides[i].inTail = true
	w.act(i, w.sides[i].path.Leave())
}

func (s *side) tailIsNext() bool { return s.socket.items[0].kind == tail }

func (w *world) attach(i int) {
	s := &w.sides[i]
	s.hasLink, s.frames = true, Traffic{}
	w.act(i, s.path.Attach())
}

func (w *world) take(i int, r record) {
	s := &w.sides[i]
	w.require(r.offset == s.received, "a byte was lost or repeated")
	s.received++
}

func (w *world) takeFrame(i int) {
	w.take(i, w.sides[i].link.pop())
	w.sides[i].frames.Heard++
}

func (w *world) takeRecord(i int) {
	s := &w.sides[i]
	r := s.socket.pop()
	if s.ended || s.inTail && (r.kind == switched || r.kind == probed || r.kind == arrivals) {
		return
	}
	switch r.kind {
	case tail:
		w.require(s.path.State() == Closed && !s.hasLink, "took a tail while a link could deliver")
		if r.offset >= s.received {
			w.take(i, r)
		}
	case data:
		w.require(s.path.CanAttach() || s.inTail, "payload came over the socket while a link had the stream")
		w.take(i, r)
	case switched:
		todo, err := s.path.SwitchArrived(r.epoch, uint64(r.offset), Cause{errSymptom, Symptom})
		w.require(err == nil, "an honest Switch was refused")
		w.act(i, todo)
	case yes, no:
		s.heard = r.kind
	case probed:
		w.act(i, s.path.ProbeArrived(r.epoch))
	case arrivals:
		w.act(i, s.path.ArrivalsArrived(r.epoch, uint64(r.offset)))
	case hangUp:
		w.end(i)
	}
}

// say gives a verdict. The dialler, side 0, gives its own first.
func (w *world) say(i int, verdict kind) {
	s := &w.sides[i]
	s.said = verdict
	if verdict == yes {
		s.path.Accept()
	}
	w.sides[1-i].socket.push(record{kind: verdict})
}

func (w *world) maySay(i int) bool {
	s := &w.sides[i]
	// The dialler needs an offer, which the listener makes only between handshakes.
	turn := i == 0 && w.left.handshakes > 0 && w.sides[1].said == none || i == 1 && s.heard != none
	return turn && s.said == none && (s.path.State() == OnSocket || s.path.State() == Stranded)
}

// A move is something that may happen to one side. A fault need never happen, so a
// run may rest while only faults are left.
type move struct {
	name    string
	fault   bool
	allowed func(w *world, i int, s *side) bool
	do      func(w *world, i int, s *side)
}

var moves = []move{
	{"send", false,
		func(w *world, i int, s *side) bool {
			return s.sent < w.left.bytes[i] && (s.path.State() == Active || s.path.State() == OnSocket)
		},
		func(w *world, i int, s *side) {
			peer, r := &w.sides[1-i], record{data, s.path.Epoch(), s.sent}
			s.sent++
			if s.path.State() == OnSocket {
				w.require(!w.left.strict, "sent payload over the socket when strict")
				peer.socket.push(r)
				return
			}
			s.frames.FramesSent++
			if r.epoch != w.cut && (peer.hasLink || peer.path.Epoch() < r.epoch) { // A link that has been drained takes nothing more.
				peer.link.push(r)
			}
		}},
	{"take a frame", false,
		func(_ *world, _ int, s *side) bool { return s.hasLink && s.link.n > 0 },
		func(w *world, i int, _ *side) { w.takeFrame(i) }},
	{"take a record", false,
		func(_ *world, _ int, s *side) bool {
			return s.socket.n > 0 && (!s.tailIsNext() || s.inTail && !s.hasLink)
		},
		func(w *world, i int, _ *side) { w.takeRecord(i) }},
	{"close, and send a tail", true,
		func(w *world, i int, s *side) bool { return w.left.tail && i == w.left.closer && !s.inTail },
		func(w *world, i int, _ *side) {
			w.leave(i)
			for offset := range w.left.bytes[i] {
				w.sides[1-i].socket.push(record{kind: tail, offset: offset})
			}
		}},
	{"see a tail", false,
		func(_ *world, _ int, s *side) bool { return s.tailIsNext() && !s.inTail },
		func(w *world, i int, _ *side) { w.leave(i) }},
	{"finish draining, and lose what is still on its way", false,
		func(_ *world, _ int, s *side) bool { return s.path.State() == Draining || s.path.State() == Closing },
		func(w *world, i int, s *side) {
			s.hasLink, s.link = false, pipe{}
			w.act(i, s.path.Drained())
		}},
	{"poll for a probe", false,
		func(_ *world, _ int, s *side) bool { return s.path.WantsPoll() && s.path.State() == Active },
		func(w *world, i int, s *side) {
			for s.link.n > 0 {
				w.takeFrame(i)
			}
			w.act(i, s.path.Polled())
		}},
	{"say yes", false,
		func(w *world, i int, _ *side) bool { return w.maySay(i) },
		func(w *world, i int, _ *side) { w.say(i, yes) }},
	{"say no", true,
		func(w *world, i int, _ *side) bool { return w.maySay(i) },
		func(w *world, i int, _ *side) { w.say(i, no) }},
	{"conclude the handshake", false,
		func(_ *world, _ int, s *side) bool { return s.said != none && s.heard != none },
		func(w *world, i int, s *side) {
			if s.said == yes && s.heard == yes && s.path.CanAttach() {
				w.attach(i)
			} else {
				w.require(s.path.Decline() == nil, "an honest handshake was refused")
			}
			s.said, s.heard = none, none
			if i == 0 {
				w.left.handshakes--
			}
		}},
	{"the device fails", true,
		func(w *world, _ int, s *side) bool { return s.hasLink && w.left.failures > 0 },
		func(w *world, i int, s *side) {
			w.left.failures--
			w.act(i, s.path.LinkFailed(Cause{errLocal, Local}))
		}},
	{"the rail is cut", true,
		func(w *world, _ int, s *side) bool { return s.path.State() == Active && w.left.cuts > 0 },
		func(w *world, _ int, s *side) {
			w.left.cuts--
			w.cut = s.path.Epoch()
			for i := range w.sides {
				w.sides[i].link = pipe{}
				w.sides[i].path.SetSpare(true)
			}
		}},
	{"a request is flushed", true,
		func(w *world, i int, s *side) bool {
			peer := &w.sides[1-i].path
			return s.path.State() == Active && peer.Epoch() == s.path.Epoch() && peer.State() != Active
		},
		func(w *world, i int, s *side) { w.act(i, s.path.LinkFailed(Cause{errSymptom, Symptom})) }},
	{"time passes", true,
		func(w *world, _ int, s *side) bool { return w.left.ticks > 0 && s.path.NeedsTicks(s.frames) },
		func(w *world, i int, s *side) {
			w.left.ticks--
			for range max(quietTicks, graceTicks) + 1 {
				w.act(i, s.path.SlowTick(s.frames))
			}
		}},
	{"abort", true,
		func(w *world, _ int, s *side) bool { return w.left.aborts > 0 && !s.ended },
		func(w *world, i int, _ *side) {
			w.left.aborts--
			w.end(i)
		}},
}

// calledSilentWrongly relies on the links here losing frames only by a cut, or once the peer has stopped.
func (w *world) calledSilentWrongly(i int) bool {
	own, peer := &w.sides[i].path, &w.sides[1-i].path
	return errors.Is(own.Cause().Err, ErrSilent) && peer.State() == Active && peer.Epoch() == own.Epoch() && own.Epoch() != w.cut
}

// checkAtRest holds a world in which only faults are left to what the connection promises.
func (w *world) checkAtRest() {
	a, b := &w.sides[0], &w.sides[1]
	if closer := w.left.closer; w.sides[closer].inTail {
		w.require(w.sides[1-closer].received == w.left.bytes[closer], "a tail never arrived")
	}
	if a.ended || b.ended || a.inTail || b.inTail {
		w.require(a.path.State() == Closed && b.path.State() == Closed && !a.hasLink && !b.hasLink, "ended, and kept a link")
		return
	}
	state := a.path.State()
	if state == Stranded || state == Active && a.path.Epoch() == w.cut {
		w.require(state == b.path.State() && a.path.Epoch() == b.path.Epoch(), "only one side is waiting for a rail")
		for i := range w.sides {
			s := &w.sides[i]
			delivered := state == Active && w.sides[1-i].received == w.left.bytes[i]
			w.require(delivered || s.path.NeedsTicks(s.frames), "would wait for a rail for ever")
		}
		return
	}
	w.require(state == b.path.State() && (state == Active || state == OnSocket), "stuck in a change of link")
	w.require(a.path.Epoch() == b.path.Epoch(), "the epochs differ")
	w.require(a.path.OnLink() == (state == Active) && b.path.OnLink() == (state == Active), "the application is told of the wrong link")
	w.require(a.received == w.left.bytes[1] && b.received == w.left.bytes[0], "bytes never arrived")
}

// search returns how many states it visited, and the states of a path that it saw. It also
// reports whether any run left a cut rail, and delivered everything on the next.
func search(t *testing.T, b bounds) (visited int, states map[State]bool, handedOver bool) {
	start := world{left: b}
	for i := range start.sides {
		start.sides[i].path = New(b.strict, 0)
		if b.rails {
			start.sides[i].path = OnRails(b.strict, 0)
		}
		if !b.late {
			start.attach(i)
		}
	}
	seen, states := map[world]bool{}, map[State]bool{}
	var story []string
	var visit func(w world)
	visit = func(w world) {
		if seen[w] {
			return
		}
		seen[w] = true
		atRest := true
		for i := range w.sides {
			states[w.sides[i].path.State()] = true
			w.require(!w.calledSilentWrongly(i), "a working link was called silent")
			for _, m := range moves {
				if w.fault != "" || !m.allowed(&w, i, &w.sides[i]) {
					continue
				}
				atRest = atRest && m.fault
				next := w
				m.do(&next, i, &next.sides[i])
				story = append(story, fmt.Sprintf("%d: %s", i, m.name))
				visit(next)
				story = story[:len(story)-1]
			}
		}
		if atRest {
			w.checkAtRest()
			own := &w.sides[0].path
			handedOver = handedOver || w.cut > 0 && own.State() == Active && own.Epoch() > w.cut
		}
		if w.fault != "" {
			t.Fatalf("%s, after:\n%s", w.fault, strings.Join(story, "\n"))
		}
	}
	visit(start)
	return len(seen), states, handedOver
}

func TestEveryInterleavingDeliversOnceAndSettles(t *testing.T) {
	for name, c := range map[string]struct {
		bounds
		reaches []State
	}{
		"there and back, twice":   {bounds{bytes: [2]uint8{1, 1}, failures: 2, handshakes: 2}, []State{OnSocket, StandingBy, Draining, AwaitingOffset}},
		"several bytes":           {bounds{bytes: [2]uint8{3, 1}, failures: 1, handshakes: 1}, []State{StandingBy}},
		"with probes":             {bounds{bytes: [2]uint8{0, 1}, failures: 1, handshakes: 1, ticks: 2}, []State{StandingBy}},
		"ending at any time":      {bounds{bytes: [2]uint8{1, 0}, failures: 2, handshakes: 1, aborts: 1}, []State{StandingBy, Closing, Closed}},
		"the dialler's tail":      {bounds{tail: true, bytes: [2]uint8{2, 1}, failures: 1, handshakes: 1}, []State{StandingBy, AwaitingOffset, Closing, Closed}},
		"the listener's tail":     {bounds{tail: true, closer: 1, bytes: [2]uint8{1, 2}, failures: 1, handshakes: 1}, []State{StandingBy, AwaitingOffset, Closing, Closed}},
		"a late start":            {bounds{late: true, bytes: [2]uint8{2, 1}, failures: 1, handshakes: 2}, []State{StandingBy, Active, AwaitingOffset}},
		"a late start that ends":  {bounds{late: true, bytes: [2]uint8{1, 1}, handshakes: 1, ticks: 1, aborts: 1}, []State{Active, Closing, Closed}},
		"a late start and a tail": {bounds{late: true, tail: true, bytes: [2]uint8{2, 1}, handshakes: 1}, []State{Active, Closing, Closed}},
		"strict":                  {bounds{strict: true, bytes: [2]uint8{1, 1}, failures: 1, ticks: 1, aborts: 1}, []State{AwaitingOffset, Closing, Closed}},

		"strict, on two rails":         {bounds{strict: true, rails: true, bytes: [2]uint8{1, 1}, failures: 2, handshakes: 2}, []State{Stranded, StandingBy}},
		"strict, with no rail in time": {bounds{strict: true, rails: true, bytes: [2]uint8{1, 0}, failures: 1, handshakes: 1, ticks: 2}, []State{Stranded, Closed}},
		"strict, ending between rails": {bounds{strict: true, rails: true, bytes: [2]uint8{1, 0}, failures: 1, handshakes: 1, aborts: 1}, []State{Stranded, Closed}},
		"strict, on a cut rail":        {bounds{strict: true, rails: true, bytes: [2]uint8{1, 0}, cuts: 1, handshakes: 1, ticks: 3}, []State{Stranded}},
		"on a cut rail":                {bounds{rails: true, bytes: [2]uint8{0, 2}, cuts: 1, handshakes: 1, ticks: 3}, []State{OnSocket}},
	} {
		t.Run(name, func(t *testing.T) {
			visited, states, handedOver := search(t, c.bounds)
			require.Equal(t, c.cuts > 0, handedOver)
			t.Logf("%d states", visited)
			for _, state := range c.reaches {
				require.True(t, states[state], "state %d was never reached", state)
			}
		})
	}
}

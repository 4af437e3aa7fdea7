package eager

import (
	"errors"
	"fmt"
	"slices"
)

// The model is two drivers of the real state machines, joined by a queue pair
// that is as strict as iWARP. A byte of its stream takes one SlotUnit of a slot.

// The ways in which a run can go wrong.
var (
	errNoReceive = errors.New("a send found no receive")
	errTooLarge  = errors.New("a frame is larger than its slot")
	errRefused   = errors.New("a frame was refused")
	errOverfull  = errors.New("more is unread than the window allows")
	errDeadlock  = errors.New("deadlock")
	errUnacked   = errors.New("an acknowledgement that was asked for never came")
	errLoanKept  = errors.New("a recalled slot was never used up")
	errEndless   = errors.New("the two sides never fall silent")
)

// A flaw is a mistake for the drivers to make.
type flaw uint8

const (
	flawless flaw = iota
	keepsLastCredit
	answersGrants
	acksEveryFrame
	grantsBeforePosting
	overstatesSlots
	ignoresRecalls
	ignoresAckNow
	ignoresWindow
)

// A plan is what one side's application and pool may do, at any moment.
type plan struct {
	write int // bytes
	loans int // each is begun and then recalled
	asks  int // for an acknowledgement
	grows int // of the window, by a byte
}

type scenario struct {
	slots, window       int
	loanSlots, loanSize int // how many more, and in SlotUnits
	plans               [2]plan
	flaw                flaw
}

type frame struct {
	stamp         Stamp
	report        Report
	payload       int
	grant, recall bool
}

type side struct {
	credits Credits
	window  Window
	driver
	posted []uint8 // the sizes of its receives
	inbox  []frame // landed, and not yet polled
}

type driver struct {
	plan
	lent, recallDue, replyDue bool
	askedFor                  uint64
}

// A world can be copied: its slices are never written in place.
type world struct {
	*scenario
	sides [2]side
}

func newWorld(sc *scenario) world {
	w := world{scenario: sc}
	for i := range w.sides {
		w.sides[i] = side{
			credits: NewCredits(sc.slots, SlotUnit), window: NewWindow(sc.window, sc.window),
			driver: driver{plan: sc.plans[i]}, posted: slices.Repeat([]uint8{1}, sc.slots),
		}
	}
	return w
}

type action uint8

// The library takes the first two by itself. The rest are up to its user.
const (
	send action = iota
	poll
	write
	read
	lend
	recall
	ask
	grow
	actionCount
)

type move struct {
	side int
	action
}

func (m move) String() string {
	names := [...]string{"sends", "polls", "writes", "reads", "lends", "recalls", "asks", "grows"}
	return fmt.Sprintf("%c %s", 'A'+m.side, names[m.action])
}

func (m move) automatic() bool { return m.action <= poll }

// moves lists what can happen next.
func (w *world) moves() (moves []move) {
	for i := range w.sides {
		s := &w.sides[i]
		for a, possible := range [actionCount]bool{
			send:   w.next(s) != Nothing,
			poll:   len(s.inbox) > 0,
			write:  s.write > 0 && (s.window.Written() < s.window.Limit() || w.flaw == ignoresWindow),
			read:   s.window.Unread() > 0,
			lend:   s.loans > 0 && !s.lent && !s.recallDue,
			recall: s.lent,
			ask:    s.asks > 0 && s.window.Written() > s.window.Acked(),
			grow:   s.grows > 0,
		} {
			if possible {
				moves = append(moves, move{i, action(a)})
			}
		}
	}
	return moves
}

func (w *world) next(s *side) Kind {
	kind := Next(&s.credits, &s.window, s.window.Unsent() > 0 || s.recallDue || s.replyDue)
	if w.flaw == keepsLastCredit && s.credits.ordinary == 1 && kind != Grant {
		if s.credits.grantDue() {
			return Grant
		}
		return Nothing
	}
	return kind
}

func (w *world) apply(m move) error {
	s := &w.sides[m.side]
	switch m.action {
	case send:
		return w.send(s, &w.sides[1-m.side])
	case poll:
		return w.poll(s)
	case write:
		s.write--
		s.window.Write(1)
	case read:
		s.window.Read(1)
	case lend:
		s.loans--
		s.lent = true
		w.refill(s)
	case recall:
		s.lent, s.recallDue = false, true
	case ask:
		s.asks--
		s.askedFor = s.window.Written()
		s.window.AskAck()
	case grow:
		s.grows--
		s.window.Grow(1)
	}
	return nil
}

// send lands its frame at once, which leaves the peer the least time to post.
func (w *world) send(s, peer *side) error {
	kind := w.next(s)
	f := frame{grant: kind == Grant}
	switch {
	case kind != Own:
	case s.recallDue:
		f.recall, s.recallDue = true, false
	default:
		unsent := s.window.Unsent()
		if w.flaw == ignoresWindow {
			unsent = int(s.window.Written() - s.window.Sent())
		}
		f.payload, s.replyDue = min(unsent, s.credits.Room()/SlotUnit), false
		s.window.Send(f.payload)
	}
	f.stamp, f.report = s.credits.Spend(f.grant), s.window.Report()
	f.report.Blocked = false // Only a hint, which would multiply the states.

	switch {
	case len(peer.posted) == 0:
		return errNoReceive
	case f.payload > int(peer.posted[0]):
		return errTooLarge
	}
	peer.posted, peer.inbox = peer.posted[1:], append(slices.Clip(peer.inbox), f)
	return nil
}

func (w *world) poll(s *side) error {
	f := s.inbox[0]
	s.inbox = s.inbox[1:]
	f.report.AckNow = f.report.AckNow && w.flaw != ignoresAckNow
	err := errors.Join(s.credits.Arrived(f.grant, f.stamp), s.window.Receive(f.payload), s.window.Reported(f.report))
	if err != nil {
		return fmt.Errorf("%w: %w", errRefused, err)
	}
	if s.window.Unread() > s.window.Size() {
		return errOverfull
	}
	if f.payload == 0 && !f.grant && !f.recall {
		s.credits.Paused()
	}
	if f.recall && w.flaw != ignoresRecalls {
		s.credits.Recalled()
	}
	s.replyDue = s.replyDue || w.flaw == answersGrants && f.grant || w.flaw == acksEveryFrame && !f.grant
	w.refill(s)
	return nil
}

func (w *world) refill(s *side) {
	slots, size := w.slots, 1
	if s.lent {
		slots, size = slots+w.loanSlots, w.loanSize
	}
	for s.credits.Wants(slots) {
		if w.flaw == overstatesSlots {
			s.credits.Posted(2 * size * SlotUnit)
		} else {
			s.credits.Posted(size * SlotUnit)
		}
		if w.flaw != grantsBeforePosting {
			s.posted = append(slices.Clip(s.posted), uint8(size))
		}
	}
}

// checkRest judges a world in which the library has nothing more to do.
func (w *world) checkRest() error {
	for i := range w.sides {
		s, peer := &w.sides[i], &w.sides[1-i]
		switch {
		case s.window.Unsent() > 0 || s.recallDue:
			return fmt.Errorf("%w: no credit for a frame", errDeadlock)
		case peer.window.Unread() == 0 && s.window.Written() == s.window.Limit():
			return fmt.Errorf("%w: all is read and the window is shut", errDeadlock)
		case s.window.Acked() < s.askedFor:
			return errUnacked
		case !s.lent && (len(s.posted) > w.slots || slices.Max(s.posted) > 1):
			return errLoanKept
		}
	}
	return nil
}

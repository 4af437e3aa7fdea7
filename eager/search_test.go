package eager

import (
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var deep = flag.Bool("deep", false, "search larger cases, which takes minutes")

// A search visits every world that a scenario can reach.
type search struct {
	finished map[string]bool // false while the world is on the current path
	pending  []visit         // reached by a user's move

	// Numbering the parts of a world keeps its key short.
	credits numbering[Credits]
	windows numbering[Window]
	drivers numbering[driver]
	frames  numbering[frame]
	buf     []byte
}

type visit struct {
	world
	trail *trail
}

type trail struct {
	move
	before *trail
}

func (t *trail) String() string {
	if t == nil {
		return "start"
	}
	return fmt.Sprintf("%v, %v", t.before, t.move)
}

func explore(sc scenario) (worlds int, err error) {
	s := search{finished: map[string]bool{}, pending: []visit{{world: newWorld(&sc)}}}
	for len(s.pending) > 0 && err == nil {
		v := s.pending[len(s.pending)-1]
		s.pending = s.pending[:len(s.pending)-1]
		err = s.follow(v)
	}
	return len(s.finished), err
}

// follow goes depth first through the library's own moves, so a world that is
// met again on the path is a way for it to go on for ever.
func (s *search) follow(v visit) error {
	if finished, seen := s.finished[string(s.key(&v.world))]; finished {
		return nil
	} else if seen {
		return fmt.Errorf("%w, after %v", errEndless, v.trail)
	}
	key := string(s.buf)
	s.finished[key] = false

	moves := v.moves()
	if !slices.ContainsFunc(moves, move.automatic) {
		if err := v.checkRest(); err != nil {
			return fmt.Errorf("%w, after %v", err, v.trail)
		}
	}
	for _, m := range moves {
		next := visit{v.world, &trail{m, v.trail}}
		if err := next.apply(m); err != nil {
			return fmt.Errorf("%w, after %v", err, next.trail)
		}
		if !m.automatic() {
			s.pending = append(s.pending, next)
		} else if err := s.follow(next); err != nil {
			return err
		}
	}
	s.finished[key] = true
	return nil
}

// key is the same for worlds that differ only in how far their rings and running
// totals have turned. TestLongRandomRuns takes those round.
func (s *search) key(w *world) []byte {
	b := s.buf[:0]
	for i := range w.sides {
		own := &w.sides[i]
		in, out := own.credits.lastReceived, w.sides[1-i].credits.lastReceived
		c := own.credits
		c.lastReceived, c.lastSent = Stamp{}, since(c.lastSent, out)
		c.sizes, c.head = [MaxSlots]uint8{}, 0
		for j := range c.held() {
			c.sizes[j] = own.credits.sizes[(int(own.credits.head)+j)%MaxSlots]
		}
		b = s.credits.append(b, c)
		b = s.windows.append(b, own.window)
		b = s.drivers.append(b, own.driver)
		b = append(append(b, byte(len(own.posted)), byte(len(own.inbox))), own.posted...)
		for _, f := range own.inbox {
			f.stamp = since(f.stamp, in)
			b = s.frames.append(b, f)
		}
	}
	s.buf = b
	return b
}

func since(s, base Stamp) Stamp {
	return Stamp{Credits: s.Credits - base.Credits, Grants: s.Grants != base.Grants, Size: s.Size}
}

type numbering[T comparable] map[T]uint64

func (n *numbering[T]) append(b []byte, v T) []byte {
	number, known := (*n)[v]
	if !known {
		if *n == nil {
			*n = numbering[T]{}
		}
		number = uint64(len(*n))
		(*n)[v] = number
	}
	return binary.AppendUvarint(b, number)
}

func TestEveryInterleavingIsSafeAndEnds(t *testing.T) {
	for name, sc := range map[string]scenario{
		"both write, limited by credits": {window: 64, plans: [2]plan{{write: 3}, {write: 3}}},
		"one writes, limited by credits": {window: 64, plans: [2]plan{{write: 8}}},
		"both write, limited by windows": {window: 1, plans: [2]plan{{write: 2}, {write: 1}}},
		"one writes, and a window grows": {window: 2, plans: [2]plan{{write: 4}, {grows: 1}}},
		"both ask for acknowledgements":  {window: 64, plans: [2]plan{{write: 2, asks: 1}, {write: 1, asks: 1}}},
		"a loan under a stream":          {window: 64, plans: [2]plan{{write: 4}, {loans: 1}}},
		"a loan under a window":          {window: 2, plans: [2]plan{{write: 3}, {loans: 1}}},
		"one loan after another":         {window: 64, plans: [2]plan{{write: 2}, {loans: 2}}},
		"a large loan, against a stream": {window: 64, loanSlots: 3, plans: [2]plan{{write: 1}, {write: 1, loans: 1}}},
		"both lend":                      {window: 64, plans: [2]plan{{write: 1, loans: 1}, {loans: 1}}},
	} {
		if *deep {
			sc.plans[0].write++
			sc.plans[1].write++
		}
		for slots := 2; slots <= 4; slots++ {
			sc.slots, sc.loanSlots, sc.loanSize = slots, max(sc.loanSlots, 1), 2
			t.Run(fmt.Sprintf("%d slots/%s", slots, name), func(t *testing.T) {
				worlds, err := explore(sc)
				require.NoError(t, err)
				t.Logf("%d worlds", worlds)
			})
		}
	}
}

func TestTheSearchCatchesWrongDrivers(t *testing.T) {
	for name, c := range map[string]struct {
		flaw   flaw
		window int
		want   error
	}{
		"keeping back the last credit": {keepsLastCredit, 64, errDeadlock},
		"answering grants":             {answersGrants, 64, errEndless},
		"acknowledging every frame":    {acksEveryFrame, 64, errEndless},
		"granting before posting":      {grantsBeforePosting, 64, errNoReceive},
		"overstating a slot's size":    {overstatesSlots, 64, errTooLarge},
		"ignoring a recall":            {ignoresRecalls, 64, errLoanKept},
		"ignoring a request to ack":    {ignoresAckNow, 64, errUnacked},
		"ignoring the window":          {ignoresWindow, 1, errRefused},
	} {
		t.Run(name, func(t *testing.T) {
			sc := scenario{slots: 2, window: c.window, loanSlots: 1, loanSize: 2, plans: [2]plan{{write: 3, asks: 1}, {loans: 1}}}
			_, err := explore(sc)
			require.NoError(t, err)
			sc.flaw = c.flaw
			_, err = explore(sc)
			assert.ErrorIs(t, err, c.want)
		})
	}
}

// These runs are long enough for every ring and 8-bit total to wrap many times.
func TestLongRandomRuns(t *testing.T) {
	for seed := range uint64(24) {
		random := rand.New(rand.NewPCG(seed, 0))
		sc := scenario{slots: 2 + random.IntN(7), window: 1 << random.IntN(10), loanSize: 1 + random.IntN(255)}
		sc.loanSlots = min(random.IntN(2*MaxSlots), MaxSlots-sc.slots)
		for i := range sc.plans {
			sc.plans[i] = plan{write: 1000, loans: 20, asks: 20, grows: random.IntN(8)}
		}
		w := newWorld(&sc)

		// Uneven and changing speeds reach the corners that even ones never do.
		var speeds [2][actionCount]int
		for step := 0; ; step++ {
			moves := w.moves()
			if !slices.ContainsFunc(moves, move.automatic) {
				require.NoError(t, w.checkRest(), "seed %d", seed)
			}
			if len(moves) == 0 {
				break
			}
			if step%200 == 0 {
				for i := range 2 * int(actionCount) {
					speeds[i%2][i/2] = 1 << random.IntN(8)
				}
			}
			var chosen move
			total := 0
			for _, m := range moves {
				if total += speeds[m.side][m.action]; random.IntN(total) < speeds[m.side][m.action] {
					chosen = m
				}
			}
			if err := w.apply(chosen); err != nil || step > 1<<20 {
				require.FailNow(t, "the run went wrong", "seed %d, step %d: %v", seed, step, err)
			}
		}
		for _, s := range w.sides {
			assert.EqualValues(t, 1000, s.window.Received(), "seed %d", seed)
		}
	}
}

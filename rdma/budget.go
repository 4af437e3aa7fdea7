package rdma

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/verbs"
)

// maxRingPages caps the measured cost of a queue pair's rings, since another
// library may pin memory during the measurement.
const maxRingPages = 64

// A budget counts pinned bytes, and unpins what is idle to make room.
//
// Its lock is taken after a Host's and before a pool's. It is never held while a device
// works: bytes are booked before they are registered, and until they are deregistered.
type budget struct {
	pressure      pressure
	idleSlabs     atomic.Int64
	registrations atomic.Int64

	mu sync.Mutex
	limits
	slabs    []*slab
	idlePins fifo.List[*Pin] // The longest idle comes first.
	keptPins fifo.List[*Pin] // These are idle too, but must stay.
	trims    int

	evictable   int64 // This much of callerLoans is idle.
	idleFurther int64 // And this much of furtherRails.

	registering, unpinning int       // This many calls to a device are under way.
	unpinned               sync.Cond // It is signalled at the end of each of the latter.
}

func (b *budget) init(load func() (verbs.Driver, error), maxPinned int64) {
	b.load, b.maxPinned, b.unpinned.L = load, maxPinned, &b.mu
}

// unlocked lets go of b.mu for a call to a device, which counts in calls meanwhile.
func (b *budget) unlocked(calls *int, call func()) {
	*calls++
	b.mu.Unlock()
	call()
	b.mu.Lock()
	*calls--
}

// expectRings sizes the reserve for connections whose rings cost n bytes.
func (b *budget) expectRings(n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ringBytes = max(b.ringBytes, n)
}

// makeRoom returns how much more may be pinned on an account. While that is less than
// need it unpins what is idle, and so lets go of b.mu.
func (b *budget) makeRoom(need int64, on account) int64 {
	for b.room(on) < need {
		if b.dropSlabs(func(s *slab) bool { return s.pool.retire(s, true) }) {
			continue
		}
		switch oldest := b.idlePins.Front(); {
		case oldest != nil:
			b.dropPins(oldest.Value)
		case b.unpinning > 0 && (on == floors || on == kept): // A loan is done without sooner than waited for.
			b.unpinned.Wait()
		default:
			return b.room(on)
		}
	}
	return b.room(on)
}

// charge counts n bytes that the device will pin by itself.
func (b *budget) charge(n int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Even without rings, a connection needs a page.
	need := n + FloorSize
	room := b.makeRoom(n, floors)
	if room < n || b.limit() < need {
		return b.refuse(need, nil)
	}
	b.book(n, floors)
	return nil
}

func (b *budget) refund(n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.book(-n, floors)
}

// measure returns how much locked memory do takes, and then undoes it. It reports
// whether the figure can be trusted. Others may pin and unpin meanwhile.
func (b *budget) measure(do func() (undo func())) (n int64, measured bool) {
	driver, _ := b.load() // It has opened a device by now.
	measured = true
	uncounted := func() int64 {
		b.mu.Lock()
		defer b.mu.Unlock()
		memory := driver.Memory()
		measured = measured && !memory.Stale && b.registering+b.unpinning == 0
		return memory.Pinned - b.total()
	}
	before := uncounted()
	undo := do()
	during := uncounted()
	undo()
	after := uncounted()
	return max(min(during-before, during-after, maxRingPages*int64(pages.Size)), 0), measured
}

// state returns what is pinned, and the most that may be.
func (b *budget) state() (pinned, limit int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refresh()
	return b.total(), b.limit() + b.booked[kept] + b.booked[furtherRails]
}

// trim unpins what has lain idle for long enough or, if all is set, whatever is idle now.
// It reports whether idle memory is left for a later call.
func (b *budget) trim(all bool) (again bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.trims++
	b.dropSlabs(func(s *slab) bool { return s.pool.retire(s, all || s.dev.gone.Load()) })

	var old []*Pin
	for n := b.idlePins.Front(); n != nil; n = n.Next() {
		if p := n.Value; all || p.dev.gone.Load() || b.trims-p.idleSince > int(pinsIdleFor/tidyEvery) {
			old = append(old, p)
		}
	}
	for n := b.keptPins.Front(); n != nil; n = n.Next() {
		if n.Value.dev.gone.Load() {
			old = append(old, n.Value)
		}
	}
	b.dropPins(old...)

	for all && b.unpinning > 0 {
		b.unpinned.Wait()
	}
	return b.idleSlabs.Load() > 0 || b.idlePins.Front() != nil
}

// pressedFor is how long borrowers are asked to give memory back after a refusal.
const pressedFor = time.Second

// pressure records refusals, so that borrowers can see them without a lock.
type pressure struct {
	onLoans, onKeys atomic.Pointer[time.Time]
	refusals        atomic.Int64
}

// refused records a refusal that idle keys could make room for, and the library's own
// loans too if byLoans is set.
func (p *pressure) refused(byLoans bool) {
	now := time.Now()
	p.refusals.Add(1)
	p.onKeys.Store(&now)
	if byLoans {
		p.onLoans.Store(&now)
	}
}

func (p *pressure) now() (onLoans, onKeys bool) {
	recent := func(at *time.Time) bool { return at != nil && time.Since(*at) < pressedFor }
	return recent(p.onLoans.Load()), recent(p.onKeys.Load())
}

package rdma

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	defaultBudget = 256 << 20

	// Part of the budget is closed to loans, so that new connections can get their rings
	// and floors. It is baseReserve, or room for reservedConns if their rings need more.
	baseReserve   = 32 << 20
	reservedConns = 4096

	// maxRingPages caps the measured cost of a queue pair's rings, since another
	// library may pin memory during the measurement.
	maxRingPages = 64

	limitsFreshFor = time.Second      // The process's limits are read again after this.
	pressedFor     = time.Second      // Host.Pressed stays true this long after a refusal.
	shrunkFor      = 30 * time.Second // A refusal by the kernel is remembered this long.
)

var pageSize = os.Getpagesize()

// A budget counts pinned bytes. Loans, which a connection can do without, get
// only a part of it, so that busy connections cannot keep new ones out.
//
// Its lock is taken after a Host's and before a pool's.
type budget struct {
	load      func() (verbs.Driver, error)
	maxPinned int64 // Zero means the default.

	refusedAt atomic.Pointer[time.Time]
	idleSlabs atomic.Int64

	mu         sync.Mutex
	used, lent int64
	ringBytes  int64 // This is the cost of the dearest rings among the devices that have been used.
	slabs      []*slab
	pins       []*Pin

	limit       int64
	memory      verbs.Memory
	checked     time.Time
	shrunk      int64 // After the kernel has refused, this caps limit until shrunkUntil.
	shrunkUntil time.Time
}

// refresh recomputes limit from the process's limits, and from what other libraries
// have pinned.
func (b *budget) refresh() {
	now := time.Now()
	if now.Sub(b.checked) < limitsFreshFor {
		return
	}
	driver, err := b.load()
	if err != nil {
		return
	}
	b.checked, b.memory = now, driver.Memory()
	b.limit = min(b.wanted(), b.lockShare())
	if now.Before(b.shrunkUntil) {
		b.limit = min(b.limit, b.shrunk)
	}
	b.limit -= b.limit % int64(pageSize)
}

// wanted returns the budget as it would be with no locked-memory limit.
func (b *budget) wanted() int64 {
	if b.maxPinned > 0 {
		return b.maxPinned
	}
	return min(defaultBudget, b.memory.Cgroup/8)
}

// lockShare leaves a quarter of the free locked memory to other libraries.
func (b *budget) lockShare() int64 {
	others := max(b.memory.Pinned-b.used, 0)
	return max(b.memory.LockLimit-others, 0) / 4 * 3
}

// loanLimit leaves loans a quarter of a small budget, and at least two thirds of a large one.
func (b *budget) loanLimit() int64 {
	scaled := min(reservedConns*(b.ringBytes+FloorSize), b.limit/3)
	return b.limit - min(b.limit/4*3, max(baseReserve, scaled))
}

// expectRings sizes the reserve for connections whose rings cost n bytes.
func (b *budget) expectRings(n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ringBytes = max(b.ringBytes, n)
}

// room returns how much more may be pinned.
func (b *budget) room(loan bool) int64 {
	b.refresh()
	if loan {
		return min(b.limit-b.used, b.loanLimit()-b.lent)
	}
	return b.limit - b.used
}

// makeRoom returns how much more may be pinned. If that is less than need, it first
// unpins what is idle.
func (b *budget) makeRoom(need int64, loan bool) int64 {
	if b.room(loan) < need {
		b.dropSlabs(func(s *slab) bool { return s.pool.retire(s, true) })
	}
	if b.room(loan) < need {
		b.dropPins(func(*Pin) bool { return true })
	}
	return b.room(loan)
}

func (b *budget) add(n int64, loan bool) {
	b.used += n
	if loan {
		b.lent += n
	}
	// A shrunk budget may be too small for one connection. With nothing left to
	// protect, the next may as well ask the kernel again.
	if b.used == 0 && !b.shrunkUntil.IsZero() {
		b.shrunkUntil, b.checked = time.Time{}, time.Time{}
	}
}

// charge counts n bytes that the device will pin by itself.
func (b *budget) charge(n int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Even without rings, a connection needs a page.
	need := n + FloorSize
	room := b.makeRoom(n, false)
	if room < n || b.limit < need {
		return b.refuse(need, nil)
	}
	b.add(n, false)
	return nil
}

func (b *budget) refund(n int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(-n, false)
}

// measure returns how much locked memory do takes, and then undoes it. It reports
// whether the process's pinned memory could be read. Others may pin and unpin meanwhile.
func (b *budget) measure(do func() (undo func())) (n int64, measured bool) {
	driver, _ := b.load() // It has opened a device by now.
	measured = true
	uncounted := func() int64 {
		b.mu.Lock()
		defer b.mu.Unlock()
		memory := driver.Memory()
		measured = measured && !memory.Stale
		return memory.Pinned - b.used
	}
	before := uncounted()
	undo := do()
	during := uncounted()
	undo()
	after := uncounted()
	return max(min(during-before, during-after, maxRingPages*int64(pageSize)), 0), measured
}

// kernelRefused returns the error for a failed registration. If err looks like a
// limit that the budget did not know of, it also shrinks the budget to what is pinned.
func (b *budget) kernelRefused(device string, need int64, err error) error {
	if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
		return opError("register "+size.Format(need), device, err)
	}
	if b.used > 0 {
		b.shrunk, b.shrunkUntil = b.used, time.Now().Add(shrunkFor)
		b.limit = min(b.limit, b.shrunk)
	}
	return b.refuse(need, err)
}

// refuse returns a MemoryError, with advice about whichever limit is the tightest.
func (b *budget) refuse(need int64, cause error) error {
	b.noteRefusal()
	err := &MemoryError{Need: need, Pinned: b.used, Budget: b.limit, LockLimit: b.memory.LockLimit, Err: cause}
	if err.LockLimit == verbs.Unlimited {
		err.LockLimit = -1
	}
	refused := cause != nil || time.Now().Before(b.shrunkUntil)
	switch {
	case err.LockLimit >= 0 && (refused || b.lockShare() < b.wanted()):
		err.advice = lockAdvice(err.LockLimit)
	case refused:
		err.advice = "the device or the kernel has run out; see the kernel's log"
	case b.maxPinned > 0:
		err.advice = "MaxPinned sets the budget; raise it"
	case b.wanted() < defaultBudget:
		err.advice = "the budget is an eighth of the cgroup's memory; raise that, or set MaxPinned"
	default:
		err.advice = "that is the default budget; set MaxPinned for more"
	}
	return err
}

func lockAdvice(limit int64) string {
	return fmt.Sprintf("the locked-memory limit is %s; %s", size.Format(limit), lockHint)
}

// lockAdvice says how to raise the locked-memory limit, or returns "" if there is
// none. It does not take b.mu.
func (b *budget) lockAdvice() string {
	driver, _ := b.load()
	if limit := driver.Memory().LockLimit; limit != verbs.Unlimited {
		return lockAdvice(limit)
	}
	return ""
}

func (b *budget) noteRefusal() {
	now := time.Now()
	b.refusedAt.Store(&now)
}

func (b *budget) pressed() bool {
	at := b.refusedAt.Load()
	return at != nil && time.Since(*at) < pressedFor
}

func (b *budget) state() (used, limit int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refresh()
	return b.used, b.limit
}

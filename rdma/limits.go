package rdma

import (
	"time"

	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	defaultBudget = 256 << 20

	// Part of the budget is closed to loans, so that new connections can get their rings
	// and floors. It is baseReserve, or room for reservedConns if their rings need more.
	baseReserve   = 32 << 20
	reservedConns = 4096

	// Up to this much of what may be lent is closed to the application's memory, since a
	// window cannot be recalled. Five streams run at full speed in it, and more share it.
	maxStreamReserve = 16 << 20

	limitsFreshFor = time.Second      // The process's limits are read again after this.
	shrunkFor      = 30 * time.Second // A refusal by the kernel is remembered this long.
)

// An account is a use of pinned memory that has a limit of its own.
type account uint8

const (
	floors       account = iota // Connections cannot do without it.
	ownLoans                    // Slots, chunks, staging and bounce rings make them faster.
	callerLoans                 // The application's memory is registered on demand.
	kept                        // The application has asked for it, so only limits that were set bind it.
	furtherRails                // The same pages are pinned on callerLoans, for another device.
	accountCount
)

// limits is the arithmetic of a budget: what is pinned on each account, and how much more
// may be. The budget's lock guards it.
type limits struct {
	load      func() (verbs.Driver, error)
	maxPinned int64 // Zero means the default.
	ringBytes int64 // This is the cost of the dearest rings among the devices that have been used.
	booked    [accountCount]int64

	memory      verbs.Memory
	lockable    int64 // Other libraries have left this much of the locked-memory limit.
	checked     time.Time
	shrunk      int64 // After the kernel has refused, this caps the limit until shrunkUntil.
	shrunkUntil time.Time
}

// refresh reads the process's limits, and what other libraries have pinned.
func (l *limits) refresh() {
	now := time.Now()
	if now.Sub(l.checked) < limitsFreshFor {
		return
	}
	driver, err := l.load()
	if err != nil {
		return
	}
	l.checked, l.memory = now, driver.Memory()
	l.lockable = max(l.memory.LockLimit-max(l.memory.Pinned-l.total(), 0), 0)
	if !now.Before(l.shrunkUntil) {
		l.shrunkUntil = time.Time{}
	}
}

func (l *limits) lent() int64  { return l.booked[ownLoans] + l.booked[callerLoans] }
func (l *limits) used() int64  { return l.booked[floors] + l.lent() }
func (l *limits) total() int64 { return l.used() + l.booked[kept] + l.booked[furtherRails] }

func (l *limits) book(n int64, on account) {
	l.booked[on] += n
	// A shrunk budget may be too small for one connection. With nothing left to
	// protect, the next may as well ask the kernel again.
	if l.used() == 0 && l.isShrunk() {
		l.shrunkUntil, l.checked = time.Time{}, time.Time{}
	}
}

func (l *limits) isShrunk() bool { return !l.shrunkUntil.IsZero() }

// shrink caps the limit at what is pinned, after the kernel has refused more.
func (l *limits) shrink() {
	if l.used() > 0 {
		l.shrunk, l.shrunkUntil = l.used(), time.Now().Add(shrunkFor)
	}
}

// limit is the most that all accounts but kept may have together.
func (l *limits) limit() int64 { return l.limitBeside(l.booked[kept]) }

func (l *limits) limitBeside(keptBytes int64) int64 {
	limit := min(l.wanted(keptBytes), l.lockShare(keptBytes))
	if l.isShrunk() {
		limit = min(limit, l.shrunk)
	}
	return limit - limit%int64(pages.Size)
}

// wanted returns the limit as it would be with no locked-memory limit.
func (l *limits) wanted(keptBytes int64) int64 {
	if l.maxPinned > 0 {
		return l.maxPinned - keptBytes
	}
	return min(defaultBudget, l.memory.Cgroup/8)
}

// lockShare leaves a quarter of the free locked memory to other libraries.
func (l *limits) lockShare(keptBytes int64) int64 {
	return max(l.lockable-keptBytes-l.booked[furtherRails], 0) / 4 * 3
}

// connReserve is three quarters of a small limit, and at most a third of a large one.
func (l *limits) connReserve(limit int64) int64 {
	scaled := min(reservedConns*(l.ringBytes+FloorSize), limit/3)
	return min(limit/4*3, max(baseReserve, scaled))
}

// streamReserve is what the library can borrow whatever the application pins.
func (l *limits) streamReserve() int64 {
	limit := l.limitBeside(0)
	return min((limit-l.connReserve(limit))/3, maxStreamReserve)
}

func (l *limits) loanLimit() int64 {
	limit := l.limit()
	return max(limit-l.connReserve(limit), l.streamReserve())
}

func (l *limits) callerLimit() int64 { return l.loanLimit() - l.streamReserve() }

// leastLimit is what keeping memory must leave to the other accounts, even when they
// are empty: the streams' reserve, and some of the connections'.
func (l *limits) leastLimit() int64 {
	limit := l.limitBeside(0)
	return l.streamReserve() + min(l.connReserve(limit), limit/8)
}

// keptLimit is the most that may be kept, if the other accounts need the given limit.
func (l *limits) keptLimit(othersNeed int64) int64 {
	limit := l.lockable - othersNeed/3*4
	if l.maxPinned > 0 {
		limit = min(limit, l.maxPinned-othersNeed)
	}
	return max(limit, 0)
}

// othersNeed is the limit that lets the other accounts keep what they have, and
// streams borrow their reserve.
func (l *limits) othersNeed() int64 {
	reserve := l.streamReserve()
	return max(l.booked[floors], l.leastLimit()-reserve) + l.booked[callerLoans] + max(l.booked[ownLoans], reserve)
}

// room returns how much more may be pinned on an account.
func (l *limits) room(on account) int64 {
	l.refresh()
	if on == kept {
		return l.keptLimit(l.othersNeed()) - l.booked[kept] - l.booked[furtherRails]
	}
	if on == furtherRails {
		return l.furtherLimit() - l.booked[furtherRails]
	}
	room := l.limit() - l.used()
	if on != floors {
		room = min(room, l.loanLimit()-l.lent())
	}
	if on == callerLoans {
		room = min(room, l.callerLimit()-l.booked[callerLoans])
	}
	return room
}

// mostRoom is room once everything that can be has been given back.
func (l *limits) mostRoom(on account) int64 {
	l.refresh()
	if on == kept {
		return l.keptLimit(l.leastLimit()) - l.booked[kept]
	}
	return l.callerLimit()
}

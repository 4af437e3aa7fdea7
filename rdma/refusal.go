package rdma

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
)

// looksLikeALimit tells a registration that was too much from one that was wrong.
func looksLikeALimit(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}

// kernelRefused returns the error for a failed registration. If err looks like a
// limit that the budget did not know of, it also shrinks the budget to what is pinned.
func (b *budget) kernelRefused(device string, need int64, on account, err error) error {
	switch {
	case !looksLikeALimit(err):
		b.pressure.refusals.Add(1)
		return opError("register "+size.Format(need), device, err)
	case on == kept: // It may be far more than connections will ever ask for.
		b.pressure.refusals.Add(1)
		return b.explainKept(need, err)
	}
	b.shrink()
	return b.refuse(need, err)
}

// refuse asks all borrowers for memory, and returns the error that explains why.
func (b *budget) refuse(need int64, cause error) error {
	b.pressure.refused(true)
	return b.explain(need, cause)
}

func (l *limits) memoryError(need, budget int64, cause error) *MemoryError {
	err := &MemoryError{Need: need, Pinned: l.total(), Budget: budget, LockLimit: l.memory.LockLimit, Err: cause}
	if err.LockLimit == verbs.Unlimited {
		err.LockLimit = -1
	}
	return err
}

const kernelAdvice = "the device or the kernel has run out; see the kernel's log"

// explain gives advice about whichever limit is the tightest.
func (l *limits) explain(need int64, cause error) *MemoryError {
	keptBytes := l.booked[kept]
	err := l.memoryError(need, l.limit()+keptBytes, cause)
	refused := cause != nil || l.isShrunk()
	switch {
	case err.LockLimit >= 0 && (refused || l.lockShare(keptBytes) < l.wanted(keptBytes)):
		err.advice = lockAdvice(err.LockLimit)
	case refused:
		err.advice = kernelAdvice
	case l.maxPinned > 0:
		err.advice = "MaxPinned sets the budget; raise it"
	case l.wanted(keptBytes) < defaultBudget:
		err.advice = "the budget is an eighth of the cgroup's memory; raise that, or set MaxPinned"
	default:
		err.advice = "that is the default budget; set MaxPinned for more"
	}
	return err
}

// explainLoan is explain for the application's memory, which gets only part of the budget.
func (l *limits) explainLoan(need int64) *MemoryError {
	err := l.explain(need, nil)
	err.advice = fmt.Sprintf("buffers get %s of it unless Transport.Pin has pinned them; %s", size.Format(l.callerLimit()), err.advice)
	return err
}

// explainKept says what the limit that binds kept memory would have to be.
func (l *limits) explainKept(need int64, cause error) *MemoryError {
	keptBytes := l.booked[kept] + need
	// Under a higher limit connections would be left more, up to the full reserves.
	others := max(l.othersNeed(), maxStreamReserve+max(baseReserve, reservedConns*(l.ringBytes+FloorSize)))
	budget := l.lockable
	if l.maxPinned > 0 {
		budget = min(budget, l.maxPinned)
	}
	err := l.memoryError(need, budget, cause)
	switch {
	case budget == l.maxPinned && cause == nil:
		err.advice = fmt.Sprintf("MaxPinned sets the budget, of which connections keep %s; raise it to %s, or leave it 0",
			size.Format(l.othersNeed()), size.Format(keptBytes+others))
	case err.LockLimit < 0:
		err.Budget, err.advice = l.limit()+l.booked[kept], kernelAdvice
	default:
		err.advice = fmt.Sprintf("%s, to %s or more; that leaves room for connections", lockAdvice(err.LockLimit),
			size.Format(l.memory.LockLimit-l.lockable+keptBytes+others/3*4))
	}
	return err
}

func lockAdvice(limit int64) string {
	return fmt.Sprintf("the locked-memory limit is %s; %s", size.Format(limit), lockHint)
}

// lockAdvice says how to raise the locked-memory limit, or returns "" if there is
// none. It needs no lock.
func (l *limits) lockAdvice() string {
	driver, _ := l.load()
	if limit := driver.Memory().LockLimit; limit != verbs.Unlimited {
		return lockAdvice(limit)
	}
	return ""
}

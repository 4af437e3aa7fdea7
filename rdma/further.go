package rdma

// A connection's further rails register the pages that its first has pinned already. That
// takes no more memory, so they have an account outside the default budget. But the kernel
// counts each registration, and so does a budget that the application has set.

// furtherCopies lets all the application's loans be on four rails.
const furtherCopies = 3

// furtherLimit is the most that the account may have. It leaves the others all that they may need.
func (l *limits) furtherLimit() int64 {
	if l.maxPinned > 0 || l.isShrunk() {
		return 0
	}
	unused := l.lockable - l.booked[kept] - l.wanted(0)/3*4
	return max(min(unused, furtherCopies*l.callerLimit()), 0)
}

// accountFor returns the account for a registration of m that meets n.
func (b *budget) accountFor(m *Memory, n need) account {
	b.refresh()
	switch on := m.account(); {
	case n.keep:
		return kept
	case n.further && on == callerLoans && b.booked[furtherRails]-b.idleFurther+pagesOf(n.part) <= b.furtherLimit():
		return furtherRails
	default:
		return on
	}
}

// callerLimitFor keeps further rails from taking the last half of the application's loans.
// They only add speed, where a first rail that is refused has its bytes copied.
func (b *budget) callerLimitFor(n need) int64 {
	if n.further {
		return b.callerLimit() / 2
	}
	return b.callerLimit()
}

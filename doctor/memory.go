package doctor

import (
	"fmt"
	"os"
	"strings"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// ampleLockLimit is Linux's default since 5.16. Its budget has room for every way of
	// sending. How many connections it holds depends on the device's rings.
	ampleLockLimit = 8 << 20
	ampleBudget    = ampleLockLimit / 4 * 3

	// fewConnections is what a modest server outgrows.
	fewConnections = 100
)

func (e *exam) memory(m verbs.Memory, ports []port) {
	e.limits = m
	switch limit := size.Format(m.LockLimit); {
	case m.LockLimit == verbs.Unlimited:
		e.pass(checkMemory, "", "locked memory is not limited")
	case m.LockLimit >= ampleLockLimit:
		e.pass(checkMemory, "", "the locked-memory limit is %s", limit)
	case m.LockLimit == 0:
		e.fail(checkMemory, "", lockLimit(), "the locked-memory limit is 0, so nothing can be pinned")
		return
	default:
		e.warn(checkMemory, "", lockLimit(), fmt.Sprintf(
			"the locked-memory limit is only %s: connections that do not fit will use TCP, and large transfers will be slower", limit))
	}
	e.cards = map[string]card.Report{}
	for i, p := range ports {
		if i == 0 || ports[i-1].Device != p.Device {
			e.capacity(p.Device)
		}
	}
}

// capacity measures a device's rings, and says how many connections the budget holds.
func (e *exam) capacity(device string) {
	host := e.host
	if e.cfg.MaxPinned > 0 {
		host = host.WithBudget(e.cfg.MaxPinned)
		defer host.Trim()
	}
	report, err := rc.Examine(host, device)
	if err != nil {
		e.warn(checkMemory, device, e.diagnoseHere("", err), "its rings could not be measured: "+describe(err))
		return
	}
	e.cards[device] = report
	rings := "with no rings in locked memory"
	if report.RingBytes > 0 {
		rings = "with rings of " + size.Format(report.RingBytes)
	}
	summary := fmt.Sprintf("an idle connection pins %s, %s; %s holds %d of them",
		size.Format(report.IdleBytes), rings, e.budgetText(report.Budget), report.Connections)
	if report.Connections < fewConnections {
		e.warn(checkMemory, device, e.tightMemory(report.Budget), summary+", and further ones will use TCP")
		return
	}
	e.pass(checkMemory, device, "%s", summary)
}

// diagnoseHere is diagnoseOn for a host whose limits are known. The error for refused
// queues names any locked-memory limit, which is not the cause if plenty of it is free.
func (e *exam) diagnoseHere(protocol string, err error) diagnosis {
	d := diagnoseOn(protocol, err)
	guessed := d.isMemory() && strings.Contains(err.Error(), "queues may count as locked memory")
	if guessed && e.limits.LockLimit-e.limits.Pinned >= ampleBudget {
		return deviceFailed()
	}
	return d
}

// lockSets reports whether the locked-memory limit is what keeps the budget from being larger.
func (e *exam) lockSets(budget int64) bool {
	free := e.limits.LockLimit - e.limits.Pinned
	return e.limits.LockLimit != verbs.Unlimited && budget+int64(os.Getpagesize()) > free/4*3
}

func (e *exam) budgetText(budget int64) string {
	if e.lockSets(budget) {
		return fmt.Sprintf("the locked-memory limit of %s (a budget of %s)", size.Format(e.limits.LockLimit), size.Format(budget))
	}
	return "the budget of " + size.Format(budget)
}

// tightMemory names the limit to raise when the budget is too small.
func (e *exam) tightMemory(budget int64) diagnosis {
	if e.lockSets(budget) {
		return lockLimit()
	}
	return smallBudget()
}

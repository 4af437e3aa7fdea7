package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/wire"
)

// loopback reports whether any of the ports carried data.
func (e *exam) loopback(ctx context.Context, ports []port) (works bool) {
	if len(ports) == 0 {
		e.skip("no port is usable", checkLoopback)
	}
	for _, p := range ports {
		works = e.loopThrough(ctx, p) || works
	}
	return works
}

// A shortfall is a way that did not work as it should, on a port that carries data.
type shortfall struct {
	diagnosis
	summary string
}

// loopThrough tries every way through p, and reports whether the port can be trusted with data.
func (e *exam) loopThrough(ctx context.Context, p port) bool {
	name := portName(p.Selector)
	cfg := e.cfg
	// The sizes of the ways suit the default limits.
	cfg.Device, cfg.Dialer, cfg.EagerLimit, cfg.MaxMessage = name, nil, 0, 0

	var protocol string
	var went []string
	var shortfalls []shortfall
	without := map[card.Feature]string{}
	for _, w := range ways {
		t, err := e.try(ctx, cfg, w)
		protocol = cmp.Or(protocol, t.protocol)
		maps.Copy(without, t.without)
		switch {
		case ctx.Err() != nil:
			e.fail(checkLoopback, name, interrupted(), context.Cause(ctx).Error())
			return false
		case errors.Is(err, errChanged):
			e.fail(checkLoopback, name, corrupted(), fmt.Sprintf("sent %s, %v", w.name, err))
			return false
		case err != nil && !w.messages:
			d, summary := e.loopFailure(p, cmp.Or(protocol, p.protocol), err)
			e.fail(checkLoopback, name, d, summary)
			return false
		case err != nil:
			d, summary := e.loopFailure(p, protocol, err)
			shortfalls = append(shortfalls, shortfall{d, fmt.Sprintf("streams work, but sending %s failed: %s", w.name, summary)})
		case w.name == inline.name && !e.sendsInline(p, t):
		case t.moved == 0:
			shortfalls = append(shortfalls, e.fellBack(w, t))
		default:
			went = append(went, size.Format(t.moved)+" "+w.name)
		}
	}

	e.pass(checkLoopback, name, "checked data went both ways over %s: %s", protocol, strings.Join(went, ", "))
	for _, s := range append(falseClaims(without), shortfalls...) {
		e.warn(checkLoopback, name, s.diagnosis, s.summary)
	}
	return true
}

// sendsInline is false on a device that claims no inline data too, which is no fault.
func (e *exam) sendsInline(p port, t trial) bool {
	_, failed := t.without[card.Inline]
	return !failed && e.cards[p.Device].Inline >= wire.HeaderSize+inlineSize
}

// loopFailure explains a trial's error. Both ends are in this process, so memory that
// holds one connection is too little here.
func (e *exam) loopFailure(p port, protocol string, err error) (diagnosis, string) {
	d, summary := e.diagnoseHere(protocol, err), describe(err)
	report, measured := e.cards[p.Device]
	if measured && report.Connections <= 2 && d.isMemory() {
		summary = fmt.Sprintf("this check needs room for both ends of a connection and their proofs, and %s has too little: %s",
			e.budgetText(report.Budget), summary)
	}
	return d, summary
}

// fellBack explains why bytes that arrived did not go by w.
func (e *exam) fellBack(w way, t trial) shortfall {
	summary := fmt.Sprintf("%s did not go %s, so %s: ", size.Format(int64(w.size)), w.name, w.instead)
	staging, noStaging := t.without[card.Staging]
	keys, noKeys := t.without[card.Keys]
	windowKeys, noWindowKeys := t.without[card.WindowKeys]
	if t.budget < ampleBudget {
		windowKeys = "" // The budget's own refusal of a window is logged too, and is no fault of the device.
	}
	switch why := cmp.Or(staging, keys, windowKeys); {
	case why != "":
		return shortfall{diagnose(errors.New(why)), summary + why}
	case noStaging, noKeys, noWindowKeys, t.budget < ampleBudget:
		return shortfall{e.tightMemory(t.budget), summary + e.budgetText(t.budget) + " leaves too little to lend to both ends"}
	}
	return shortfall{unexplained(), summary + "nothing was refused, so perhaps the host is too busy"}
}

// falseClaims warns of each feature that the device was expected to have, and that failed.
func falseClaims(without map[card.Feature]string) (found []shortfall) {
	for _, c := range []struct {
		feature card.Feature
		shortfall
	}{
		{card.Inline, shortfall{noInline(), "the device grants inline data and does not send it"}},
		{card.Windows, shortfall{noWindows(), "the device claims memory windows, and they do not work"}},
		{card.RelaxedOrdering, shortfall{noRelaxedOrdering(), "relaxed ordering was refused"}},
	} {
		why, lacking := without[c.feature]
		if why != "" {
			c.summary += ": " + why
		}
		if lacking {
			found = append(found, c.shortfall)
		}
	}
	return found
}

package doctor

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// A rail lags if its proof takes this many times as long as another's, and exam.lagMargin more.
	lagFactor = 4

	// usualLagMargin is more than the wake-ups in a proof take on a host that is not overloaded.
	usualLagMargin = 2 * time.Millisecond

	// maxProofs is how many proofs must all be slow, since one may be so by chance.
	maxProofs = 5
)

// A railTrial is what came of proving one rail.
type railTrial struct {
	handshake.Rail
	err   error
	proof time.Duration // This is the shortest of its proofs.
}

// proveRails proves each rail by itself, since a dial that works has only shown that one
// does. It reports false if it was interrupted. A pair of hosts with one rail gets no finding.
func (p *pathCheck) proveRails(rails []handshake.Rail) bool {
	if len(p.ports) > 1 && !p.offer.Features.Has(wire.Rails) {
		p.skip("the peer's release knows nothing of rails; use --device to check the path from each port", checkRails)
	}
	if len(rails) == 0 || len(rails) == 1 && len(p.ports) == 1 {
		return true
	}
	slices.SortStableFunc(rails, func(a, b handshake.Rail) int { return a.Local.Compare(b.Local) })
	trials := make([]railTrial, len(rails))
	for i, rail := range rails {
		trials[i] = p.proveRail(rail)
	}
	for range maxProofs - 1 {
		for i, t := range trials {
			if p.outrunning(t, trials) == nil {
				continue
			}
			trials[i] = p.proveRail(t.Rail)
			trials[i].proof = min(trials[i].proof, t.proof)
		}
	}
	if p.ctx.Err() != nil {
		p.fail(checkRails, p.peer, interrupted(), context.Cause(p.ctx).Error())
		return false
	}
	for _, t := range trials {
		p.judgeRail(t, trials)
	}
	for _, own := range p.ports {
		name := portName(own.Selector)
		if !slices.ContainsFunc(rails, func(r handshake.Rail) bool { return r.Local.String() == name }) {
			p.warn(checkRails, name, noRail(), "it leads to none of the ports that the peer offers")
		}
	}
	return true
}

func (p *pathCheck) proveRail(rail handshake.Rail) railTrial {
	trace := handshake.Trace{Choice: handshake.Choice{Only: []handshake.RailID{rail.RailID}}}
	_, err := p.connect(&trace)
	return railTrial{rail, err, trace.Proof}
}

func (p *pathCheck) judgeRail(t railTrial, all []railTrial) {
	name, rail := t.Local.String(), "the rail to the peer"
	if t.Remote != "" {
		rail += "'s " + wire.Printable([]byte(t.Remote))
	}
	faster := bestAlike(t, all, func(a, b railTrial) bool { return a.Rate > b.Rate })
	switch quicker := p.outrunning(t, all); {
	case t.err != nil:
		step, d, summary := p.from(name).blame(t.err)
		if d.cause == overload().cause {
			p.warn(checkRails, name, d, fmt.Sprintf("%s could not be tried: %s", rail, summary))
			return
		}
		p.warn(checkRails, name, d, fmt.Sprintf("%s is dead, at the step %s: %s", rail, step, summary))
	case t.Rate > 0 && faster.Rate > t.Rate:
		p.warn(checkRails, name, slowRail(), fmt.Sprintf("%s is slow: one of its ports runs at %s, and the rail from %s at %s",
			rail, formatRate(t.Rate), faster.Local, formatRate(faster.Rate)))
	case quicker != nil:
		p.warn(checkRails, name, slowRail(), fmt.Sprintf("%s is slow: its proof took %v at best, and that from %s took %v",
			rail, t.proof.Round(time.Microsecond), quicker.Local, quicker.proof.Round(time.Microsecond)))
	default:
		p.pass(checkRails, name, "%s runs at %s, and its proof took %v", rail, formatRate(t.Rate), t.proof.Round(time.Microsecond))
	}
}

// from narrows the check to one port, so that its protocol decides the advice.
func (p *pathCheck) from(name string) *pathCheck {
	narrowed := *p
	if i := slices.IndexFunc(p.ports, func(own port) bool { return portName(own.Selector) == name }); i >= 0 {
		narrowed.ports = p.ports[i : i+1]
	}
	return &narrowed
}

// outrunning returns a rail behind which t lags, or nil.
func (p *pathCheck) outrunning(t railTrial, all []railTrial) *railTrial {
	quickest := bestAlike(t, all, func(a, b railTrial) bool { return a.proof < b.proof })
	if t.err != nil || t.proof <= lagFactor*quickest.proof+p.lagMargin {
		return nil
	}
	return &quickest
}

// bestAlike returns the best sound rail of t's protocol, or t if none is better. Protocols
// differ by design, so they are not compared.
func bestAlike(t railTrial, all []railTrial, better func(a, b railTrial) bool) railTrial {
	for _, other := range all {
		if other.err == nil && other.InfiniBand == t.InfiniBand && other.IWARP == t.IWARP && better(other, t) {
			t = other
		}
	}
	return t
}

func formatRate(bitsPerSecond int64) string {
	if bitsPerSecond <= 0 {
		return "an unknown rate"
	}
	return fmt.Sprintf("%g Gb/s", float64(bitsPerSecond)/1e9)
}

package progress

import (
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/spin"
)

// A Neighbour is a peer on this host. It competes for the same processors, so a spin can be
// the very thing that keeps its answer from coming. A wait that is short once the caller has
// parked then says nothing in favour of spinning, and only the spins themselves are judged.
//
// The poller calls its methods, without the engine's lock.
type Neighbour interface {
	// BeginSpin tells the peer that this side spins, which holds until its next Wait.
	BeginSpin()

	// PeerSpins reports whether the peer has said so.
	PeerSpins() bool
}

const (
	// A spin has paid if it ended within about what parking and waking cost.
	paysWithin = 20 * time.Microsecond

	// glance is how long a caller that has given up spinning still waits for a neighbour that
	// spins. So when one side tries again, the other joins in.
	glance = 2 * time.Microsecond

	// After freeMisses spins in a row that have not paid, each quadruples the number of waits
	// without one, at most maxSteps times.
	freeMisses = 2
	maxSteps   = 5

	// A poll of shared memory costs far less than reading the clock.
	pollsPerReading = 64
)

// Beside returns the policy for a connection to n.
func (s SpinPolicy) Beside(n Neighbour) SpinPolicy {
	s.neighbour = n
	return s
}

// A backOff spaces out the spins that do not pay.
type backOff struct {
	misses uint8
	skip   uint16 // This many more waits go without a full spin.
}

// latestMisses is the count of whichever connection last spun. Where none gains from spinning,
// it spares each of a crowd the whole way down.
var latestMisses atomic.Uint32

func (b *backOff) paid() {
	*b = backOff{}
	if latestMisses.Load() != 0 {
		latestMisses.Store(0)
	}
}

func (b *backOff) missed() {
	b.misses = min(max(b.misses, uint8(latestMisses.Load()))+1, freeMisses+maxSteps)
	latestMisses.Store(uint32(b.misses))
	if b.misses > freeMisses {
		b.skip = 1 << (2 * (b.misses - freeMisses))
	}
}

func (p *Poller) spinBesideThenPark(policy SpinPolicy) {
	if p.source.Poll() {
		return
	}
	b, limit := &p.spinner.backOff, spin.Short
	if b.skip > 0 {
		b.skip--
		limit = glance
	}
	if limit == glance && !policy.neighbour.PeerSpins() {
		p.source.Wait()
		return
	}

	found, spun := false, time.Duration(0)
	mayTry := spinning.Add(1) <= policy.maxSpinning
	if mayTry {
		policy.neighbour.BeginSpin()
		found, spun = p.spinTightly(limit)
	}
	spinning.Add(-1)
	switch {
	case found && spun < paysWithin:
		b.paid()
	case mayTry && limit != glance:
		b.missed()
	}
	if !found {
		p.source.Wait()
	}
}

// spinTightly reads no clock between an arrival and its return.
func (p *Poller) spinTightly(limit time.Duration) (found bool, spun time.Duration) {
	source := p.source
	for began := time.Now(); spun < limit && !p.interrupted.Load(); spun = time.Since(began) {
		for range pollsPerReading {
			if source.Poll() {
				return true, spun
			}
		}
	}
	return false, spun
}

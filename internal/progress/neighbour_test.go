package progress

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// A fakeNeighbour answers at the second poll of a wait if it is prompt, and otherwise only
// once the caller has parked.
type fakeNeighbour struct {
	prompt, spins       bool
	polls, begun, parks int
}

func (n *fakeNeighbour) Poll() bool      { n.polls++; return n.prompt && n.polls > 1 }
func (n *fakeNeighbour) Wait()           { n.parks++ }
func (*fakeNeighbour) Interrupt()        {}
func (*fakeNeighbour) Resume()           {}
func (n *fakeNeighbour) BeginSpin()      { n.begun++ }
func (n *fakeNeighbour) PeerSpins() bool { return n.spins }

func (n *fakeNeighbour) await(p *Poller, times int) {
	n.begun, n.parks = 0, 0
	for range times {
		n.polls = 0
		p.Begin(n)
		p.Poll(SpinThenPark, SpinPolicy{maxSpinning: 1}.Beside(n))
		p.End()
	}
}

func TestSpinsThatHoldUpANeighbourBecomeRare(t *testing.T) {
	latestMisses.Store(0)
	var p Poller
	n := new(fakeNeighbour)
	n.await(&p, 2000)
	assert.Equal(t, 2000, n.parks)
	assert.Equal(t, freeMisses+maxSteps+1, n.begun)
	n.await(new(Poller), 1000)
	assert.Equal(t, 1, n.begun, "another connection learns from it")

	n.prompt = true
	n.await(&p, 2000)
	assert.Less(t, n.parks, 1024, "the next spin pays")
	n.await(&p, 100)
	assert.Zero(t, n.parks)
}

func TestANeighbourThatSpinsIsJoinedAtOnce(t *testing.T) {
	latestMisses.Store(0)
	var p Poller
	n := new(fakeNeighbour)
	n.await(&p, 500)
	n.prompt, n.spins = true, true
	n.await(&p, 1)
	n.spins = false
	n.await(&p, 100)
	assert.Zero(t, n.parks)
}

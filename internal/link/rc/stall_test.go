package rc

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
)

// meanProfiles are devices with shallow and deep queues, with and without inline data.
func meanProfiles() []simdev.Profile {
	withWindows := simdev.QIB()
	withWindows.Windows = true
	all := []simdev.Profile{simdev.MLX5()}
	for _, p := range []simdev.Profile{withWindows, simdev.CXGB4()} {
		for _, depth := range []int{4, 8, p.MaxQPWR} {
			for _, inline := range []int{0, p.Inline} {
				mean := p
				mean.MaxQPWR, mean.Inline = depth, inline
				all = append(all, mean)
			}
		}
	}
	return all
}

// No tick passes here, so nothing can be rescued by a late acknowledgement or a recall.
func TestNoMixOfWritesAndBindsWaitsForATick(t *testing.T) {
	for seed, profile := range meanProfiles() {
		t.Run(fmt.Sprintf("%s/%d deep/%d inline", profile.Name, profile.MaxQPWR, profile.Inline), func(t *testing.T) {
			simulate(t, profile, func(t *testing.T, a, b *end) {
				random := rand.New(rand.NewPCG(uint64(seed), 0))
				for round := range 200 {
					if round == 150 {
						a.refuseRegistrations()
						a.press()
					}
					e := []*end{a, b}[random.IntN(2)]
					require.True(t, e.CanOpen(), "round %d", round)
					if round < 150 && random.IntN(8) == 0 {
						e.bindAllThatFit()
					}
					e.sendBurst(random)
				}
			})
		})
	}
}

// bindAllThatFit makes keys while it may, and checks that one frame lets go of their buffer.
func (e *end) bindAllThatFit() {
	part := e.newPart(pattern(8))
	for n := 0; n < maxRequests && e.CanOpen(); n++ {
		e.windowKey(part).Done()
	}
	e.write(pattern(1))
	e.settle()
	e.peer.wantRead(pattern(1))
	require.False(e.t, retained(part))
}

// sendBurst makes a few writes of any kind, all of which must arrive.
func (e *end) sendBurst(random *rand.Rand) {
	var sent []byte
	for range 1 + random.IntN(6) {
		size := 1 + random.IntN(1<<random.IntN(17))
		p := pattern(size + 250)[random.IntN(250):][:size]
		if !e.SendAtOnce(p) {
			e.write(p)
			e.Transmit()
		}
		sent = append(sent, p...)
	}
	e.settle()
	e.peer.wantRead(sent)
}

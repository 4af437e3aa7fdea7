package path

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSilentPathIsGivenUpSoonAfterItsTimeout(t *testing.T) {
	for timeout := 1; timeout <= 250; timeout++ {
		p := New(false, timeout)
		p.Attach()
		ticks := 0
		for ; p.State() == Active; ticks++ {
			require.LessOrEqual(t, ticks, timeout+quietTicks+againTicks)
			if p.SlowTick(Traffic{FramesSent: 5}) == SendProbe {
				p.ArrivalsArrived(1, 2)
			}
		}
		require.Greater(t, ticks, timeout, "the first tick may come at once")
	}
}

func TestStrictPathWaitsOutItsTimeoutForAFinOnlyAfterASymptom(t *testing.T) {
	for cause, want := range map[Cause]int{symptom: 120, told: graceTicks, local: graceTicks} {
		p := New(true, 120)
		p.Attach()
		p.LinkFailed(cause)
		p.Drained()
		for range want {
			require.Zero(t, p.SlowTick(Traffic{}))
		}
		assert.Equal(t, EndConnection, p.SlowTick(Traffic{}))
	}
}

package path

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	symptom = Cause{errSymptom, Symptom}
	told    = Cause{errors.New("the peer's device failed"), Peer}
	local   = Cause{errLocal, Local}
)

func active(strict bool) *Path {
	p := New(strict, 0)
	p.Attach()
	return &p
}

func (p *Path) peerSwitches(t *testing.T, cause Cause) Action {
	todo, err := p.SwitchArrived(p.Epoch(), 7, cause)
	require.NoError(t, err)
	return todo
}

func TestBestCauseWinsInAnyOrder(t *testing.T) {
	p := active(false)
	assert.Equal(t, StopLink, p.LinkFailed(symptom))
	assert.True(t, p.AwaitsExplanation())
	assert.Zero(t, p.peerSwitches(t, told))
	assert.False(t, p.AwaitsExplanation())
	assert.Equal(t, told, p.Cause())
	assert.Zero(t, p.LinkFailed(local))
	assert.Zero(t, p.LinkFailed(symptom))
	assert.Equal(t, SendSwitch|Rewind|AnnounceFailover, p.Drained())
	assert.Equal(t, local, p.Cause())
	assert.EqualValues(t, 7, p.PeerOffset())

	p = active(false)
	p.LinkFailed(local)
	assert.Equal(t, SendSwitch, p.Drained())
	assert.True(t, p.OnLink(), "the peer may only have closed")
	assert.Equal(t, Rewind|AnnounceFailover, p.peerSwitches(t, told))
	assert.Equal(t, local, p.Cause())
	assert.False(t, p.OnLink())
}

func TestSwitchOutOfTurnIsRefused(t *testing.T) {
	p := active(false)
	for _, epoch := range []uint16{0, 2} {
		_, err := p.SwitchArrived(epoch, 0, symptom)
		assert.ErrorContains(t, err, "not in use")
	}
	p.peerSwitches(t, symptom)
	_, err := p.SwitchArrived(1, 0, symptom)
	assert.Error(t, err, "a second one")

	p.Drained()
	_, err = p.SwitchArrived(2, 0, symptom)
	assert.Error(t, err, "before our yes")
	p.Accept()
	_, err = p.SwitchArrived(2, 0, symptom)
	require.NoError(t, err)
	assert.ErrorContains(t, p.Decline(), "never agreed")
}

func TestStrictPathWaitsForAFinOnlySoLong(t *testing.T) {
	p := active(true)
	p.LinkFailed(symptom)
	p.Drained()
	for range graceTicks {
		require.True(t, p.NeedsTicks(Traffic{}))
		require.Zero(t, p.SlowTick(Traffic{}))
		require.True(t, p.OnLink())
	}
	assert.Equal(t, EndConnection, p.SlowTick(Traffic{}))
	p.End(true)
	assert.False(t, p.OnLink(), "a Close that came too late explains nothing")
}

func TestStrictPathIsOffItsLinkUnlessAnOrderlyEndExplainsTheFailure(t *testing.T) {
	for _, orderly := range []bool{false, true} {
		p := active(true)
		p.LinkFailed(local)
		assert.False(t, p.OnLink())
		p.End(orderly)
		assert.Equal(t, orderly, p.OnLink())
	}
}

// ticksUntilProbe returns 0 if none is sent in a minute.
func ticksUntilProbe(p *Path, link Traffic) int {
	for ticks := 1; ticks <= 240; ticks++ {
		if p.SlowTick(link) == SendProbe {
			return ticks
		}
	}
	return 0
}

func TestTwoAnswersWithoutProgressMeanASilentPath(t *testing.T) {
	p, link := active(false), Traffic{FramesSent: 5}
	require.Equal(t, quietTicks, ticksUntilProbe(p, link))
	require.Zero(t, ticksUntilProbe(p, link), "a paused peer is asked once, and waited for")
	for _, arrived := range []uint64{2, 3} {
		require.Zero(t, p.ArrivalsArrived(1, arrived), "frames are still arriving")
		require.Equal(t, againTicks, ticksUntilProbe(p, link))
	}
	require.Zero(t, p.ArrivalsArrived(0, 3), "an answer about another link")
	require.Equal(t, StopLink, p.ArrivalsArrived(1, 3))
	assert.Equal(t, Cause{ErrSilent, Local}, p.Cause())
}

func TestConfirmedFramesEndTheProbing(t *testing.T) {
	p, link := active(false), Traffic{FramesSent: 5}
	require.NotZero(t, ticksUntilProbe(p, link))
	require.Zero(t, p.ArrivalsArrived(1, 5))
	assert.False(t, p.NeedsTicks(link))
	assert.Zero(t, ticksUntilProbe(p, link))
}

func TestBackOffDoublesToItsCapAndForgets(t *testing.T) {
	var b BackOff
	now := time.Now()
	for _, seconds := range []time.Duration{1, 2, 4, 8, 16, 20, 20} {
		require.Equal(t, seconds*time.Second, b.Next(now, 0))
		now = now.Add(seconds * time.Second)
	}
	assert.Equal(t, 15*time.Second, b.Next(now, 1))
	assert.Equal(t, time.Second, b.Next(now.Add(61*time.Second), 0))
}

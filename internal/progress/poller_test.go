package progress

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// calls counts what a poller has asked of its source.
type calls struct{ polls, waits, interrupts, resumes int }

// A source never blocks. Its hooks, which may be nil, run inside the calls.
type source struct {
	calls
	found  func() bool
	onWait func()
}

func (s *source) Poll() bool {
	s.polls++
	return s.found != nil && s.found()
}

func (s *source) Wait() {
	s.waits++
	if s.onWait != nil {
		s.onWait()
	}
}

func (s *source) Interrupt() { s.interrupts++ }
func (s *source) Resume()    { s.resumes++ }

// turn takes the role, polls and gives the role up. It returns that turn's calls.
func turn(p *Poller, s *source, mode Mode, policy SpinPolicy) calls {
	s.calls = calls{}
	p.Begin(s)
	p.Poll(mode, policy)
	p.End()
	return s.calls
}

func TestOnlyACallerWithAPolicySpins(t *testing.T) {
	var p Poller
	s, always := &source{}, NewSpinPolicy(forEver)
	assert.Equal(t, calls{polls: 1}, turn(&p, s, Once, always))
	assert.Equal(t, calls{waits: 1}, turn(&p, s, Park, always))
	assert.Equal(t, calls{waits: 1}, turn(&p, s, SpinThenPark, SpinPolicy{}))
	assert.Equal(t, calls{waits: 1}, turn(&p, s, SpinThenPark, NewSpinPolicy(-1)))
}

func TestInterruptLastsForOneTurn(t *testing.T) {
	var p Poller
	s := &source{}
	for range 2 {
		s.calls = calls{}
		p.Begin(s)
		assert.True(t, p.Polling())
		p.Interrupt()
		p.Interrupt()
		p.End()
		assert.False(t, p.Polling())
		assert.Equal(t, calls{interrupts: 1, resumes: 1}, s.calls)
	}

	p.Interrupt() // Nobody is polling, so the next turn must not see this.
	assert.Equal(t, calls{waits: 1}, turn(&p, s, Park, SpinPolicy{}))
}

func TestUrgentLinkGetsOneBackgroundPoller(t *testing.T) {
	var p Poller
	assert.Equal(t, JoinSweep, p.Unattended(false))
	assert.Equal(t, StartBackground, p.Unattended(true), "it does not wait for the sweep")
	assert.True(t, p.InBackground())
	assert.Equal(t, None, p.Unattended(true))

	p.BackgroundDone()
	assert.False(t, p.InBackground())
	assert.Equal(t, StartBackground, p.Unattended(true))
}

func TestConnectionIsSweptForAsLongAsItPolls(t *testing.T) {
	var p Poller
	assert.Equal(t, JoinSweep, p.Unattended(false))
	turn(&p, &source{}, Once, SpinPolicy{})
	assert.True(t, p.Sweep())
	assert.True(t, p.Swept())
	assert.Equal(t, None, p.Unattended(false), "it is still on the list")

	assert.False(t, p.Sweep())
	assert.False(t, p.Swept())
	assert.Equal(t, JoinSweep, p.Unattended(false), "it has left the list")
}

package rig

import (
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A Process is a Transport on a simulated host, which can be stopped.
type Process struct {
	*conn.Transport
	Sim     *simdev.Host
	Device  string
	Sockets []*testbed.Socket
	Gate    Gate

	mode conn.Mode
}

// NewProcess starts a process, which must leave nothing on its device when the
// test ends.
func (b *Bubble) NewProcess(cfg conn.Config) *Process {
	return b.NewProcessOn(b.Fabric.NewHost(append(Devices(b.Profile), b.OtherPorts...)...), cfg)
}

// NewProcessOn is [Bubble.NewProcess] on a host of the test's own.
func (b *Bubble) NewProcessOn(sim *simdev.Host, cfg conn.Config) *Process {
	p := &Process{Sim: sim, mode: cfg.Mode}
	p.Device, p.Gate.opened.L = p.Sim.DeviceNames()[0], new(sync.Mutex)
	cfg.Spin = b.Clock.spin
	var err error
	p.Transport, err = NewTransportOn(hostOn(&watchedDriver{p.Sim, b, &p.Gate}), cfg)
	require.NoError(b, err)
	b.Cleanup(func() {
		p.Pause(false)
		_ = p.Close() // A test may leave bytes undelivered.
		b.Clock.Settle(b, 5*time.Second, func() bool { return p.Sim.Live() == simdev.Live{} })
		assert.Zero(b, p.Sim.Live(), "left on %v", p.Sim)
	})
	return p
}

// Pause keeps the process from seeing completions and from using its sockets,
// while its device goes on answering, as under SIGSTOP.
func (p *Process) Pause(on bool) {
	p.Gate.Set(on)
	for _, s := range p.Sockets {
		s.Pause(on)
	}
}

// CutSockets takes the path of the process's sockets away, or gives it back.
func (p *Process) CutSockets(on bool) {
	for _, s := range p.Sockets {
		s.Cut(on)
	}
}

// Kill ends the process's sockets without a word, as the kernel would.
func (p *Process) Kill() {
	for _, s := range p.Sockets {
		_ = s.Close() // It never fails.
	}
}

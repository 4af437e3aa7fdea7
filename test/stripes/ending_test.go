package stripes

import (
	"bytes"
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// An ending cuts traffic short. The errors are of no interest, since the other end may be first.
type ending struct {
	name string
	end  func(tr *traffic, cancel func())
}

var endings = []ending{
	{"the dialler closes", func(tr *traffic, _ func()) { _ = tr.client.Close() }},
	{"the listener closes", func(tr *traffic, _ func()) { _ = tr.server.Close() }},
	{"the calls are cancelled", func(_ *traffic, cancel func()) { cancel() }},
	{"the window is revoked", func(tr *traffic, _ func()) { _ = tr.window.Revoke(tr.Ctx) }},
	{"every device is removed", func(tr *traffic, cancel func()) {
		for i := range tr.ports {
			tr.bubble.Rail(i).Remove()
		}
		cancel()
	}},
	{"the dialler leaves a frozen peer", func(tr *traffic, _ func()) { leaveFrozen(tr, tr.bubble.Client, tr.bubble.Server) }},
	{"the listener leaves a frozen peer", func(tr *traffic, _ func()) { leaveFrozen(tr, tr.bubble.Server, tr.bubble.Client) }},
}

func leaveFrozen(tr *traffic, leaver, frozen *rig.Process) {
	frozen.Pause(true)
	defer frozen.Pause(false)
	_ = leaver.Close()
	time.Sleep(5 * time.Second)
	live := leaver.Sim.Live()
	assert.Zero(tr, live.QPs+live.Windows, "%+v", live)
	tr.bubble.Client.CutSockets(false) // A simulated socket has no keep-alive to end it.
}

// A phase is a stretch of a connection's life, which is stepped through.
type phase struct {
	name  string
	steps int
	step  time.Duration
	begin func(*traffic)
}

func stripedAnd(strike func(*traffic)) func(*traffic) {
	return func(tr *traffic) {
		tr.Widen(tr.client, tr.server, tr.ports)
		tr.warm(tr.put)
		strike(tr)
	}
}

var phases = []phase{
	{"widening", 60, hop, func(*traffic) {}},
	{"striping", 20, hop, stripedAnd(func(*traffic) {})},
	{"losing a further rail", 8, 200 * time.Millisecond, stripedAnd(func(tr *traffic) { tr.rail(1).Mute() })},
	{"losing the first rail and the socket", 40, 50 * time.Millisecond, stripedAnd(func(tr *traffic) {
		tr.rail(0).Mute()
		tr.bubble.Client.CutSockets(true)
		tr.rail(1).Delay(10*time.Millisecond, 100) // Steps then fall within the set-up of a tether too.
	})},
}

// Every call must return, and no device may touch its memory after that. The rig checks
// that no goroutine, key or queue pair is left.
func TestEndAtEveryStep(t *testing.T) {
	for j, ph := range phases {
		for i, e := range endings {
			if passedOver(i, j) {
				continue
			}
			t.Run(ph.name+"/"+e.name, func(t *testing.T) {
				first, stride := longOr(0, (2*i+1)*ph.steps/(2*len(endings))), longOr(1, ph.steps)
				for step := first; step < ph.steps && !t.Failed(); step += stride {
					cfg, port := []conn.Config{{}, rig.Strict}[(step+i)%2], []simdev.Profile{simdev.MLX5(), simdev.CXGB4()}[(step+i)/2%2]
					t.Run(fmt.Sprint(step), func(t *testing.T) {
						between(t, times(2, port), cfg, cfg, func(p *pair) { p.endAfter(time.Duration(step)*ph.step, ph, e) })
					})
				}
			})
		}
	}
}

func (p *pair) endAfter(d time.Duration, ph phase, e ending) {
	const size = 512 * KiB
	p.pace()
	tr, source, sink := p.newTraffic(size), p.blank(p.Client, size), p.blank(p.Server, size)
	ph.begin(tr)
	ctx, cancel := context.WithTimeout(p.Ctx, 10*time.Minute)
	defer cancel()
	calls := *p.MessageRig
	calls.Ctx = ctx
	over := rig.Start(func() (err error) {
		for round := 0; err == nil && round < 4; round++ {
			err = rig.InTurn(
				func() error { return p.client.PutBatch(ctx, tr.handle, tr.local, tr.segments) },
				func() error { return p.client.GetBatch(ctx, tr.handle, tr.local, tr.segments) },
				func() error { return calls.Transfer(p.client, p.server, source, sink) },
			)
		}
		paint(tr.local, 1)
		return err
	})
	time.Sleep(d)
	e.end(tr, cancel)
	_ = over() // The calls may have ended first.
	assert.NotErrorIs(p, ctx.Err(), context.DeadlineExceeded, "a call has hung")
	_ = tr.window.Revoke(p.Briefly()) // The memory is closed even if that fails.
	paint(tr.remote, 2)

	time.Sleep(5 * time.Second)
	assert.Equal(p, size, bytes.Count(tr.local.Bytes(), []byte{1}), "a READ has landed late")
	assert.Equal(p, size, bytes.Count(tr.remote.Bytes(), []byte{2}), "a WRITE has landed late")
	_, _ = p.client.Close(), p.server.Close()
}

func paint(b conn.Buffer, value byte) {
	p := b.Bytes()
	p[0] = value
	for n := 1; n < len(p); n *= 2 {
		copy(p[n:], p[:n])
	}
}

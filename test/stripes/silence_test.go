package stripes

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// Frames that asked for no completion keep their entries in the send queue. Transfers may take
// all the rest, and then no frame can follow them for a probe to ask about.
func TestASilentFirstRailIsLeftInTime(t *testing.T) {
	for i, m := range moves {
		for j, cutSocket := range []bool{false, true} {
			for k, port := range rig.Devices(simdev.MLX5(), simdev.CXGB4()) {
				if passedOver(i, j, k) {
					continue
				}
				s := silence{size: 512 * KiB, frames: 9, cutSocket: cutSocket}
				if strings.HasSuffix(m.name, "body") { // Its offer is answered in two hops.
					s.size, s.frames, s.after = 4*MiB, []int{4, 13}[k], 2*hop+hop/10
				}
				t.Run(fmt.Sprintf("%s/%s/socket cut=%v", m.name, port.Name, cutSocket), func(t *testing.T) {
					for range longOr(32, 1) {
						striped(t, times(2, port), func(p *pair) { p.outlast(s, m.move) })
						s.frames = (s.frames + 1) % 32
					}
				})
			}
		}
	}
}

// A silence of the first rail begins some time into a move, which follows so many frames.
type silence struct {
	size, frames int
	after        time.Duration
	cutSocket    bool
}

func (p *pair) outlast(s silence, move func(*traffic) error) {
	p.pace()
	tr, first := p.newTraffic(s.size), p.rail(0)
	tr.segments = rig.Scattered(128, 4*KiB)
	p.warm(func() error { return move(tr) })
	require.NoError(p, rig.InParallel(s.frames, 1, func(int) error { return p.pingPong() }))
	time.Sleep(5 * time.Second) // Those frames are confirmed by now.

	time.AfterFunc(s.after, func() {
		first.Mute()
		p.bubble.Client.CutSockets(s.cutSocket)
	})
	began := time.Now()
	require.NoError(p, move(tr), "%+v", s)
	p.Log(time.Since(began))
	assert.Less(p, time.Since(began), flowsWithin, "%+v", s)
	assert.EqualValues(p, 1, p.client.Stats().Failovers)
}

// crowd returns the traffic of n strict connections between two processes, each with a rail on every port.
func crowd(b *rig.Bubble, n int) (all []*traffic) {
	r, ports := b.Messages(), len(b.Server.Sim.DeviceNames())
	source, sink := r.Kept(r.Client, 1, MiB), r.Kept(r.Server, 0, MiB)
	for range n {
		tr := &traffic{pair: &pair{MessageRig: r, bubble: b, ports: ports}, local: source, segments: []conn.Segment{{Size: MiB}}}
		tr.client, tr.server = r.Pair()
		tr.window, tr.handle = r.Open(tr.server, sink, conn.MayPut)
		require.NoError(b, tr.push())
		time.Sleep(10 * time.Millisecond)
		require.Len(b, tr.client.Info().Rails, ports)
		all = append(all, tr)
	}
	return all
}

// push is put without its check, for memory that connections share.
func (tr *traffic) push() error { return tr.client.PutBatch(tr.Ctx, tr.handle, tr.local, tr.segments) }

// Connections that have left a dead rail want it back as a further one. Their tries take seconds.
func TestTriesOfADeadRailHoldNobodyUp(t *testing.T) {
	rig.OnRails(t, times(3, simdev.MLX5()), rig.Strict, func(b *rig.Bubble) {
		all := crowd(b, longOr(60, 11))
		dead := all[0].rail(0)
		i := 1 + slices.IndexFunc(all[1:], func(tr *traffic) bool { return tr.rail(0) == dead })
		all[1], all[i] = all[i], all[1]
		idle, busy := all[:2], all[2:]
		time.Sleep(time.Minute) // Until then they have loans to recall, and would notice.
		dead.Mute()

		// One idle connection wakes during the first tries, and one when the rail is known to be dead.
		for i, pause := range []time.Duration{time.Second, 6 * time.Second} {
			require.NoError(b, rig.InParallel(len(busy), len(busy), func(i int) error { return rig.InTurn(busy[i].push, busy[i].push) }))
			time.Sleep(pause)
			began := time.Now()
			require.NoError(b, idle[i].push())
			assert.Less(b, time.Since(began), 1250*time.Millisecond) // A connection alone takes three or four slow ticks.
		}
		require.NoError(b, idle[1].push())
		time.Sleep(time.Second)
		assert.Len(b, idle[1].client.Info().Rails, 2, "it has the other sound rail too")
	})
}

// Small batches may all take the further rail, and go on while only messages are stuck.
func TestABusyFurtherRailDoesNotHideASilentFirst(t *testing.T) {
	for step := range longOr(400, 8) {
		rig.OnRails(t, times(2, simdev.MLX5()), rig.Strict, func(b *rig.Bubble) {
			p := connect(b)
			p.Fabric.SetLink(simdev.Link{Latency: 3 * time.Millisecond, BitsPerSecond: 200e6})
			mutedAfter := time.Duration(372+step) * time.Millisecond
			time.AfterFunc(mutedAfter, p.rail(0).Mute)
			calls := slices.Concat(p.mixedCalls(p.Client, p.Server, p.client, p.server), p.mixedCalls(p.Server, p.Client, p.server, p.client))
			end := time.Now().Add(mutedAfter + flowsWithin)
			require.NoError(b, rig.InParallel(len(calls), len(calls), func(i int) (err error) {
				for ; err == nil && time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
					began := time.Now()
					err = calls[i]()
					assert.Less(b, time.Since(began), flowsWithin, "muted after %v", mutedAfter)
				}
				return err
			}))
		})
	}
}

// mixedCalls returns one that puts and gets a small batch, and one that moves a body.
func (p *pair) mixedCalls(owner, peer *rig.Party, from, to *conn.MessageConn) []func() error {
	_, h := p.Open(to, p.blank(peer, 128*KiB), conn.MayGet|conn.MayPut)
	local, segments := p.blank(owner, 128*KiB), rig.Scattered(8, 16*KiB)
	batches := func() error {
		return errors.Join(from.PutBatch(p.Ctx, h, local, segments), from.GetBatch(p.Ctx, h, local, segments))
	}
	send := func() error {
		body, err := owner.Alloc(100 * KiB)
		return errors.Join(err, from.SendBuffer(p.Ctx, nil, body))
	}
	receive := func() error {
		body, err := to.Receive(p.Ctx)
		return errors.Join(err, body.Release())
	}
	return []func() error{batches, func() error { return rig.All(send, receive) }}
}

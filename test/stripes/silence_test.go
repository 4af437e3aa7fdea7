package stripes

import (
	"fmt"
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
				t.Run(fmt.Sprintf("%s/%s/socket cut=%v", m.name, port.Name, cutSocket), func(t *testing.T) {
					for _, frames := range longOr([]int{0, 1, 5, 9, 14, 20, 27}, []int{9}) {
						striped(t, times(2, port), func(p *pair) {
							p.pace()
							tr := p.newTraffic(512 * KiB)
							tr.segments = rig.Scattered(128, 4*KiB)
							p.warm(func() error { return m.move(tr) })
							require.NoError(p, rig.InParallel(frames, 1, func(int) error { return p.pingPong() }))
							time.Sleep(5 * time.Second) // Those frames are confirmed by now.

							p.rail(0).Mute()
							p.bubble.Client.CutSockets(cutSocket)
							began := time.Now()
							require.NoError(p, m.move(tr), "after %d frames", frames)
							assert.Less(p, time.Since(began), flowsWithin, "after %d frames", frames)
						})
					}
				})
			}
		}
	}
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
		all := crowd(b, longOr(60, 10))
		late, others := all[0], all[1:]
		late.rail(0).Mute()
		for _, pause := range []time.Duration{2 * time.Second, 6 * time.Second} {
			require.NoError(b, rig.InParallel(len(others), len(others), func(i int) error { return rig.InTurn(others[i].push, others[i].push) }))
			time.Sleep(pause)
		}

		began := time.Now()
		require.NoError(b, late.push())
		assert.Less(b, time.Since(began), flowsWithin)
		require.NoError(b, late.push())
		time.Sleep(time.Second)
		assert.Len(b, late.client.Info().Rails, 2, "it has the other sound rail too")
	})
}

package stripes

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// keysOn counts what a peer's key may name.
func keysOn(host *simdev.Host, port simdev.Profile) int {
	if port.Windows {
		return host.Live().Windows
	}
	return host.Live().Regions
}

func TestRevokeClosesAWindowOnEveryRail(t *testing.T) {
	onEachKind(t, func(t *testing.T, port simdev.Profile) {
		striped(t, times(3, port), func(p *pair) {
			before := keysOn(p.Server.Sim, port)
			tr := p.newTraffic(MiB)
			p.warm(tr.put)
			require.Equal(p, before+3, keysOn(p.Server.Sim, port))
			require.NoError(p, tr.window.Revoke(p.Ctx))
			assert.Equal(p, before, keysOn(p.Server.Sim, port))
		})
	})
}

// The first rail finishes the batch and the revocation while the other is binding its alias.
func TestRevokeWaitsForAnAliasThatIsBeingBound(t *testing.T) {
	for _, harm := range []func(rig.Rail){func(r rig.Rail) { r.Delay(100*hop, 100) }, rig.Rail.Mute} {
		striped(t, times(2, simdev.MLX5()), func(p *pair) {
			p.pace()
			tr := p.newTraffic(256 * KiB)
			require.NoError(p, rig.InTurn(tr.put, tr.put, tr.put, tr.put)) // The next asks for an alias.
			harm(p.rail(1))
			began := time.Now()
			require.NoError(p, rig.InTurn(tr.put, func() error { return tr.window.Revoke(p.Ctx) }))
			assert.Greater(p, time.Since(began), 100*hop)
			assert.Less(p, time.Since(began), flowsWithin)
			assert.Zero(p, p.Server.Sim.Live().Windows)
		})
	}
}

func TestAWindowThatIsLittleUsedStaysOnOneDevice(t *testing.T) {
	striped(t, times(3, simdev.MLX5()), func(p *pair) {
		for range 8 {
			require.NoError(p, keepUp(time.Millisecond, p.newTraffic(128*KiB).put))
		}
		assert.Equal(p, 8, p.Server.Sim.Live().Windows)
	})
}

func TestAPlaceIsClosedOnEveryRailBeforeAnotherPeerGetsIt(t *testing.T) {
	striped(t, times(3, simdev.MLX5()), func(p *pair) {
		other := p.bubble.MessagesFrom(p.bubble.NewProcess(conn.Config{Rails: 1}))
		source, sink := p.Kept(p.Client, 1, MiB), p.Kept(p.Server, 0, MiB)
		p.warm(func() error { return p.Transfer(p.client, p.server, source, sink) })
		require.Equal(p, 3, p.Server.Sim.Live().Windows)
		client, server := other.Pair()
		require.NoError(p, other.Transfer(client, server, other.Kept(other.Client, 1, MiB), sink))
		assert.Equal(p, 1, p.Server.Sim.Live().Windows)
	})
}

// A device's keys come round again, and then an alias of the old one would break its rail.
func TestAKeysNumberMayBeUsedAgain(t *testing.T) {
	striped(t, times(2, simdev.MLX5()), func(p *pair) {
		p.pace()
		const size = 512 * KiB
		local, remote, segments := p.Kept(p.Client, 1, size), p.Kept(p.Server, 0, size), []conn.Segment{{Size: size}}
		onFurther := 0
		for i := range 1100 {
			w, h := p.Open(p.server, remote, conn.MayPut)
			if i%64 == 0 {
				put := func() error { return p.client.PutBatch(p.Ctx, h, local, segments) }
				p.warm(put)
				onFurther += int(p.during(put)[1] / (256 * KiB))
			}
			require.NoError(p, w.Revoke(p.Ctx))
		}
		assert.Equal(p, 18, onFurther)
		assert.Zero(p, p.Client.Stats().Devices[p.rail(1).Client].Failovers)
	})
}

func TestFurtherRailsLeaveTheBudgetToFirstOnes(t *testing.T) {
	const size = 4 * MiB
	for name, limit := range map[string]func(*conn.Config, *simdev.Host){
		"MaxPinned":               func(cfg *conn.Config, _ *simdev.Host) { cfg.MaxPinned = 72 * MiB },
		"the locked-memory limit": func(_ *conn.Config, host *simdev.Host) { host.SetLockLimit(96 * MiB) },
	} {
		t.Run(name, func(t *testing.T) {
			rig.VirtualTime.Run(t, func(t *testing.T) {
				cfg, ports := rig.Strict, rig.Apart(times(4, simdev.MLX5())...)
				limit(&cfg, rig.NewFabric(t).NewHost(simdev.MLX5()))
				b := rig.VirtualTime.NewBubbleOn(t, rig.NewFabric(t), ports, ports, rig.Strict, cfg)
				limit(&cfg, b.Server.Sim)
				time.Sleep(2 * time.Second) // The limits are read again.
				p := connect(b)
				p.Widen(p.client, p.server, 4)
				for range 4 {
					p.warm(p.newTraffic(size).put)
				}
				assert.Zero(p, p.client.Stats().BytesCopied+p.server.Stats().BytesCopied)
				stats := p.Server.Stats()
				assert.Greater(p, stats.Pinned, int64(5*size))
				assert.LessOrEqual(p, stats.Pinned, int64(72*MiB))
			})
		})
	}
}

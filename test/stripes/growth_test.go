package stripes

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

// wantRails checks what both ends say, and what their devices have.
func (p *pair) wantRails(n int) {
	p.Helper()
	for _, c := range []*conn.MessageConn{p.client, p.server} {
		info := c.Info()
		require.Len(p, slices.Compact(slices.Sorted(slices.Values(info.Rails))), n)
		require.Len(p, info.Rails, n)
		require.Equal(p, info.Device+":1", info.Rails[0])
	}
	require.Equal(p, n, p.Client.Sim.Live().QPs)
	require.Equal(p, n, p.Server.Sim.Live().QPs)
}

func TestOtherTrafficKeepsOneQueuePair(t *testing.T) {
	between(t, times(4, simdev.MLX5()), rig.Strict, rig.Strict, func(p *pair) {
		tr := p.newTraffic(MiB)
		small := rig.Scattered(8, 4*KiB)
		for range 64 {
			require.NoError(p, p.pingPong())
			require.NoError(p, p.client.GetBatch(p.Ctx, tr.handle, tr.local, small))
		}
		copied := make([]byte, 2*MiB)
		require.NoError(p, rig.All(
			func() error { return p.client.Send(p.Ctx, copied) },
			func() error { _, err := p.server.ReceiveInto(p.Ctx, make([]byte, len(copied))); return err },
		))
		time.Sleep(time.Second)
		p.wantRails(1)
	})
	rig.OnRails(t, times(4, simdev.MLX5()), rig.Strict, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		require.NoError(b, rig.Exchange(client, server, 4*MiB, MiB))
		time.Sleep(time.Second)
		assert.Equal(b, 1, b.Client.Sim.Live().QPs)
	})
}

func TestEachKindOfTrafficGetsRailsAndUsesThem(t *testing.T) {
	onEachKindByTurns(t, len(moves), func(t *testing.T, port simdev.Profile, variant int) {
		between(t, times(3, port), rig.Strict, rig.Strict, func(p *pair) {
			p.pace()
			tr, kind := p.newTraffic(3*MiB), moves[variant]
			move := func() error { return kind.move(tr) }
			require.NoError(p, move())
			time.Sleep(time.Second)
			if kind.name == "get" && port.IWARP { // Such READs are copied through a ring.
				p.wantRails(1)
				return
			}
			p.wantRails(3)
			p.warm(move)
			for _, sent := range p.during(move) {
				assert.InDelta(p, MiB, sent, 600*KiB, kind.name)
			}
			assert.Zero(p, p.client.Stats().BytesCopied+p.server.Stats().BytesCopied)
		})
	})
}

func TestTheLowerLimitHolds(t *testing.T) {
	for _, c := range []struct{ client, server, want int }{{0, 0, 4}, {1, 0, 1}, {0, 1, 1}, {2, 3, 2}, {3, 2, 2}, {0, 5, 5}, {16, 0, 6}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			between(t, times(6, simdev.MLX5()), conn.Config{Rails: c.client}, conn.Config{Rails: c.server}, func(p *pair) {
				tr := p.newTraffic(MiB)
				require.NoError(p, keepUp(2*time.Second, tr.all))
				p.wantRails(c.want)
			})
		})
	}
	for _, rails := range []int{-1, 17} {
		_, err := conn.NewTransport(conn.Config{Rails: rails})
		assert.ErrorContains(t, err, "Config.Rails")
	}
}

func TestAPeerWithoutStripesGetsOneRail(t *testing.T) {
	for _, lacks := range []func(*rig.Bubble) *rig.Process{
		func(b *rig.Bubble) *rig.Process { return b.Client }, func(b *rig.Bubble) *rig.Process { return b.Server },
	} {
		rig.OnRails(t, times(2, simdev.MLX5()), rig.Strict, func(b *rig.Bubble) {
			lacks(b).Lack(wire.Stripes)
			p := connect(b)
			require.NoError(p, keepUp(time.Second, p.newTraffic(MiB).all))
			p.wantRails(1)
		})
	}
}

func TestOnlyPortsOfTheFirstsKindAreUsed(t *testing.T) {
	for name, ports := range map[string][]simdev.Profile{
		"a front end beside InfiniBand": {rig.RoCE(100), rig.InfiniBand(100), rig.InfiniBand(25)},
		"a port for management":         {rig.RoCE(1), rig.RoCE(100), rig.RoCE(25)},
		"iWARP beside RoCE":             {rig.IWARP(25), rig.RoCE(100), rig.RoCE(100)},
	} {
		t.Run(name, func(t *testing.T) {
			between(t, ports, rig.Strict, rig.Strict, func(p *pair) {
				require.NoError(p, keepUp(time.Second, p.newTraffic(MiB).all))
				p.wantRails(2)
				assert.NotContains(p, p.client.Info().Rails, p.bubble.Rail(0).Client+":1")
			})
		})
	}
}

func TestPortsNearTheMemoryComeFirst(t *testing.T) {
	for _, byListener := range []bool{false, true} {
		for near := 1; near < 4; near++ {
			rig.VirtualTime.Run(t, func(t *testing.T) {
				memory, err := pages.Map(pages.Size)
				require.NoError(t, err)
				node := pages.Node(memory)
				pages.Unmap(memory)
				if node < 0 {
					t.Skip("the kernel does not say which node memory is on")
				}
				// The first rail is the fastest, and only the end with the traffic has a port that is near.
				far := rig.Apart(rig.RoCE(200), rig.RoCE(100), rig.RoCE(100), rig.RoCE(100))
				for i := range far {
					far[i].NUMANode = 1 << 10
				}
				client, server := slices.Clone(far), far
				client[near].NUMANode = node
				if byListener {
					client, server = server, client
				}
				cfg := conn.Config{Rails: 2}
				p := connect(rig.VirtualTime.NewBubbleOn(t, rig.NewFabric(t), client, server, cfg, cfg))
				tr := p.newTraffic(MiB)
				move := tr.put
				if byListener {
					move = tr.sendBack
				}
				require.NoError(p, keepUp(time.Second, move))
				assert.Equal(p, []string{p.bubble.Rail(0).Client + ":1", p.bubble.Rail(near).Client + ":1"}, p.client.Info().Rails)
			})
		}
	}
}

func TestDevicesCountTheirOwnBytes(t *testing.T) {
	striped(t, times(3, simdev.MLX5()), func(p *pair) {
		p.pace()
		tr := p.newTraffic(3 * MiB)
		move := func() error { return rig.InTurn(tr.put, tr.send) }
		p.warm(move)
		before, stats := rig.SentByDevice(p.Client.Transport), p.client.Stats()
		for i, sent := range p.during(move) {
			device := p.rail(i).Client
			assert.InDelta(p, sent, rig.SentByDevice(p.Client.Transport)[device]-before[device], 4*KiB)
			assert.Greater(p, sent, int64(MiB))
		}
		assert.EqualValues(p, 3*MiB, p.client.Stats().OneSided.Bytes-stats.OneSided.Bytes)
		assert.EqualValues(p, 3*MiB, p.client.Stats().Direct.Bytes-stats.Direct.Bytes)
	})
}

func TestARailThatCannotBeProvedIsPassedOver(t *testing.T) {
	between(t, times(3, simdev.MLX5()), rig.Strict, rig.Strict, func(p *pair) {
		tr, narrow := p.newTraffic(MiB), p.rail(1)
		narrow.DropLarge()
		require.NoError(p, keepUp(10*time.Second, tr.all))
		assert.Equal(p, []string{p.rail(0).Client + ":1", p.rail(2).Client + ":1"}, p.client.Info().Rails)
		narrow.Repair()
		p.Widen(p.client, p.server, 3)
		assert.Zero(p, p.client.Stats().Failovers)
	})
}

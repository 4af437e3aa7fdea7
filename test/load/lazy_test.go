package load

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

var lazy = conn.Config{LazyRDMA: true}

func inBubble(t *testing.T, client, server conn.Config, test func(*rig.Bubble)) {
	rig.VirtualTime.Run(t, func(t *testing.T) { test(rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), client, server)) })
}

func TestLazyConnectionTakesNothingUntilItIsBusy(t *testing.T) {
	oneByOne := func(n int, from, to net.Conn) error {
		for range n {
			if err := rig.OneWay(from, to, 1); err != nil {
				return err
			}
		}
		return nil
	}
	// Each stops one byte short of the rule.
	for traffic, almostBusy := range map[string]func(client, server net.Conn) error{
		"bytes up":       func(client, server net.Conn) error { return rig.OneWay(client, server, MiB-1) },
		"bytes down":     func(client, server net.Conn) error { return rig.OneWay(server, client, MiB-1) },
		"transfers up":   func(client, server net.Conn) error { return oneByOne(199, client, server) },
		"transfers down": func(client, server net.Conn) error { return oneByOne(199, server, client) },
	} {
		for end, cfg := range map[string][2]conn.Config{"client": {0: lazy}, "server": {1: lazy}, "both": {lazy, lazy}} {
			t.Run(traffic+"/"+end, func(t *testing.T) {
				inBubble(t, cfg[0], cfg[1], func(b *rig.Bubble) {
					client, server := b.ConnectOn(rig.TCP, b.Client)
					made := b.Client.Sim.Count("NewQP") + b.Server.Sim.Count("NewQP")
					require.NoError(b, almostBusy(client, server))
					time.Sleep(10 * time.Minute)
					assert.Equal(b, made, b.Client.Sim.Count("NewQP")+b.Server.Sim.Count("NewQP"))
					assert.Equal(b, !cfg[0].LazyRDMA, rig.FallbackOf(b, client).Peer)
					for _, p := range []*rig.Process{b.Client, b.Server} {
						stats := p.Stats()
						assert.Equal(b, map[conn.Reason]int64{conn.ReasonLazy: 1}, stats.Fallbacks)
						assert.Zero(b, stats.Pinned)
						assert.Zero(b, stats.WaitingConns)
					}

					require.NoError(b, rig.OneWay(server, client, 1))
					b.Await(true, 50*time.Millisecond, client, server)
					require.NoError(b, rig.Exchange(client, server, 100*KiB, 10*KiB))
					assert.EqualValues(b, 100*KiB, rig.StatsOf(b, client).Eager.Bytes)
				})
			})
		}
	}
}

func TestLazyRDMAGivesWayWhereNoMoveIsPossible(t *testing.T) {
	inBubble(t, lazy, rig.Strict, func(b *rig.Bubble) { b.Connect(b.Client) })
	inBubble(t, rig.Strict, lazy, func(b *rig.Bubble) { b.Connect(b.Client) })
	inBubble(t, conn.Config{Mode: conn.RequireRDMA, LazyRDMA: true}, conn.Config{}, func(b *rig.Bubble) { b.Connect(b.Client) })
	inBubble(t, lazy, lazy, func(b *rig.Bubble) {
		older := b.NewProcess(lazy)
		older.Lack(wire.LateRDMA)
		b.Connect(older)
		b.Server.Lack(wire.LateRDMA)
		b.Connect(b.Client)
	})
}

func TestLazyVariable(t *testing.T) {
	for want, values := range map[rig.Carrier][]string{rig.TCP: {"1", "true", " Yes ", "ON"}, rig.RDMA: {"", "0", "False", "no", "off"}} {
		for _, value := range values {
			t.Setenv("VERBLINE_LAZY_RDMA", value)
			rig.Simulate(t, simdev.MLX5(), conn.Config{}).Expecting(want).Pair()
		}
	}
}

func TestBusyLazyConnectionKeepsEveryByte(t *testing.T) {
	busyLazyConnectionKeepsEveryByte(rig.Simulate(t, simdev.MLX5(), lazy))
}

func TestDeviceBusyLazyConnectionKeepsEveryByte(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) { busyLazyConnectionKeepsEveryByte(rig.OnDevice(t, device, lazy)) })
}

func busyLazyConnectionKeepsEveryByte(r *rig.Rig) {
	client, server := r.Expecting(rig.TCP).Pair()
	stop := rig.Trickle(client, server, 100*time.Microsecond)
	testbed.Eventually(r, "both directions use RDMA", func() bool {
		return min(rig.StatsOf(r, client).Eager.Bytes, rig.StatsOf(r, server).Eager.Bytes) > 20*KiB
	})
	require.NoError(r, stop())
	rig.RequireRDMA(r, client, server)

	messages := rig.NewMessageRig(r, true)
	from, to := messages.Pair()
	for i := 0; from.Stats().Eager.Bytes == 0; i++ {
		require.NoError(r, from.Send(messages.Ctx, testbed.Bytes(i, 20*KiB)))
		require.NoError(r, messages.Expect(to, i, 20*KiB))
	}
	assert.EqualValues(r, 2, r.Server.Stats().Total.MovesToRDMA)
}

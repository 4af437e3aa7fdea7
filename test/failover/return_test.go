package failover

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/rdma"
)

// pathFaults all strike the client first, once it sends.
var pathFaults = []struct {
	name        string
	cause, mend func(*rig.Bubble)
	reason      conn.Reason
	text        string
}{
	{"cut", func(b *rig.Bubble) { b.Fabric.Cut() }, func(b *rig.Bubble) { b.Fabric.Repair() }, conn.ReasonPath, "status 12"},
	{"silent", func(b *rig.Bubble) { b.Fabric.Mute() }, func(b *rig.Bubble) { b.Fabric.Repair() }, conn.ReasonPath, "gone silent"},
	{"device removed", rig.RemoveClientDevice, func(b *rig.Bubble) { b.Client.Sim.Restore(b.Client.Device) }, conn.ReasonDevice, "removed"},
	{"port down",
		func(b *rig.Bubble) { b.Client.Sim.SetPortState(b.Client.Device, verbs.PortDown) },
		func(b *rig.Bubble) { b.Client.Sim.SetPortState(b.Client.Device, verbs.PortActive) }, conn.ReasonPath, "status 12"},
	{"post refused",
		func(b *rig.Bubble) { b.Client.Sim.Fail("Post", syscall.EIO, -1) },
		func(b *rig.Bubble) { b.Client.Sim.Fail("Post", nil, 0) }, conn.ReasonDevice, "post on"},
}

func TestRemovedDeviceIsLetGoWhileThePeerIsPaused(t *testing.T) {
	removeUnderAPausedPeer(t, rig.VirtualTime)
}

func removeUnderAPausedPeer(t *testing.T, clock *rig.Clock) {
	clock.InBubble(t, simdev.QedrRoCE(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		require.NoError(b, rig.Exchange(client, server, 200*KiB, 100*KiB))
		// The client's word of its byte window may be waiting for a credit. This byte carries it.
		require.NoError(b, rig.OneWay(client, server, 1))
		b.Client.Pause(true)
		require.NoError(b, testbed.Send(server, 1, 150*KiB, 150*KiB))
		rig.RemoveServerDevice(b)
		clock.Settle(b, 100*time.Millisecond, func() bool {
			live := b.Server.Sim.Live()
			return live == simdev.Live{CMs: live.CMs}
		})
		live := b.Server.Sim.Live()
		assert.Equal(b, simdev.Live{CMs: live.CMs}, live, "letting go must not wait for the peer")

		b.Client.Pause(false)
		b.Await(false, time.Second, client, server)
		assert.ErrorIs(b, rig.FallbackOf(b, server), rdma.ErrDeviceRemoved)
		require.NoError(b, testbed.Expect(client, 1, 150*KiB))
		require.NoError(b, rig.Exchange(client, server, 200*KiB, 100*KiB))
	})
}

func TestConnectionReturnsToRDMAAfterTheRepair(t *testing.T) {
	for _, fault := range pathFaults {
		t.Run(fault.name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				client, server := b.Connect(b.Client)
				for i, outage := range []time.Duration{0, 3 * time.Second, 7 * time.Minute, 0, 33 * time.Second} {
					fault.cause(b)
					require.NoError(b, rig.Exchange(client, server, 70*KiB, 70*KiB))
					b.Await(false, time.Second, client, server)
					time.Sleep(outage)
					require.NoError(b, rig.Exchange(client, server, 100, 100))
					fault.mend(b)

					b.Await(true, 40*time.Second, client, server)
					before := rig.StatsOf(b, client)
					require.NoError(b, rig.Exchange(client, server, 70*KiB, 70*KiB))
					after := rig.StatsOf(b, client)
					assert.Equal(b, before.TCP, after.TCP)
					assert.EqualValues(b, 70*KiB, after.Rendezvous.Bytes-before.Rendezvous.Bytes)
					assert.EqualValues(b, i+1, after.Failovers)
					assert.NoError(b, rig.InfoOf(b, client).Fallback)
				}
			})
		})
	}
}

// The socket is slow, so that payload is always in flight at the switch.
func TestReturnsToRDMAInMidTransferAgainAndAgain(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.IRDMA(), simdev.QIB()} {
		t.Run(profile.Name, func(t *testing.T) {
			rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
				b.TCPLatency = 900 * time.Millisecond / 4
				client, server := b.Connect(b.Client)
				b.Fabric.SetLink(simdev.Link{Latency: 30 * time.Millisecond})
				stop := rig.Trickle(client, server, 50*time.Millisecond)
				for i := range 4 {
					b.Fabric.BreakAfter(20 + i)
					b.Await(false, time.Minute, client)
					b.Await(true, 40*time.Second, client, server)
				}
				require.NoError(b, stop())
				assert.EqualValues(b, 4, rig.StatsOf(b, server).Failovers)
			})
		})
	}
}

// Each call that a return makes, on either host, fails in turn.
func TestFailedReturnIsTriedAgain(t *testing.T) {
	for _, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			step := 1
			for reached := true; reached; step++ {
				rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
					b.TCPLatency = time.Duration(step%3) * hop
					client, server := b.Connect(b.Client)
					b.Fabric.BreakAfter(1)
					require.NoError(b, rig.OneWay(client, server, 1))
					b.Await(false, time.Second, client, server)
					b.Fabric.SetLink(simdev.Link{Latency: hop})
					sim := map[string]*rig.Process{"client": b.Client, "server": b.Server}[side].Sim
					sim.FailCall(step)

					b.Await(true, 40*time.Second, client, server)
					reached = sim.Failed() != ""
					sim.FailCall(0)
					require.NoError(b, rig.Exchange(client, server, 10*KiB, KiB), "after %s failed", sim.Failed())
				})
			}
			require.Greater(t, step, 15)
		})
	}
}

func TestAttemptsToReturnBackOff(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Fabric.Cut()
		require.NoError(b, rig.OneWay(client, server, 1))
		time.Sleep(time.Minute)
		before := b.Client.Sim.Count("ResolveAddr")
		time.Sleep(10 * time.Minute)
		attempts := b.Client.Sim.Count("ResolveAddr") - before
		assert.InDelta(b, 40, attempts, 25, "one every 15 to 25 s, on each of up to two addresses")
	})
}

func TestReturnOutlivesTheListener(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		require.NoError(b, b.Listener.Close())
		b.Fabric.BreakAfter(1)
		require.NoError(b, rig.OneWay(client, server, 1))
		b.Await(false, time.Second, client, server)
		b.Await(true, 40*time.Second, client, server)
		require.NoError(b, rig.Exchange(client, server, 70*KiB, 70*KiB))
	})
}

func TestNewDialsUseRDMAAfterTheRepair(t *testing.T) {
	for _, fault := range pathFaults {
		t.Run(fault.name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				b.Connect(b.Client)
				fault.cause(b)
				client, _ := b.ConnectOn(rig.TCP, b.Client)
				require.False(b, rig.InfoOf(b, client).RDMA)
				fault.mend(b)
				time.Sleep(31 * time.Second)
				b.Connect(b.Client)
			})
		})
	}
}

package failover

import (
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestFailoverIsQuickAndBothEndsSayWhy(t *testing.T) {
	for _, fault := range pathFaults {
		t.Run(fault.name, func(t *testing.T) {
			rig.InBubble(t, simdev.QedrRoCE(), conn.Config{}, func(b *rig.Bubble) {
				client, server := b.Connect(b.Client)
				fault.cause(b)
				began := time.Now()
				require.NoError(b, rig.OneWay(client, server, 100))
				assert.Less(b, time.Since(began), 3*time.Second)
				synctest.Wait()

				own, told := rig.FallbackOf(b, client), rig.FallbackOf(b, server)
				assert.Equal(b, fault.reason, own.Reason)
				assert.Equal(b, fault.reason, told.Reason)
				assert.False(b, own.Peer)
				assert.True(b, told.Peer)
				assert.ErrorContains(b, own, fault.text)
				assert.ErrorContains(b, told, own.Error())
				for _, p := range []*rig.Process{b.Client, b.Server} {
					assert.Equal(b, map[conn.Reason]int64{fault.reason: 1}, p.Stats().Failovers)
					assert.Equal(b, 1, p.Stats().TCPConns)
					assert.Zero(b, p.Sim.Live().QPs)
				}
			})
		})
	}
}

func TestRequireRDMAOnEitherEndFailsWithTheCause(t *testing.T) {
	for _, fault := range pathFaults {
		for name, configs := range map[string][2]conn.Config{"client": {rig.Strict, {}}, "server": {{}, rig.Strict}} {
			t.Run(fault.name+"/"+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), configs[0], configs[1])
					client, server := b.Connect(b.Client)
					require.NoError(b, testbed.Send(server, 1, 100, 100))
					synctest.Wait()
					time.Sleep(time.Second)
					fault.cause(b)
					_, _ = client.Write([]byte("lost")) // The break may come first or not.

					require.NoError(b, testbed.Expect(client, 1, 100), "what had arrived stays readable")
					for _, c := range []net.Conn{client, server} {
						_, readErr := c.Read(make([]byte, 1))
						_, writeErr := c.Write([]byte("x"))
						for _, err := range []error{readErr, writeErr} {
							assert.Equal(b, fault.reason, rig.ReasonOf(b, err).Reason)
							assert.ErrorContains(b, err, fault.text)
						}
						assert.Zero(b, rig.StatsOf(b, c).TCP)
					}
				})
			})
		}
	}
}

func TestRequireRDMAFailsWithoutWaitingForAPausedPeer(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, PathTimeout: time.Second}, func(b *rig.Bubble) {
		client, _ := b.Connect(b.Client)
		b.Server.Pause(true)
		b.Fabric.Cut()
		began := time.Now()
		require.NoError(b, testbed.Send(client, 1, 1, 1))
		_, err := client.Read(make([]byte, 1))
		assert.Equal(b, conn.ReasonPath, rig.ReasonOf(b, err).Reason)
		assert.Less(b, time.Since(began), 3*time.Second)
	})
}

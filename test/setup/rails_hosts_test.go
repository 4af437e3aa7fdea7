package setup

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

func TestTwoHostsChooseAmongRails(t *testing.T) {
	rig.OnGuestRails(t, rig.Strict, func(g *rig.GuestRails) {
		spreadsTwelve(g)
		g.Afresh("a list", conn.Config{Mode: conn.RequireRDMA, Device: "mlx5_0, RXE1:1"}, func(g *rig.GuestRails) {
			for range 3 {
				assert.Equal(g, []string{"rxe1:1"}, rig.InfoOf(g, g.Connect()).Rails)
			}
			assert.Equal(g, 1, g.RailOf(g.ConnectMessages().Info()))
		})
		g.Afresh("large packets are dropped", rig.Strict, dialsAroundANarrowRail)
		g.Afresh("replies are lost", rig.Strict, dialsAroundLostReplies)
		g.Afresh("return", conn.Config{}, returnsOnTheOtherRail)
	})
}

// talk sends n checked bytes each way.
func talk(g *rig.GuestRails, c net.Conn, n int) {
	g.Helper()
	require.NoError(g, c.SetDeadline(time.Now().Add(testbed.Patience)))
	require.NoError(g, rig.All(
		func() error { return testbed.Send(c, g.Host, n, n) },
		func() error { return testbed.Expect(c, 3-g.Host, n) },
	))
}

func spreadsTwelve(g *rig.GuestRails) {
	var on [2]int
	for range 12 {
		c := g.Connect()
		talk(g, c, 8*KiB)
		rig.RequireRDMA(g, c)
		on[g.RailOf(rig.InfoOf(g, c))]++
	}
	testbed.Meet(g, "all has arrived") // Write returns before its bytes are counted as sent.
	g.Logf("the rails have %v connections", on)
	for i, link := range g.Links {
		assert.GreaterOrEqual(g, on[i], 4)
		assert.Equal(g, conn.DeviceStats{Conns: on[i], BytesSent: int64(on[i]) * 8 * KiB}, g.Party.Stats().Devices[link.Device])
	}
}

// connectOnSecondRail makes two connections. The second finds the sound rail the more loaded,
// so at least one of them tries the harmed rail first.
func connectOnSecondRail(g *rig.GuestRails) {
	testbed.Meet(g, "harmed")
	for range 2 {
		began := time.Now()
		c := g.Connect()
		g.Logf("connected after %v", time.Since(began).Round(time.Millisecond))
		talk(g, c, 64*KiB)
		assert.Equal(g, []string{"rxe1:1"}, rig.InfoOf(g, c).Rails)
	}
	testbed.Meet(g, "connected")
}

func dialsAroundANarrowRail(g *rig.GuestRails) {
	g.Inflict(g.Links[0].DropLarge(), g.Host)
	connectOnSecondRail(g)
}

// The dialler hears nothing on the first rail, and the listener hears everything.
func dialsAroundLostReplies(g *rig.GuestRails) {
	g.Inflict(g.Links[0].Drop(0), 2)
	connectOnSecondRail(g)
}

func returnsOnTheOtherRail(g *rig.GuestRails) {
	c := g.Connect()
	for rig.InfoOf(g, c).Device != g.Links[0].Device {
		require.Less(g, g.Party.Stats().RDMAConns, 4, "the first rail is never chosen")
		c = g.Connect()
	}
	g.Inflict(g.Links[0].DropLarge(), g.Host)
	testbed.Meet(g, "harmed")
	began := time.Now()
	talk(g, c, 64*KiB)
	testbed.Eventually(g, "it is on the second rail", func() bool { return g.RailOf(rig.InfoOf(g, c)) == 1 })
	g.Logf("on the second rail after %v", time.Since(began).Round(time.Millisecond))
	testbed.Meet(g, "moved")
	talk(g, c, 64*KiB)
	testbed.Meet(g, "all has arrived")
	devices := g.Party.Stats().Devices
	assert.EqualValues(g, 1, devices["rxe0"].Failovers)
	assert.GreaterOrEqual(g, devices["rxe1"].BytesSent, int64(64*KiB))
}

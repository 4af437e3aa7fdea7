package failover

import (
	"fmt"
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

// onEachStall runs test on each protocol, with a path that the device sees to be cut
// and with one about which it says nothing.
func onEachStall(t *testing.T, client, server conn.Config, test func(b *rig.Bubble, stall func())) {
	byHand := rig.Altered(simdev.QIB(), func(p *simdev.Profile) { p.Name, p.NoIPoIB = "by_hand", true })
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4(), simdev.QIB(), byHand} {
		for name, stall := range map[string]func(*simdev.Fabric){"cut": (*simdev.Fabric).Cut, "mute": (*simdev.Fabric).Mute} {
			t.Run(profile.Name+"/"+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					b := rig.NewBubble(t, rig.NewFabric(t), profile, client, server)
					test(b, func() { stall(b.Fabric) })
				})
			})
		}
	}
}

// outlast moves checked bytes both ways through a stall, and wants them all on RDMA.
func outlast(b *rig.Bubble, stall func(), length time.Duration, client, server net.Conn) {
	stall()
	time.AfterFunc(length, b.Fabric.Repair)
	require.NoError(b, rig.Exchange(client, server, 300*KiB, 100*KiB))
	time.Sleep(time.Minute)
	rig.RequireRDMA(b, client, server)
	assert.Zero(b, rig.StatsOf(b, client).Failovers)
}

func TestStallOfTenSecondsEndsNoStrictConnection(t *testing.T) {
	for _, configs := range [][2]conn.Config{{rig.Strict, {}}, {{}, rig.Strict}} {
		onEachStall(t, configs[0], configs[1], func(b *rig.Bubble, stall func()) {
			client, server := b.Connect(b.Client)
			outlast(b, stall, 10*time.Second, client, server)
			outlast(b, stall, 25*time.Second, client, server)

			sender, receiver := connectEnds(b, "messages")
			stall()
			time.AfterFunc(10*time.Second, b.Fabric.Repair)
			require.NoError(b, sender.send())
			_ = sender.Close() // It stops waiting, and delivery goes on.
			require.NoError(b, receiver.receive())
		})
	}
}

func TestLongStallEndsAStrictConnectionAfterThirtySeconds(t *testing.T) {
	onEachStall(t, conn.Config{}, rig.Strict, func(b *rig.Bubble, stall func()) {
		client, server := connectEnds(b, "stream")
		stall()
		began := time.Now()
		require.NoError(b, client.send())
		for _, end := range []reportedEnd{client, server} {
			assert.Equal(b, conn.ReasonPath, rig.ReasonOf(b, end.receive()).Reason)
			assert.WithinRange(b, time.Now(), began.Add(30*time.Second), began.Add(32*time.Second))
		}
	})
}

// failsOverAfter stalls the path, and returns how long a byte takes to arrive.
func failsOverAfter(b *rig.Bubble, stall func(), from, to net.Conn) time.Duration {
	stall()
	began := time.Now()
	require.NoError(b, rig.OneWay(from, to, 1))
	assert.Equal(b, conn.ReasonPath, rig.FallbackOf(b, to).Reason)
	return time.Since(began)
}

func TestDefaultFailoverIsQuick(t *testing.T) {
	onEachStall(t, conn.Config{}, conn.Config{}, func(b *rig.Bubble, stall func()) {
		client, server := b.Connect(b.Client)
		assert.Less(b, failsOverAfter(b, stall, client, server), 2*time.Second)
	})
}

func TestPathTimeoutOfOneEndHoldsForBothAndForLaterLinks(t *testing.T) {
	for _, c := range [][2]time.Duration{{8 * time.Second, 0}, {0, 8 * time.Second}, {time.Minute, 8 * time.Second}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			onEachStall(t, conn.Config{PathTimeout: c[0]}, conn.Config{PathTimeout: c[1]}, func(b *rig.Bubble, stall func()) {
				client, server := b.Connect(b.Client)
				outlast(b, stall, 6*time.Second, client, server)
				for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
					assert.InDelta(b, 9, failsOverAfter(b, stall, ends[0], ends[1]).Seconds(), 1)
					b.Fabric.Repair()
					b.Await(true, time.Minute, client, server)
				}
			})
		})
	}
}

func TestPathTimeoutVariableShortensAStrictWait(t *testing.T) {
	t.Setenv("VERBLINE_PATH_TIMEOUT", " 300MS ")
	onEachStall(t, rig.Strict, rig.Strict, func(b *rig.Bubble, stall func()) {
		client, _ := connectEnds(b, "stream")
		stall()
		began := time.Now()
		require.NoError(b, client.send())
		require.Error(b, client.receive())
		assert.WithinRange(b, time.Now(), began.Add(300*time.Millisecond), began.Add(1100*time.Millisecond))
	})
}

func TestTwoHostsOutlastAStallUnderRequireRDMA(t *testing.T) {
	onEachLink(t, rig.Strict, func(c *guestEnd) {
		end := c.connect()
		f := c.startFlow(end)
		f.expect(c, 300*KiB)
		testbed.Meet(c, "flowing")
		mend := c.inflict(c.link.Drop(c.rdmaPort), 2)
		time.Sleep(2500 * time.Millisecond) // The quick time-out and its probe would have passed.
		mend()
		testbed.Meet(c, "mended")
		c.Logf("data paused for %v", f.expect(c, 600*KiB))
		rig.RequireRDMA(c, end)
		f.stop(c)
	})
}

package rig

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

func TestEachRailIsHarmedByItself(t *testing.T) {
	for name, harm := range map[string]func(Rail){"cut": Rail.Cut, "large": Rail.DropLarge, "down": Rail.Down, "remove": Rail.Remove} {
		t.Run(name, func(t *testing.T) {
			OnRails(t, Devices(RoCE(100), InfiniBand(200)), conn.Config{}, func(b *Bubble) {
				harmed, spared := b.Rail(0), b.Rail(1)
				first, firstPeer := b.Connect(b.NewProcess(conn.Config{Device: harmed.Client}))
				second, secondPeer := b.Connect(b.NewProcess(conn.Config{Device: spared.Client}))
				require.Equal(b, []int{0, 1}, []int{b.RailOf(first), b.RailOf(second)})

				harm(harmed)
				require.NoError(b, Exchange(first, firstPeer, MiB, 64*KiB))
				require.NoError(b, Exchange(second, secondPeer, MiB, 64*KiB))
				assert.False(b, InfoOf(b, first).RDMA)
				assert.Equal(b, 1, b.RailOf(second))
				assert.GreaterOrEqual(b, spared.Sent(), int64(MiB))

				harmed.Repair()
				b.Await(true, time.Minute, first, firstPeer)
			})
		})
	}
}

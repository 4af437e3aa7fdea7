package setup

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
)

func TestEachDeviceIsGivenItsOwnBytesAndFailovers(t *testing.T) {
	type devices = map[string]conn.DeviceStats
	rig.OnRails(t, rig.Devices(rig.RoCE(100), rig.RoCE(25)), conn.Config{}, func(b *rig.Bubble) {
		assert.Equal(b, devices{"mlx5_0": {}, "mlx5_1": {}}, b.Client.Stats().Devices)
		assert.Equal(b, devices{"mlx5_1": {}}, b.NewProcess(conn.Config{Device: "mlx5_1"}).Stats().Devices)
		assert.Empty(b, b.NewProcess(conn.Config{Mode: conn.TCPOnly}).Stats().Devices)

		client, server := b.Connect(b.Client)
		assert.Equal(b, []string{"mlx5_0:1"}, rig.InfoOf(b, client).Rails)
		require.NoError(b, rig.OneWay(client, server, MiB))
		assert.Equal(b, devices{"mlx5_0": {Conns: 1, BytesSent: MiB}, "mlx5_1": {}}, b.Client.Stats().Devices)
		assert.Equal(b, devices{"mlx5_0": {Conns: 1}, "mlx5_1": {}}, b.Server.Stats().Devices)

		time.Sleep(time.Second) // Bytes that are not yet acknowledged would be sent again.
		b.Rail(0).Remove()
		time.Sleep(time.Minute)
		require.Equal(b, 1, b.RailOf(client))
		assert.Equal(b, []string{"mlx5_1:1"}, rig.InfoOf(b, server).Rails)
		require.NoError(b, rig.OneWay(client, server, 100))
		want := devices{"mlx5_0": {BytesSent: MiB, Failovers: 1}, "mlx5_1": {Conns: 1, BytesSent: 100}}
		assert.Equal(b, want, b.Client.Stats().Devices)

		require.NoError(b, rig.All(client.Close, server.Close))
		time.Sleep(time.Minute)
		want["mlx5_1"] = conn.DeviceStats{BytesSent: 100}
		assert.Equal(b, want, b.Client.Stats().Devices, "the counters outlive their connections")
	})
}

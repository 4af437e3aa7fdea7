//go:build linux && cgo

package verbs

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func TestPortsAreReadWithoutOpeningADevice(t *testing.T) {
	class := fstest.MapFS{}
	for name, text := range map[string]string{
		"mlx5_0/node_type": "1: CA", "mlx5_0/device/numa_node": "1",
		"mlx5_0/ports/1/state": "4: ACTIVE", "mlx5_0/ports/1/link_layer": "InfiniBand", "mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)",
		"mlx5_0/ports/2/state": "1: DOWN", "mlx5_0/ports/2/link_layer": "Ethernet", "mlx5_0/ports/2/rate": "2.5 Gb/sec (1X SDR)",
		"siw0/node_type": "4: RNIC", "siw0/ports/1/state": "4: ACTIVE",
	} {
		class[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	assert.Equal(t, []PortSummary{
		{Device: "mlx5_0", Num: 1, Active: true, InfiniBand: true, Rate: 400e9, NUMANode: 1},
		{Device: "mlx5_0", Num: 2, Rate: 2.5e9, NUMANode: 1},
		{Device: "siw0", Num: 1, Active: true, IWARP: true, NUMANode: -1},
	}, readPorts(class))
}

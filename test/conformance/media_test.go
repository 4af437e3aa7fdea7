package conformance

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

// A medium is a kind of link that a suite runs on.
type medium struct {
	newRig rig.Medium

	// pins says that the link is RDMA with memory to spare. The suites then also
	// check that large transfers go by rendezvous, in place, or by the device.
	pins bool
}

// commonMedia returns the media that both suites run on, by name.
func commonMedia() map[string]medium {
	media := map[string]medium{
		"mlx5, far":         {newRig: far, pins: true},
		"mlx5, 64 KiB":      {newRig: scarce},
		"mlx5, spinning":    {newRig: spinning, pins: true},
		"TCP, no handshake": {newRig: withoutHandshake},
		"in memory":         {newRig: inMemory},
		"shared memory":     {newRig: rig.Sharing},
	}
	for _, profile := range simdev.Profiles() {
		if !profile.NoRC {
			media[profile.Name] = medium{newRig: rig.Simulated(profile), pins: true}
		}
	}
	return media
}

// onEach runs a suite on each of the media, in parallel.
func onEach(t *testing.T, media map[string]medium, suite func(*testing.T, medium)) {
	for name, m := range media {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			suite(t, m)
		})
	}
}

// far is RDMA with latency and jitter.
func far(t *testing.T, cfg conn.Config) *rig.Rig {
	r := rig.Simulated(simdev.MLX5())(t, cfg)
	r.Fabric.SetLink(simdev.Link{Latency: 20 * time.Microsecond, Jitter: 20 * time.Microsecond})
	return r
}

// scarce is RDMA with almost no memory to lend.
func scarce(t *testing.T, cfg conn.Config) *rig.Rig {
	cfg.MaxPinned = 64 * KiB
	return rig.Simulated(rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.Rings = simdev.Rings{} }))(t, cfg)
}

// spinning is RDMA on which every blocked call polls. The other media have the
// default Spin, under which few do at once, and none on a single processor.
func spinning(t *testing.T, cfg conn.Config) *rig.Rig {
	cfg.Spin = rig.ExplicitSpin
	return rig.Simulated(simdev.MLX5())(t, cfg)
}

// framedTCP is a stream that has failed over. Each has hosts of its own, whose
// devices do not come back.
func framedTCP(t *testing.T, _ conn.Config) *rig.Rig {
	return &rig.Rig{TB: t, Want: rig.TCP, NewStreams: func() (client, server net.Conn) {
		own := rig.Simulate(t, simdev.MLX5(), conn.Config{})
		client, server = own.Pair()
		require.True(t, rig.InfoOf(t, client).RDMA)
		own.Client.Sim.Remove(own.Client.Sim.DeviceNames()[0])
		rig.AwaitTCP(t, client, server)
		return client, server
	}}
}

// withoutHandshake is TCP from outcomes that the test makes up. A medium with a
// link of its own does the same, and sets each outcome's Link in place of Refusal.
func withoutHandshake(t *testing.T, cfg conn.Config) *rig.Rig {
	r := rig.SimulateHosts(t, nil, nil, cfg, cfg).Expecting(rig.TCP)
	return r.SkipHandshake(func(messages bool) (client, server handshake.Outcome) {
		outcome := handshake.Outcome{
			Refusal: &handshake.Refusal{Code: handshake.Incompatible, Err: errors.New("there was no handshake")},
			Peer:    wire.Terms{Version: wire.Version, Window: handshake.ByteWindow(messages), MaxMessage: 64 * MiB},

			Features: wire.QueuedOffers,
		}
		return outcome, outcome
	})
}

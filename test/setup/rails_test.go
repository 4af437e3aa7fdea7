package setup

import (
	"context"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wire"
)

var (
	fastRoCE = rig.RoCE(100)
	twoRails = rig.Devices(fastRoCE, fastRoCE)
)

func between(t *testing.T, client, server []simdev.Profile, cfg conn.Config, test func(*rig.Bubble)) {
	rig.VirtualTime.Run(t, func(t *testing.T) { test(rig.VirtualTime.NewBubbleOn(t, rig.NewFabric(t), client, server, cfg, cfg)) })
}

// connsOn counts a process's connections on each of its devices, in their order.
func connsOn(p *rig.Process) (counts []int) {
	devices := p.Stats().Devices
	for _, name := range p.Sim.DeviceNames() {
		counts = append(counts, devices[name].Conns)
	}
	return counts
}

// open makes n connections that have each carried data, and returns the dialled ends.
func open(b *rig.Bubble, from *rig.Process, n int) (dialled []net.Conn) {
	b.Helper()
	for range n {
		client, server := b.Connect(from)
		require.NoError(b, rig.Exchange(client, server, 16*KiB, 16*KiB))
		dialled = append(dialled, client)
	}
	return dialled
}

func TestConnectionsAreSpreadOverTheBestRails(t *testing.T) {
	bare := rig.Altered(rig.InfiniBand(200), func(p *simdev.Profile) { p.NoIPoIB = true })
	behindRouter := rig.Altered(fastRoCE, func(p *simdev.Profile) { p.Subnet = 1 })
	four := rig.Devices(fastRoCE, fastRoCE, fastRoCE, fastRoCE)
	for name, c := range map[string]struct {
		client, server     []simdev.Profile // A nil server is like the client.
		atClient, atServer []int
	}{
		"equal rails":                   {client: rig.Apart(four...), atClient: []int{3, 3, 3, 3}},
		"one flat network":              {client: four, atClient: []int{3, 3, 3, 3}},
		"iWARP":                         {client: rig.Apart(rig.IWARP(25), rig.IWARP(25)), atClient: []int{6, 6}},
		"the faster":                    {client: rig.Apart(rig.RoCE(25), fastRoCE, fastRoCE), atClient: []int{0, 6, 6}},
		"the faster on a flat network":  {client: rig.Devices(rig.RoCE(25), fastRoCE), atClient: []int{0, 12}},
		"InfiniBand before faster RoCE": {client: rig.Apart(rig.RoCE(400), rig.InfiniBand(100)), atClient: []int{0, 12}},
		"InfiniBand without addresses":  {client: rig.Apart(fastRoCE, bare, bare), atClient: []int{0, 6, 6}},
		"unknown rates":                 {client: rig.Apart(rig.RoCE(0), rig.RoCE(0)), atClient: []int{12, 0}},
		"unlike protocols":              {client: rig.Apart(fastRoCE, rig.IWARP(100)), atClient: []int{12, 0}},
		"the slower port decides":       {rig.Apart(rig.RoCE(400), fastRoCE), rig.Apart(rig.RoCE(25), fastRoCE), []int{0, 12}, nil},
		"a fabric that only one has":    {rig.Apart(fastRoCE), rig.Apart(fastRoCE, rig.InfiniBand(200)), []int{12}, []int{12, 0}},
		"one port to two":               {twoRails[:1], twoRails, []int{12}, []int{6, 6}},
		"two ports to one":              {twoRails, twoRails[:1], []int{6, 6}, []int{12}},
		"a subnet before a router":      {rig.Devices(behindRouter, fastRoCE), twoRails[:1], []int{0, 12}, []int{12}},
	} {
		t.Run(name, func(t *testing.T) {
			if c.server == nil {
				c.server = c.client
			}
			if c.atServer == nil {
				c.atServer = c.atClient
			}
			between(t, c.client, c.server, rig.Strict, func(b *rig.Bubble) {
				began := time.Now()
				open(b, b.Client, 12)
				assert.Equal(b, c.atClient, connsOn(b.Client))
				assert.Equal(b, c.atServer, connsOn(b.Server))
				assert.Less(b, time.Since(began), 400*time.Millisecond, "a way that leads nowhere was tried")
			})
		})
	}
}

func TestClientsWithOneConnectionEachAreSpread(t *testing.T) {
	between(t, rig.Apart(twoRails...), rig.Apart(twoRails...), rig.Strict, func(b *rig.Bubble) {
		for range 12 {
			open(b, b.NewProcess(rig.Strict), 1)
		}
		assert.Equal(b, []int{6, 6}, connsOn(b.Server))
	})
}

func TestDialsAtOnceAreSpread(t *testing.T) {
	const dials = 48
	rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
		require.NoError(b, rig.InParallel(dials, dials, func(int) error {
			socket, _ := b.Sockets.Dial(time.Millisecond)
			if _, err := b.Client.DialOver(b.Context(), socket); err != nil {
				return err
			}
			_, err := b.Listener.Accept()
			return err
		}))
		for _, n := range connsOn(b.Client) {
			assert.GreaterOrEqual(b, n, dials/3, "%v", connsOn(b.Client))
		}
	})
}

func TestNewConnectionsFillTheEmptierRail(t *testing.T) {
	rig.OnRails(t, twoRails, rig.Strict, func(b *rig.Bubble) {
		for range 8 {
			client, server := b.Connect(b.Client)
			if b.RailOf(client) == 0 {
				require.NoError(b, rig.All(client.Close, server.Close))
				time.Sleep(time.Second)
			}
		}
		kept := connsOn(b.Client)[1]
		require.LessOrEqual(b, kept, 1, "the rail whose connections have closed is the emptier")

		open(b, b.NewProcess(conn.Config{Device: "mlx5_1"}), 6)
		open(b, b.Client, 3)
		assert.Equal(b, []int{3, kept}, connsOn(b.Client), "other clients' load on the server counts")
	})
}

// No event tells of the port. With two rails the hosts have only ever seen one port before it.
func TestNewConnectionsUseARailThatHasComeUp(t *testing.T) {
	// The time since the last dial is split at the repair.
	pauses := [][2]time.Duration{{0, time.Second + time.Millisecond}, {time.Hour, 0}}
	for _, harm := range []func(rig.Rail){rig.Rail.Down, rig.Rail.Remove} {
		for _, rails := range []int{2, 3} {
			for _, pause := range pauses {
				rig.OnRails(t, slices.Repeat(rig.Devices(fastRoCE), rails), rig.Strict, func(b *rig.Bubble) {
					last := rails - 1
					harm(b.Rail(last))
					time.Sleep(time.Minute)
					open(b, b.Client, 4*last)
					time.Sleep(pause[0])
					b.Rail(last).Repair()
					time.Sleep(pause[1])
					open(b, b.Client, 4)
					assert.Equal(b, slices.Repeat([]int{4}, rails), connsOn(b.Client), "after %v", pause)
				})
			}
		}
	}
}

// Without IPoIB no change of address tells the listener of its new port.
func TestListenerOffersAnInfiniBandPortThatHasComeUp(t *testing.T) {
	bare := func(gbps int64) simdev.Profile {
		return rig.Altered(rig.InfiniBand(gbps), func(p *simdev.Profile) { p.NoIPoIB = true })
	}
	for _, slowPort := range []verbs.PortState{verbs.PortActive, verbs.PortDown} {
		between(t, rig.Devices(bare(400)), rig.Devices(bare(25), bare(400)), conn.Config{}, func(b *rig.Bubble) {
			sim, names := b.Server.Sim, b.Server.Sim.DeviceNames()
			sim.SetPortState(names[1], verbs.PortDown)
			time.Sleep(time.Minute)
			client, server := b.Connect(b.Client)
			require.NoError(b, rig.All(client.Close, server.Close))
			time.Sleep(time.Minute)

			sim.SetPortState(names[0], slowPort)
			sim.SetPortState(names[1], verbs.PortActive)
			time.Sleep(time.Hour)
			open(b, b.Client, 1)
			assert.Equal(b, []int{0, 1}, connsOn(b.Server))
		})
	}
}

func TestListOfDevicesLimitsTheChoice(t *testing.T) {
	ports := rig.Devices(rig.InfiniBand(400), fastRoCE, fastRoCE, fastRoCE)
	rig.OnRails(t, ports, conn.Config{}, func(b *rig.Bubble) {
		for list, want := range map[string][]int{
			"mlx5_1,mlx5_3:1":   {0, 2, 0, 2},
			" MLX5_3 , mlx5_1 ": {0, 2, 0, 2},
			"mlx5_1,mlx5_0":     {4, 0, 0, 0},
			"qedr0,mlx5_2":      {0, 0, 4, 0},
			"mlx5_0:2,mlx5_2:1": {0, 0, 4, 0},
			"mlx5_2,mlx5_2:1":   {0, 0, 4, 0},
		} {
			p := b.NewProcess(conn.Config{Device: list})
			open(b, p, 4)
			assert.Equal(b, want, connsOn(p), list)
			require.NoError(b, p.Close())
			time.Sleep(time.Minute)
		}
		client, _ := b.ConnectOn(rig.TCP, b.NewProcess(conn.Config{Device: "qedr0,qedr1"}))
		assert.Equal(b, conn.ReasonNoDevice, rig.FallbackOf(b, client).Reason)
	})
}

func TestListenersListComesFromItsEnvironment(t *testing.T) {
	t.Setenv("VERBLINE_DEVICE", "mlx5_1,mlx5_2")
	rig.OnRails(t, rig.Devices(fastRoCE, fastRoCE, fastRoCE), rig.Strict, func(b *rig.Bubble) {
		open(b, b.NewProcess(conn.Config{Device: "mlx5_0,mlx5_1,mlx5_2"}), 6)
		assert.Equal(b, []int{0, 3, 3}, connsOn(b.Server))
	})
}

func TestMalformedDeviceListIsRefused(t *testing.T) {
	for _, list := range []string{",", "mlx5_0,", "a,,b", "a,b:0", "a,b:", "a,:1", "a:1:2,b", "a,b:256", "a,b:-1"} {
		_, err := conn.NewTransport(conn.Config{Device: list})
		assert.ErrorContains(t, err, "is not a device", list)
	}
}

const dropsLarge = "large packets are dropped"

// railHarms leave the ports active, so only a try finds them.
var railHarms = map[string]func(rig.Rail){
	dropsLarge: rig.Rail.DropLarge, "replies are lost": rig.Rail.LoseReplies, "cut": rig.Rail.Cut, "mute": rig.Rail.Mute,
}

func TestDialMovesOnFromAHarmedRail(t *testing.T) {
	for kind, ports := range map[string][]simdev.Profile{
		"RoCE": {fastRoCE, rig.RoCE(25)}, "iWARP": {rig.IWARP(100), rig.IWARP(25)}, "InfiniBand": {rig.InfiniBand(100), fastRoCE},
		"unknown rates": {rig.RoCE(0), rig.RoCE(0)},
	} {
		for name, harm := range railHarms {
			if ports[0].IWARP && name == dropsLarge {
				continue // The simulated device has no packets on iWARP.
			}
			for _, mode := range []conn.Mode{conn.RequireRDMA, conn.Auto} {
				t.Run(kind+"/"+name+"/"+mode.String(), func(t *testing.T) {
					rig.OnRails(t, ports, conn.Config{Mode: mode}, func(b *rig.Bubble) {
						harm(b.Rail(0))
						open(b, b.Client, 1)
						began := time.Now()
						open(b, b.Client, 3)
						assert.Less(b, time.Since(began), 400*time.Millisecond, "the harmed rail was tried again, or the sound one is taken for dead")
						assert.Equal(b, []int{0, 4}, connsOn(b.Client))

						b.Rail(0).Repair()
						time.Sleep(time.Minute)
						assert.Equal(b, 0, b.RailOf(open(b, b.Client, 1)[0]), "the better rail is used once it is repaired")
					})
				})
			}
		}
	}
}

func TestShortDeadlineLeavesTimeForTheNextRail(t *testing.T) {
	for name, harm := range railHarms {
		t.Run(name, func(t *testing.T) {
			rig.OnRails(t, rig.Devices(fastRoCE, rig.RoCE(25)), rig.Strict, func(b *rig.Bubble) {
				harm(b.Rail(0))
				ctx, cancel := context.WithTimeout(b.Context(), time.Second)
				defer cancel()
				b.NewNetwork(b.Client)
				client, err := b.Client.DialContext(ctx, "tcp", "server:1")
				require.NoError(b, err)
				assert.Equal(b, 1, b.RailOf(client))
			})
		})
	}
}

func TestDialFindsTheOneSoundRailOfEight(t *testing.T) {
	var ports []simdev.Profile
	for i := range int64(8) {
		ports = append(ports, rig.RoCE(100-i))
	}
	for name, harm := range railHarms {
		t.Run(name, func(t *testing.T) {
			rig.OnRails(t, ports, rig.Strict, func(b *rig.Bubble) {
				for i := range 7 {
					harm(b.Rail(i))
				}
				assert.Equal(b, 7, b.RailOf(open(b, b.Client, 1)[0]))
			})
		})
	}
}

func TestDialWithNoSoundRailBlamesThePathInTime(t *testing.T) {
	for name, harm := range railHarms {
		t.Run(name, func(t *testing.T) {
			rig.OnRails(t, twoRails, conn.Config{}, func(b *rig.Bubble) {
				harm(b.Rail(0))
				harm(b.Rail(1))
				began := time.Now()
				client, server := b.ConnectOn(rig.TCP, b.Client)
				assert.LessOrEqual(b, time.Since(began), handshake.DialTimeout)
				assert.Equal(b, conn.ReasonPath, rig.FallbackOf(b, client).Reason)

				b.Rail(1).Repair()
				b.Await(true, time.Minute, client, server)
				assert.Equal(b, 1, b.RailOf(client))
			})
		})
	}
}

func TestFailedOverConnectionReturnsOnTheSoundRail(t *testing.T) {
	rig.OnRails(t, rig.Devices(fastRoCE, rig.RoCE(25)), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		require.Equal(b, 0, b.RailOf(client))
		b.Rail(0).DropLarge()
		require.NoError(b, rig.Exchange(client, server, MiB, 64*KiB))
		b.Await(true, time.Minute, client, server)
		require.NoError(b, rig.Exchange(client, server, MiB, 64*KiB))
		assert.Equal(b, 1, b.RailOf(client))
		assert.GreaterOrEqual(b, b.Rail(1).Sent(), int64(2*MiB))
	})
}

func TestPeerWithoutRailsGetsTheFirstAddress(t *testing.T) {
	for _, oldEnd := range []string{"dialler", "listener"} {
		t.Run(oldEnd, func(t *testing.T) {
			rig.OnRails(t, rig.Devices(rig.RoCE(25), fastRoCE, fastRoCE), rig.Strict, func(b *rig.Bubble) {
				map[string]*rig.Process{"dialler": b.Client, "listener": b.Server}[oldEnd].Lack(wire.Rails)
				for _, c := range open(b, b.Client, 4) {
					assert.Equal(b, []string{"mlx5_0:1"}, rig.InfoOf(b, c).Rails)
				}
				assert.Zero(b, b.Rail(1).Sent()+b.Rail(2).Sent())
			})
		})
	}
}

// Programs that were written before Rails compare Infos.
func TestInfoIsComparableAndEveryConnectionHasRails(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	client, _ := r.Pair()
	seen := map[conn.Info]bool{rig.InfoOf(t, client): true}
	assert.True(t, seen[rig.InfoOf(t, client)])
	assert.Len(t, rig.InfoOf(t, client).Rails, 1)

	plain, _ := rig.TCPOnly(t, conn.Config{}).Pair()
	assert.Empty(t, rig.InfoOf(t, plain).Rails)
}

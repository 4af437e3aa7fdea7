package setup

import (
	"context"
	"fmt"
	"net"
	"net/netip"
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

func TestFallbackSaysWhy(t *testing.T) {
	mlx5 := rig.Devices(simdev.MLX5())
	elsewhere := []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}
	type why struct {
		reason conn.Reason
		peer   bool
	}
	plainPeer := why{reason: conn.ReasonPlainPeer}
	for name, c := range map[string]struct {
		clientHas, serverHas []simdev.Profile
		clientCfg, serverCfg conn.Config
		stage                func(*rig.Rig)
		client, server       why
		cause                error // on the side that found it
	}{
		"no device on either": {client: why{reason: conn.ReasonNoDevice}, server: plainPeer, cause: rdma.ErrNoDevice},
		"no device on the client": {serverHas: mlx5,
			client: why{reason: conn.ReasonNoDevice}, server: plainPeer, cause: rdma.ErrNoDevice},
		"no device on the server": {clientHas: mlx5,
			client: why{conn.ReasonNoDevice, true}, server: why{reason: conn.ReasonNoDevice}, cause: rdma.ErrNoDevice},
		"efa": {clientHas: rig.Devices(simdev.EFA()), serverHas: rig.Devices(simdev.EFA()),
			client: why{reason: conn.ReasonNoDevice}, server: plainPeer, cause: rdma.ErrNoRC},
		"a device that is not there": {clientHas: mlx5, serverHas: mlx5, clientCfg: conn.Config{Device: "mlx5_7"},
			client: why{reason: conn.ReasonNoDevice}, server: plainPeer, cause: rdma.ErrNoDevice},
		"the server is TCPOnly": {clientHas: mlx5, serverHas: mlx5, serverCfg: conn.Config{Mode: conn.TCPOnly},
			client: why{conn.ReasonDisabled, true}, server: why{reason: conn.ReasonDisabled}},
		"the server's port is down": {clientHas: mlx5, serverHas: mlx5,
			stage:  func(r *rig.Rig) { r.Server.Sim.SetPortState("mlx5_0", verbs.PortDown) },
			client: why{conn.ReasonPortDown, true}, server: why{reason: conn.ReasonPortDown}, cause: rdma.ErrPortDown},
		"different fabrics": {clientHas: mlx5, serverHas: rig.Devices(rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.Network = 1 })),
			client: why{reason: conn.ReasonNoRoute}, server: why{conn.ReasonNoRoute, true}, cause: rdma.ErrNoRoute},
		"RoCE meets iWARP": {clientHas: mlx5, serverHas: rig.Devices(simdev.CXGB4()),
			client: why{reason: conn.ReasonNoRoute}, server: why{conn.ReasonNoRoute, true}, cause: rdma.ErrNoRoute},
		"outside the client's networks": {clientHas: mlx5, serverHas: mlx5, clientCfg: conn.Config{Networks: elsewhere},
			client: why{reason: conn.ReasonNoRoute}, server: why{conn.ReasonNoRoute, true}, cause: rdma.ErrNoRoute},
		"outside the server's networks": {clientHas: mlx5, serverHas: mlx5, serverCfg: conn.Config{Networks: elsewhere},
			client: why{conn.ReasonNoRoute, true}, server: why{reason: conn.ReasonNoRoute}, cause: rdma.ErrNoAddress},
		"the server may pin nothing": {clientHas: mlx5, serverHas: mlx5, stage: func(r *rig.Rig) { r.Server.Sim.SetLockLimit(0) },
			client: why{conn.ReasonMemory, true}, server: why{reason: conn.ReasonMemory}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.SimulateHosts(t, c.clientHas, c.serverHas, c.clientCfg, c.serverCfg).Expecting(rig.TCP)
			if c.stage != nil {
				c.stage(r)
			}
			a, b := r.WorkingPair()
			client, server := rig.FallbackOf(t, a), rig.FallbackOf(t, b)
			assert.Equal(t, c.client, why{client.Reason, client.Peer}, client)
			assert.Equal(t, c.server, why{server.Reason, server.Peer}, server)

			finder, told := client, server
			if client.Peer {
				finder, told = server, client
			}
			if c.cause != nil {
				assert.ErrorIs(t, finder, c.cause)
			}
			if told.Peer {
				assert.ErrorContains(t, told, finder.Error())
			}
		})
	}
}

func TestRequireRDMAOnOneEndRefusesBoth(t *testing.T) {
	mlx5 := rig.Devices(simdev.MLX5())
	r := rig.SimulateHosts(t, mlx5, mlx5, conn.Config{}, rig.Strict)
	r.Client.Sim.Fail("Modify RTR", syscall.EINVAL, -1)
	_, err := r.Client.Dial(r.Address())
	r.Client.Sim.Fail("Modify RTR", nil, 0)
	assert.ErrorIs(t, err, syscall.EINVAL)
	assert.ErrorContains(t, err, "the peer requires RDMA")

	a, b := r.WorkingPair()
	rig.RequireRDMA(t, a, b)
	assert.Equal(t, a.LocalAddr().String(), b.RemoteAddr().String(), "Accept must skip the client that was refused")
	testbed.Eventually(t, "the listener has recorded why", func() bool { return r.Server.Stats().Refusals[conn.ReasonDevice] == 1 })
}

func TestRequireRDMAWithoutDeviceFailsAtOnce(t *testing.T) {
	p := rig.NewParty(t, rig.NewFabric(t).NewHost(), rig.Strict)
	_, err := p.Listen("tcp", "127.0.0.1:0")
	assert.ErrorIs(t, err, rdma.ErrNoDevice)
	_, err = p.Dial("127.0.0.1:1")
	assert.ErrorIs(t, err, rdma.ErrNoDevice)
	assert.Equal(t, conn.ReasonNoDevice, rig.ReasonOf(t, err).Reason)
}

func TestDeadPathIsTriedOnce(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	address := r.Address()
	r.Fabric.Cut()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	first, err := r.Client.DialContext(ctx, "tcp", address)
	require.NoError(t, err, "the dial must leave time for TCP")
	assert.ErrorIs(t, rig.FallbackOf(t, first), rdma.ErrUnreachable)

	connects := r.Client.Sim.Count("Connect")
	require.Positive(t, connects)
	second, err := r.Client.Dial(address)
	require.NoError(t, err)
	assert.Equal(t, conn.ReasonPath, rig.FallbackOf(t, second).Reason)
	assert.Equal(t, connects, r.Client.Sim.Count("Connect"))
}

func TestCancelledDialLeavesNothing(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	address := r.Address()
	r.Fabric.Mute()
	ctx, cancel := context.WithCancel(t.Context())
	dialled := rig.Start(func() error { _, err := r.Client.DialContext(ctx, "tcp", address); return err })
	testbed.Eventually(t, "the dial waits on RDMA", func() bool { return r.Client.Sim.Count("Connect") > 0 })
	cancel()
	assert.ErrorIs(t, dialled(), context.Canceled)
	assert.Zero(t, r.Client.Sim.Live().QPs)
}

func TestRouteChoosesAmongDevices(t *testing.T) {
	far := rig.Altered(simdev.QedrRoCE(), func(p *simdev.Profile) { p.Network = 1 })
	r := rig.SimulateHosts(t, rig.Devices(simdev.EFA(), simdev.MLX5(), simdev.CXGB4(), far), rig.Devices(simdev.IRDMA(), far), rig.Strict, rig.Strict)
	r.Client.Sim.SetPortState(r.Client.Sim.DeviceNames()[2], verbs.PortDown)
	a, b := r.WorkingPair()
	assert.Equal(t, r.Client.Sim.DeviceNames()[3], rig.InfoOf(t, a).Device)
	assert.Equal(t, r.Server.Sim.DeviceNames()[1], rig.InfoOf(t, b).Device)
}

func TestIPv6OnlyHostsUseRDMA(t *testing.T) {
	a, _ := rig.Simulate(t, rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.IPv6Only = true }), rig.Strict).WorkingPair()
	assert.False(t, rig.InfoOf(t, a).GID.Is4In6())
}

func TestInfiniBandWithoutIPoIBUsesRDMA(t *testing.T) {
	bare := rig.Altered(simdev.QIB(), func(p *simdev.Profile) { p.NoIPoIB = true })
	narrow := rig.Altered(bare, func(p *simdev.Profile) { p.MTU = 1024 })
	for _, hosts := range [][2]simdev.Profile{{bare, narrow}, {narrow, simdev.QIB()}, {simdev.QIB(), narrow}} {
		a, b := rig.SimulateHosts(t, hosts[:1], hosts[1:], rig.Strict, rig.Strict).WorkingPair()
		for _, c := range []net.Conn{a, b} {
			assert.Equal(t, "InfiniBand", rig.InfoOf(t, c).Protocol)
			assert.Equal(t, 1024, rig.InfoOf(t, c).MTU)
		}
	}
}

func TestTrafficClassReachesBothQueuePairs(t *testing.T) {
	mlx5 := rig.Devices(simdev.MLX5())
	for _, clientClass := range []int{106, 0} {
		r := rig.SimulateHosts(t, mlx5, mlx5, conn.Config{Mode: conn.RequireRDMA, TrafficClass: clientClass}, conn.Config{TrafficClass: 106})
		r.WorkingPair()
		assert.EqualValues(t, 106, r.Client.Sim.QPs()[0].Path.TrafficClass)
		assert.EqualValues(t, 106, r.Server.Sim.QPs()[0].Path.TrafficClass)
	}
}

func TestDeviceDialsByAnyName(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		r := rig.OnDevice(t, device, rig.Strict)
		for _, host := range []string{"127.0.0.1", "::1", "localhost"} {
			l, err := r.Server.Listen("tcp", net.JoinHostPort(host, "0"))
			require.NoError(t, err)
			a, err := r.Client.Dial(net.JoinHostPort(host, fmt.Sprint(l.Addr().(*net.TCPAddr).Port)))
			require.NoError(t, err, host)
			b, err := l.Accept()
			require.NoError(t, err)
			require.NoError(t, rig.Exchange(a, b, 10*KiB, KiB))

			info := rig.InfoOf(t, a)
			assert.True(t, info.RDMA)
			assert.Equal(t, device, info.Device)
			assert.Positive(t, info.Port)
			assert.Positive(t, info.MTU)
			assert.True(t, info.GID.IsValid())
			assert.NotEmpty(t, info.Protocol)
		}
	})
}

func TestDeviceFixedRDMAPort(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		cfg := conn.Config{Mode: conn.RequireRDMA, RDMAPort: 7473}
		rig.OnDevice(t, device, cfg).WorkingPair()

		second := rig.OnDevice(t, device, cfg)
		_, err := second.Client.Dial(second.Address())
		assert.ErrorContains(t, err, ":7473", "the port is taken, which shows that the first listener has it")
	})
}

func TestGuestConnectsByHandOnRXE(t *testing.T) {
	testbed.Guest(t)
	r := rig.OnDevice(t, "rxe0", rig.Strict)
	r.Client.ConnectByHand()
	r.Server.ConnectByHand()
	a, b := r.WorkingPair()
	rig.RequireRDMA(t, a, b)
	assert.NotContains(t, testbed.Shell(t, "rdma resource show cm_id"), "state CONNECT")
}

func TestGuestIPv6OnlyHost(t *testing.T) {
	testbed.Shell(t, "ip addr del 192.0.2.1/24 dev roce0")
	t.Cleanup(func() { testbed.Shell(t, "ip addr add 192.0.2.1/24 dev roce0") })
	a, _ := rig.OnDevice(t, "rxe0", rig.Strict).WorkingPair()
	assert.Equal(t, "2001:db8::1", rig.InfoOf(t, a).GID.String())
}

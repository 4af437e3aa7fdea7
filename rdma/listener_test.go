package rdma

import (
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

func addrsOf(endpoints []Endpoint) (addrs []netip.Addr) {
	for _, e := range endpoints {
		addrs = append(addrs, e.Addr.Addr())
	}
	return addrs
}

func withTwoDevices(t *testing.T, test func(*rig)) {
	two := []simdev.Profile{simdev.MLX5(), simdev.MLX5()}
	simulateHosts(t, two, two, test)
}

func TestListenerFollowsPortsAsTheyComeAndGo(t *testing.T) {
	withTwoDevices(t, func(r *rig) {
		r.serverSim.SetPortState("mlx5_1", verbs.PortDown)
		l, requests := r.listen()
		first := r.endpoints(l)
		assert.Equal(r, r.serverSim.DeviceAddrs("mlx5_0"), addrsOf(first))

		r.serverSim.SetPortState("mlx5_1", verbs.PortActive)
		calls := r.serverSim.Calls()
		assert.Equal(r, first, r.endpoints(l))
		assert.Equal(r, calls, r.serverSim.Calls(), "a burst of dials makes one scan")

		time.Sleep(rescanAfter + 1)
		both := r.endpoints(l)
		require.Len(r, both, 4)
		assert.Equal(r, first, both[:2], "what was offered stays good")

		r.serverSim.SetPortState("mlx5_0", verbs.PortDown)
		time.Sleep(rescanAfter + 1)
		assert.Equal(r, both[2:], r.endpoints(l))
		_, _, err := r.tryConnect(both[2], requests)
		assert.NoError(r, err)

		r.serverSim.SetPortState("mlx5_1", verbs.PortDown)
		time.Sleep(rescanAfter + 1)
		_, err = l.Endpoints()
		assert.ErrorIs(r, err, ErrPortDown)
	})
}

func TestListenerLetsGoOfARemovedDeviceAndFindsItAgain(t *testing.T) {
	eachProfile(t, func(r *rig) {
		name := r.serverSim.DeviceNames()[0]
		l, requests := r.listen()
		r.endpoints(l)
		r.serverSim.Remove(name)
		synctest.Wait()
		assert.Zero(r, r.serverSim.Live(), "without a call, and without delay")
		_, err := l.Endpoints()
		assert.ErrorIs(r, err, ErrNoDevice)

		r.serverSim.Restore(name)
		_, _, err = r.tryConnect(r.endpoints(l)[0], requests)
		assert.NoError(r, err)
	})
}

func TestSelectorNarrowsBothSides(t *testing.T) {
	withTwoDevices(t, func(r *rig) {
		r.opts.Selector = Selector{Device: "mlx5_1", Port: 1}
		client, server := r.connect() // though the route prefers mlx5_0
		assert.Equal(r, "mlx5_1", client.Port().Device)
		assert.Equal(r, "mlx5_1", server.Port().Device)

		_, err := r.client.Resolve(r.ctx, r.serverAddr(), Options{Selector: Selector{Device: "mlx5_2"}})
		assert.ErrorIs(r, err, ErrNoRoute)
	})
}

func TestFixedPortThatIsTakenSaysSo(t *testing.T) {
	onMLX5(t, func(r *rig) {
		first, second := r.server.Listen(7471, r.opts, nil), r.server.Listen(7471, r.opts, nil)
		defer second.Close()
		for _, e := range r.endpoints(first) {
			assert.EqualValues(r, 7471, e.Addr.Port())
		}
		_, err := second.Endpoints()
		assert.ErrorIs(r, err, syscall.EADDRINUSE)
		assert.ErrorContains(r, err, "port of its own")
		first.Close()
		assert.Len(r, r.endpoints(second), 2)
	})
}

func TestFreePortThatTCPHasIsTriedAgain(t *testing.T) {
	simulate(t, simdev.IRDMA(), simdev.IRDMA(), func(r *rig) {
		r.serverSim.Fail("Listen", syscall.EADDRINUSE, bindTries-1)
		l, _ := r.listen()
		assert.Len(r, r.endpoints(l), 2)
	})
}

func TestLocalPortThatTCPHasIsPassedOver(t *testing.T) {
	simulate(t, simdev.IRDMA(), simdev.IRDMA(), func(r *rig) {
		r.clientSim.Fail("ResolveRoute", syscall.EADDRINUSE, bindTries-1)
		client, server := r.connect()
		client.sendTo(server, Floor, []byte("from the last port tried"))

		l, _ := r.listen()
		r.clientSim.Fail("ResolveRoute", syscall.EADDRINUSE, bindTries)
		_, err := r.client.Resolve(r.ctx, r.endpoints(l)[0].Addr, r.opts)
		require.ErrorIs(r, err, syscall.EADDRINUSE)
		assert.NotErrorIs(r, err, ErrNoRoute)
	})
}

func TestConnectionsOutliveTheirListener(t *testing.T) {
	eachProfile(t, func(r *rig) {
		l, requests := r.listen()
		client, server, err := r.tryConnect(r.endpoints(l)[0], requests)
		require.NoError(r, err)
		l.Close()
		r.server.Trim()
		client.sendTo(server, Floor, pattern(10))
	})
}

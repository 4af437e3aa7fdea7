package rdma

import (
	"context"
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

func TestRouteThatOnlyOneSourceHasIsFoundAndRemembered(t *testing.T) {
	elsewhere := simdev.MLX5()
	elsewhere.Network++
	client := []simdev.Profile{elsewhere, elsewhere, elsewhere, simdev.MLX5()}
	simulateHosts(t, client, []simdev.Profile{simdev.MLX5()}, func(r *rig) {
		r.clientSim.RouteBySource()
		first, _ := r.connect()
		assert.Equal(r, "mlx5_3", first.Port().Device)
		assert.Equal(r, 2, r.clientSim.Count("ResolveAddr"), "sources with no route are not tried")

		time.Sleep(2 * sourcesFor)
		binds := r.clientSim.Count("Bind Addr")
		r.connect()
		assert.Equal(r, 3, r.clientSim.Count("ResolveAddr"))
		assert.Equal(r, binds, r.clientSim.Count("Bind Addr"))

		r.clientSim.SetPortState("mlx5_3", verbs.PortDown)
		_, err := r.client.Resolve(r.ctx, r.serverAddr(), r.opts)
		assert.ErrorIs(r, err, ErrNoRoute)
	})
}

func manyAddresses(n int) []netip.Addr {
	addrs := make([]netip.Addr, n)
	for i := range addrs {
		addrs[i] = netip.AddrFrom4([4]byte{10, 0, byte(i >> 8), byte(i)})
	}
	return addrs
}

func TestThousandsOfAddressesCostAFewBinds(t *testing.T) {
	for _, device := range []string{"", "mlx5_0"} {
		onMLX5(t, func(r *rig) {
			r.serverSim.AddAddresses(device, manyAddresses(3000))
			l, requests := r.listen()
			_, _, err := r.tryConnect(r.endpoints(l)[0], requests)
			require.NoError(r, err)
			assert.Less(r, r.serverSim.Count("Bind Addr"), 2*fewAddresses)

			time.Sleep(time.Minute)
			assert.LessOrEqual(r, len(r.endpoints(l)), maxBound+fewAddresses)
			synctest.Wait()
			binds := r.serverSim.Count("Bind Addr")
			time.Sleep(time.Minute)
			assert.Equal(r, binds, r.serverSim.Count("Bind Addr"), "an idle listener comes to rest")
		})
	}
}

func TestLongListOfAddressesIsBoundInTheEnd(t *testing.T) {
	onMLX5(t, func(r *rig) {
		r.serverSim.AddAddresses("mlx5_0", manyAddresses(100))
		l, _ := r.listen()
		r.endpoints(l)
		time.Sleep(10 * rescanAfter)
		assert.ElementsMatch(r, r.serverSim.DeviceAddrs("mlx5_0"), addrsOf(r.endpoints(l)))
	})
}

func TestListenerFollowsABondToItsOtherDevice(t *testing.T) {
	for _, macChanges := range []bool{true, false} {
		withTwoDevices(t, func(r *rig) {
			l, requests := r.listen()
			r.endpoints(l)
			r.serverSim.SwapAddresses("mlx5_0", "mlx5_1", macChanges)
			if !macChanges {
				time.Sleep(rescanAfter + 1)
				r.endpoints(l)
			}
			synctest.Wait()
			endpoints := r.endpoints(l)
			require.Len(r, endpoints, 4)
			for _, to := range endpoints {
				_, server, err := r.tryConnect(to, requests)
				require.NoError(r, err)
				assert.Contains(r, r.serverSim.DeviceAddrs(server.Port().Device), to.Addr.Addr())
			}
		})
	}
}

func TestRefusalByAnRDMACgroupIsNamed(t *testing.T) {
	for _, call := range []string{"Open", "NewCQ", "NewQP", "ResolveAddr"} {
		onMLX5(t, func(r *rig) {
			r.clientSim.Fail(call, syscall.EAGAIN, 1000)
			_, err := r.client.Resolve(r.ctx, r.serverAddr(), r.opts)
			assert.ErrorContains(r, err, "rdma cgroup", call)
			assert.NotErrorIs(r, err, ErrNoRoute, call)
		})
	}
}

// A hungRouteDriver's ResolveRoute waits, as librdmacm does for an ibacm that has stopped.
type (
	hungRouteDriver struct {
		verbs.Driver
		answer chan struct{}
	}
	hungRouteCM struct {
		verbs.CM
		answer chan struct{}
	}
	hungRouteID struct {
		verbs.CMID
		answer chan struct{}
	}
)

func (d hungRouteDriver) OpenCM() (verbs.CM, error) {
	cm, err := d.Driver.OpenCM()
	return hungRouteCM{cm, d.answer}, err
}

func (c hungRouteCM) NewID() (verbs.CMID, error) {
	id, err := c.CM.NewID()
	return hungRouteID{id, c.answer}, err
}

func (i hungRouteID) ResolveRoute(timeout time.Duration) error {
	<-i.answer
	return i.CMID.ResolveRoute(timeout)
}

func TestResolveEndsWithItsContextThoughTheRouteHangs(t *testing.T) {
	onMLX5(t, func(r *rig) {
		answer := make(chan struct{})
		r.client = NewHost(hungRouteDriver{r.clientSim, answer})
		for range 3 * maxRouting {
			ctx, cancel := context.WithTimeout(r.ctx, 100*time.Millisecond)
			began := time.Now()
			_, err := r.client.Resolve(ctx, r.serverAddr(), r.opts)
			cancel()
			require.Error(r, err)
			assert.LessOrEqual(r, time.Since(began), 100*time.Millisecond+routeGrace)
		}
		assert.Equal(r, maxRouting, r.clientSim.Live().IDs)
		close(answer)
		synctest.Wait()
		assert.Zero(r, r.clientSim.Live().IDs)
		r.connect()
	})
}

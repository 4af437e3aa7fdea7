package rdma

import (
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

// A slowDriver takes its time to list devices and addresses.
type slowDriver struct {
	verbs.Driver
	delay atomic.Int64
}

func (d *slowDriver) Devices() ([]string, error) {
	time.Sleep(time.Duration(d.delay.Load()))
	return d.Driver.Devices()
}

func (d *slowDriver) Addresses() ([]verbs.AddressGroup, error) {
	time.Sleep(time.Duration(d.delay.Load()))
	return d.Driver.Addresses()
}

func TestCrowdWithNoDeviceAsksTheDriverAFewTimes(t *testing.T) {
	onMLX5(t, func(r *rig) {
		r.serverSim.Remove("mlx5_0")
		l, _ := r.listen()
		var crowd sync.WaitGroup
		for range 1000 {
			crowd.Go(func() {
				assert.ErrorIs(r, r.server.Usable(Selector{}), ErrNoDevice)
				_, err := l.Endpoints()
				assert.ErrorIs(r, err, ErrNoDevice)
			})
		}
		crowd.Wait()
		assert.LessOrEqual(r, r.serverSim.Count("Devices"), 16)

		r.serverSim.Restore("mlx5_0")
		time.Sleep(time.Second)
		assert.NoError(r, r.server.Usable(Selector{}))
		r.endpoints(l)
	})
}

func TestNothingThatAnOfferNeedsWaitsForTheDevices(t *testing.T) {
	noIP := simdev.QIB()
	noIP.NoIPoIB = true
	for name, p := range map[string]simdev.Profile{"RoCE": simdev.MLX5(), "IPoIB": simdev.QIB(), "no IPoIB": noIP} {
		t.Run(name, func(t *testing.T) {
			simulate(t, p, p, func(r *rig) {
				slow := &slowDriver{Driver: r.serverSim}
				r.server = NewHost(slow)
				l, _ := r.listen()
				ways := func() int {
					require.NoError(r, r.server.Usable(Selector{}))
					endpoints, _ := l.Endpoints()
					sites, _ := r.server.Sites(Selector{}, false)
					return len(endpoints) + len(sites)
				}
				first := ways()
				require.NotZero(r, first)

				slow.delay.Store(int64(300 * time.Millisecond))
				scans := r.serverSim.Count("Devices")
				for range 3 {
					time.Sleep(time.Minute)
					began := time.Now()
					assert.Equal(r, first, ways())
					assert.Zero(r, time.Since(began))
				}
				assert.Greater(r, r.serverSim.Count("Devices"), scans, "it is refreshed all the same")
				l.Close()
				r.server.Trim()
				assert.Zero(r, r.serverSim.Live(), "a refresh must not outlive Trim")
			})
		})
	}
}

func TestSitesLeaveEthernetDevicesClosed(t *testing.T) {
	simulateHosts(t, []simdev.Profile{simdev.MLX5(), simdev.IRDMA(), simdev.QIB(), simdev.MLX5()}, nil, func(r *rig) {
		sites, err := r.client.Sites(Selector{}, false)
		require.NoError(r, err)
		assert.Len(r, sites, 1)
		assert.Equal(r, 1, r.clientSim.Count("Open"))
	})
}

func TestDialsWaitForASlowProbeInVirtualTime(t *testing.T) {
	withTwoDevices(t, func(r *rig) {
		r.fabric.SetLink(simdev.Link{CreateQP: time.Millisecond})
		began := time.Now()
		var crowd sync.WaitGroup
		for i := range 20 {
			crowd.Go(func() {
				q, err := r.client.newQueuePair(r.clientSim.DeviceNames()[i%2], 1)
				if assert.NoError(r, err) {
					q.Close()
				}
			})
		}
		crowd.Wait()
		assert.Equal(r, 15*time.Millisecond, time.Since(began), "each device makes three for sizes, two for trials, and ten")
	})
}

func TestShortageIsReportedAsItselfAndIsNotKept(t *testing.T) {
	hints := map[syscall.Errno]string{syscall.EMFILE: "ulimit -n", syscall.ENFILE: "fs.file-max", syscall.ENOMEM: "short of memory"}
	for errno, hint := range hints {
		for _, call := range []string{"Devices", "Open", "OpenCM", "NewID", "ResolveAddr", "NewCQ", "Connect"} {
			// The second device's lack of RC is for good, and must not hide the shortage.
			simulateHosts(t, []simdev.Profile{simdev.MLX5(), simdev.EFA()}, []simdev.Profile{simdev.MLX5()}, func(r *rig) {
				l, requests := r.listen()
				dial := func() error {
					if err := r.client.Usable(Selector{}); err != nil {
						return err
					}
					_, _, err := r.tryConnect(r.endpoints(l)[0], requests)
					return err
				}
				times := -1
				if call == "Open" {
					times = 1
				}
				r.clientSim.Fail(call, errno, times)
				err := dial()
				assert.ErrorIs(r, err, errno, call)
				assert.ErrorContains(r, err, hint, call)
				for _, untrue := range []error{ErrNoDevice, ErrNoRC, ErrNoLibrary, ErrNoRoute} {
					assert.NotErrorIs(r, err, untrue, call)
				}

				r.clientSim.Fail(call, nil, 0)
				if errno == syscall.ENOMEM {
					time.Sleep(reprobeAfter + 1)
				}
				assert.NoError(r, dial(), call)
			})
		}
	}
}

func TestLoadThatLacksDescriptorsDoesNotBlameTheLibraries(t *testing.T) {
	for cause, want := range map[error]error{syscall.EMFILE: syscall.EMFILE, verbs.ErrNoDeviceFile: ErrNoDevice} {
		err := newHost(func() (verbs.Driver, error) { return nil, cause }, 0).Usable(Selector{})
		assert.ErrorIs(t, err, want)
		assert.NotErrorIs(t, err, ErrNoLibrary)
	}
}

func TestListenerKeepsItsAddressesThroughAShortage(t *testing.T) {
	onMLX5(t, func(r *rig) {
		l, _ := r.listen()
		before := r.endpoints(l)
		r.serverSim.Fail("Addresses", syscall.EMFILE, -1)
		r.serverSim.Fail("Devices", syscall.EMFILE, -1)
		for range 3 {
			time.Sleep(usableFor + 1)
			assert.Equal(r, before, r.endpoints(l))
		}
	})
}

func TestQueuesThatAPassingFaultShortenedGrowBack(t *testing.T) {
	simulate(t, simdev.QedrIWARP(), simdev.QedrIWARP(), func(r *rig) {
		r.clientSim.Fail("NewCQ", syscall.EMFILE, 1)
		require.Less(r, r.mustLone().Caps().SendDepth, leanSendDepth)
		time.Sleep(reprobeAfter + 1)
		assert.Equal(r, leanSendDepth, r.mustLone().Caps().SendDepth)
	})
}

func TestQueuePairsShareAReadingOfTheFirstGID(t *testing.T) {
	onMLX5(t, func(r *rig) {
		readings := func() int {
			before := r.clientSim.Count("GID")
			assert.Equal(r, "RoCE v2", r.mustLone().Port().Protocol)
			return r.clientSim.Count("GID") - before
		}
		assert.NotZero(r, readings())
		assert.Zero(r, readings())

		time.Sleep(firstGIDFor)
		assert.NotZero(r, readings(), "when it is old")

		device := r.clientSim.DeviceNames()[0]
		r.clientSim.SetPortState(device, verbs.PortDown)
		r.clientSim.SetPortState(device, verbs.PortActive)
		synctest.Wait()
		assert.NotZero(r, readings(), "after an event")
	})
}

// A stuckDriver is one whose firmware can stop answering for its ports.
type stuckDriver struct {
	verbs.Driver
	stuck atomic.Bool
}

func (d *stuckDriver) Ports() []verbs.PortSummary {
	if d.stuck.Load() {
		time.Sleep(time.Minute)
	}
	return d.Driver.Ports()
}

const portsPatience = 100 * time.Millisecond

func TestStuckLookAtThePortsDoesNotHoldUpDials(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		driver := &stuckDriver{Driver: simdev.NewFabric().NewHost(simdev.MLX5())}
		h := NewHost(driver)
		assert.False(t, h.hasHadSeveralPorts(Selector{}, portsPatience))
		driver.stuck.Store(true)
		time.Sleep(2 * portsFor)

		began := time.Now()
		for range 10 {
			assert.False(t, h.hasHadSeveralPorts(Selector{}, portsPatience))
			h.awaitFreshPorts(t.Context(), Selector{}, portsPatience)
			assert.Len(t, h.activePorts(Selector{}), 1)
		}
		assert.Equal(t, portsPatience, time.Since(began))
		time.Sleep(time.Minute)
	})
}

// A listener's scan asks each of its ports, of which one may be sick.
func TestStuckScanForANewPortDoesNotHoldUpDials(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := NewHost(simdev.NewFabric().NewHost(simdev.MLX5(), simdev.MLX5()))
		l := h.Listen(0, Options{}, nil)
		defer h.Trim()
		defer l.Close()
		before, err := l.Endpoints()
		require.NoError(t, err)
		l.changing.take()
		defer l.changing.give()

		began := time.Now()
		for range 10 {
			assert.Len(t, h.activePorts(Selector{}), 2)
			h.awaitFreshPorts(t.Context(), Selector{}, portsPatience)
			after, _ := l.Endpoints()
			assert.Equal(t, before, after)
		}
		assert.Equal(t, portsPatience, time.Since(began))
	})
}

func TestStuckLookDoesNotHoldUpTheHelloOfAHostWithTwoPorts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		driver := &stuckDriver{Driver: simdev.NewFabric().NewHost(simdev.MLX5(), simdev.MLX5())}
		h := NewHost(driver)
		assert.True(t, h.hasHadSeveralPorts(Selector{}, portsPatience))
		driver.stuck.Store(true)
		time.Sleep(2 * portsFor)

		began := time.Now()
		assert.True(t, h.hasHadSeveralPorts(Selector{}, portsPatience))
		h.survey.recheckPorts()
		assert.True(t, h.hasHadSeveralPorts(Selector{}, portsPatience))
		assert.Zero(t, time.Since(began))
	})
}

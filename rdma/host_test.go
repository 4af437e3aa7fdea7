package rdma

import (
	"errors"
	"fmt"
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

func TestParseSelector(t *testing.T) {
	for text, want := range map[string]Selector{"": {}, "rxe0": {Device: "rxe0"}, "qedr1:2": {Device: "qedr1", Port: 2}} {
		got, err := ParseSelector(text)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, text := range []string{":1", "rxe0:", "rxe0:0", "rxe0:256", "rxe0:-1", "rxe0:1:1"} {
		_, err := ParseSelector(text)
		assert.ErrorContains(t, err, "is not a device", text)
	}
}

func TestUnusableHostSaysWhyAndWhatNext(t *testing.T) {
	for name, c := range map[string]struct {
		spoil  func(*simdev.Host)
		sel    Selector
		cause  error
		advice string
	}{
		"no device":         {func(h *simdev.Host) { h.Remove("qib_0") }, Selector{}, ErrNoDevice, "verbline doctor"},
		"no list":           {func(h *simdev.Host) { h.Fail("Devices", syscall.EINVAL, 1) }, Selector{}, ErrNoDevice, "list devices"},
		"a wrong name":      {func(*simdev.Host) {}, Selector{Device: "rxe0"}, ErrNoDevice, "this host has qib_0"},
		"a wrong port":      {func(*simdev.Host) {}, Selector{Port: 2}, ErrNoDevice, "its ports are 1 to 1"},
		"no permission":     {func(h *simdev.Host) { h.Fail("Open", syscall.EACCES, 1) }, Selector{}, syscall.EACCES, "/dev/infiniband"},
		"no cable":          {func(h *simdev.Host) { h.SetPortState("qib_0", verbs.PortDown) }, Selector{}, ErrPortDown, "cable"},
		"no subnet manager": {func(h *simdev.Host) { h.SetPortState("qib_0", verbs.PortInit) }, Selector{}, ErrPortDown, "opensm"},
	} {
		t.Run(name, func(t *testing.T) {
			onQIB(t, func(r *rig) {
				c.spoil(r.clientSim)
				err := r.client.Usable(c.sel)
				assert.ErrorIs(r, err, c.cause)
				assert.ErrorContains(r, err, c.advice)
			})
		})
	}
}

func TestEveryDevicesCauseIsGivenOnOneLine(t *testing.T) {
	simulateHosts(t, []simdev.Profile{simdev.EFA(), simdev.MLX5()}, nil, func(r *rig) {
		r.clientSim.SetPortState("mlx5_0", verbs.PortDown)
		err := r.client.Usable(Selector{})
		require.ErrorIs(r, err, ErrNoRC)
		assert.ErrorIs(r, err, ErrPortDown)
		assert.NotContains(r, err.Error(), "\n")

		r.clientSim.SetPortState("mlx5_0", verbs.PortActive)
		require.NoError(r, r.client.Usable(Selector{}), "a failure is not remembered")
		calls := r.clientSim.Calls()
		require.NoError(r, r.client.Usable(Selector{}))
		assert.Equal(r, calls, r.clientSim.Calls(), "a success is")
	})
}

func TestWithoutTheLibrariesEveryCallSaysSo(t *testing.T) {
	for advice, cause := range map[string]error{
		"install libibverbs1": &verbs.LoadError{Library: "libibverbs.so.1"},
		"CGO_ENABLED=1":       fmt.Errorf("no cgo: %w", errors.ErrUnsupported),
	} {
		h := newHost(func() (verbs.Driver, error) { return nil, cause }, 0)
		_, ports := h.Ports(Selector{})
		_, sites := h.Sites(Selector{}, true)
		_, resolve := h.Resolve(t.Context(), netip.MustParseAddrPort("127.0.0.1:1"), Options{})
		_, listen := h.Listen(0, Options{}, nil).Endpoints()
		for _, err := range []error{h.Usable(Selector{}), ports, sites, resolve, listen} {
			assert.ErrorIs(t, err, ErrNoLibrary)
			assert.ErrorIs(t, err, cause)
			assert.ErrorContains(t, err, advice)
		}
		h.Trim()
		pinned, budget := h.Pinned()
		assert.Zero(t, pinned+budget)
	}
}

func TestMissingConnectionManagerLeavesTheWayByHand(t *testing.T) {
	for advice, cause := range map[string]error{
		"librdmacm1":     &verbs.LoadError{Library: "librdmacm.so.1"},
		"read and write": syscall.EACCES,
		"rdma_ucm":       syscall.ENOENT,
	} {
		onQIB(t, func(r *rig) {
			r.clientSim.Fail("OpenCM", cause, -1)
			_, err := r.client.Resolve(r.ctx, r.serverAddr(), r.opts)
			assert.ErrorIs(r, err, cause)
			assert.ErrorContains(r, err, advice)
			r.connectByHand()
		})
	}
}

func TestRemovalReachesEveryQueuePairAndTheDeviceIsLetGo(t *testing.T) {
	eachProfile(t, func(r *rig) {
		name := r.clientSim.DeviceNames()[0]
		client, server := r.connect()
		client.expose(server, ChunkSize)
		client.receive(Slot)
		other := r.mustLone() // which has no id to hear through
		failures := []<-chan error{client.failures(), other.failures()}

		r.clientSim.Remove(name)
		synctest.Wait()
		for _, failure := range failures {
			assert.ErrorIs(r, await(r, failure), ErrDeviceRemoved)
			assert.Empty(r, failure, "it is told once")
		}
		_, err := r.lone()
		assert.Error(r, err)
		client.close()
		other.close()
		synctest.Wait()
		assert.Zero(r, r.clientSim.Live(), "removal blocks until then, so it must not wait for a timer")

		r.clientSim.Restore(name)
		client, server = r.connect()
		client.sendTo(server, Slot, pattern(SlotSize))
	})
}

func TestRemovalEndsAProof(t *testing.T) {
	eachProfile(t, func(r *rig) {
		_, server := r.connect()
		require.NoError(r, server.ExpectProof())
		time.AfterFunc(time.Second, func() { r.serverSim.Remove(r.serverSim.DeviceNames()[0]) })
		assert.Error(r, server.Prove(r.ctx, false))
		assert.NoError(r, r.ctx.Err())
	})
}

func TestRemovalSparesOtherDevices(t *testing.T) {
	withTwoDevices(t, func(r *rig) {
		r.connect()
		r.opts.Selector.Device = "mlx5_1"
		client, server := r.connect()
		failures := client.failures()
		r.clientSim.Remove("mlx5_0")
		synctest.Wait()
		client.sendTo(server, Floor, pattern(10))
		assert.Empty(r, failures)
	})
}

func TestFatalEventReachesOnlyItsQueuePair(t *testing.T) {
	onMLX5(t, func(r *rig) {
		client, server := r.connect()
		_, bystander := r.connect()
		failures, others := server.failures(), bystander.failures()
		refused(client, 0, 0)
		assert.ErrorContains(r, await(r, failures), "memory that is not open to it")
		synctest.Wait()
		assert.Empty(r, others)
	})
}

func TestCompletionErrorsGiveTheirNumbersAndAMeaning(t *testing.T) {
	for status := 1; status < 24; status++ {
		err := &CompletionError{Device: "qedr0", Status: status, Vendor: 0x81}
		assert.Regexp(t, fmt.Sprintf(`on qedr0 with status %d, vendor code 0x81: \w.+; \w`, status), err.Error())
	}
}

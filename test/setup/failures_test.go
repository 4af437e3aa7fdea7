package setup

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// These are the failures that other libraries abort on. Each must end in
// connections that work, with at most one log line however many there are.

// repeatedly returns the last of several working connections.
func repeatedly(r *rig.Rig, logLines int) (client, server net.Conn) {
	r.Helper()
	for range 3 {
		client, server = r.WorkingPair()
	}
	assert.Len(r, r.Client.Log.Lines(), logLines)
	assert.Len(r, r.Server.Log.Lines(), logLines)
	return client, server
}

func TestF1MoveToRTRFails(t *testing.T) {
	for _, failsOnServer := range []bool{false, true} {
		r := rig.Simulate(t, simdev.QedrRoCE(), conn.Config{}).Expecting(rig.TCP)
		broken := r.Client
		if failsOnServer {
			broken = r.Server
		}
		broken.Sim.Fail("Modify RTR", syscall.EINVAL, -1)

		found, told := repeatedly(r, 1)
		if failsOnServer {
			found, told = told, found
		}
		assert.ErrorIs(t, rig.FallbackOf(t, found), syscall.EINVAL)
		assert.ErrorContains(t, rig.FallbackOf(t, told), "the peer reports: rdma: move the queue pair to RTR")
		assert.Zero(t, r.Fabric.Requests(), "nothing may be sent on a path that is not up")
	}
}

func TestF2IWARPCardRefusesQueueSizes(t *testing.T) {
	r := rig.Simulate(t, rig.Altered(simdev.QedrIWARP(), func(p *simdev.Profile) { p.Inline, p.GrantedQPWR = 40, 8 }), conn.Config{})
	a, b := repeatedly(r, 0)
	rig.RequireRDMA(t, a, b)
	assert.Equal(t, "iWARP", rig.InfoOf(t, a).Protocol)

	asked := r.Client.Sim.Count("NewQP")
	assert.Greater(t, asked, 4, "the device did refuse")
	r.WorkingPair()
	assert.Equal(t, asked+1, r.Client.Sim.Count("NewQP"), "what the device takes is learned once")
}

func TestF3CompletionQueueCannotBeCreated(t *testing.T) {
	t.Run("so large", func(t *testing.T) {
		a, b := repeatedly(rig.Simulate(t, rig.Altered(simdev.QedrRoCE(), func(p *simdev.Profile) { p.GrantedCQE = 10 }), conn.Config{}), 0)
		rig.RequireRDMA(t, a, b)
	})
	t.Run("at all", func(t *testing.T) {
		r := rig.Simulate(t, simdev.QedrRoCE(), conn.Config{}).Expecting(rig.TCP)
		r.Client.Sim.Fail("NewCQ", nil, -1)
		a, _ := repeatedly(r, 1)
		assert.ErrorContains(t, rig.FallbackOf(t, a), "create a completion queue of 8 entries")
	})
}

func TestF4OneMorePeerCannotBeRegistered(t *testing.T) {
	const peers, limit = 256, 8 * MiB
	r := rig.Simulate(t, simdev.QIB(), conn.Config{})
	r.Client.Sim.SetLockLimit(limit)
	r.Server.Sim.SetLockLimit(limit)
	var exchanges []func() error
	for range peers {
		a, b := r.Pair()
		rig.RequireRDMA(t, a, b)
		exchanges = append(exchanges, func() error { return rig.Exchange(a, b, 100*KiB, 100*KiB) })
	}
	require.NoError(t, rig.All(exchanges...))
	assert.Equal(t, peers, r.Server.Stats().RDMAConns)
	assert.Empty(t, r.Server.Log.Lines())
}

func TestF5LockedMemoryIsScarce(t *testing.T) {
	t.Run("64 KiB", func(t *testing.T) {
		r := rig.Simulate(t, simdev.QIB(), conn.Config{})
		r.Client.Sim.SetLockLimit(64 * KiB)
		a, b := repeatedly(r, 0)
		rig.RequireRDMA(t, a, b)
	})
	t.Run("none", func(t *testing.T) {
		r := rig.Simulate(t, simdev.MLX5(), conn.Config{}).Expecting(rig.TCP)
		r.Client.Sim.SetLockLimit(0)
		a, _ := repeatedly(r, 1)
		var memory *rdma.MemoryError
		require.ErrorAs(t, rig.FallbackOf(t, a), &memory)
		assert.Zero(t, memory.LockLimit)
		assert.Contains(t, r.Client.Log.Lines()[0], "the locked-memory limit is 0 B; raise it with ulimit -l")
	})
}

// TestEveryDeviceCallMayFail fails the first call, then the second, and so on
// until a run makes too few. The rig checks that nothing leaks.
func TestEveryDeviceCallMayFail(t *testing.T) {
	for _, profile := range rig.Devices(simdev.MLX5(), simdev.CXGB4(), rig.Altered(simdev.QIB(), func(p *simdev.Profile) { p.NoIPoIB = true })) {
		for _, mode := range []conn.Mode{conn.Auto, conn.RequireRDMA} {
			for _, side := range []string{"client", "server"} {
				t.Run(profile.Name+"/"+mode.String()+"/"+side, func(t *testing.T) {
					t.Parallel()
					outcomes := map[string]int{}
					for n := 1; outcomes[unharmed] == 0 && !t.Failed(); n++ {
						t.Run("", func(t *testing.T) { outcomes[failCall(t, profile, mode, side == "server", n)]++ })
					}
					assert.Positive(t, outcomes[atSetUp], outcomes)
					assert.Positive(t, outcomes[inTransfer], outcomes)
				})
			}
		}
	}
}

// What came of a failed call.
const (
	unharmed   = "there was no such call"
	absorbed   = "still on RDMA"
	atSetUp    = "no RDMA"
	inTransfer = "the link was lost"
)

func failCall(t *testing.T, profile simdev.Profile, mode conn.Mode, onServer bool, n int) string {
	r := rig.Simulate(t, profile, conn.Config{Mode: mode})
	victim := r.Client.Sim
	if onServer {
		victim = r.Server.Sim
	}
	victim.FailCall(n)
	defer func() { t.Logf("call %d was %q", n, victim.Failed()) }()

	l, err := r.Server.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		require.Equal(t, conn.RequireRDMA, mode, err)
		assert.NotEmpty(t, rig.ReasonOf(t, err).Reason)
		return atSetUp
	}
	a, err := r.Client.Dial(l.Addr().String())
	if err != nil {
		require.Equal(t, conn.RequireRDMA, mode, err)
		assert.NotEmpty(t, rig.ReasonOf(t, err).Reason)
		if onServer {
			testbed.Eventually(t, "the listener has recorded why", func() bool { return len(r.Server.Stats().Refusals) == 1 })
		}
		return atSetUp
	}
	// Speaking first spares a plain client the listener's wait for a hello.
	_, writeErr := a.Write([]byte{0})
	b, err := l.Accept()
	require.NoError(t, err)
	if len(r.Client.Stats().Fallbacks) > 0 {
		assert.NotEmpty(t, rig.FallbackOf(t, b).Reason)
		require.NoError(t, errors.Join(writeErr, converse(a, b)))
		return atSetUp
	}

	err = errors.Join(writeErr, converse(a, b))
	switch {
	case err != nil:
		require.Equal(t, conn.RequireRDMA, mode, err)
		for _, c := range []net.Conn{a, b} {
			_, err := io.Copy(io.Discard, c)
			assert.NotEmpty(t, rig.ReasonOf(t, err).Reason)
		}
		return inTransfer
	case rig.StatsOf(t, a).Failovers > 0:
		return inTransfer
	case victim.Failed() == "":
		return unharmed
	}
	return absorbed
}

// converse takes the byte that a has written, then moves data of each kind each way.
func converse(a, b net.Conn) error {
	_, err := io.ReadFull(b, make([]byte, 1))
	for _, size := range []int{10, 5000, 100 * KiB} {
		for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
			if err == nil {
				err = testbed.Send(ends[0], size, size, size)
			}
			if err == nil {
				err = testbed.Expect(ends[1], size, size)
			}
		}
	}
	return err
}

package rdma

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
)

func TestEachDeviceGetsTheInlineDataItCanTake(t *testing.T) {
	want := map[string]int{
		"mlx5_0": 188, "qedr_roce_0": 256, "qedr_iwarp_0": 128, "qib_0": 0, "irdma_0": 48, "cxgb4_0": 280,
		"bnxt_re_0": 96, "mana_0": 0, "hfi1_0": 0,
	}
	eachProfile(t, func(r *rig) {
		e := r.mustLone()
		assert.Equal(r, want[e.Port().Device], e.Caps().Inline)
	})
}

func TestQueuesStepDownToWhatTheDeviceGrants(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*simdev.Profile)
		want   Caps
	}{
		"a low maximum":             {func(p *simdev.Profile) { p.MaxQPWR = 10 }, Caps{SendDepth: 10, RecvDepth: 10, Inline: 48}},
		"a low maximum for CQs":     {func(p *simdev.Profile) { p.MaxCQE = 16 }, Caps{SendDepth: 8, RecvDepth: 8, Inline: 48}},
		"less than it reports":      {func(p *simdev.Profile) { p.GrantedQPWR = 20 }, Caps{SendDepth: 16, RecvDepth: 15, Inline: 48}},
		"a CQ that is refused":      {func(p *simdev.Profile) { p.GrantedCQE = 8 }, Caps{SendDepth: 4, RecvDepth: 4, Inline: 48}},
		"a ring with room to spare": {func(p *simdev.Profile) { p.Rings = simdev.IRDMA().Rings }, Caps{SendDepth: 47, RecvDepth: 16, Inline: 48}},
		"no inline data":            {func(p *simdev.Profile) { p.Inline = 0 }, Caps{SendDepth: 32, RecvDepth: 31}},
		"one budget for both":       {func(p *simdev.Profile) { p.SharedBudget, p.MaxQPWR = true, 32 }, Caps{SendDepth: 32, RecvDepth: 31}},
	} {
		t.Run(name, func(t *testing.T) {
			p := simdev.IRDMA()
			p.Rings = simdev.Rings{}
			c.change(&p)
			simulate(t, p, simdev.CXGB4(), func(r *rig) {
				client, server := r.connect()
				assert.Equal(r, c.want, client.Caps())
				client.sendTo(server, Slot, pattern(SlotSize))
			})
		})
	}
}

func TestADeviceIsProbedOnce(t *testing.T) {
	simulate(t, simdev.IRDMA(), simdev.IRDMA(), func(r *rig) {
		r.mustLone().close()
		r.client.Trim()
		require.Zero(r, r.clientSim.Live())
		before := r.clientSim.Count("NewQP")
		r.mustLone()
		assert.Equal(r, before+1, r.clientSim.Count("NewQP"))
	})
}

func TestADeviceThatRefusesEverythingIsNotPestered(t *testing.T) {
	simulate(t, simdev.QedrIWARP(), simdev.QedrIWARP(), func(r *rig) {
		r.clientSim.Fail("NewQP", syscall.EINVAL, -1)
		_, err := r.lone()
		assert.ErrorIs(r, err, syscall.EINVAL)
		assert.ErrorContains(r, err, "create a queue pair of 4 sends and 4 receives on qedr_iwarp_0")

		before := r.clientSim.Count("NewQP")
		_, again := r.lone()
		assert.Equal(r, err, again)
		assert.Equal(r, before, r.clientSim.Count("NewQP"))

		r.clientSim.Fail("NewQP", nil, 0)
		time.Sleep(reprobeAfter + 1)
		assert.Equal(r, leanSendDepth, r.mustLone().Caps().SendDepth)
	})
}

func TestARefusedQueueNamesItsLikeliestCause(t *testing.T) {
	for errno, advice := range map[syscall.Errno]string{syscall.EINVAL: "ulimit -l", syscall.EMFILE: "ulimit -n"} {
		simulate(t, simdev.QedrRoCE(), simdev.QedrRoCE(), func(r *rig) {
			r.clientSim.SetLockLimit(8 * mib)
			r.clientSim.Fail("NewCQ", errno, -1)
			_, err := r.lone()
			assert.ErrorIs(r, err, errno)
			assert.ErrorContains(r, err, "completion queue of 8 entries")
			assert.ErrorContains(r, err, advice)
		})
	}
}

func TestADeviceWithoutRCIsPassedOver(t *testing.T) {
	simulateHosts(t, []simdev.Profile{simdev.EFA()}, []simdev.Profile{simdev.EFA(), simdev.MLX5()}, func(r *rig) {
		assert.ErrorIs(r, r.client.Usable(Selector{}), ErrNoRC)
		assert.Equal(r, 1, r.clientSim.Count("NewQP"))

		ports, err := r.server.Ports(Selector{})
		require.NoError(r, err)
		require.Len(r, ports, 1)
		assert.Equal(r, "mlx5_0", ports[0].Device)
		l, _ := r.listen()
		assert.Equal(r, r.serverSim.DeviceAddrs("mlx5_0"), addrsOf(r.endpoints(l)))
	})
}

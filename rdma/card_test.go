package rdma

import (
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/simdev"
)

func (r *rig) report() card.Report {
	r.Helper()
	report, err := r.client.examine(r.clientSim.DeviceNames()[0])
	require.NoError(r, err)
	return report
}

func failedFeatures(faults []card.Fault) (features []card.Feature) {
	for _, fault := range faults {
		features = append(features, fault.Feature)
	}
	return features
}

// With -v this prints the table of what an idle connection costs.
func TestIdleCostOfEachProfile(t *testing.T) {
	wantKiB := map[string][2]int64{ // These are for pages of 4 KiB and of 64 KiB.
		"mlx5": {20, 132}, "qedr_roce": {20, 196}, "qedr_iwarp": {20, 196}, "irdma": {36, 132}, "bnxt_re": {48, 196},
		"mana": {28, 324}, "qib": {4, 4}, "hfi1": {4, 4}, "cxgb4": {4, 4},
	}
	defer func(real int) { pages.Size = real }(pages.Size)
	for i, page := range []int{4 * kib, 64 * kib} {
		if page < syscall.Getpagesize() {
			continue // Mappings cannot be made smaller than the host's page.
		}
		pages.Size = page
		t.Run(fmt.Sprintf("%d KiB pages", page/kib), func(t *testing.T) {
			eachProfile(t, func(r *rig) {
				r.clientSim.SetPageSize(int64(page))
				r.clientSim.SetLockLimit(8 * mib)
				report := r.report()
				name := r.clientSim.DeviceNames()[0]
				r.Logf("%s: %d KiB, of which rings %d; %d sends, %d B inline; a limit of 8 MiB holds %d", name,
					report.IdleBytes/kib, report.RingBytes/kib, report.SendDepth, report.Inline, report.Connections)
				assert.Equal(r, wantKiB[name[:len(name)-2]][i]*kib, report.IdleBytes)

				// Connections come one at a time, and each has its proof before it is idle.
				var made int64
				for ; ; made++ {
					e, err := r.lone()
					if err == nil {
						_, err = e.tryBorrow(Floor)
					}
					var b *Buffer
					if err == nil {
						b, err = e.dev.pools[proof].borrow()
					}
					if err != nil {
						require.ErrorAs(r, err, new(*MemoryError))
						break
					}
					b.Release()
				}
				assert.Equal(r, report.Connections, made)
			})
		})
	}
}

func TestReserveGrowsWithTheRings(t *testing.T) {
	wantMiB := map[string]int{"qib": 32, "mlx5": 80, "bnxt_re": 85}
	for _, p := range []simdev.Profile{simdev.QIB(), simdev.MLX5(), simdev.BnxtRE()} {
		simulate(t, p, p, func(r *rig) {
			n, err := r.mustLone().borrowAll(Chunk)
			assert.ErrorIs(r, err, ErrNoLoan)
			assert.Equal(r, wantMiB[p.Name], (defaultBudget-n*ChunkSize)/mib, p.Name)
		})
	}
}

func TestWhatADeviceOnlyClaimsIsDoneWithout(t *testing.T) {
	for name, c := range map[string]struct {
		base   simdev.Profile
		change func(*simdev.Profile)
		want   []card.Feature
	}{
		"a sound card":            {simdev.MLX5(), func(*simdev.Profile) {}, nil},
		"no loopback":             {simdev.MLX5(), func(p *simdev.Profile) { p.NoLoopback = true }, nil},
		"no windows":              {simdev.BnxtRE(), func(*simdev.Profile) {}, []card.Feature{card.Windows}},
		"no windows on iWARP":     {simdev.IRDMA(), func(p *simdev.Profile) { p.ClaimsWindows = true }, []card.Feature{card.Windows}},
		"no binds":                {simdev.MLX5(), func(p *simdev.Profile) { p.RefusesBinds = true }, []card.Feature{card.Windows}},
		"no inline":               {simdev.MANA(), func(*simdev.Profile) {}, []card.Feature{card.Inline}},
		"no inline, nor loopback": {simdev.MANA(), func(p *simdev.Profile) { p.NoLoopback = true }, []card.Feature{card.Inline}},
		"no inline on InfiniBand": {simdev.MANA(), func(p *simdev.Profile) { p.InfiniBand = true }, []card.Feature{card.Inline}},
	} {
		t.Run(name, func(t *testing.T) {
			c.change(&c.base)
			simulate(t, c.base, c.base, func(r *rig) {
				client, server := r.connect()
				assert.Equal(r, c.want, failedFeatures(r.report().Faults))
				assert.Equal(r, c.base.IgnoresInline, client.Caps().Inline == 0)

				target := server.expose(client, ChunkSize)
				assert.Equal(r, c.base.Windows && !c.base.RefusesBinds, target.NeedsBind())
				client.write(target.Addr(), target.Key(), pattern(100))
				client.succeed()
				assert.Equal(r, pattern(100), target.Bytes()[:100])
			})
		})
	}
}

func TestAPassingFailureOfTheTrialCostsNoWindows(t *testing.T) {
	onMLX5(t, func(r *rig) {
		r.clientSim.Fail("NewWindow", syscall.ENOMEM, 1)
		report := r.report()
		assert.True(r, report.Windows)
		assert.Empty(r, report.Faults)
	})
}

func TestWindowsThatEscapeTheTrialAreGivenUpAtFirstUse(t *testing.T) {
	simulate(t, simdev.BnxtRE(), simdev.BnxtRE(), func(r *rig) {
		r.clientSim.Fail("NewWindow", syscall.ENOMEM, 1)
		client, server := r.connect()
		require.True(r, r.report().Windows)
		assert.False(r, client.expose(server, ChunkSize).NeedsBind())
		assert.False(r, r.report().Windows)
	})
}

func TestFeaturesAreTriedOnce(t *testing.T) {
	onMLX5(t, func(r *rig) {
		for range 3 {
			r.mustLone().close()
			time.Sleep(2 * probeFor)
		}
		assert.Equal(r, 1, r.clientSim.Count("NewWindow"))
		assert.Equal(r, 2, r.clientSim.Count("Modify RTS"), "one loop for windows, and one for inline data")
	})
}

func TestDeviceTrialsFindNoFault(t *testing.T) {
	eachDevice(t, func(r *rig) {
		began := time.Now()
		report, err := r.client.examine(r.opts.Selector.Device)
		require.NoError(r, err)
		r.Logf("%+v, in %v", report, time.Since(began))
		client, server := r.connect()
		client.sendTo(server, Slot, pattern(SlotSize))

		dev := client.dev
		assert.Empty(r, dev.probe.faults.all())
		assert.Equal(r, !dev.attr.IWARP, dev.probe.inlineProved.Load())
		assert.Equal(r, dev.attr.Type2Windows, dev.probe.windowsProved)
	})
}

func TestOnlyMemoryThatAwaitsACompletionIsRelaxed(t *testing.T) {
	onMLX5(t, func(r *rig) {
		m, err := r.client.Map(mib)
		require.NoError(r, err)
		r.Cleanup(m.Close)
		e := r.mustLone()
		hooks := card.Installed[Host, QueuePair, Buffer, Memory, Pin, Target]()
		count := func(target *Target, err error) int {
			require.NoError(r, err)
			defer target.Close()
			return r.clientSim.Live().Relaxed
		}
		assert.Zero(r, count(e.Expose(ChunkSize, ChunkSize)))
		assert.Zero(r, count(e.Grant(m, m.Bytes(), true, true)))
		assert.Equal(r, 1, count(hooks.ExposeRelaxed(e.QueuePair, ChunkSize, ChunkSize)))
		r.client.budget.trim(true)
		assert.Equal(r, 1, count(e.dev.grant(m, m.Bytes(), card.Grant{Write: true, ForMessage: true}, false)))
		r.client.budget.trim(true)
		assert.Equal(r, 1, count(e.Landing(ChunkSize, ChunkSize)))

		e.borrow(Slot)
		e.borrow(Chunk)
		pin, err := e.Pin(m)
		require.NoError(r, err)
		defer pin.Release()
		assert.Equal(r, 3, r.clientSim.Live().Relaxed)
	})
}

func TestRefusedRelaxedOrderingIsAskedForOnce(t *testing.T) {
	p := simdev.MLX5()
	p.RefusesRelaxed = true
	simulate(t, p, p, func(r *rig) {
		e := r.mustLone()
		before := r.clientSim.Count("Register")
		e.borrow(Slot)
		e.borrow(Chunk)
		assert.Equal(r, before+3, r.clientSim.Count("Register"))
		assert.Equal(r, []card.Feature{card.RelaxedOrdering}, failedFeatures(r.report().Faults))
	})
}

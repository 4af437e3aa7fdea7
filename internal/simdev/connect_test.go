package simdev

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

func TestMoveToRTRIsAsStrictAsHardware(t *testing.T) {
	run(t, QedrRoCE(), func(r *rig) {
		r.request(r.a, r.b)
		for want, spoil := range map[string]func(*verbs.QPAttr, *verbs.QPMask){
			"missing mask bits":   func(_ *verbs.QPAttr, m *verbs.QPMask) { *m &^= verbs.MaskMinRNRTimer },
			"surplus mask bits":   func(_ *verbs.QPAttr, m *verbs.QPMask) { *m |= verbs.MaskTimeout },
			"no way from state":   func(a *verbs.QPAttr, _ *verbs.QPMask) { a.State = verbs.StateRTS },
			"no such port":        func(a *verbs.QPAttr, _ *verbs.QPMask) { a.Path.Port = 0 },
			"a global route":      func(a *verbs.QPAttr, _ *verbs.QPMask) { a.Path.Global = false },
			"source GID":          func(a *verbs.QPAttr, _ *verbs.QPMask) { a.Path.SGIDIndex = 2 },
			"no such MTU":         func(a *verbs.QPAttr, _ *verbs.QPMask) { a.MTU = 1500 },
			"read depths":         func(a *verbs.QPAttr, _ *verbs.QPMask) { a.MaxReadsIn = 33 },
			"timer is out":        func(a *verbs.QPAttr, _ *verbs.QPMask) { a.MinRNRTimer = 32 },
			"partition key index": func(a *verbs.QPAttr, m *verbs.QPMask) { a.PKeyIndex, *m = 1, *m|verbs.MaskPKeyIndex },
		} {
			attr, mask := r.b.attr(verbs.StateRTR)
			spoil(&attr, &mask)
			assert.Equal(r, syscall.EINVAL, r.b.qp.Modify(&attr, mask))
			r.violated(want)
		}
		r.b.move(verbs.StateRTR)
	})
}

func TestIWARPTakesNoPath(t *testing.T) {
	run(t, QedrIWARP(), func(r *rig) {
		r.request(r.a, r.b)
		attr, mask := r.b.attr(verbs.StateRTR)
		attr.MTU = 1024
		assert.Equal(r, syscall.EINVAL, r.b.qp.Modify(&attr, mask|verbs.MaskMTU))
		r.violated("surplus mask bits")
	})
}

func TestReachingRTSProvesNothing(t *testing.T) {
	for name, spoil := range map[string]func(*verbs.QPAttr){
		"another RoCE version":    func(a *verbs.QPAttr) { a.Path.SGIDIndex-- },
		"a link-local source":     func(a *verbs.QPAttr) { a.Path.SGIDIndex = 1 },
		"another queue pair":      func(a *verbs.QPAttr) { a.DestQP++ },
		"another sequence number": func(a *verbs.QPAttr) { a.RecvPSN++ },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, QedrRoCE(), func(r *rig) {
				r.request(r.a, r.b)
				attr, mask := r.b.attr(verbs.StateRTR)
				spoil(&attr)
				require.NoError(r, r.b.qp.Modify(&attr, mask))
				r.finish(r.a, r.b)
				r.b.receive(1)
				r.a.post(r.a.send(1))
				assert.Equal(r, verbs.RetryExceeded, r.a.wait().Status)
				r.b.polls()
			})
		})
	}
}

func TestUnequalMTUsShowOnlyOnLargeMessages(t *testing.T) {
	small := QedrRoCE()
	small.MTU = 1024
	runOn(t, MLX5(), small, func(r *rig) {
		r.connect(r.a, r.b)
		assert.Equal(r, []int{4096, 1024}, []int{r.a.QPs()[0].MTU, r.b.QPs()[0].MTU})
		r.b.receive(2)
		r.a.post(r.a.send(1024), r.a.send(1025))
		assert.Equal(r, verbs.Success, r.a.wait().Status)
		assert.Equal(r, verbs.RetryExceeded, r.a.wait().Status)
	})
}

func TestPrivateDataIsBoundedAndMayBePadded(t *testing.T) {
	for length, p := range map[int]Profile{56: MLX5(), 2: IRDMA()} {
		run(t, p, func(r *rig) {
			r.a.resolve(r.b.listen(1))
			param := r.a.param()
			param.PrivateData = make([]byte, 57)
			require.Equal(r, syscall.EINVAL, r.a.id.Connect(r.Context(), param))
			r.violated("private data")

			param.PrivateData, param.ReadsIn, param.ReadsOut = []byte("hi"), 2, 3
			require.NoError(r, r.a.id.Connect(r.Context(), param))
			seen := r.b.takeRequest()
			assert.Equal(r, append([]byte("hi"), make([]byte, length-2)...), seen.PrivateData)
			assert.Equal(r, []uint8{3, 2}, []uint8{seen.ReadsIn, seen.ReadsOut})
		})
	}
}

func TestStepsOutOfOrderAreViolations(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		assert.Equal(r, syscall.EINVAL, r.a.newID().Connect(r.Context(), r.a.param()))
		r.request(r.a, r.b)
		assert.Equal(r, syscall.EINVAL, r.b.id.Accept(r.b.param()))
		r.b.move(verbs.StateRTR)
		require.NoError(r, r.b.id.Accept(r.b.param()))
		assert.Equal(r, syscall.EINVAL, r.a.id.Establish())
		r.violated(`Connect in state "idle"`, "Accept before RTR", "Establish before RTS")
	})
}

func TestOnlyIWARPRefusesRequestsBeyondTheBacklog(t *testing.T) {
	for _, p := range []Profile{MLX5(), IRDMA()} {
		run(t, p, func(r *rig) {
			to := r.b.listen(1)
			for _, dialler := range []*end{r.a, r.a.another()} {
				dialler.resolve(to)
				require.NoError(r, dialler.id.Connect(r.Context(), dialler.param()))
			}
			if r.b.takeRequest(); p.IWARP {
				assert.Equal(r, -int(syscall.ECONNREFUSED), r.a.expect(verbs.CMRejected).Status)
			} else {
				r.b.another().takeRequest()
			}
		})
	}
}

func TestBindingAddresses(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		taken := r.a.listen(1)
		assert.Equal(r, syscall.EADDRINUSE, r.a.newID().Bind(taken))
		assert.Equal(r, syscall.EADDRNOTAVAIL, r.a.newID().Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), taken.Port())))
		assert.Equal(r, syscall.EADDRNOTAVAIL, r.b.newID().Bind(taken))

		loopback := r.a.newID()
		require.NoError(r, loopback.Bind(netip.MustParseAddrPort("127.0.0.1:0")))
		device, _ := loopback.Device()
		assert.Empty(r, device)
	})
}

func TestDisconnectionFlushesOnlyOnIWARP(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		r.b.receive(1)
		require.NoError(r, r.a.id.Disconnect())
		r.a.expect(verbs.CMDisconnected)
		r.b.expect(verbs.CMDisconnected)
		if p.IWARP {
			r.b.polls(verbs.Flushed)
		} else {
			r.b.polls()
		}
	})
}

func TestWhatEachDeviceGrants(t *testing.T) {
	want := map[string]struct {
		verbs.QPCaps
		error
	}{
		"mlx5":       {QPCaps: verbs.QPCaps{SendDepth: 6, RecvDepth: 4, Inline: 124}},
		"bnxt_re":    {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3, Inline: 64}},
		"mana":       {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3, Inline: 64}},
		"hfi1":       {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3}},
		"qedr_roce":  {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3, Inline: 256}},
		"qedr_iwarp": {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3, Inline: 128}},
		"qib":        {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3}},
		"cxgb4":      {QPCaps: verbs.QPCaps{SendDepth: 5, RecvDepth: 3, Inline: 280}},
		"irdma":      {error: syscall.EINVAL},
		"efa":        {error: syscall.EOPNOTSUPP},
	}
	for _, p := range Profiles() {
		dev, err := NewFabric().NewHost(p).Open(p.Name + "_0")
		require.NoError(t, err)
		cq, err := dev.NewCQ(8, 0)
		require.NoError(t, err)
		qp, err := dev.NewQP(cq, verbs.QPCaps{SendDepth: 5, RecvDepth: 3, Inline: 64}, 0)
		if require.Equal(t, want[p.Name].error, err, p.Name); err == nil {
			assert.Equal(t, want[p.Name].QPCaps, qp.Caps(), p.Name)
		}
	}
}

package doctor

import (
	"context"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wire"
)

// serve starts a peer whose application must get no bytes on any connection, and returns its address.
func serve(t *testing.T, peer *rig.Party) string {
	l := peer.ListenOnLoopback(t)
	var serving sync.WaitGroup
	serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			n, _ := io.Copy(io.Discard, c)
			assert.Zero(t, n)
			c.Close()
		}
	})
	t.Cleanup(func() {
		l.Close()
		serving.Wait()
	})
	return l.Addr().String()
}

// railFindings lists the findings on rails, as "subject status cause".
func railFindings(report Report) string {
	var list []string
	for _, f := range report.Findings {
		if f.Check == checkRails {
			list = append(list, strings.TrimSpace(f.Subject+" "+string(f.Status)+" "+f.Cause))
		}
	}
	return strings.Join(list, ", ")
}

func TestEachRailIsProvedByItself(t *testing.T) {
	fast := rig.RoCE(100)
	two := rig.Apart(fast, fast)
	for name, c := range map[string]struct {
		own, peers []simdev.Profile
		spoil      func(s *simulation, peer *rig.Party)
		want, says string
	}{
		"one rail":   {two[:1], two[:1], nil, "", ""},
		"sound ones": {two, two, nil, "mlx5_0:1 ok, mlx5_1:1 ok", "mlx5_1:1: the rail to the peer's mlx5_1:1 runs at 100 Gb/s"},
		"two ports to one": {rig.Devices(fast, fast), two[:1], nil,
			"mlx5_0:1 ok, mlx5_1:1 ok", "mlx5_1:1: the rail to the peer runs"},
		"large packets are lost": {two, two, func(_ *simulation, peer *rig.Party) { peer.Sim.DropOver("mlx5_0", 1024) },
			"mlx5_0:1 warning path_mtu, mlx5_1:1 ok", "mlx5_0:1 is dead, at the step proof"},
		"a cut": {rig.Apart(fast, rig.RoCE(25)), two, func(_ *simulation, peer *rig.Party) { peer.Sim.Cut("mlx5_1") },
			"mlx5_0:1 ok, mlx5_1:1 warning roce_blocked", "is dead, at the step connect"},
		"the peer's port is down": {two, two, func(_ *simulation, peer *rig.Party) { peer.Sim.SetPortState("mlx5_1", verbs.PortDown) },
			"mlx5_0:1 ok, mlx5_1:1 warning no_rail", "leads to none"},
		"a low rate at the peer": {two, rig.Apart(rig.RoCE(25), fast), nil,
			"mlx5_0:1 warning slow_rail, mlx5_1:1 ok", "runs at 25 Gb/s, and the rail from mlx5_1:1 at 100 Gb/s"},
		"protocols are not compared": {rig.Apart(rig.RoCE(25), rig.InfiniBand(200)), rig.Apart(rig.RoCE(25), rig.InfiniBand(200)), nil,
			"mlx5_0:1 ok, mlx5_1:1 ok", "runs at 200 Gb/s"},
		"a long delay": {two, two, func(s *simulation, _ *rig.Party) {
			s.lagMargin = usualLagMargin
			s.sim.SetLink("mlx5_1", simdev.Link{Latency: 200 * time.Millisecond})
		}, "mlx5_0:1 ok, mlx5_1:1 warning slow_rail", "is slow: its proof took"},
		"a peer of release 1": {two, two, func(_ *simulation, peer *rig.Party) { peer.Lack(wire.Rails) }, "skipped", "knows nothing of rails"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := simulate(t, c.own...)
			s.lagMargin = time.Hour // A busy host must not decide the other cases.
			peer := rig.NewParty(t, s.fabric.NewHost(c.peers...), conn.Config{})
			require.True(t, s.settings())
			ports := s.survey()
			if c.spoil != nil {
				c.spoil(s, peer)
			}
			works := s.path(t.Context(), serve(t, peer), ports)
			report := Report{Findings: s.findings}
			assert.True(t, works, "%s", report)
			assert.Equal(t, c.want, railFindings(report), "%s", report)
			assert.Contains(t, report.String(), c.says)
		})
	}
}

func TestLagNeedsBothTheFactorAndTheMargin(t *testing.T) {
	const us, ms = time.Microsecond, time.Millisecond
	p := pathCheck{exam: &exam{lagMargin: usualLagMargin}}
	for proofs, lags := range map[[2]time.Duration]bool{{50 * us, ms}: false, {50 * us, 3 * ms}: true, {10 * ms, 40 * ms}: false, {10 * ms, 50 * ms}: true} {
		trials := []railTrial{{proof: proofs[0]}, {proof: proofs[1]}, {err: io.EOF}}
		assert.Nil(t, p.outrunning(trials[0], trials))
		assert.Equal(t, lags, p.outrunning(trials[1], trials) != nil, "%v", proofs)
	}
}

func TestInterruptionIsNotTakenForADeadRail(t *testing.T) {
	two := rig.Apart(rig.RoCE(100), rig.RoCE(100))
	s := simulate(t, two...)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	newTransport := s.transport
	s.transport = func(cfg conn.Config) (*conn.Transport, error) {
		if s.findings[len(s.findings)-1].Check == checkProof {
			cancel()
		}
		return newTransport(cfg)
	}
	report := s.run(ctx, serve(t, rig.NewParty(t, s.fabric.NewHost(two...), conn.Config{})))
	assert.False(t, report.OK)
	assert.Equal(t, "failed rails interrupted", complaints(report.Findings))
}

func TestOnlyTheListedPortsAreChecked(t *testing.T) {
	for list, want := range map[string]struct{ ports, complaints string }{
		"mlx5_2, MLX5_0:1":       {"mlx5_2:1 mlx5_0:1", ""},
		"mlx5_1,mlx5_1:1,mlx5_1": {"mlx5_1:1", ""},
		"mlx5_9,mlx5_1":          {"mlx5_1:1", "warning devices wrong_device"},
		"mlx5_0:2,mlx5_1":        {"mlx5_1:1", "warning ports wrong_device"},
		"mlx5_8,mlx5_9":          {"", "failed devices wrong_device, failed devices wrong_device, skipped loopback"},
		"mlx5_0,":                {"", "failed settings bad_setting"},
	} {
		s := simulate(t, simdev.MLX5(), simdev.MLX5(), simdev.MLX5())
		s.cfg.Device = list
		report := s.run(t.Context(), "")
		var looped []string
		for _, f := range report.Findings {
			if f.Check == checkLoopback && f.Status == Passed {
				looped = append(looped, f.Subject)
			}
		}
		assert.Equal(t, want.ports, strings.Join(looped, " "), list)
		assert.Equal(t, want.complaints, complaints(report.Findings), list)
	}
}

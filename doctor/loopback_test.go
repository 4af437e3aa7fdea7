package doctor

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

const largeWays = "256 KiB by rendezvous, 128 KiB in place, 128 KiB by Put, 128 KiB by Get"

func TestLoopbackGoesEveryWayOnEveryProfile(t *testing.T) {
	warnings := map[string]string{"bnxt_re": "warning loopback no_windows", "mana": "warning loopback no_inline"}
	for _, profile := range simdev.Profiles() {
		if profile.NoRC {
			continue
		}
		t.Run(profile.Name, func(t *testing.T) {
			s := simulate(t, profile)
			s.sim.SetLockLimit(ampleLockLimit)
			report := s.run(t.Context(), "")
			assert.True(t, report.OK)
			assert.Equal(t, warnings[profile.Name], complaints(report.Findings), "%s", report)
			assert.Contains(t, report.String(), largeWays)
			assert.Equal(t, profile.Inline > 0 && !profile.IgnoresInline, strings.Contains(report.String(), "16 B inline"))
		})
	}
}

func TestDeviceLoopbackGoesEveryWay(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		report := Run(t.Context(), conn.Config{Device: device}, "")
		t.Log(report)
		assert.Empty(t, complaints(report.Findings))
		assert.Contains(t, report.String(), "4 KiB eagerly, 16 B inline, "+largeWays)
		assert.Contains(t, report.String(), device+": an idle connection pins ")
	})
}

func TestLoopbackWarnsOfWhatFellBack(t *testing.T) {
	four := func(cause string) string { return strings.Repeat(", warning loopback "+cause, 4)[2:] }
	altered := func(change func(*simdev.Profile)) simdev.Profile { return rig.Altered(simdev.MLX5(), change) }
	for name, c := range map[string]struct {
		profile simdev.Profile
		spoil   func(*simulation)
		want    string
		says    []string
	}{
		"a device that runs out of windows": {simdev.MLX5(), func(s *simulation) { s.sim.Fail("NewWindow", syscall.EIO, -1) }, four("device"),
			[]string{"not go by rendezvous", "not go in place", "not go by Put", "not go by Get", "allocate a memory window on mlx5_0"}},
		"a low limit": {simdev.QIB(), func(s *simulation) { s.sim.SetLockLimit(256 << 10) },
			"warning memory memlock, warning memory memlock, " + four("memlock"),
			[]string{"limit of 256 KiB (a budget of 192 KiB) leaves too little"}},
		"a small budget": {simdev.QIB(), func(s *simulation) { s.cfg.MaxPinned = 128 << 10 }, "warning memory budget, " + four("budget"),
			[]string{"the budget of 128 KiB leaves too little"}},
		"no binds": {altered(func(p *simdev.Profile) { p.RefusesBinds = true }), nil, "warning loopback no_windows",
			[]string{"bind a memory window", largeWays}},
		"no relaxed ordering": {altered(func(p *simdev.Profile) { p.RefusesRelaxed = true }), nil, "warning loopback no_relaxed_ordering",
			[]string{largeWays}},
		"inline sends that only a link can try": {rig.Altered(simdev.IRDMA(), func(p *simdev.Profile) { p.IgnoresInline = true }), nil,
			"warning loopback no_inline", []string{"4 KiB eagerly, " + largeWays}},
		"settings that would hide a way": {simdev.MLX5(), func(s *simulation) {
			s.cfg = conn.Config{LazyRDMA: true, EagerLimit: 1 << 30, MaxMessage: 1}
		}, "", []string{largeWays}},
	} {
		t.Run(name, func(t *testing.T) {
			s := simulate(t, c.profile)
			if c.spoil != nil {
				c.spoil(s)
			}
			report := s.run(t.Context(), "")
			assert.True(t, report.OK)
			assert.Equal(t, c.want, complaints(report.Findings), "%s", report)
			for _, text := range c.says {
				assert.Contains(t, report.String(), text)
			}
		})
	}
}

func TestLoopbackJudgesAWayByItsOutcome(t *testing.T) {
	defer func(all []way) { ways = all }(ways)
	for want, move := range map[string]func(*simulation, context.Context, pair, int) (int64, error){
		"failed loopback corrupted": func(_ *simulation, ctx context.Context, p pair, n int) (int64, error) {
			return onWindow(ctx, p, n, func(conn.Handle, []byte) error { return nil })
		},
		"warning loopback fell_back": func(*simulation, context.Context, pair, int) (int64, error) { return 0, nil },
		"warning loopback device": func(s *simulation, ctx context.Context, p pair, n int) (int64, error) {
			s.sim.Fail("Post", syscall.EIO, -1)
			return moveByGet(ctx, p, n)
		},
	} {
		s := simulate(t, simdev.MLX5())
		ways = []way{eagerly, {name: "by Get", size: bufferSize, messages: true,
			move: func(ctx context.Context, p pair, n int) (int64, error) { return move(s, ctx, p, n) }}}
		report := s.run(t.Context(), "")
		assert.Equal(t, want, complaints(report.Findings), "%s", report)
		assert.Equal(t, strings.HasPrefix(want, "warning"), report.OK)
	}
}

func TestLittleLockedMemoryIsNeverBlamedOnTheDevice(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE(), simdev.QedrIWARP(), simdev.IRDMA(), simdev.QIB()} {
		for _, kib := range []int64{0, 4, 8, 16, 32, 48, 64, 128} {
			t.Run(fmt.Sprintf("%s/%d", profile.Name, kib), func(t *testing.T) {
				t.Parallel()
				s := simulate(t, profile)
				s.sim.SetLockLimit(kib << 10)
				report := s.run(t.Context(), "")
				assert.Contains(t, complaints(report.Findings), "loopback memlock")
				for _, f := range report.Findings {
					if f.Cause != "" {
						assert.Equal(t, "memlock", f.Cause, f.Summary)
						assert.Contains(t, f.Summary, "locked-memory limit")
					}
				}
			})
		}
	}
}

func TestRefusedQueuesAreNotBlamedOnAnAmpleLimit(t *testing.T) {
	s := simulate(t, simdev.QedrRoCE())
	s.sim.SetLockLimit(ampleLockLimit)
	s.sim.Fail("NewCQ", nil, -1)
	report := s.run(t.Context(), "")
	assert.Equal(t, "warning memory device, failed loopback device", complaints(report.Findings), "%s", report)
}

func TestCapacityNamesTheDeviceAndCountsItsRings(t *testing.T) {
	for _, c := range []struct {
		profile          simdev.Profile
		limit            int64
		maxPinned        string
		complaints, says string
	}{
		{simdev.MLX5(), 8 << 20, "", "",
			"mlx5_0: an idle connection pins 20 KiB, with rings of 16 KiB; the locked-memory limit of 8 MiB (a budget of 6 MiB) holds 306 of them"},
		{simdev.BnxtRE(), 8 << 20, "", "", "bnxt_re_0: an idle connection pins 48 KiB, with rings of 44 KiB"},
		{simdev.QIB(), 8 << 20, "", "", "pins 4 KiB, with no rings in locked memory"},
		{simdev.MLX5(), 1 << 30, "", "", "; the budget of 256 MiB holds 13106"},
		{simdev.MLX5(), 8 << 20, "1MiB", "warning memory budget", "; the budget of 1 MiB holds 50"},
	} {
		t.Setenv("VERBLINE_MAX_PINNED", c.maxPinned)
		s := simulate(t, c.profile)
		s.sim.SetLockLimit(c.limit)
		require.True(t, s.settings())
		s.survey()
		assert.Equal(t, c.complaints, complaints(s.findings))
		assert.Contains(t, Report{Findings: s.findings}.String(), c.says)
	}
}

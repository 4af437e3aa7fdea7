package failover

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/verbs"
)

var (
	faultRuns = flag.Int("fault-runs", 200, "how many seeds TestRandomFaultsLoseNothing tries")
	faultSeed = flag.Int("fault-seed", 1, "the first of them")
)

// eachSeed runs test in a bubble for each seed. That decides everything but the
// order in which goroutines run at one instant.
func eachSeed(t *testing.T, runs int, test func(t *testing.T, seed uint64)) {
	for seed := *faultSeed; seed < *faultSeed+runs; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, uint64(seed)) })
		})
	}
}

func TestRandomFaultsLoseNothing(t *testing.T) {
	var runs, failovers, repeats, checked int64
	eachSeed(t, *faultRuns, func(t *testing.T, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 100))
		b, link, limits := randomBubble(t, r)
		var talks []func() error
		var servers []net.Conn
		for i := range 1 + r.Uint64N(2) {
			client, server := b.Connect(b.Client)
			servers = append(servers, server)
			talks = append(talks,
				func() error { _, err := soak.Talk(client, 2*seed+i, true, limits); return err },
				func() error { _, err := soak.Talk(server, 2*seed+i, false, limits); return err })
		}
		underFaults(b, r, link, talks...)

		runs++
		for _, server := range servers {
			stats := rig.StatsOf(t, server)
			failovers, repeats, checked = failovers+stats.Failovers, repeats+max(stats.Failovers-1, 0), checked+stats.BytesReceived
		}
	})
	t.Logf("the servers saw %d failovers, %d of them after a return to RDMA, and took %d bytes", failovers, repeats, checked)
	if runs >= 100 {
		assert.Greater(t, failovers, runs/2)
		assert.Greater(t, repeats, runs/20)
	}
}

// randomBubble also returns a link, for when the connections have been made.
func randomBubble(t *testing.T, r *rand.Rand) (*rig.Bubble, simdev.Link, soak.Limits) {
	config := func() conn.Config {
		return conn.Config{EagerLimit: oneOf(r, 0, 1, 2*KiB), MaxPinned: oneOf[int64](r, 0, 0, 160*KiB, 640*KiB)}
	}
	profile := oneOf(r, simdev.MLX5, simdev.QedrRoCE, simdev.QedrIWARP, simdev.QIB, simdev.IRDMA, simdev.CXGB4)()
	profile.GrantedQPWR = oneOf(r, 0, 0, 4, 8)
	b := rig.NewBubble(t, rig.NewFabric(t), profile, config(), config())
	b.TCPLatency = oneOf(r, 0, hop, 20*time.Millisecond)
	b.Fabric.SetRetryTime(oneOf(r, 50*time.Millisecond, 4*time.Second))
	return b, oneOf(r, simdev.Link{}, simdev.Link{Latency: hop, Jitter: hop}, simdev.Link{Latency: 5 * time.Millisecond, BitsPerSecond: 1e7}),
		soak.Limits{Bytes: oneOf(r, 4*KiB, 64*KiB, 64*KiB, 600*KiB), Pause: oneOf(r, time.Millisecond, 20*time.Second), Stall: time.Hour}
}

// underFaults runs the jobs at once, and requires them all to succeed.
func underFaults(b *rig.Bubble, r *rand.Rand, link simdev.Link, jobs ...func() error) {
	b.Fabric.SetLink(link)
	ctx, stop := context.WithCancel(b.Context())
	var faults, working sync.WaitGroup
	faults.Go(func() { misbehave(ctx, b, r) })
	errs := make([]error, len(jobs))
	for i, job := range jobs {
		working.Go(func() { errs[i] = job() })
	}
	working.Wait()
	stop()
	faults.Wait()
	require.NoError(b, errors.Join(errs...), "on %s, %+v", b.Profile.Name, link)
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// misbehave causes one fault after another, and mends each, until ctx ends.
func misbehave(ctx context.Context, b *rig.Bubble, r *rand.Rand) {
	wait := func(most time.Duration) {
		select {
		case <-ctx.Done():
		case <-time.After(oneOf(r, soak.Size(r, most), time.Duration(r.Int64N(int64(most))))):
		}
	}
	b.Fabric.BreakAfter(soak.Size(r, 200))
	for wait(time.Millisecond); ctx.Err() == nil; wait(8 * time.Second) {
		p, mend := oneOf(r, b.Client, b.Server), b.Fabric.Repair
		switch r.IntN(7) {
		case 0:
			b.Fabric.BreakAfter(soak.Size(r, 50))
		case 1:
			p.Sim.FailCall(soak.Size(r, 100))
		case 2:
			b.Fabric.Cut()
		case 3:
			b.Fabric.Mute()
		case 4:
			p.Sim.Remove(p.Device)
			mend = func() { p.Sim.Restore(p.Device) }
		case 5:
			p.Sim.SetPortState(p.Device, verbs.PortDown)
			mend = func() { p.Sim.SetPortState(p.Device, verbs.PortActive) }
		case 6:
			p.Pause(true)
			mend = func() { p.Pause(false) }
		}
		wait(8 * time.Second)
		mend()
	}
}

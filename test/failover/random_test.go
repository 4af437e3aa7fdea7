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
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/soak"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wire"
)

var (
	faultRuns = flag.Int("fault-runs", 100, "how many seeds TestRandomFaultsLoseNothing tries")
	faultSeed = flag.Int("fault-seed", 1, "the first of them")
)

// eachSeed runs test for each seed. In virtual time that decides everything but the
// order in which goroutines run at one instant. In real time the runs mostly
// sleep, so several go at once.
func eachSeed(t *testing.T, clock *rig.Clock, runs int, test func(t *testing.T, seed uint64)) {
	atOnce := 1
	if clock.IsReal() {
		atOnce = 4
	}
	_ = rig.InParallel(runs, atOnce, func(i int) error { // Each reports its own failure.
		seed := uint64(*faultSeed + i)
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			clock.Run(t, func(t *testing.T) { test(t, seed) })
		})
		return nil
	})
}

// A tally is what the servers of the random runs saw.
type tally struct {
	mu                                sync.Mutex
	runs, failovers, repeats, checked int64
	lateStarts, moves                 int64
}

// sometimesLate makes a connection, which one time in three begins on the TCP link.
func (t *tally) sometimesLate(b *rig.Bubble, r *rand.Rand, between hosts, connect func(want rig.Carrier)) {
	if r.IntN(3) > 0 || between == strictRails {
		connect(rig.RDMA)
		return
	}
	p := oneOf(r, b.Client, b.Server)
	p.Sim.Fail("Modify INIT", nil, -1)
	connect(rig.TCP)
	p.Sim.Fail("Modify INIT", nil, 0)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lateStarts++
}

func (t *tally) addRun(servers ...conn.ConnStats) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.runs++
	for _, stats := range servers {
		t.failovers += stats.Failovers
		t.repeats += max(stats.Failovers-1, 0)
		if stats.MovesToRDMA > stats.Failovers {
			t.moves++
		}
		t.checked += stats.BytesReceived
	}
}

func (t *tally) String() string {
	return fmt.Sprintf("the servers saw %d failovers, %d of them after a return to RDMA, and took %d bytes; "+
		"%d connections began on TCP, and %d of those ended on RDMA", t.failovers, t.repeats, t.checked, t.lateStarts, t.moves)
}

func TestRandomFaultsLoseNothing(t *testing.T) {
	seen := talkUnderRandomFaults(t, rig.VirtualTime, onePort, *faultRuns)
	if seen.runs >= 100 {
		assert.Greater(t, seen.failovers, seen.runs/2)
		assert.Greater(t, seen.repeats, seen.runs/20)
		assert.Greater(t, seen.moves, seen.runs/50)
	}
}

func talkUnderRandomFaults(t *testing.T, clock *rig.Clock, between hosts, runs int) *tally {
	seen := new(tally)
	eachSeed(t, clock, runs, func(t *testing.T, seed uint64) {
		r := rand.New(rand.NewPCG(seed, 100))
		b, link, limits := randomBubble(t, clock, between, r)
		var talks []func() error
		var servers []net.Conn
		for i := range 1 + r.Uint64N(2) {
			var client, server net.Conn
			seen.sometimesLate(b, r, between, func(want rig.Carrier) { client, server = b.ConnectOn(want, b.Client) })
			servers = append(servers, server)
			talks = append(talks,
				func() error { _, err := soak.Talk(client, 2*seed+i, true, limits); return err },
				func() error { _, err := soak.Talk(server, 2*seed+i, false, limits); return err })
		}
		underFaults(b, r, link, talks...)

		var stats []conn.ConnStats
		for _, server := range servers {
			stats = append(stats, rig.StatsOf(t, server))
		}
		seen.addRun(stats...)
	})
	t.Log(seen)
	return seen
}

// hosts says what a random run is between.
type hosts int

const (
	onePort hosts = iota
	autoRails
	strictRails
)

// randomBubble also returns a link, for when the connections have been made.
func randomBubble(t *testing.T, clock *rig.Clock, between hosts, r *rand.Rand) (*rig.Bubble, simdev.Link, soak.Limits) {
	config := func() conn.Config {
		cfg := conn.Config{EagerLimit: oneOf(r, 0, 1, 2*KiB), MaxPinned: oneOf[int64](r, 0, 0, 160*KiB, 640*KiB)}
		if between != onePort && cfg.MaxPinned > 0 {
			cfg.MaxPinned += 384 * KiB // Tethers need room too.
		}
		if between == strictRails {
			cfg.Mode, cfg.PathTimeout = conn.RequireRDMA, 5*time.Minute // Faults may follow each other on both rails.
		}
		return cfg
	}
	profile := oneOf(r, simdev.MLX5, simdev.QedrRoCE, simdev.QedrIWARP, simdev.QIB, simdev.IRDMA, simdev.CXGB4)()
	profile.GrantedQPWR = oneOf(r, 0, 0, 4, 8)
	ports := rig.Devices(profile)
	if between != onePort {
		ports = rig.Apart(profile, profile)
	}
	b := clock.NewBubbleOn(t, rig.NewFabric(t), ports, ports, config(), config())
	b.Server.Lack(oneOf(r, 0, 0, 0, wire.TailAtClose))
	b.TCPLatency = clock.Scale(oneOf(r, 0, hop, 20*time.Millisecond))
	b.Fabric.SetRetryTime(clock.Scale(oneOf(r, 50*time.Millisecond, 4*time.Second)))
	link := oneOf(r, simdev.Link{}, simdev.Link{Latency: hop, Jitter: hop}, simdev.Link{Latency: clock.Scale(5 * time.Millisecond), BitsPerSecond: 1e7})
	return b, link, soak.Limits{
		Bytes: oneOf(r, 4*KiB, 64*KiB, 64*KiB, 600*KiB),
		Pause: clock.Scale(oneOf(r, time.Millisecond, 20*time.Second)),
		Stall: clock.Limit(time.Hour),
	}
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
		case <-time.After(b.Clock.Scale(oneOf(r, soak.Size(r, most), time.Duration(r.Int64N(int64(most)))))):
		}
	}
	// A tether needs memory, which a failed call may be taken to rule out. It also needs
	// endpoints, which a connection that began on TCP may lack.
	mayLoseSockets := len(b.Client.Stats().Fallbacks) == 0
	b.Fabric.BreakAfter(soak.Size(r, 200))
	for wait(time.Millisecond); ctx.Err() == nil; wait(8 * time.Second) {
		p, mend := oneOf(r, b.Client, b.Server), b.Fabric.Repair
		if len(b.OtherPorts) > 0 && r.IntN(3) > 0 {
			harmARail(b, r, mayLoseSockets, wait)
			continue
		}
		switch r.IntN(7) {
		case 0:
			b.Fabric.BreakAfter(soak.Size(r, 50))
		case 1:
			p.Sim.FailCall(soak.Size(r, 100))
			mayLoseSockets = false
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

// harmARail causes a fault on one rail, on the sockets' path or on both, and mends it.
func harmARail(b *rig.Bubble, r *rand.Rand, mayLoseSockets bool, wait func(most time.Duration)) {
	rail := b.Rail(r.IntN(2))
	oneOf(r, rig.Rail.Cut, rig.Rail.Mute, rig.Rail.Remove, rig.Rail.Down, func(rig.Rail) {})(rail)
	socketsToo := r.IntN(2) == 0
	b.Client.CutSockets(socketsToo)
	wait(8 * time.Second)
	if socketsToo && mayLoseSockets && r.IntN(4) == 0 {
		time.Sleep(b.Clock.Scale(10 * time.Second)) // No kernel gives up sooner, and the other rail has recovered by then.
		for _, s := range oneOf(r, b.Client, b.Server).Sockets {
			s.TimeOut()
		}
		time.Sleep(b.Clock.Scale(10 * time.Second))
	}
	rail.Repair()
	b.Client.CutSockets(false)
}

func TestRandomFaultsOnRailsLoseNothing(t *testing.T) {
	for name, between := range map[string]hosts{"Auto": autoRails, "RequireRDMA": strictRails} {
		t.Run(name, func(t *testing.T) {
			for _, seen := range []*tally{
				talkUnderRandomFaults(t, rig.VirtualTime, between, *faultRuns/4), sendUnderRandomFaults(t, rig.VirtualTime, between, *faultRuns/8),
			} {
				assert.GreaterOrEqual(t, seen.failovers, seen.runs/4)
			}
		})
	}
}

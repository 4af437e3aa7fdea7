package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/conn"
)

var errStalled = errors.New("no progress")

// A rank is one party to one run.
type rank struct {
	id        int
	plan      Plan
	benchmark *Benchmark
	transport *conn.Transport
	links     [][]*link // The first index is the peer. The second is the lane: which connection to it.
	children  []*link   // These lead down the binomial tree, lowest rank first.
	exposed   block     // Rank 0 exposes it in a one-sided benchmark.
	pieces    block     // It is the local side of rank 1's batches.
	step      step
	times     histogram

	ctx      context.Context // Its end interrupts every link.
	fail     context.CancelCauseFunc
	moved    atomic.Bool // There has been progress since watch last looked.
	ticked   atomic.Bool // watch has looked since the peer was last sent stillBusy.
	corrupt  atomic.Pointer[string]
	cleanups []func()
}

// newRank takes a plan that [Plan.WithDefaults] has passed.
func newRank(ctx context.Context, plan Plan, t *conn.Transport) *rank {
	r := &rank{plan: plan, transport: t, links: make([][]*link, plan.Ranks)}
	r.benchmark, _ = find(plan.Benchmark)
	r.ctx, r.fail = context.WithCancelCause(ctx)
	return r
}

func (r *rank) close() {
	var closing sync.WaitGroup
	r.fail(net.ErrClosed)
	for _, f := range slices.Backward(r.cleanups) {
		f()
	}
	// The links close concurrently, since each may wait for a frozen peer.
	for _, l := range slices.Concat(r.links...) {
		if l != nil {
			closing.Go(func() { _ = l.conn.Close() })
			if l.messages != nil {
				closing.Go(func() { _ = l.messages.Close() })
			}
		}
	}
	closing.Wait()
}

func (r *rank) onClose(f func()) { r.cleanups = append(r.cleanups, f) }

// adopt makes c one of the rank's links.
func (r *rank) adopt(c net.Conn, peer, lane int) *link {
	if r.links[peer] == nil {
		r.links[peer] = make([]*link, r.plan.Connections)
	}
	l := &link{conn: c, rank: r, peer: peer}
	r.links[peer][lane] = l
	context.AfterFunc(r.ctx, func() { interrupt(c) })
	r.progress()
	return l
}

func interrupt(c net.Conn) { _ = c.SetDeadline(time.Unix(1, 0)) }

func (r *rank) to(peer int) *link { return r.links[peer][0] }

// linked reports whether the run connects a rank to a lower one.
func (r *rank) linked(high, low int) bool {
	return low == 0 || low == parent(high) || r.benchmark.mesh
}

// watch fails the rank once it has made no progress for the plan's timeout.
// Deadlines would do the same, but at a cost to every message.
func (r *rank) watch() {
	const ticks = 4
	ticker := time.NewTicker(r.plan.Timeout / ticks)
	defer ticker.Stop()
	for quiet := 0; quiet < ticks; quiet++ {
		select {
		case <-ticker.C:
		case <-r.ctx.Done():
			return
		}
		r.ticked.Store(true)
		moved := r.moved.Swap(false)
		if moved {
			quiet = -1
		}
	}
	r.fail(fmt.Errorf("%w for %v: the peer is stopped or cut off, or needs a longer timeout", errStalled, r.plan.Timeout))
}

func (r *rank) progress() {
	if !r.moved.Load() {
		r.moved.Store(true)
	}
}

// foundCorrupt notes wrong data. The round goes on, so that all ranks learn of it.
func (r *rank) foundCorrupt(what string) { r.corrupt.CompareAndSwap(nil, &what) }

// together returns a step that runs the given ones at once.
func (r *rank) together(steps ...step) step {
	if len(steps) == 1 {
		return steps[0]
	}
	var running sync.WaitGroup
	errs := make([]error, len(steps))
	run := func(i, size int) {
		errs[i] = steps[i](size)
		if errs[i] != nil {
			r.fail(errs[i])
		}
	}
	var workers []chan int
	for i := 1; i < len(steps); i++ {
		sizes := make(chan int, 1)
		workers = append(workers, sizes)
		r.onClose(func() { close(sizes) })
		go func() {
			for size := range sizes {
				run(i, size)
				running.Done()
			}
		}()
	}
	return func(size int) error {
		running.Add(len(workers))
		for _, sizes := range workers {
			sizes <- size
		}
		run(0, size)
		running.Wait()
		for _, err := range errs {
			if err != nil {
				return err
			}
		}
		return nil
	}
}

// prepare makes a rank that has all its links ready for rounds.
func (r *rank) prepare() (err error) {
	for peer, lanes := range r.links {
		for lane, l := range lanes {
			l.sent, l.received = newPattern(r.id, peer, lane), newPattern(peer, r.id, lane)
		}
		if peer > r.id && parent(peer) == r.id {
			r.children = append(r.children, r.to(peer))
		}
	}
	if r.plan.API == Verbs {
		r.step, err = baseline(r)
		return err
	}
	if err := r.allocateBlocks(); err != nil {
		return err
	}
	if r.plan.API != Stream {
		if err := r.connectMessages(); err != nil {
			return err
		}
	}
	if r.benchmark.rights != 0 {
		r.step, err = oneSided(r)
		return err
	}
	r.step = r.benchmark.prepare(r)
	return nil
}

// measureRound does this rank's part in a round. The barriers keep every
// rank's bookkeeping out of the others' timed iterations.
func (r *rank) measureRound(ro round) (rep report, err error) {
	var before, after runtime.MemStats
	r.times = histogram{}
	if err := r.iterate(ro.Size, ro.Warmup, false); err != nil {
		return rep, err
	}
	runtime.ReadMemStats(&before)
	if err := r.arrive(); err != nil {
		return rep, err
	}
	rep.Counters.add(r.counters(), -1) // Once released, a peer can make this end send.
	if err := r.release(); err != nil {
		return rep, err
	}
	began := time.Now()
	if err := r.iterate(ro.Size, ro.Iterations, r.id != 0 || r.benchmark.Collective); err != nil {
		return rep, err
	}
	rep.Elapsed = time.Since(began)
	if err := r.barrier(); err != nil {
		return rep, err
	}
	rep.Counters.add(r.counters(), 1) // Only now has all that was written been sent.
	runtime.ReadMemStats(&after)
	rep.Allocations = int64(after.Mallocs - before.Mallocs)
	r.describe(&rep)
	return rep, nil
}

// iterate is the loop that is measured.
func (r *rank) iterate(size, count int, timed bool) error {
	var last time.Duration
	began := time.Now()
	for range count {
		if r.benchmark.Collective {
			if err := r.barrier(); err != nil {
				return err
			}
			last = time.Since(began)
		}
		if err := r.step(size); err != nil {
			return err
		}
		if timed {
			now := time.Since(began)
			r.times.add(now - last)
			last = now
		}
	}
	return nil
}

func (r *rank) counters() (sum Counters) {
	for _, lanes := range r.links {
		for _, l := range lanes {
			sum.add(countersOf(l.stats()), 1)
		}
	}
	return sum
}

func (r *rank) describe(rep *report) {
	if t := &r.times; t.count > 0 {
		rep.Clocks, rep.Mean, rep.Median, rep.P99 = 1, float64(t.sum)/float64(t.count), t.quantile(0.5), t.quantile(0.99)
	}
	if what := r.corrupt.Load(); what != nil {
		rep.Corrupt = *what
	}
	if r.plan.API == Verbs {
		rep.Counters = Counters{} // The stream carried only the barriers.
		return
	}
	for _, l := range slices.Concat(r.links...) {
		rep.Failovers += l.stats().Failovers
		info := l.info()
		switch {
		case info.RDMA:
			rep.OnRDMA++
		case info.SharedMemory:
			rep.OnShared++
		default:
			rep.OnTCP++
		}
		if info.Fallback != nil {
			rep.Fallback = info.Fallback.Error()
		}
	}
}

package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"slices"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/rdma"
)

// options are a benchmark's command line.
type options struct {
	benchmark    bench.Benchmark
	plan         bench.Plan
	config       conn.Config
	listen, peer string
	perProcess   int

	json, csv, counters, compare bool
	svg                          string

	flags *flagSet
}

const synopsis = `verbline %[1]s measures %[2]s.

  verbline %[1]s [FLAG...]                       all ends, as processes on this host
  verbline %[1]s [FLAG...] --listen [HOST]:PORT  serve any benchmark, with each client's settings
  verbline %[1]s [FLAG...] HOST:PORT             run against a listener

Sizes may be typed as 4096, 4k or 4KiB. Defaults are in brackets.
`

func (o *options) define() {
	b, p := o.benchmark, &o.plan
	f := newFlagSet(fmt.Sprintf(synopsis, b.Name, b.Summary))
	o.flags = f
	defaults, _ := bench.Plan{Benchmark: b.Name}.WithDefaults()

	f.heading("What to measure:")
	f.add("-m, --message-size [MIN:]MAX", fmt.Sprintf("sizes, doubling (%d:%d)", defaults.MinSize, defaults.MaxSize), sizeRange(&p.MinSize, &p.MaxSize))
	f.add("-i, --iterations N", "timed iterations for each size", number(&p.Iterations, 1, math.MaxInt32))
	f.add("-x, --warmup N", "untimed iterations before them", number(&p.Warmup, 0, math.MaxInt32))
	f.add("--time DURATION|off", "iterate less, so that a size takes about this long (1s; off with -i)", durationOrOff(&p.TimeLimit))
	window := "only for the benchmarks of bandwidth"
	if b.Batched {
		window = fmt.Sprintf("pieces in each batch; both ends pin this many of the largest size (%d)", defaults.Window)
	} else if b.Bandwidth {
		window = fmt.Sprintf("messages sent before waiting for the peer (%d)", defaults.Window)
	}
	f.add("-W, --window-size N", window, number(&p.Window, 1, math.MaxInt32))
	if b.Batched {
		f.add("--scattered", "shuffle the pieces, so that each is a request (in order, and so merged)", boolean(&p.Scattered))
	}
	if defaults.Connections > 1 {
		f.add("--connections N", fmt.Sprintf("connections between the two ends (%d)", defaults.Connections), number(&p.Connections, 1, math.MaxInt32))
	}
	if b.Collective {
		f.add("-n, --ranks N", "ranks, of which the listener is one (2)", number(&p.Ranks, 2, math.MaxInt32))
		f.add("--ranks-per-process N", "ranks in each process but the listener's (1)", number(&o.perProcess, 1, math.MaxInt32))
	}
	f.add("-c, --validation", "check every byte; the times include the checking", boolean(&p.Check))
	f.add("--api NAME", fmt.Sprintf("what moves the data, one of %v (%s)", b.APIs, defaults.API), text(&p.API))
	f.add("--compare", "run on RDMA, on TCP and on any baseline, and show them side by side", boolean(&o.compare))

	f.heading("Peers:")
	f.add("--listen [HOST]:PORT", "serve one client after another", text(&o.listen))
	f.add("--timeout DURATION", fmt.Sprintf("give up after this long without progress (%v)", defaults.Timeout), duration(&p.Timeout))

	f.addConfig(&o.config)

	f.heading("Output:")
	f.add("--counters", "add columns for transfers of each kind, copies, stalls and allocations", boolean(&o.counters))
	f.add("--json", "print an object a line", boolean(&o.json))
	f.add("--csv", "print comma-separated values", boolean(&o.csv))
	f.add("--svg FILE", "also draw the curves", text(&o.svg))
}

func parseOptions(b bench.Benchmark, args []string, stdout io.Writer) (*options, error) {
	o := &options{benchmark: b, plan: bench.Plan{Benchmark: b.Name}, perProcess: 1}
	o.define()
	rest, err := o.flags.parse(args, stdout)
	if err != nil {
		return nil, err
	}
	if err := o.resolve(rest); err != nil {
		return nil, usageError{err}
	}
	return o, nil
}

// resolve fills in what depends on more than one flag, and rejects contradictions.
func (o *options) resolve(addresses []string) (err error) {
	if o.flags.has("listen") {
		addresses = append(addresses, o.listen)
	} else if len(addresses) > 0 {
		o.peer = addresses[0]
	}
	for _, address := range addresses {
		if _, _, err := net.SplitHostPort(address); err != nil {
			return fmt.Errorf("%q is not an address: use HOST:PORT, such as node1:18515", address)
		}
	}
	if o.flags.has("x") && o.plan.Warmup == 0 {
		o.plan.Warmup = -1
	}
	o.plan, err = o.plan.WithDefaults()
	if err != nil {
		return err
	}
	// A run against a peer requires RDMA, so that a broken cluster cannot pass on TCP.
	// That mode would rule shared memory out, so with it the rows are checked instead.
	if !o.flags.has("mode") && (o.peer != "" || o.plan.API == bench.Verbs && o.listen == "") && !o.config.SharedMemory {
		o.config.Mode = conn.RequireRDMA
	}
	switch {
	case o.config.SharedMemory && (o.config.Mode != conn.Auto || o.plan.API == bench.Verbs):
		return errors.New("--shared-memory needs --mode auto, and another API than verbs")
	case len(addresses) > 1:
		return errors.New("give one address, to listen on or to run against")
	case o.json && o.csv:
		return errors.New("choose --json or --csv")
	case o.compare && (o.flags.has("mode") || o.plan.API == bench.Verbs):
		return errors.New("--compare chooses --mode, and adds --api verbs, by itself")
	case o.peer != "" && o.perProcess >= o.plan.Ranks:
		return fmt.Errorf("the listener is one of the %d ranks, so this process cannot bring %d", o.plan.Ranks, o.perProcess)
	case o.config.RDMAPort != 0 && o.plan.Ranks > 2 && (len(addresses) == 0 || o.perProcess > 1):
		return errors.New("ranks on one host cannot share --rdma-port")
	}
	return nil
}

// A pass is one sweep through the sizes.
type pass struct {
	config   conn.Config
	plan     bench.Plan
	accepted []string // Unless it is empty, a row on any other transport ends the run.
}

func (o *options) passes() []pass {
	with := func(mode conn.Mode, api bench.API) pass {
		p := pass{config: o.config, plan: o.plan}
		p.config.Mode, p.plan.API = mode, api
		p.config.SharedMemory = p.config.SharedMemory && mode == conn.Auto
		if p.config.SharedMemory && o.peer != "" && !o.flags.has("mode") {
			p.accepted = []string{"shm", "rdma", "rdma+shm"}
		}
		if api == bench.Verbs {
			p.plan.VerbsSpin, p.plan.VerbsTrafficClass = p.config.Spin, uint8(p.config.TrafficClass)
		}
		return p
	}
	if !o.compare {
		return []pass{with(o.config.Mode, o.plan.API)}
	}
	all := []pass{with(conn.RequireRDMA, o.plan.API), with(conn.TCPOnly, o.plan.API)}
	if slices.Contains(o.benchmark.APIs, bench.Verbs) {
		all = append(all, with(conn.RequireRDMA, bench.Verbs))
	}
	if !o.config.SharedMemory {
		return all
	}
	shared := with(conn.Auto, o.plan.API)
	shared.accepted = []string{"shm", "rdma+shm"}
	if o.config.Device == "" && rdma.System().Usable(rdma.Selector{}) != nil {
		return []pass{shared, with(conn.TCPOnly, o.plan.API)} // Shared memory is worth comparing on any host.
	}
	return append([]pass{shared}, all...)
}

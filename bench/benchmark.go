package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/verbline/verbline/conn"
)

// A Benchmark is one pattern of traffic.
type Benchmark struct {
	Name       string // Name is what a Plan calls it, such as "pingpong".
	Summary    string // Summary says in a few words what it measures.
	Bandwidth  bool   // Bandwidth is set if it reports MB/s rather than latency.
	Collective bool   // Collective is set if it runs on any number of ranks.
	Batched    bool   // Batched is set if an iteration is one GetBatch or PutBatch.
	APIs       []API  // APIs lists what it runs on. The first is the default.

	unit                int // This is the least size, and divides all others.
	maxSize             int
	warmup, iterations  int         // These are the defaults for small sizes.
	window, connections int         // These are the defaults of the Plan's fields.
	directions          int         // An iteration moves Plan.Window messages this many times.
	mesh                bool        // Every rank talks to every other.
	fixedSize           bool        // The only size is unit.
	rights              conn.Rights // A one-sided benchmark needs these to rank 0's memory.
	prepare             func(*rank) step
}

// A step is one rank's part in one iteration. It must not allocate.
type step func(size int) error

var (
	twoSided     = []API{Stream, Messages, Buffers}
	withBaseline = []API{Stream, Messages, Buffers, Verbs}
)

var benchmarks = []Benchmark{
	{
		Name: "pingpong", Summary: "latency, as half a round trip", APIs: withBaseline,
		unit: 1, maxSize: 4 << 20, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 2,
		prepare: pingpong,
	},
	{
		Name: "bw", Summary: "bandwidth one way", Bandwidth: true, APIs: withBaseline,
		unit: 1, maxSize: 4 << 20, warmup: 10, iterations: 100, window: 64, connections: 1, directions: 1,
		prepare: oneWay,
	},
	{
		Name: "bibw", Summary: "bandwidth both ways at once", Bandwidth: true, APIs: twoSided,
		unit: 1, maxSize: 4 << 20, warmup: 10, iterations: 100, window: 64, connections: 1, directions: 2,
		prepare: bothWays,
	},
	{
		Name: "rate", Summary: "bandwidth and message rate over many connections", Bandwidth: true, APIs: twoSided,
		unit: 1, maxSize: 64 << 10, warmup: 10, iterations: 100, window: 64, connections: 16, directions: 1,
		prepare: oneWay,
	},
	{
		Name: "put", Summary: "latency of writing to the peer's memory", APIs: []API{Messages, Buffers},
		unit: 1, maxSize: 4 << 20, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 1,
		prepare: put, rights: conn.MayPut | conn.MayGet,
	},
	{
		Name: "get", Summary: "latency of reading the peer's memory", APIs: []API{Messages, Buffers},
		unit: 1, maxSize: 4 << 20, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 1,
		prepare: get, rights: conn.MayGet,
	},
	{
		Name: "put-bw", Summary: "bandwidth of writing to the peer's memory", Bandwidth: true, Batched: true, APIs: []API{Buffers},
		unit: 1, maxSize: 4 << 20, warmup: 10, iterations: 100, window: 64, connections: 1, directions: 1,
		prepare: putBatches, rights: conn.MayPut | conn.MayGet,
	},
	{
		Name: "get-bw", Summary: "bandwidth of reading the peer's memory", Bandwidth: true, Batched: true, APIs: []API{Buffers},
		unit: 1, maxSize: 4 << 20, warmup: 10, iterations: 100, window: 64, connections: 1, directions: 1,
		prepare: getBatches, rights: conn.MayGet,
	},
	{
		Name: "acc", Summary: "latency of adding to a vector in the peer's memory", APIs: []API{Messages},
		unit: 8, maxSize: 4 << 20, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 1,
		prepare: accumulate, rights: conn.MayUpdate,
	},
	{
		Name: "get-acc", Summary: "latency of fetching and adding to a vector in the peer's memory", APIs: []API{Messages},
		unit: 8, maxSize: 4 << 20, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 1,
		prepare: getAccumulate, rights: conn.MayUpdate,
	},
	{
		Name: "fop", Summary: "latency of an atomic fetch-and-add", APIs: []API{Messages},
		unit: 8, maxSize: 8, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 1,
		prepare: fetchAdd, rights: conn.MayUpdate, fixedSize: true,
	},
	{
		Name: "cas", Summary: "latency of an atomic compare-and-swap", APIs: []API{Messages},
		unit: 8, maxSize: 8, warmup: 100, iterations: 10000, window: 1, connections: 1, directions: 1,
		prepare: compareAndSwap, rights: conn.MayUpdate, fixedSize: true,
	},
	{
		Name: "reduce", Summary: "latency of summing every rank's vector at rank 0", Collective: true, APIs: twoSided,
		unit: 4, maxSize: 1 << 20, warmup: 100, iterations: 1000, window: 1, connections: 1, directions: 1,
		prepare: reduce,
	},
	{
		Name: "scatterv", Summary: "latency of a message from rank 0 to each other rank", Collective: true, APIs: twoSided,
		unit: 1, maxSize: 1 << 20, warmup: 100, iterations: 1000, window: 1, connections: 1, directions: 1,
		prepare: scatter,
	},
	{
		Name: "alltoall", Summary: "latency of a message from every rank to each other rank", Collective: true, APIs: twoSided,
		unit: 1, maxSize: 1 << 20, warmup: 100, iterations: 1000, window: 1, connections: 1, directions: 1,
		prepare: allToAll, mesh: true,
	},
}

// Benchmarks lists what a [Plan] can name.
func Benchmarks() []Benchmark { return slices.Clone(benchmarks) }

// notABenchmark is in every release's refusal of a name, so clients look for it.
const notABenchmark = "is not a benchmark"

func find(name string) (*Benchmark, error) {
	var names []string
	for i := range benchmarks {
		if benchmarks[i].Name == name {
			return &benchmarks[i], nil
		}
		names = append(names, benchmarks[i].Name)
	}
	return nil, fmt.Errorf("%q %s: use one of %s", name, notABenchmark, strings.Join(names, ", "))
}

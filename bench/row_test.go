package bench

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

func rowOf(t *testing.T, plan Plan, path conn.Info, res result) Row {
	plan, err := plan.WithDefaults()
	require.NoError(t, err)
	b, err := find(plan.Benchmark)
	require.NoError(t, err)
	return newRow(b, plan, path, res)
}

func TestFiguresFollowTheOSUDefinitions(t *testing.T) {
	row := func(plan Plan, clocks int) Row {
		n := float64(clocks)
		total := report{Clocks: clocks, Mean: 8000 * n, Median: 4000 * n, P99: 16000 * n}
		return rowOf(t, plan, conn.Info{}, result{Round: round{Size: 1000}, Total: total})
	}
	r := row(Plan{Benchmark: "pingpong"}, 1)
	require.Equal(t, []float64{4, 2, 8}, []float64{r.Latency, r.MedianLatency, r.P99Latency})
	r = row(Plan{Benchmark: "bw"}, 1)
	require.Equal(t, []float64{8000, 16000, 4000}, []float64{r.Bandwidth, r.MedianBandwidth, r.P99Bandwidth})
	require.Equal(t, 16000.0, row(Plan{Benchmark: "bibw"}, 1).Bandwidth)
	require.Equal(t, 32e6, row(Plan{Benchmark: "rate", Connections: 4}, 1).MessageRate)
	require.Equal(t, 8.0, row(Plan{Benchmark: "put"}, 1).Latency)
	require.Equal(t, 8.0, row(Plan{Benchmark: "alltoall", Ranks: 5}, 5).Latency)
}

func TestRowIsRDMAOnlyIfEveryConnectionWas(t *testing.T) {
	plan, up := Plan{Benchmark: "rate"}, conn.Info{RDMA: true, Device: "rxe0"}
	require.Equal(t, "rdma", rowOf(t, plan, up, result{Total: report{Clocks: 1}}).Transport)
	require.Equal(t, "tcp", rowOf(t, plan, up, result{Total: report{Clocks: 1}, Failover: true}).Transport)

	partly := result{Total: report{Clocks: 1, OnTCP: 2, Fallback: "another rank's reason"}}
	row := rowOf(t, plan, up, partly)
	require.Equal(t, []string{"tcp", "rxe0", "another rank's reason"}, []string{row.Transport, row.Device, row.Fallback})
	require.Equal(t, "its own", rowOf(t, plan, conn.Info{Fallback: errors.New("its own")}, partly).Fallback)
}

func TestQuantilesAreWithinAFifthOfAPercent(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for bits := 2; bits < 54; bits++ {
		var h histogram
		samples := make([]time.Duration, 1000)
		for i := range samples {
			samples[i] = 1 + time.Duration(random.Int64N(1<<bits))
			h.add(samples[i])
		}
		slices.Sort(samples)
		require.InEpsilon(t, float64(samples[499]), h.quantile(0.5), 0.002)
		require.InEpsilon(t, float64(samples[989]), h.quantile(0.99), 0.002)
	}
}

func TestPatternCheckNamesTheFirstWrongByte(t *testing.T) {
	for size := range 27 {
		p := make([]byte, size)
		fill(p, 77)
		require.Equal(t, -1, firstWrong(p, 77))
		for at := range p {
			p[at] ^= 0x80
			require.Equal(t, at, firstWrong(p, 77))
			p[at] ^= 0x80
		}
	}
}

func TestPlansThatMakeNoSenseAreRefused(t *testing.T) {
	for want, plan := range map[string]Plan{
		"not a benchmark":        {},
		"not an API":             {Benchmark: "bw", API: "mpi"},
		"not an API of bibw":     {Benchmark: "bibw", API: Verbs},
		"no sizes from 8 to 4":   {Benchmark: "bw", MinSize: 8, MaxSize: 4},
		"multiples of 4":         {Benchmark: "reduce", MinSize: 6},
		"not an API of put":      {Benchmark: "put", API: Stream},
		"not an API of acc":      {Benchmark: "acc", API: Buffers},
		"multiples of 8":         {Benchmark: "acc", MinSize: 4},
		"only size of cas is 8":  {Benchmark: "cas", MaxSize: 16},
		"a rank's 2047 peers":    {Benchmark: "alltoall", API: Buffers, Ranks: 2048},
		"iterations must":        {Benchmark: "bw", Iterations: -1},
		"timeout must":           {Benchmark: "bw", Timeout: -1},
		"window must":            {Benchmark: "bw", Window: -1},
		"pingpong has no window": {Benchmark: "pingpong", Window: 2},
		"1 to 10000 connections": {Benchmark: "rate", Connections: 10001},
		"uses one connection":    {Benchmark: "bw", Connections: 2},
		"2 to 4096 ranks":        {Benchmark: "reduce", Ranks: 1},
		"runs between two ranks": {Benchmark: "bw", Ranks: 3},
		"must not exceed 1 GiB":  {Benchmark: "rate", MaxSize: 128 << 20},
	} {
		_, err := plan.WithDefaults()
		require.ErrorContains(t, err, want)
	}
}

func TestRowCountsRailsOnlyWhenStriped(t *testing.T) {
	for want, rails := range map[int][]string{0: {"mlx5_0:1"}, 2: {"mlx5_0:1", "mlx5_1:1"}} {
		path := conn.Info{RDMA: true, RailInfo: &conn.RailInfo{Rails: rails}}
		require.Equal(t, want, rowOf(t, Plan{Benchmark: "get-bw"}, path, result{}).Rails)
	}
}

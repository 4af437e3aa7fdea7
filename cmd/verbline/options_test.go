package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/conn"
)

func parse(t *testing.T, line string) *options {
	args := strings.Fields(line)
	for _, b := range bench.Benchmarks() {
		if b.Name == args[0] {
			o, err := parseOptions(b, args[1:], io.Discard)
			require.NoError(t, err, line)
			return o
		}
	}
	require.FailNow(t, "no such benchmark", line)
	return nil
}

func TestFlagsFillThePlanAndTheConfig(t *testing.T) {
	o := parse(t, "rate -m 4k:1MiB -i 7 -x 0 node1:9 -W 3 -c --connections 5 --time 2s --timeout 1m --mode auto "+
		"--device qedr1:1 --spin off --eager-limit 8k --max-pinned 64M --traffic-class 106 --rdma-port 99 --rails 3")
	require.Equal(t, "node1:9", o.peer)
	require.Equal(t, bench.Plan{
		Benchmark: "rate", API: bench.Stream, MinSize: 4096, MaxSize: 1 << 20, Iterations: 7, Warmup: -1,
		TimeLimit: 2 * time.Second, Timeout: time.Minute, Window: 3, Connections: 5, Ranks: 2, Check: true,
	}, o.plan)
	require.Equal(t, conn.Config{
		Mode: conn.Auto, Device: "qedr1:1", Spin: -1, EagerLimit: 8192, MaxPinned: 64 << 20, TrafficClass: 106, RDMAPort: 99, Rails: 3,
	}, o.config)
}

func TestSizeRangesAreReadAsOSUReadsThem(t *testing.T) {
	for text, want := range map[string][]int{"128": {1, 128}, "2:": {2, 4 << 20}, ":8": {1, 8}, "8M:": {8 << 20, 8 << 20}} {
		plan := parse(t, "bw -m "+text).plan
		require.Equal(t, want, []int{plan.MinSize, plan.MaxSize}, text)
	}
}

func TestDefaultsThatDependOnOtherFlags(t *testing.T) {
	require.Equal(t, conn.Auto, parse(t, "bw").config.Mode)
	require.Equal(t, conn.Auto, parse(t, "bw --listen :9").config.Mode)
	require.Equal(t, conn.RequireRDMA, parse(t, "bw node1:9").config.Mode)
	require.Equal(t, time.Second, parse(t, "bw").plan.TimeLimit)
	require.Zero(t, parse(t, "bw -i 5").plan.TimeLimit)
}

func TestDefaultSizesOfABatchShrinkAsItsWindowGrows(t *testing.T) {
	for flags, want := range map[string]int{"": 4 << 20, "-W 1": 4 << 20, "-W 65": 2 << 20, "-W 100000": 2 << 10, "-W 100000 -m 8k:": 8 << 10} {
		require.Equal(t, want, parse(t, "get-bw "+flags).plan.MaxSize, flags)
	}
	require.Equal(t, 4<<20, parse(t, "bw -W 100000").plan.MaxSize)
}

func TestChildrenInheritTheFlags(t *testing.T) {
	parent := parse(t, "alltoall --ranks 4 -c --spin 5us --message-size 8:64 --mode tcp --svg chart.svg")
	child := parse(t, strings.Join(parent.childArgs(), " "))
	require.Equal(t, parent.plan, child.plan)
	require.Equal(t, conn.Config{Mode: conn.TCPOnly, Spin: 5 * time.Microsecond}, child.config)
	require.Empty(t, child.svg)
}

func TestMistakesExitWithTwoAndSayWhatIsAllowed(t *testing.T) {
	for line, want := range map[string]string{
		"":                                    "pingpong",
		"pongping":                            "not a command",
		"bw --fast":                           "not defined",
		"bw -m 1.5k":                          "is not a size",
		"bw -m 0:8":                           "out of range",
		"bw -m 8:4":                           "no sizes from 8 to 4",
		"bw -i 0":                             "from 1 to",
		"bw --mode fast":                      "fast",
		"bw --spin 5":                         "such as 50us or 2s, or off",
		"bw --traffic-class 256":              "from 0 to 255",
		"bw node1":                            "use HOST:PORT",
		"bw --listen= ":                       "use HOST:PORT",
		"bw --listen 127.0.0.1:0 127.0.0.1:1": "one address",
		"bw --json --csv":                     "choose",
		"bw --compare --api verbs":            "by itself",
		"put --api stream":                    "not an API of put",
		"bw --compare --mode tcp":             "by itself",
		"get-bw -W 1024 -m 2M":                "times the window of 1024, must not exceed 1 GiB",
		"put-bw -W 2000000 -m 1":              "must not exceed 1048576",
		"get-bw --api messages":               "not an API of get-bw",
		"bw --scattered":                      "not defined",
		"pingpong -W 2":                       "no window",
		"reduce -n 3 --rdma-port 99":          "cannot share",
		"reduce --ranks-per-process 2 127.0.0.1:1": "cannot bring 2",
	} {
		var stdout, stderr strings.Builder
		require.Equal(t, 2, run(strings.Fields(line), &stdout, &stderr), line)
		require.Contains(t, stderr.String(), want, line)
		require.Empty(t, stdout.String(), line)
	}
}

func TestHelpIsNotAMistake(t *testing.T) {
	for line, want := range map[string]string{"--help": "alltoall", "reduce -h": "-n, --ranks N"} {
		var stdout strings.Builder
		require.Zero(t, run(strings.Fields(line), &stdout, io.Discard))
		require.Contains(t, stdout.String(), want)
	}
}

package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/bench"
)

func TestTableNamesThePathAndMarksAFailover(t *testing.T) {
	var out strings.Builder
	show := newPrinter(parse(t, "pingpong"), &out)
	for i, row := range []bench.Row{
		{Transport: "rdma", Device: "rxe0", Port: 1, GID: "fe80::1", Protocol: "RoCE v2", MTU: 4096},
		{Transport: "tcp", Failover: true, Fallback: "the path\nwent silent"},
		{Transport: "tcp", Fallback: "the path went silent"},
		{Transport: "rdma"},
		{Transport: "rdma", Rails: 2},
	} {
		row.Size, row.Latency, row.MedianLatency, row.P99Latency = 1<<i, 2.5, 2, 10.126
		require.NoError(t, show(row, i == 0))
	}
	require.Equal(t, `# verbline pingpong: latency, as half a round trip
# Transport: RDMA, device rxe0, port 1, GID fe80::1, RoCE v2, MTU 4096
# Size          Latency (us)   Median (us)     p99 (us)
1                       2.50          2.00        10.13
2                       2.50          2.00        10.13  # failover to TCP (the path; went silent)
4                       2.50          2.00        10.13  # on TCP
8                       2.50          2.00        10.13
16                      2.50          2.00        10.13  # on 2 rails
`, out.String())
}

func TestComparisonGivesRDMAAsARatioToEachOther(t *testing.T) {
	var out strings.Builder
	require.NoError(t, printComparison(&out, parse(t, "bw").benchmark, []curve{
		{{Transport: "rdma", Size: 64, Bandwidth: 90}},
		{{Transport: "tcp", Size: 64, Bandwidth: 30}},
		{{Transport: "rdma", API: bench.Verbs, Size: 64, Bandwidth: 100}},
	}))
	require.Equal(t, `
# verbline bw: Bandwidth (MB/s), side by side
# Size                  RDMA          TCP    Raw verbs   RDMA / TCP   RDMA / Raw verbs
64                     90.00        30.00       100.00        3.000              0.900
`, out.String())
}

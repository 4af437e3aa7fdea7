//go:build !race

package setup

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// The job that ran at 64 ranks and died at 128. It holds 16,256 sockets, which
// take minutes under the race detector; a smaller test of F4 runs there.
func TestF4AllToAllOn128RanksStaysOnRDMA(t *testing.T) {
	plan := bench.Plan{
		Benchmark: "alltoall", Ranks: 128, MinSize: 1024, MaxSize: 1024, Iterations: 1, Warmup: -1, Check: true, Timeout: testbed.Patience,
	}
	fabric := rig.NewFabric(t)
	var ranks []*conn.Transport
	for range plan.Ranks {
		host := fabric.NewHost(simdev.QIB())
		host.SetLockLimit(8 << 20)
		ranks = append(ranks, rig.NewParty(t, host, conn.Config{Mode: conn.RequireRDMA}).Transport)
	}
	l, err := ranks[0].Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- bench.Serve(t.Context(), ranks[0], l, func(bench.Visit) {}) }()
	t.Cleanup(func() { require.ErrorIs(t, <-served, context.Canceled) })

	var rows []bench.Row
	require.NoError(t, bench.Run(t.Context(), l.Addr().String(), plan, ranks[1:], func(row bench.Row) error {
		rows = append(rows, row)
		return nil
	}))
	require.Len(t, rows, 1)
	require.Equal(t, "rdma", rows[0].Transport)
	require.GreaterOrEqual(t, rows[0].EagerBytes, int64(128*127*1024))
}

package bench

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// preparedPair returns the two ranks of a plan, ready for their steps.
func preparedPair(t *testing.T, plan Plan) (target, origin *rank) {
	plan, err := plan.WithDefaults()
	require.NoError(t, err)
	dialled, accepted := testbed.TCPPair(t)

	var ranks [2]*rank
	prepared := make(chan error, 2)
	for id, c := range []net.Conn{accepted, dialled} {
		r := newRank(t.Context(), plan, transports(t, onTCP, 1)[0])
		t.Cleanup(r.close)
		r.id, ranks[id] = id, r
		r.adopt(c, 1-id, 0)
		go func() { prepared <- r.prepare() }()
	}
	require.NoError(t, <-prepared)
	require.NoError(t, <-prepared)
	return ranks[0], ranks[1]
}

func TestCheckFindsOneWrongBitInAWindow(t *testing.T) {
	for name, want := range map[string]string{"get": "byte 3", "acc": "byte 0", "get-acc": "byte 0", "fop": "byte 0", "cas": "byte 0"} {
		target, origin := preparedPair(t, Plan{Benchmark: name, MaxSize: 8, Check: true})
		target.exposed.bytes[3] ^= 1
		require.NoError(t, origin.step(8))
		require.NotNil(t, origin.corrupt.Load(), name)
		require.Contains(t, *origin.corrupt.Load(), want, name)
	}
}

func TestCheckFindsAPutOfOtherBytes(t *testing.T) {
	_, origin := preparedPair(t, Plan{Benchmark: "put", API: Buffers, MaxSize: 8, Check: true})
	origin.to(0).out.bytes = make([]byte, 8) // The pattern misses the buffer.
	require.NoError(t, origin.step(8))
	require.NotNil(t, origin.corrupt.Load())
}

func TestLongOneSidedRoundIsNotTakenForAStall(t *testing.T) {
	target, origin := preparedPair(t, Plan{Benchmark: "fop", Timeout: 500 * time.Millisecond})
	go target.watch()
	go origin.watch()
	waited := make(chan error, 1)
	go func() { waited <- target.barrier() }()
	for began := time.Now(); time.Since(began) < 2*origin.plan.Timeout; {
		require.NoError(t, origin.step(8))
	}
	require.NoError(t, origin.barrier())
	require.NoError(t, <-waited)
}

func TestListenerOutlivesAClientThatLeavesItsMessageConnections(t *testing.T) {
	r := newRig(t, onTCP, nil)
	for _, name := range []string{"bibw", "get"} {
		ctx, leave := context.WithCancel(t.Context())
		with := transports(t, onTCP, 1)
		err := Run(ctx, r.address, Plan{Benchmark: name, API: Buffers, Iterations: 5}, with, func(Row) error {
			leave()
			return nil
		})
		leave()
		require.ErrorIs(t, err, context.Canceled)
		require.ErrorContains(t, (<-r.visits).Err, "rank 1 at 127.0.0.1")
		require.Zero(t, with[0].Stats().Buffers)
	}
	r.requireServing()
}

func TestMessageAboveTheLimitEndsTheRun(t *testing.T) {
	r := newRig(t, conn.Config{Mode: conn.TCPOnly, MaxMessage: 1024}, nil)
	rows, err := r.run(Plan{Benchmark: "pingpong", API: Messages, MinSize: 1024, MaxSize: 2048, Iterations: 1})
	require.ErrorIs(t, err, conn.ErrTooLarge)
	require.Len(t, rows, 1)
}

package bench

import (
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	simrig "github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// eachBatchPlan calls test with a short checked plan for each benchmark and layout.
func eachBatchPlan(window, least, most int, test func(Plan)) {
	for _, name := range []string{"get-bw", "put-bw"} {
		for _, scattered := range []bool{false, true} {
			test(Plan{Benchmark: name, Scattered: scattered, Window: window, MinSize: least, MaxSize: most, Iterations: 2, Warmup: -1, Check: true})
		}
	}
}

// requireBatchesOnDevice checks that the device moved every piece, and merged only those in order.
func requireBatchesOnDevice(t *testing.T, plan Plan, rows []Row) {
	require.NotEmpty(t, rows)
	for _, row := range rows {
		pieces, passes := int64(row.Iterations*plan.Window), int64(1)
		if plan.Benchmark == "put-bw" {
			passes = 2 // The check reads it all back.
		}
		require.Equal(t, "rdma", row.Transport)
		require.Equal(t, passes*pieces*int64(row.Size), row.OneSidedBytes, "%+v", row)
		require.Equal(t, plan.Scattered, row.OneSidedTransfers >= pieces, "%+v", row)
	}
}

func TestBatchesOfOddSizesOnTCP(t *testing.T) {
	r := newRig(t, onTCP, nil)
	for _, window := range []int{1, 2, 1000} {
		eachBatchPlan(window, 3, 800, func(plan Plan) {
			rows, err := r.run(plan)
			require.NoError(t, err, "%+v", plan)
			require.Len(t, rows, 9)
			for _, row := range rows {
				require.Equal(t, plan.Scattered, row.Scattered)
				require.GreaterOrEqual(t, row.TCPBytes, int64(2*window*row.Size))
				require.InEpsilon(t, row.Bandwidth, row.MessageRate*float64(row.Size)/1e6, 1e-9)
			}
		})
	}
}

func TestBatchesOnSimulatedDevices(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE(), simdev.QedrIWARP()} {
		hosts := simrig.Simulate(t, profile, conn.Config{Mode: conn.RequireRDMA})
		r := newRigOn(t, hosts.Server.Transport, conn.Config{}, nil)
		eachBatchPlan(50, 1001, 8008, func(plan Plan) {
			rows, err := r.join(t.Context(), plan, []*conn.Transport{hosts.Client.Transport})
			require.NoError(t, err)
			requireBatchesOnDevice(t, plan, rows)
		})
	}
}

func TestDeviceBatches(t *testing.T) {
	onEachDevice(t, func(t *testing.T, r *rig) {
		eachBatchPlan(40, 4001, 4001, func(plan Plan) { requireBatchesOnDevice(t, plan, requireOnDevice(t, r, plan)) })
	})
}

func TestBatchesThatCannotBePinnedSayWhy(t *testing.T) {
	roomy, tight := conn.Config{Mode: conn.RequireRDMA}, conn.Config{Mode: conn.RequireRDMA, MaxPinned: 16 << 20}
	device := []simdev.Profile{simdev.MLX5()}
	for _, configs := range [][2]conn.Config{{roomy, tight}, {tight, roomy}} {
		hosts := simrig.SimulateHosts(t, device, device, configs[0], configs[1])
		r := newRigOn(t, hosts.Server.Transport, conn.Config{}, nil)
		run := func(window int) error {
			plan := Plan{Benchmark: "get-bw", Window: window, MinSize: 1 << 20, MaxSize: 1 << 20, Iterations: 1, Warmup: -1}
			_, err := r.join(t.Context(), plan, []*conn.Transport{hosts.Client.Transport})
			return err
		}
		err := run(17)
		require.ErrorContains(t, err, "17 pieces of 1 MiB do not fit")
		require.ErrorContains(t, err, "MaxPinned")
		if configs[0].MaxPinned > 0 {
			require.ErrorAs(t, err, new(*rdma.MemoryError))
		}
		// Two of these do not fit at once, so each run must have unpinned its memory.
		for range 3 {
			require.NoError(t, run(9))
		}
	}
}

func TestScatteredPiecesCoverTheMemoryAndNoneMerge(t *testing.T) {
	for _, window := range []int{1, 2, 3, 64, 100000} {
		l := newLayout(Plan{Window: window, Scattered: true})
		require.Equal(t, inOrder(window), slices.Sorted(slices.Values(l.local)))
		require.Equal(t, inOrder(window), slices.Sorted(slices.Values(l.remote)))
		segments := l.of(5)
		for i, s := range segments[1:] {
			require.NotEqual(t, segments[i].Remote+5, s.Remote)
		}
	}
}

func TestCheckFindsAnyWrongByteOfABatch(t *testing.T) {
	const window, size = 4, 11
	target, origin := preparedPair(t, Plan{Benchmark: "get-bw", Window: window, MaxSize: size, Scattered: true, Check: true})
	for at := range window * size {
		require.NoError(t, origin.step(size))
		require.Nil(t, origin.corrupt.Load())
		target.exposed.bytes[at] ^= 1
		require.NoError(t, origin.step(size))
		require.NotNil(t, origin.corrupt.Swap(nil), "byte %d", at)
		target.exposed.bytes[at] ^= 1
	}
}

func TestCheckFindsABatchOfOtherBytes(t *testing.T) {
	_, origin := preparedPair(t, Plan{Benchmark: "put-bw", Window: 4, MaxSize: 8, Check: true})
	origin.pieces.bytes = make([]byte, 32) // The pattern misses the buffer.
	require.NoError(t, origin.step(8))
	require.NotNil(t, origin.corrupt.Load())
}

func TestClientExplainsAListenerThatLacksItsBenchmark(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	go func() {
		if c, err := l.Accept(); err == nil {
			defer c.Close()
			_ = writeGreeting(c, listenerGreeting)
			_ = writeMessage(c, message{Error: `"get-bw" is not a benchmark: use one of pingpong, bw`}) // Release 1 says this.
			_, _ = io.Copy(io.Discard, c)
		}
	}()
	r := rig{t: t, config: onTCP, address: l.Addr().String()}
	_, err = r.run(Plan{Benchmark: "get-bw", Timeout: testbed.Patience})
	require.ErrorContains(t, err, "the listener at "+r.address+": it is an older release, which has no get-bw")
}

package speed

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// batchLoad returns a call that moves segments of one size, and has been made once.
func batchLoad(r *rig.MessageRig, batch rig.Batch, segments []conn.Segment) func() error {
	count, size := len(segments), segments[0].Size
	client, server := r.Pair()
	_, h := r.Expose(server, count*size, conn.MayGet|conn.MayPut)
	local := r.Kept(r.Client, 1, count*size)
	call := func() error { return batch.Call(client, context.Background(), h, local, segments) }
	require.NoError(r, call())
	require.EqualValues(r, count*size, client.Stats().OneSided.Bytes, "the device did it all")
	return call
}

func benchmarkSegments(b *testing.B, count int, call func() error) {
	b.ReportAllocs()
	for b.Loop() {
		if err := call(); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/segment")
}

// gathered returns segments that are scattered in the window, and in order in the buffer.
func gathered(count, size int) []conn.Segment {
	segments := rig.Scattered(count, size)
	for i := range segments {
		segments[i].Local = i * size
	}
	return segments
}

// BenchmarkBatchOwnWork moves segments of 64 B, none of which merge, on simulated devices
// whose send queues have 21 and 32 entries. The library's own work is the difference from "bare".
func BenchmarkBatchOwnWork(b *testing.B) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.BnxtRE()} {
		for _, batch := range rig.Batches {
			for _, count := range []int{100, 1000, 10_000, 100_000} {
				name := fmt.Sprintf("%s/%s/%d/", profile.Name, batch.Name, count)
				onConn := func(segments []conn.Segment) func(*testing.B) {
					return func(b *testing.B) {
						r := rig.Simulate(b, profile, conn.Config{Mode: conn.RequireRDMA, Spin: -1})
						benchmarkSegments(b, count, batchLoad(rig.Unhurried(rig.NewMessageRig(r, true)), batch, segments))
					}
				}
				b.Run(name+"scattered", onConn(rig.Scattered(count, 64)))
				b.Run(name+"gathered", onConn(gathered(count, 64)))
				b.Run(name+"bare", func(b *testing.B) {
					fabric := rig.NewFabric(b)
					near, far := rdma.NewHost(fabric.NewHost(profile)), rdma.NewHost(fabric.NewHost(profile))
					benchmarkSegments(b, count, bareLoad(b, near, far, "", batch, count, 64))
				})
			}
		}
	}
}

// BenchmarkDeviceBatch moves scattered segments of 64 KiB, beside a bare queue pair that
// makes the same requests.
func BenchmarkDeviceBatch(b *testing.B) {
	const count, size = 64, 64 * KiB
	for _, device := range testbed.Devices(b) {
		for _, batch := range rig.Batches {
			b.Run(device+"/"+batch.Name+"/conn", func(b *testing.B) {
				r := rig.Unhurried(rig.NewMessageRig(rig.OnDevice(b, device, rig.Strict), true))
				benchmarkSegments(b, count, batchLoad(r, batch, rig.Scattered(count, size)))
			})
			b.Run(device+"/"+batch.Name+"/bare", func(b *testing.B) {
				benchmarkSegments(b, count, bareLoad(b, rdma.System(), rdma.System(), device, batch, count, size))
			})
		}
	}
}

// barePair connects two queue pairs, which are closed when the benchmark ends.
func barePair(b *testing.B, nearHost, farHost *rdma.Host, device string) (near, far *rdma.QueuePair) {
	ctx, options := b.Context(), rdma.Options{Selector: rdma.Selector{Device: device}}
	requests := make(chan *rdma.Request, 1)
	listener := farHost.Listen(0, options, func(r *rdma.Request) { requests <- r })
	defer listener.Close()
	endpoints, err := listener.Endpoints()
	require.NoError(b, err)
	to := endpoints[0]
	near, err = nearHost.Resolve(ctx, to.Addr, options)
	require.NoError(b, err)
	require.NoError(b, near.ExpectProof())
	connected := rig.Start(func() error { return near.Connect(ctx, nil, to.MTU) })
	far, err = rig.Within(b, requests).QueuePair()
	require.NoError(b, err)
	require.NoError(b, rig.InTurn(far.ExpectProof, func() error { return far.Accept(ctx, to.MTU) }, connected))
	require.NoError(b, rig.All(func() error { return near.Prove(ctx, true) }, func() error { return far.Prove(ctx, false) }))
	b.Cleanup(func() {
		near.Close()
		far.Close()
		nearHost.Trim()
		farHost.Trim()
	})
	return near, far
}

// bareLoad is batchLoad for a bare queue pair, whose requests are made beforehand. Like the
// library it keeps all but four entries of its send queue in flight, as two chains.
func bareLoad(b *testing.B, nearHost, farHost *rdma.Host, device string, batch rig.Batch, count, size int) func() error {
	near, far := barePair(b, nearHost, farHost, device)
	if near.Port().IWARP {
		b.Skip("iWARP needs a completion for each request, and a fence")
	}
	local, err := nearHost.Map(count * size)
	require.NoError(b, err)
	remote, err := farHost.Map(count * size)
	require.NoError(b, err)
	pin, err := near.Pin(local)
	require.NoError(b, err)
	target, err := far.Grant(remote, remote.Bytes(), true, true)
	require.NoError(b, err)
	b.Cleanup(func() {
		target.Close()
		pin.Release()
		local.Close()
		remote.Close()
	})
	polled := make([]rdma.Completion, 16)
	await := func(q *rdma.QueuePair) (int, error) {
		n, err := q.Wait(polled)
		if err == nil && polled[n-1].Status != 0 {
			err = q.Explain(polled[n-1])
		}
		return n, err
	}
	if target.NeedsBind() {
		require.NoError(b, far.Bind(1, target))
		require.NoError(b, far.Post(nil, []rdma.Send{{ID: 2, Op: rdma.OpWrite, Flags: rdma.Signalled}}, nil))
		_, err := await(far)
		require.NoError(b, err)
	}

	sends := make([]rdma.Send, count)
	for i, s := range rig.Scattered(count, size) {
		sends[i] = rdma.Send{ID: 1, Op: rdma.OpRead, Len: uint32(size), RemoteAddr: target.Addr() + uint64(s.Remote), RKey: target.Key()}
		sends[i].Addr, sends[i].LKey = pin.Locate(local.Bytes()[s.Local:][:size])
		if batch.Puts {
			sends[i].Op = rdma.OpWrite
		}
	}
	length := (near.Caps().SendDepth - 4 + 1) / 2
	for chain := range slices.Chunk(sends, length) {
		chain[len(chain)-1].Flags = rdma.Signalled
	}
	return func() error {
		for left, chains := sends, 0; len(left) > 0 || chains > 0; {
			n := min(len(left), (2-chains)*length)
			if err := near.Post(nil, left[:n], nil); err != nil {
				return err
			}
			done, err := await(near)
			if err != nil {
				return err
			}
			left, chains = left[n:], chains+(n+length-1)/length-done
		}
		return nil
	}
}

// TestBatchesKeepTheSimulatedLinkFull is TestSimulatedLinkIsKeptFull for scattered pieces.
func TestBatchesKeepTheSimulatedLinkFull(t *testing.T) {
	const count, size = 512, 16 * KiB
	for _, profile := range rig.Devices(simdev.MLX5(), simdev.QedrRoCE(), simdev.QedrIWARP()) {
		for _, batch := range rig.Batches {
			t.Run(profile.Name+"/"+batch.Name, func(t *testing.T) {
				rig.InBubble(t, profile, rig.Strict, func(b *rig.Bubble) {
					call := batchLoad(b.Messages(), batch, rig.Scattered(count, size))
					time.Sleep(50 * time.Millisecond)
					share, registrations := fillLink(b, link100, count*size, call, func() error { return nil })
					t.Logf("%.1f%% of the link", 100*share)
					assert.GreaterOrEqual(t, share, 0.9)
					assert.Zero(t, registrations)
				})
			})
		}
	}
}

func TestBatchAllocatesNothingAndPostsInChains(t *testing.T) {
	const count = 1000
	for _, batch := range rig.Batches {
		r := rig.NewMessageRig(rig.Simulate(t, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, Spin: -1}), true)
		call := batchLoad(r, batch, rig.Scattered(count, 64))
		posts := r.Client.Sim.Count("Post")
		require.NoError(t, call())
		assert.Less(t, r.Client.Sim.Count("Post")-posts, count/7, batch.Name)
		assert.Zero(t, testing.AllocsPerRun(20, func() { _ = call() }), batch.Name)
	}
}

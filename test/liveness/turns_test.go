package liveness

import (
	"context"
	"flag"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

var givenUpMiB = flag.Int("given-up-mib", 32, "the size of the GetBuffer that is given up")

// roundTrip is that of TCP in these tests. The peer's library is given 1 MiB in each.
const roundTrip = 2 * time.Millisecond

// onEachCarrier runs a test over TCP, and over RDMA at about the same rate.
func onEachCarrier(t *testing.T, test func(b *rig.Bubble, r *rig.MessageRig, client, server *conn.MessageConn)) {
	for name, c := range map[string]struct {
		profile simdev.Profile
		mode    conn.Mode
	}{"TCP": {simdev.MLX5(), conn.TCPOnly}, "RoCE": {simdev.MLX5(), conn.RequireRDMA}, "iWARP": {simdev.CXGB4(), conn.RequireRDMA}} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, c.profile, conn.Config{Mode: c.mode}, func(b *rig.Bubble) {
				b.TCPLatency = roundTrip / 2
				r := b.Messages()
				client, server := r.Pair()
				b.Fabric.SetLink(simdev.Link{Latency: 10 * time.Microsecond, BitsPerSecond: 8e9})
				test(b, r, client, server)
			})
		})
	}
}

// requirePrompt makes a call, which may take a few round trips.
func requirePrompt(b *rig.Bubble, what string, call func() error) {
	b.Helper()
	began := time.Now()
	require.NoError(b, call(), what)
	require.LessOrEqual(b, time.Since(began), 6*roundTrip, what)
}

func TestSmallOperationsPassALongBatch(t *testing.T) {
	for _, batch := range rig.Batches {
		onEachCarrier(t, func(b *rig.Bubble, r *rig.MessageRig, client, server *conn.MessageConn) {
			_, h := r.Expose(server, MiB+8, rig.MayAll)
			local, small := r.Kept(r.Client, 1, MiB), r.Kept(r.Client, 2, 8)
			ctx, cancel := context.WithCancel(r.Ctx)
			defer cancel()
			long := rig.Start(func() error { return batch.Call(client, ctx, h, local, slices.Repeat(rig.Scattered(8, 128*KiB), 512)) })
			time.Sleep(20 * time.Millisecond)

			one := []conn.Segment{{Remote: MiB, Size: 8}}
			requirePrompt(b, "Get", func() error { return client.Get(r.Ctx, h, MiB, make([]byte, 8)) })
			requirePrompt(b, "Put", func() error { return client.Put(r.Ctx, h, MiB, make([]byte, 8)) })
			requirePrompt(b, "Flush", func() error { return client.Flush(r.Ctx) })
			requirePrompt(b, "FetchAdd", func() error { _, err := client.FetchAdd(r.Ctx, h, MiB, 1); return err })
			requirePrompt(b, "GetBatch", func() error { return client.GetBatch(r.Ctx, h, small, one) })
			requirePrompt(b, "PutBatch", func() error { return client.PutBatch(r.Ctx, h, small, one) })
			requirePrompt(b, "Send", func() error { return client.Send(r.Ctx) })
			requirePrompt(b, "Receive", func() error { return r.Expect(server, 0, 0) })

			cancel()
			requirePrompt(b, "the cancellation", func() error { assert.ErrorIs(b, long(), context.Canceled); return nil })
			requirePrompt(b, "the next Get", func() error { return client.Get(r.Ctx, h, 0, make([]byte, 64)) })
			moved := func() int64 { return server.Stats().BytesCopied + client.Stats().OneSided.Bytes }
			before := moved()
			time.Sleep(time.Second)
			assert.Equal(b, before, moved(), "the batch went on")
		})
	}
}

// A GetBuffer cannot be withdrawn, so it goes on behind the Get.
func TestGetPassesALongGetBufferThatWasGivenUp(t *testing.T) {
	size := *givenUpMiB * MiB
	for _, patience := range []time.Duration{0, 5 * time.Millisecond} {
		onEachCarrier(t, func(b *rig.Bubble, r *rig.MessageRig, client, server *conn.MessageConn) {
			local := r.Kept(r.Client, 0, size)
			_, h := r.Open(server, r.Kept(r.Server, 1, size), conn.MayGet)
			require.NoError(b, client.GetBuffer(r.Ctx, h, 0, rig.Whole(local)))
			ctx, cancel := context.WithTimeout(r.Ctx, patience)
			defer cancel()
			require.ErrorIs(b, client.Flush(ctx), context.DeadlineExceeded)

			got := make([]byte, 64)
			requirePrompt(b, "Get", func() error { return client.Get(r.Ctx, h, 0, got) })
			require.NoError(b, rig.CheckBytes(got, 1, len(got)))
			require.NoError(b, client.Flush(r.Ctx))
			require.NoError(b, rig.CheckBytes(local.Bytes(), 1, size))
		})
	}
}

// The link is healthy, but has bodies to carry before it comes to the batch.
func TestBatchThatIsCancelledBehindMessagesKeepsTheLink(t *testing.T) {
	const n = 8 * MiB
	for _, batch := range rig.Batches {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			_, h := r.Expose(server, 64*KiB, rig.MayAll)
			source, sink, local := r.Kept(r.Client, 1, n), r.Kept(r.Server, 2, n), r.Kept(r.Client, 3, 64*KiB)
			require.NoError(b, r.Transfer(client, server, source, sink))
			b.Fabric.SetLink(simdev.Link{Latency: 10 * time.Microsecond, BitsPerSecond: 100e6})
			moved := rig.Start(func() error { return r.Transfer(client, server, source, sink) })
			time.Sleep(10 * time.Millisecond)

			require.ErrorIs(b, batch.Call(client, r.Briefly(), h, local, []conn.Segment{{Size: 64 * KiB}}), context.DeadlineExceeded)
			require.NoError(b, moved())
			assert.Zero(b, client.Stats().Failovers)
		})
	}
}

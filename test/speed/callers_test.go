package speed

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// eachCarrier runs a benchmark on the simulated device, on TCP, and on any real devices.
func eachCarrier(b *testing.B, run func(b *testing.B, newRig func(*testing.B) *rig.Rig)) {
	b.Run("simulated", func(b *testing.B) {
		run(b, func(b *testing.B) *rig.Rig { return rig.Simulate(b, simdev.MLX5(), rig.Strict) })
	})
	b.Run("tcp", func(b *testing.B) {
		run(b, func(b *testing.B) *rig.Rig { return rig.OnDevice(b, "", conn.Config{Mode: conn.TCPOnly}) })
	})
	b.Run("device", func(b *testing.B) {
		for _, device := range testbed.Devices(b) {
			b.Run(device, func(b *testing.B) {
				run(b, func(b *testing.B) *rig.Rig { return rig.OnDevice(b, device, rig.Strict) })
			})
		}
	})
}

// A caller is what one goroutine works with.
type caller struct {
	*conn.MessageConn
	h       conn.Handle
	p       []byte
	source  conn.Buffer
	segment []conn.Segment
}

// Writers that share a connection use PutBatch, as Flush serves one at a time.
var callerLoads = []struct {
	name string
	call func(ctx context.Context, c *caller) error
}{
	{"Get", func(ctx context.Context, c *caller) error { return c.Get(ctx, c.h, 0, c.p) }},
	{"FetchAdd", func(ctx context.Context, c *caller) error {
		_, err := c.FetchAdd(ctx, c.h, 0, 1)
		return err
	}},
	{"PutBatch", func(ctx context.Context, c *caller) error { return c.PutBatch(ctx, c.h, c.source, c.segment) }},
}

// BenchmarkManyCallers gives the cost of one operation while 10 or 5,000 goroutines
// share a connection, each with a context of its own.
func BenchmarkManyCallers(b *testing.B) {
	eachCarrier(b, func(b *testing.B, newRig func(*testing.B) *rig.Rig) {
		for _, load := range callerLoads {
			for _, callers := range []int{10, 5000} {
				b.Run(fmt.Sprintf("%s/%d", load.name, callers), func(b *testing.B) {
					r := rig.Unhurried(rig.NewMessageRig(newRig(b), false))
					client, server := r.Pair()
					_, h := r.Expose(server, 64, rig.MayAll)
					source := r.Kept(r.Client, 1, 64)

					// The clock runs only while every caller is at work.
					var done atomic.Int64
					first, last := int64(2*callers), int64(2*callers+b.N)
					var began, ended time.Time
					require.NoError(b, rig.InParallel(callers, callers, func(int) (err error) {
						ctx, cancel := context.WithCancel(r.Ctx)
						defer cancel()
						c := &caller{client, h, make([]byte, 64), source, []conn.Segment{{Size: 64}}}
						for n := int64(0); n < last && err == nil; {
							err = load.call(ctx, c)
							n = done.Add(1)
							switch n {
							case first:
								began = time.Now()
							case last:
								ended = time.Now()
							}
						}
						return err
					}))
					b.ReportMetric(float64(ended.Sub(began))/float64(b.N), "ns/op")
				})
			}
		}
	})
}

// BenchmarkReadBehindWrite gives how long a Read takes whose byte has already arrived,
// while another goroutine makes 4 MiB writes on the same connection.
func BenchmarkReadBehindWrite(b *testing.B) {
	client, server := rig.Simulate(b, simdev.MLX5(), rig.Strict).Pair()
	drained := rig.Start(func() error { _, err := io.Copy(io.Discard, server); return err })
	var stop atomic.Bool
	written := rig.Start(func() (err error) {
		for large := make([]byte, 4*MiB); err == nil && !stop.Load(); {
			_, err = client.Write(large)
		}
		return errors.Join(err, rig.CloseWrite(client))
	})

	const batch = 1000
	var waits []time.Duration
	for one := make([]byte, 1); len(waits) < b.N; {
		_, err := server.Write(make([]byte, batch))
		require.NoError(b, err)
		for rig.StatsOf(b, client).BytesReceived < int64(len(waits)+batch) {
			time.Sleep(100 * time.Microsecond)
		}
		for range batch {
			time.Sleep(50 * time.Microsecond)
			began := time.Now()
			_, err := client.Read(one)
			waits = append(waits, time.Since(began))
			require.NoError(b, err)
		}
	}
	stop.Store(true)
	require.NoError(b, errors.Join(written(), drained()))

	slices.Sort(waits)
	b.ReportMetric(0, "ns/op")
	for name, share := range map[string]float64{"median-ns": 0.5, "p90-ns": 0.9, "p99-ns": 0.99} {
		b.ReportMetric(float64(waits[int(share*float64(len(waits)))]), name)
	}
}

package speed

import (
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// BenchmarkDeviceManyBusy compares a message on one of many connections, each in a pingpong
// of its own with another process, with a message on a single connection. An iteration is a
// round trip for each of the many, on average. Run it with -benchtime=10x.
func BenchmarkDeviceManyBusy(b *testing.B) {
	for _, device := range testbed.Devices(b) {
		for _, load := range []struct{ conns, size int }{{1000, 64}, {256, 4 * KiB}} {
			b.Run(fmt.Sprintf("%s/%dx%d", device, load.conns, load.size), func(b *testing.B) {
				client, conns := dialEcho(b, device, load.size, 1)
				alone := startPingpongs(b, conns, load.size)
				one := alone.measure(func() { alone.await(roundTripsAlone) })
				require.NoError(b, client.Close())

				_, conns = dialEcho(b, device, load.size, load.conns)
				crowd := startPingpongs(b, conns, load.size)
				many := crowd.measure(func() {
					for b.Loop() {
						crowd.await(load.conns)
					}
				})
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(many.perMessage, "ns/message")
				b.ReportMetric(one.perMessage, "one-ns/message")
				b.ReportMetric(many.perMessage/one.perMessage, "many/one")
				b.ReportMetric(many.slowestShare, "slowest/mean")
			})
		}
	}
}

const (
	roundTripsAlone  = 1500
	roundTripsToWarm = 4
)

// pingpongs are connections that each make round trips as fast as they can.
type pingpongs struct {
	b     *testing.B
	conns []net.Conn
	trips []atomic.Int64 // Each connection has made this many.

	awaited  atomic.Int64
	reached  chan struct{} // It is told when awaited falls to 0.
	stopping atomic.Bool
	wait     func() error
}

// startPingpongs returns once every connection's loans and windows have settled.
func startPingpongs(b *testing.B, conns []net.Conn, size int) *pingpongs {
	p := &pingpongs{b: b, conns: conns, trips: make([]atomic.Int64, len(conns)), reached: make(chan struct{}, 1)}
	var warm sync.WaitGroup
	warm.Add(len(conns))
	p.wait = rig.Start(func() error {
		return rig.InParallel(len(conns), len(conns), func(i int) error { return p.run(i, size, sync.OnceFunc(warm.Done)) })
	})
	warm.Wait()
	return p
}

func (p *pingpongs) run(i, size int, warm func()) error {
	defer warm()
	c, buffer := p.conns[i], make([]byte, size)
	for !p.stopping.Load() {
		if _, err := c.Write(buffer); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, buffer); err != nil {
			return err
		}
		if p.trips[i].Add(1) == roundTripsToWarm {
			warm()
		}
		if p.awaited.Add(-1) == 0 {
			p.reached <- struct{}{}
		}
	}
	return nil
}

// await returns when the connections have made n more round trips between them.
func (p *pingpongs) await(n int) {
	p.awaited.Store(int64(n))
	rig.Within(p.b, p.reached)
}

type busyResult struct {
	perMessage   float64 // This is the time for one message one way.
	slowestShare float64 // The slowest connection made this much of the mean's round trips.
}

// measure reports on the round trips that are made during a call, and then ends them.
func (p *pingpongs) measure(during func()) busyResult {
	made := make([]int64, len(p.trips))
	for i := range made {
		made[i] = -p.trips[i].Load()
	}
	began := time.Now()
	during()
	took, total := time.Since(began), int64(0)
	for i := range made {
		made[i] += p.trips[i].Load()
		total += made[i]
	}
	p.stopping.Store(true)
	require.NoError(p.b, p.wait())
	rig.RequireRDMA(p.b, p.conns...)
	return busyResult{float64(took) / float64(2*total), float64(slices.Min(made)) * float64(len(made)) / float64(total)}
}

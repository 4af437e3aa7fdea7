package speed

import (
	"errors"
	"flag"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

var everyStripeLoad = flag.Bool("every-stripe-load", false, "stripe more kinds of traffic, at several latencies")

const stripedSize = 64 * MiB

// A stripedLoad prepares to move stripedSize bytes from source to sink, or the other way.
type stripedLoad struct {
	name    string
	prepare func(r *rig.MessageRig, client, server *conn.MessageConn, source, sink conn.Buffer) (move func() error)
}

func stripedBatch(batch rig.Batch, segment int) stripedLoad {
	return stripedLoad{fmt.Sprintf("%s of %d KiB segments", batch.Name, segment/KiB),
		func(r *rig.MessageRig, client, server *conn.MessageConn, source, sink conn.Buffer) func() error {
			_, h := r.Open(server, sink, conn.MayGet|conn.MayPut)
			segments := rig.Scattered(stripedSize/segment, segment)
			return func() error { return batch.Call(client, r.Ctx, h, source, segments) }
		}}
}

// stripedBodies go to sink if they are chosen, and otherwise to buffers of the library's.
func stripedBodies(size int, chosen bool) stripedLoad {
	return stripedLoad{fmt.Sprintf("bodies of %d MiB, chosen %t", size/MiB, chosen),
		func(r *rig.MessageRig, client, server *conn.MessageConn, source, sink conn.Buffer) func() error {
			count := stripedSize / size
			send := func(i int) error { return client.SendBuffer(r.Ctx, []byte{byte(i)}, source.Slice(i*size, (i+1)*size)) }
			var choose func([]byte, int) conn.Buffer
			if chosen {
				choose = func(i []byte, _ int) conn.Buffer { return sink.Slice(int(i[0])*size, int(i[0]+1)*size) }
			}
			receive := func(int) error {
				body, err := server.ReceiveBuffer(r.Ctx, choose)
				return errors.Join(err, body.Release())
			}
			return func() error {
				return rig.All(func() error { return rig.InParallel(count, 1, send) }, func() error { return rig.InParallel(count, 1, receive) })
			}
		}}
}

// TestStripesAddUpTheRails is a benchmark in virtual time, like TestSimulatedLinkIsKeptFull.
// Run it with -v for the figures.
func TestStripesAddUpTheRails(t *testing.T) {
	loads := []stripedLoad{stripedBatch(rig.GetBatch, 256*KiB), stripedBatch(rig.PutBatch, 64*KiB), stripedBodies(stripedSize, true)}
	promised, latencies := len(loads), []time.Duration{5 * time.Microsecond}
	if *everyStripeLoad {
		loads = append(loads, stripedBatch(rig.GetBatch, 16*KiB), stripedBatch(rig.PutBatch, stripedSize), stripedBodies(MiB, false), stripedBodies(MiB, true))
		latencies = append(latencies, time.Microsecond, 20*time.Microsecond)
	}
	for _, latency := range latencies {
		for i, load := range loads {
			t.Run(fmt.Sprintf("%s/%v", load.name, latency), func(t *testing.T) {
				rates := load.rates(t, latency)
				t.Logf("one rail %.1f Gb/s; four %.2f times that; %.1f%% of the sum with a further one slow, and %.1f%% with the first",
					rates.one, rates.four/rates.one, rates.furtherSlow/3.25, rates.firstSlow/3.25)
				if i < promised && latency <= 5*time.Microsecond {
					assert.GreaterOrEqual(t, rates.four, 3.6*rates.one)
					assert.GreaterOrEqual(t, min(rates.furtherSlow, rates.firstSlow), 0.85*325)
				}
			})
		}
	}
}

// stripedRates are in Gb/s.
type stripedRates struct{ one, four, furtherSlow, firstSlow float64 }

// rates slows a rail down without its port saying so, which is the harder case.
func (l stripedLoad) rates(t *testing.T, latency time.Duration) (rates stripedRates) {
	ports := rig.Devices(rig.RoCE(100), rig.RoCE(100), rig.RoCE(100), rig.RoCE(100))
	for _, most := range []int{1, 4} {
		rig.OnRails(t, ports, conn.Config{Mode: conn.RequireRDMA, Rails: most}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			r.Widen(client, server, most)
			source, err := b.Client.Alloc(stripedSize)
			require.NoError(b, err)
			sink, err := b.Server.Alloc(stripedSize)
			require.NoError(b, err)
			b.Cleanup(func() {
				assert.NoError(b, errors.Join(client.Close(), server.Close(), source.Release(), sink.Release()))
			})
			move := l.prepare(r, client, server, source, sink)

			b.Fabric.SetLink(simdev.Link{Latency: latency})
			measure := func(slow int) float64 {
				for i := range ports {
					b.Rail(i).Delay(latency, 100)
				}
				if slow >= 0 {
					b.Rail(slow).Delay(latency, 25)
				}
				time.Sleep(2 * time.Second)
				require.NoError(b, rig.InTurn(move, move))
				began := time.Now()
				require.NoError(b, move())
				return 8 * stripedSize / float64(time.Since(began))
			}
			if first := b.RailOfMessages(client); most == 1 {
				rates.one = measure(-1)
			} else {
				rates.four, rates.furtherSlow, rates.firstSlow = measure(-1), measure((first+1)%4), measure(first)
			}
			assert.Zero(b, client.Stats().BytesCopied+server.Stats().BytesCopied)
		})
	}
	return rates
}

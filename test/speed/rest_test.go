package speed

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

var rests = []time.Duration{1500 * time.Millisecond, 10 * time.Second}

// BenchmarkDeviceRest compares the first round trip after a rest with a warm one. Under
// RXE_VM_ICOUNT=1 a rest takes no real time.
func BenchmarkDeviceRest(b *testing.B) {
	for _, size := range []int{64, 2 * KiB, 16 * KiB, 128 * KiB} {
		for _, rest := range rests {
			b.Run(fmt.Sprintf("%d/%v", size, rest), func(b *testing.B) {
				p, conns := dialEcho(b, testbed.Devices(b)[0], size, 1)
				buffer := make([]byte, size)
				timed := func(trips int) float64 {
					began := time.Now()
					roundTrips(b, conns[0], buffer, trips)
					return float64(time.Since(began)) / float64(trips)
				}
				timed(40)
				warm, registered := timed(40), p.Stats().Registrations
				var rested []float64
				for b.Loop() {
					time.Sleep(rest)
					rested = append(rested, timed(1))
				}
				slices.Sort(rested)
				b.ReportMetric(rested[len(rested)/2], "ns/op")
				b.ReportMetric(warm, "warm-ns/op")
				b.ReportMetric(rested[len(rested)/2]/warm, "rested/warm")
				b.ReportMetric(float64(p.Stats().Registrations-registered), "registrations")
			})
		}
	}
}

func TestRestCostsNoRegistrationAndALongOneFreesTheMemory(t *testing.T) {
	for _, size := range []int{700, 16 * KiB, 128 * KiB, MiB} {
		for name, start := range map[string]func(*rig.Bubble, int) (send, receive func() error){
			"stream": linkWrites, "messages": linkMessages(false), "buffers": linkMessages(true),
		} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
					send, receive := start(b, size)
					pinned := func() int64 { return b.Client.Sim.Live().Pinned + b.Server.Sim.Live().Pinned }
					registered := func() int { return b.Client.Sim.Count("Register") + b.Server.Sim.Count("Register") }
					time.Sleep(time.Minute)
					idle := pinned()
					b.Fabric.SetLink(link100)
					for range 50 {
						require.NoError(b, rig.All(send, receive))
					}
					before := registered()
					for _, rest := range rests {
						time.Sleep(rest)
						require.NoError(b, rig.All(send, receive))
						assert.Equal(b, before, registered(), "after %v", rest)
					}
					time.Sleep(time.Minute)
					assert.Equal(b, idle, pinned())
				})
			})
		}
	}
}

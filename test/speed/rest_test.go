package speed

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

var rests = []time.Duration{1500 * time.Millisecond, 10 * time.Second}

// BenchmarkDeviceRest compares the first round trip after a rest with a warm one. Under
// RXE_VM_ICOUNT=1 a rest takes no real time.
func BenchmarkDeviceRest(b *testing.B) {
	eachRest(b, func(b *testing.B, buffer []byte, rest time.Duration) {
		p, conns := dialEcho(b, testbed.Devices(b)[0], len(buffer), 1)
		warm, registered := warmUp(b, conns[0], buffer), p.Stats().Registrations
		compareRested(b, conns[0], buffer, rest, warm)
		b.ReportMetric(float64(p.Stats().Registrations-registered), "registrations")
	})
}

// BenchmarkPlainRest does the same with package net, to show what the kernel and Go's runtime add.
func BenchmarkPlainRest(b *testing.B) {
	eachRest(b, func(b *testing.B, buffer []byte, rest time.Duration) {
		c, err := net.Dial("tcp", plainEchoServer.Start(b, strconv.Itoa(len(buffer))).Line())
		require.NoError(b, err)
		defer c.Close()
		compareRested(b, c, buffer, rest, warmUp(b, c, buffer))
	})
}

func eachRest(b *testing.B, run func(b *testing.B, buffer []byte, rest time.Duration)) {
	for _, size := range []int{64, 2 * KiB, 16 * KiB, 128 * KiB} {
		for _, rest := range rests {
			b.Run(fmt.Sprintf("%d/%v", size, rest), func(b *testing.B) { run(b, make([]byte, size), rest) })
		}
	}
}

// timeRoundTrips returns the nanoseconds that each of n takes.
func timeRoundTrips(b *testing.B, c net.Conn, buffer []byte, n int) float64 {
	began := time.Now()
	roundTrips(b, c, buffer, n)
	return float64(time.Since(began)) / float64(n)
}

// warmUp returns the time of a warm round trip.
func warmUp(b *testing.B, c net.Conn, buffer []byte) float64 {
	timeRoundTrips(b, c, buffer, 40)
	return timeRoundTrips(b, c, buffer, 40)
}

func compareRested(b *testing.B, c net.Conn, buffer []byte, rest time.Duration, warm float64) {
	var rested []float64
	for b.Loop() {
		time.Sleep(rest)
		rested = append(rested, timeRoundTrips(b, c, buffer, 1))
	}
	slices.Sort(rested)
	b.ReportMetric(rested[len(rested)/2], "ns/op")
	b.ReportMetric(warm, "warm-ns/op")
	b.ReportMetric(rested[len(rested)/2]/warm, "rested/warm")
}

// The last reply is acknowledged during the rest, which spends a credit.
func TestExchangeAfterARestIsOneFrameEachWay(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		rig.Start(func() error { return echo(server, 64) })
		sent := func() int64 { return b.Rail(0).Sent() }
		for _, rest := range []time.Duration{0, 50 * time.Millisecond, 50 * time.Millisecond, rests[0], rests[1], time.Minute} {
			time.Sleep(rest)
			before, buffer := sent(), make([]byte, 64)
			_, err := client.Write(buffer)
			require.NoError(b, err)
			_, err = io.ReadFull(client, buffer)
			require.NoError(b, err)
			assert.EqualValues(b, 2*(wire.HeaderSize+64), sent()-before, "after %v", rest)
		}
	})
}

func TestRestCostsNoRegistrationAndALongOneFreesTheMemory(t *testing.T) {
	for _, size := range []int{700, 16 * KiB, 64 * KiB, 128 * KiB, MiB} {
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
					// Among so many, a completion returns a loan that has been filled again for minutes.
					for _, rest := range slices.Repeat(rests, 40) {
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

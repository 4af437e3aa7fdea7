package speed

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// Under RXE_VM_ICOUNT=1 a nanosecond is an instruction.

func echo(c net.Conn, size int) error {
	buffer := make([]byte, size)
	for {
		if _, err := io.ReadFull(c, buffer); err != nil {
			return err
		}
		if _, err := c.Write(buffer); err != nil {
			return err
		}
	}
}

func roundTrips(b *testing.B, c net.Conn, buffer []byte, n int) {
	for range n {
		if _, err := c.Write(buffer); err != nil {
			b.Fatal(err)
		}
		if _, err := io.ReadFull(c, buffer); err != nil {
			b.Fatal(err)
		}
	}
}

// pingpong times messages to an echoing peer, once loans and windows have settled.
func pingpong(b *testing.B, c net.Conn, size int) {
	buffer := make([]byte, size)
	roundTrips(b, c, buffer, 20)
	b.ReportAllocs()
	b.ResetTimer()
	roundTrips(b, c, buffer, b.N)
	b.StopTimer()
	b.ReportMetric(float64(b.Elapsed())/float64(2*b.N), "ns/message")
}

var pingpongSizes = []int{64, 4 * KiB, 32 * KiB, MiB}

func BenchmarkSimulatedPingpong(b *testing.B) {
	for _, size := range pingpongSizes {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			client, server := rig.Simulate(b, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, Spin: -1}).Pair()
			rig.Start(func() error { return echo(server, size) })
			pingpong(b, client, size)
		})
	}
}

// echoServer takes a device and a size. It prints its address, and echoes on
// every connection that sends anything.
var echoServer = testbed.NewRole("echo server", func(args []string) error {
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: args[0]})
	if err != nil {
		return err
	}
	return serveEchoes(t.Listen, args[1])
})

// plainEchoServer is echoServer with package net. It takes only the size.
var plainEchoServer = testbed.NewRole("plain echo server", func(args []string) error { return serveEchoes(net.Listen, args[0]) })

func serveEchoes(listen func(network, address string) (net.Listener, error), sizeArg string) error {
	size, _ := strconv.Atoi(sizeArg)
	l, err := listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			rig.Start(func() error { return echo(c, size) })
		}
	}()
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// dialEcho returns n connections to a new echoing process.
func dialEcho(b *testing.B, device string, size, n int) (*rig.Party, []net.Conn) {
	address := echoServer.Start(b, device, strconv.Itoa(size)).Line()
	p := rig.NewParty(b, nil, conn.Config{Mode: conn.RequireRDMA, Device: device})
	conns := make([]net.Conn, n)
	require.NoError(b, rig.InParallel(n, 8, func(i int) (err error) {
		conns[i], err = p.DialContext(context.Background(), "tcp", address)
		return err
	}))
	rig.RequireRDMA(b, conns...)
	return p, conns
}

// settle outlasts the timers that follow traffic, and the return of its loans.
func settle() { time.Sleep(4 * time.Second) }

func BenchmarkDevicePingpong(b *testing.B) {
	for _, device := range testbed.Devices(b) {
		for _, size := range pingpongSizes {
			b.Run(fmt.Sprintf("%s/%d", device, size), func(b *testing.B) {
				_, conns := dialEcho(b, device, size, 1)
				calls := runtime.NumCgoCall()
				pingpong(b, conns[0], size)
				b.ReportMetric(float64(runtime.NumCgoCall()-calls)/float64(b.N+20), "cgo-calls/op")
			})
		}
	}
}

// BenchmarkDeviceMessageIsWaiting counts the cgo calls to send and receive 64 B
// when the reader never has to park.
func BenchmarkDeviceMessageIsWaiting(b *testing.B) {
	for _, device := range testbed.Devices(b) {
		b.Run(device, func(b *testing.B) {
			from, to := rig.OnDevice(b, device, rig.Strict).Pair()
			buffer, calls := make([]byte, 64), runtime.NumCgoCall()
			for b.Loop() {
				_, err := from.Write(buffer)
				require.NoError(b, err)
				// A Sleep would last a millisecond, and the background poller would take the message.
				for sent := time.Now(); time.Since(sent) < 100*time.Microsecond; {
					runtime.Gosched()
				}
				_, err = io.ReadFull(to, buffer)
				require.NoError(b, err)
				from, to = to, from
			}
			b.ReportMetric(float64(runtime.NumCgoCall()-calls)/float64(b.N), "cgo-calls/op")
		})
	}
}

func BenchmarkDeviceBusyBesideIdle(b *testing.B) {
	for _, idle := range []int{0, 1000} {
		b.Run(strconv.Itoa(idle), func(b *testing.B) {
			_, conns := dialEcho(b, testbed.Devices(b)[0], 64, 1+idle)
			settle()
			pingpong(b, conns[0], 64)
		})
	}
}

// BenchmarkDeviceIdleConnections reports what one end of a connection holds once
// it has carried a message. Run it with -benchtime=1x.
func BenchmarkDeviceIdleConnections(b *testing.B) {
	held := func() (goBytes float64, usage testbed.Usage) {
		runtime.GC()
		runtime.GC() // The second empties the pools, and frees the stacks that the first shrank.
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return float64(m.HeapAlloc + m.StackInuse), testbed.UsageOf(b, os.Getpid())
	}
	for _, device := range testbed.Devices(b) {
		for _, n := range []int{100, 300, 1000} {
			b.Run(fmt.Sprintf("%s/%d", device, n), func(b *testing.B) {
				dialEcho(b, device, 64, 8) // What the process needs once is not a connection's.
				goBefore, before := held()
				began := time.Now()
				_, conns := dialEcho(b, device, 64, n)
				setUp := time.Since(began)
				for _, c := range conns {
					roundTrips(b, c, make([]byte, 64), 1)
				}
				settle()
				goAfter, after := held()

				each := float64(n)
				b.ReportMetric(float64(setUp)/each, "ns/op")
				b.ReportMetric((goAfter-goBefore)/each, "heap+stack-B/conn")
				b.ReportMetric(float64(after.Pinned-before.Pinned)/each, "pinned-B/conn")
				b.ReportMetric(float64(after.Resident-before.Resident)/each, "resident-B/conn")
				b.ReportMetric(float64(after.Threads-before.Threads), "threads")
			})
		}
	}
}

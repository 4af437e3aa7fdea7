package speed

import (
	"context"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/verbs"
)

// BenchmarkDeviceShortConnection compares a dial, an exchange of 64 B and a close with the
// same on package net and on bare rdma_cm. They take turns, in which each connection lasts until
// both ends have closed it. In a guest it also counts their system calls.
func BenchmarkDeviceShortConnection(b *testing.B) {
	for _, device := range testbed.Devices(b) {
		b.Run(device, func(b *testing.B) {
			driver, err := verbs.System()
			require.NoError(b, err)
			strict, lazy := rig.OnDevice(b, device, rig.Strict), rig.OnDevice(b, device, conn.Config{LazyRDMA: true})
			kinds := []struct {
				name     string
				exchange func() error
				took     time.Duration
			}{
				{name: "verbline", exchange: shortConnections(strict.ListenAfresh(), strict.Client.DialContext)},
				{name: "rdma_cm", exchange: cmConnections(b, driver, driver, device)},
				{name: "lazy", exchange: shortConnections(lazy.ListenAfresh(), lazy.Client.DialContext)},
				{name: "net", exchange: shortConnections(rig.ListenPlain(b), new(net.Dialer).DialContext)},
			}
			for _, kind := range kinds {
				turn(b, kind.exchange)
			}
			for b.Loop() {
				for i := range kinds {
					kinds[i].took += turn(b, kinds[i].exchange)
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(kinds[0].took)/float64(kinds[1].took), "verbline/rdma_cm")
			for _, kind := range kinds {
				b.ReportMetric(float64(kind.took)/float64(b.N*connectionsPerTurn), kind.name+"-ns/op")
				if os.Getenv("VERBLINE_TEST_GUEST") == "1" {
					calls := systemCalls(b, func() { turn(b, kind.exchange) })
					b.ReportMetric(float64(calls)/connectionsPerTurn, kind.name+"-syscalls/op")
				}
			}
			require.Zero(b, lazy.Client.Stats().RDMAOpened)
		})
	}
}

const connectionsPerTurn = 100

func turn(tb testing.TB, exchange func() error) time.Duration {
	began := time.Now()
	for range connectionsPerTurn {
		if err := exchange(); err != nil {
			tb.Fatal(err)
		}
	}
	return time.Since(began)
}

// shortConnections serves l, and returns a function that makes one connection to it.
func shortConnections(l net.Listener, dial func(ctx context.Context, network, address string) (net.Conn, error)) (exchange func() error) {
	served := make(chan error)
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				_ = echo(c, 64) // It ends with the client's Close.
				served <- c.Close()
			}()
		}
	}()
	buffer, address := make([]byte, 64), l.Addr().String()
	return func() error {
		c, err := dial(context.Background(), "tcp", address)
		if err != nil {
			return err
		}
		return rig.InTurn(
			func() error { _, err := c.Write(buffer); return err },
			func() error { _, err := io.ReadFull(c, buffer); return err },
			c.Close,
			func() error { return <-served })
	}
}

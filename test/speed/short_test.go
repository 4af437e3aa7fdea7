package speed

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// BenchmarkDeviceShortConnection compares a dial, an exchange of 64 B and a close with the
// same on package net. The two take turns, each of which lasts until both ends have let go.
func BenchmarkDeviceShortConnection(b *testing.B) {
	for _, device := range testbed.Devices(b) {
		for name, cfg := range map[string]conn.Config{"lazy": {LazyRDMA: true}, "RDMA": rig.Strict} {
			b.Run(device+"/"+name, func(b *testing.B) {
				r := rig.OnDevice(b, device, cfg)
				own := shortConnections(b, r.ListenAfresh(), func(address string) (net.Conn, error) {
					return r.Client.DialContext(b.Context(), "tcp", address)
				})
				plain := shortConnections(b, rig.ListenPlain(b), func(address string) (net.Conn, error) {
					return new(net.Dialer).DialContext(b.Context(), "tcp", address)
				})
				own()
				var ownTime, plainTime time.Duration
				for b.Loop() {
					ownTime += own()
					plainTime += plain()
				}
				b.ReportMetric(float64(ownTime)/float64(b.N*connectionsPerTurn), "ns/op")
				b.ReportMetric(float64(plainTime)/float64(b.N*connectionsPerTurn), "net-ns/op")
				b.ReportMetric(float64(ownTime)/float64(plainTime), "verbline/net")
				require.Equal(b, cfg.LazyRDMA, r.Client.Stats().RDMAOpened == 0)
			})
		}
	}
}

const connectionsPerTurn = 100

// shortConnections serves l, and returns a function that times one turn.
func shortConnections(b *testing.B, l net.Listener, dial func(address string) (net.Conn, error)) (turn func() time.Duration) {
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
	exchange := func() error {
		c, err := dial(address)
		if err != nil {
			return err
		}
		return rig.InTurn(
			func() error { _, err := c.Write(buffer); return err },
			func() error { _, err := io.ReadFull(c, buffer); return err },
			c.Close,
			func() error { return <-served })
	}
	return func() time.Duration {
		began := time.Now()
		for range connectionsPerTurn {
			if err := exchange(); err != nil {
				b.Fatal(err)
			}
		}
		return time.Since(began)
	}
}

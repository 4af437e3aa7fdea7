package speed

import (
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// BenchmarkFallback compares a stream on TCP with a net.TCPConn. The two take short
// turns, and the figure is the median ratio of their times.
func BenchmarkFallback(b *testing.B) {
	for name, turn := range map[string]func(client, server net.Conn) func(){
		"64B-latency": func(client, server net.Conn) func() {
			rig.Start(func() error { return echo(server, 64) })
			buffer := make([]byte, 64)
			return func() { roundTrips(b, client, buffer, 50) }
		},
		"1MiB-bandwidth": func(client, server net.Conn) func() {
			out, in := make([]byte, MiB), make([]byte, MiB)
			return func() {
				sent := rig.Start(func() error { _, err := client.Write(out); return err })
				_, err := io.ReadFull(server, in)
				require.NoError(b, err)
				require.NoError(b, sent())
			}
		},
	} {
		b.Run(name, func(b *testing.B) {
			// The kernel tunes each socket's buffers as luck has it, so one pair says little.
			r, pairs := rig.OnDevice(b, "", conn.Config{Mode: conn.TCPOnly}), make([][2]func(), 31)
			for i := range pairs {
				pairs[i] = [2]func(){turn(r.Pair()), turn(socketPair(b))}
			}
			var ratios []float64
			for b.Loop() {
				turns := pairs[len(ratios)%len(pairs)]
				var took [2]time.Duration
				for i := range turns {
					which, began := (i+len(ratios))%2, time.Now()
					turns[which]()
					took[which] = time.Since(began)
				}
				ratios = append(ratios, float64(took[0])/float64(took[1]))
			}
			slices.Sort(ratios)
			b.ReportMetric(ratios[len(ratios)/2], "verbline/net")
		})
	}
}

// socketPair has the deadlines that a rig's connections have, since they cost time.
func socketPair(b *testing.B) (client, server net.Conn) {
	client, server = testbed.TCPPair(b)
	for _, c := range []net.Conn{client, server} {
		require.NoError(b, c.SetDeadline(time.Now().Add(time.Hour)))
		b.Cleanup(func() { c.Close() })
	}
	return client, server
}

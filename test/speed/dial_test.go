package speed

import (
	"net"
	"runtime/pprof"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

// BenchmarkDialStormWithNoDevice compares 1,000 dials at once with package net's, on a
// host that has no RDMA device, or none that is selected. The two take turns, and the
// figure is the median ratio of their times. It also gives the threads that the process
// has made.
func BenchmarkDialStormWithNoDevice(b *testing.B) {
	const dials = 1000
	transport, err := conn.NewTransport(conn.Config{Device: "absent0"})
	require.NoError(b, err)
	defer transport.Close()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(b, err)
	defer l.Close()

	storm := func(dial func() (net.Conn, error)) time.Duration {
		conns, began := make([]net.Conn, 2*dials), time.Now()
		var diallers sync.WaitGroup
		for i := range dials {
			diallers.Go(func() {
				var err error
				conns[i], err = dial()
				assert.NoError(b, err)
			})
		}
		for i := range dials {
			conns[dials+i], err = l.Accept()
			require.NoError(b, err)
		}
		diallers.Wait()
		took := time.Since(began)
		for _, c := range conns[dials:] {
			require.NoError(b, c.(*net.TCPConn).SetLinger(0)) // A port in TIME_WAIT would slow the next turn.
		}
		for _, c := range slices.Backward(conns) {
			c.Close()
		}
		return took
	}
	turns := [2]func() (net.Conn, error){
		func() (net.Conn, error) { return transport.DialContext(b.Context(), "tcp", l.Addr().String()) },
		func() (net.Conn, error) { return new(net.Dialer).DialContext(b.Context(), "tcp", l.Addr().String()) },
	}
	var ratios []float64
	for b.Loop() {
		var took [2]time.Duration
		for i := range turns {
			which := (i + len(ratios)) % 2
			took[which] = storm(turns[which])
		}
		ratios = append(ratios, float64(took[0])/float64(took[1]))
	}
	slices.Sort(ratios)
	b.ReportMetric(ratios[len(ratios)/2], "verbline/net")
	b.ReportMetric(float64(pprof.Lookup("threadcreate").Count()), "threads")
}

package load

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

const address = "server:1"

// An echoServer echoes on every connection that a listener accepts.
type echoServer struct {
	accepted atomic.Int64
	broken   atomic.Int64 // These connections ended in an error.
}

// serve returns when l is closed.
func (s *echoServer) serve(l net.Listener) {
	for c, err := l.Accept(); err == nil; c, err = l.Accept() {
		s.accepted.Add(1)
		go func() {
			defer c.Close()
			_, err := io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 4*KiB))
			if err != nil {
				s.broken.Add(1)
				_, _ = io.Copy(io.Discard, c) // A client that has closed may have sent more.
			}
		}()
	}
}

func echoed(c net.Conn, n int) error { return rig.OneWay(c, c, n) }

// A service is an echo server and a client on simulated cards, in virtual time.
type service struct {
	*rig.Bubble
	*rig.Network
	echoServer
	link simdev.Link
}

// inService runs test on cards that take the given time to make each queue pair.
func inService(t *testing.T, createQP time.Duration, client, server conn.Config, test func(*service)) {
	rig.VirtualTime.Run(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), client, server)
		b.TCPLatency = 50 * time.Microsecond
		s := &service{Bubble: b, link: simdev.Link{Latency: 5 * time.Microsecond, CreateQP: createQP}}
		s.moreClients(1, client)
		go s.serve(b.Listener)
		test(s)
	})
}

// moreClients returns n processes that dial the server, the first being the bubble's own.
func (s *service) moreClients(n int, cfg conn.Config) []*rig.Process {
	from := []*rig.Process{s.Client}
	for len(from) < n {
		from = append(from, s.NewProcess(cfg))
	}
	// A device is probed under a mutex, and a wait for that would stop the clock.
	s.Fabric.SetLink(simdev.Link{})
	for _, p := range from {
		l, err := p.Upgrade(testbed.NewSocketListener())
		require.NoError(s, err)
		require.NoError(s, l.Close())
	}
	s.Fabric.SetLink(s.link)
	s.Network = s.NewNetwork(from...)
	return from
}

// dial dials from a process, with a deadline unless that is 0.
func dial(from *rig.Process, deadline time.Duration) (net.Conn, error) {
	ctx := context.Background()
	if deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, deadline)
		defer cancel()
	}
	return from.DialContext(ctx, "tcp", address)
}

// dialAll dials n times, with the given gap between the starts. Every dial must succeed
// within its deadline.
func (s *service) dialAll(n int, gap, deadline time.Duration, from ...*rig.Process) []net.Conn {
	s.Helper()
	conns, errs := make([]net.Conn, n), make([]error, n)
	var dials sync.WaitGroup
	for i := range conns {
		dials.Go(func() {
			began := time.Now()
			conns[i], errs[i] = dial(from[i%len(from)], deadline)
			if deadline > 0 && time.Since(began) > deadline {
				errs[i] = context.DeadlineExceeded
			}
		})
		time.Sleep(gap)
	}
	dials.Wait()
	for _, err := range errs {
		require.NoError(s, err)
	}
	return conns
}

func (s *service) echoAll(conns []net.Conn) {
	s.Helper()
	require.NoError(s, rig.InParallel(len(conns), len(conns), func(i int) error { return echoed(conns[i], 300) }))
}

// requireAllOnRDMA waits for that, and then checks the data and both ends' counters.
func (s *service) requireAllOnRDMA(within time.Duration, conns []net.Conn) {
	s.Helper()
	s.Await(true, within, conns...)
	s.echoAll(conns)
	for _, c := range conns {
		require.Positive(s, rig.StatsOf(s, c).Eager.Bytes)
	}
	stats := s.Server.Stats()
	require.Equal(s, []int{len(conns), 0, 0}, []int{stats.RDMAConns, stats.TCPConns, stats.WaitingConns})
	require.Zero(s, s.Client.Stats().WaitingConns)
	require.Zero(s, s.broken.Load(), "connections that Accept returned dead")
}

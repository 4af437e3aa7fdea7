//go:build linux

package load

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var restartClients = flag.Int("clients", 50, "how many clients TestDeviceRestartedServerGetsItsClientsBack has")

// A report is what a server process says of itself.
type report struct {
	Accepted, Broken int64
	RDMAConns        int
	Fallbacks        map[conn.Reason]int64
}

// plainServer is given in place of a device, for a server that uses package net.
const plainServer = "net"

// server takes a device and an address. It prints where it listens, and answers each
// line with a report.
var server = testbed.NewRole("server", func(args []string) error {
	t, err := conn.NewTransport(conn.Config{Device: args[0]})
	if err != nil {
		return err
	}
	listen := t.Listen
	if args[0] == plainServer {
		listen = net.Listen
	}
	l, err := listen("tcp", args[1])
	if err != nil {
		return err
	}
	var s echoServer
	go s.serve(l)
	fmt.Println(l.Addr())
	for in := bufio.NewScanner(os.Stdin); in.Scan() && err == nil; {
		stats := t.Stats()
		err = json.NewEncoder(os.Stdout).Encode(report{s.accepted.Load(), s.broken.Load(), stats.RDMAConns, stats.Fallbacks})
	}
	return err
})

// A serverProcess is a running server.
type serverProcess struct {
	*testbed.Child
	t       *testing.T
	address string
}

func startServer(t *testing.T, device, address string) serverProcess {
	child := server.Start(t, device, address)
	return serverProcess{child, t, child.Line()}
}

func (p serverProcess) report() (r report) {
	p.Say("")
	require.NoError(p.t, json.Unmarshal([]byte(p.Line()), &r))
	return r
}

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// dialAll dials n times, with the given gap between the starts. Every dial must succeed.
func (p serverProcess) dialAll(dial dialFunc, n int, gap, deadline time.Duration) []net.Conn {
	conns, errs := make([]net.Conn, n), make([]error, n)
	var dials sync.WaitGroup
	for i := range conns {
		dials.Go(func() {
			ctx, cancel := context.WithTimeout(context.Background(), deadline)
			defer cancel()
			conns[i], errs[i] = dial(ctx, "tcp", p.address)
		})
		time.Sleep(gap)
	}
	dials.Wait()
	for i, c := range conns {
		require.NoError(p.t, errs[i], "dial %d", i)
		p.t.Cleanup(func() { c.Close() })
	}
	return conns
}

func (p serverProcess) echoAll(conns []net.Conn) {
	require.NoError(p.t, rig.InParallel(len(conns), 4, func(i int) error { return echoed(conns[i], 300) }))
	r := p.report()
	assert.EqualValues(p.t, len(conns), r.Accepted)
	assert.Zero(p.t, r.Broken, "connections that Accept returned dead")
}

// requireAllOnRDMA waits for that. Only overload may have kept any from it.
func (p serverProcess) requireAllOnRDMA(client *rig.Party, conns []net.Conn, since time.Time) {
	for began := time.Now(); client.Stats().RDMAConns < len(conns) || p.report().RDMAConns < len(conns); time.Sleep(250 * time.Millisecond) {
		require.Less(p.t, time.Since(began), testbed.Patience, "client: %+v\nserver: %+v\n%s", client.Stats(), p.report(), client.Log.Lines())
	}
	own, theirs := testbed.UsageOf(p.t, os.Getpid()).Threads, testbed.UsageOf(p.t, p.Pid).Threads
	p.t.Logf("%d connections on RDMA after %v, %d of them late; %d and %d threads",
		len(conns), time.Since(since).Round(100*time.Millisecond), client.Stats().Total.MovesToRDMA, own, theirs)
	assert.Less(p.t, max(own, theirs), 50, "threads")
	for _, reasons := range []map[conn.Reason]int64{client.Stats().Fallbacks, p.report().Fallbacks} {
		delete(reasons, conn.ReasonOverload)
		assert.Empty(p.t, reasons, client.Log.Lines())
	}
	p.echoAll(conns)
}

func TestDeviceStormEndsOnRDMA(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		p, client := startServer(t, device, "127.0.0.1:0"), rig.NewParty(t, nil, conn.Config{Device: device})
		began := time.Now()
		p.requireAllOnRDMA(client, p.dialAll(client.DialContext, 300, 0, 5*time.Second), began)
	})
}

// dialThroughAPause stops the server for 2 s among 200 dials with a deadline of 1 s.
func (p serverProcess) dialThroughAPause(dial dialFunc) []net.Conn {
	first := p.dialAll(dial, 1, 0, testbed.Patience)
	paused := rig.Start(func() error {
		time.Sleep(500 * time.Millisecond)
		if err := p.Signal(syscall.SIGSTOP); err != nil {
			return err
		}
		time.Sleep(2 * time.Second)
		return p.Signal(syscall.SIGCONT)
	})
	conns := p.dialAll(dial, 199, 15*time.Millisecond, time.Second)
	require.NoError(p.t, paused())
	return append(first, conns...)
}

func TestDeviceDialsOutlastAStoppedServer(t *testing.T) {
	testbed.Devices(t)
	t.Run(plainServer, func(t *testing.T) {
		p := startServer(t, plainServer, "127.0.0.1:0")
		p.echoAll(p.dialThroughAPause(new(net.Dialer).DialContext))
	})
	testbed.EachDevice(t, func(t *testing.T, device string) {
		p, client := startServer(t, device, "127.0.0.1:0"), rig.NewParty(t, nil, conn.Config{Device: device})
		began := time.Now()
		p.requireAllOnRDMA(client, p.dialThroughAPause(client.DialContext), began)
	})
}

func TestDeviceRestartedServerGetsItsClientsBack(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		p, client := startServer(t, device, "127.0.0.1:0"), rig.NewParty(t, nil, conn.Config{Device: device})
		began := time.Now()
		conns := p.dialAll(client.DialContext, *restartClients, 0, testbed.Patience)
		p.requireAllOnRDMA(client, conns, began)

		require.NoError(t, p.Kill())
		require.Error(t, p.Wait())
		for _, c := range conns {
			_, err := c.Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
			require.NoError(t, c.Close())
		}
		p, began = startServer(t, device, p.address), time.Now()
		p.requireAllOnRDMA(client, p.dialAll(client.DialContext, len(conns), 0, 3*time.Second), began)
	})
}

package memory

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// A census is what a child process says of its connections.
type census struct {
	RDMA, TCP int
	Failovers int64
	Why       string // of one that is on TCP
}

func takeCensus(t *conn.Transport) error {
	stats := t.Stats()
	c := census{RDMA: stats.RDMAConns, TCP: stats.TCPConns, Failovers: stats.Total.Failovers}
	for _, state := range t.Conns() {
		if why := state.Info.Fallback; why != nil {
			c.Why = why.Error()
		}
	}
	return json.NewEncoder(os.Stdout).Encode(c)
}

func censusOf(t *testing.T, child *testbed.Child) (c census) {
	require.NoError(t, json.Unmarshal([]byte(child.Line()), &c))
	return c
}

// crowdServer prints its address, then a census for each line of input. Each
// client sends a length and that much data, and is answered with the length.
var crowdServer = testbed.NewRole("crowd server", func([]string) error {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				header := make([]byte, 8)
				for _, err := io.ReadFull(c, header); err == nil; _, err = io.ReadFull(c, header) {
					n, _ := strconv.Atoi(string(header))
					if testbed.Expect(c, n, n) != nil {
						return
					}
					_, _ = c.Write(header) // The client misses it if this fails.
				}
			}()
		}
	}()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan() && err == nil; {
		err = takeCensus(conn.Default())
	}
	return err
})

func upload(c net.Conn, n int) error {
	header := fmt.Appendf(nil, "%08d", n)
	if _, err := c.Write(header); err != nil {
		return err
	}
	if err := testbed.Send(c, n, n, min(n, MiB)); err != nil {
		return err
	}
	answer := make([]byte, len(header))
	if _, err := io.ReadFull(c, answer); err != nil || string(answer) != string(header) {
		return fmt.Errorf("the server answered %q to %q: %w", answer, header, err)
	}
	return nil
}

var crowdMiB = flag.Int("crowd-mib", 1, "how much each busy connection of TestGuestThousandConnectionsFitIn8MiB moves")

// crowdClient takes an address, how many connections to make and use, how many of the
// first of them then move more at once, and how much. It prints a census.
var crowdClient = testbed.NewRole("crowd client", func(args []string) error {
	total, _ := strconv.Atoi(args[1])
	heavy, _ := strconv.Atoi(args[2])
	size, _ := strconv.Atoi(args[3])
	conns := make([]net.Conn, total)
	open := func(i int) (err error) {
		if conns[i], err = conn.Dial("tcp", args[0]); err != nil {
			return err
		}
		return upload(conns[i], 100+i%300)
	}
	if err := errors.Join(open(0), rig.InParallel(total-1, 8, func(i int) error { return open(i + 1) })); err != nil {
		return err
	}
	if err := rig.InParallel(heavy, heavy, func(i int) error { return upload(conns[i], size) }); err != nil {
		return err
	}
	if err := takeCensus(conn.Default()); err != nil {
		return err
	}
	_, err := io.Copy(io.Discard, os.Stdin)
	runtime.KeepAlive(conns) // The collector would close them before the server's census.
	return err
})

// crowd runs both ends as an unprivileged user, with nothing configured.
func crowd(t *testing.T, memlock, total, heavy, size int) (client, server census) {
	testbed.Guest(t)
	limit := strconv.Itoa(memlock)
	s := crowdServer.Unprivileged(limit).Start(t)
	c := crowdClient.Unprivileged(limit).Start(t, s.Line(), strconv.Itoa(total), strconv.Itoa(heavy), strconv.Itoa(size))
	client = censusOf(t, c)
	s.Say("")
	server = censusOf(t, s)
	require.NoError(t, c.Wait())
	require.NoError(t, s.Wait())
	return client, server
}

func TestGuestThousandConnectionsFitIn8MiB(t *testing.T) {
	client, server := crowd(t, 8*MiB, 1000, 64, *crowdMiB*MiB)
	assert.Equal(t, census{RDMA: 1000}, client)
	assert.Equal(t, census{RDMA: 1000}, server)
}

func TestGuestHundredConnectionsWorkIn64KiB(t *testing.T) {
	client, server := crowd(t, 64*KiB, 100, 1, 4*MiB)
	assert.Positive(t, client.RDMA, "the first, which carried 4 MiB")
	assert.Zero(t, client.Failovers)
	assert.Equal(t, 100, client.RDMA+client.TCP)
	assert.Equal(t, client.RDMA, server.RDMA)
	assert.Contains(t, client.Why, "the locked-memory limit is 64 KiB")
}

func TestGuestNoLockedMemoryMeansTCP(t *testing.T) {
	client, server := crowd(t, 0, 10, 1, 4*MiB)
	for _, c := range []census{client, server} {
		assert.Equal(t, 10, c.TCP)
		assert.Contains(t, c.Why, "the locked-memory limit is 0 B; raise it with ulimit -l")
	}
}

// twoTransports keeps two Transports busy, prints their budget, and then idles
// with every connection open.
var twoTransports = testbed.NewRole("two transports", func([]string) error {
	const pairs = 6
	var conns [pairs][2]net.Conn
	var transports [2]*conn.Transport
	var err error
	for i := range transports {
		if transports[i], err = conn.NewTransport(rig.Strict); err != nil {
			return err
		}
	}
	l, err := transports[0].Listen("tcp", "127.0.0.1:0")
	for i := 0; i < pairs && err == nil; i++ {
		if conns[i][0], err = transports[1].DialContext(context.Background(), "tcp", l.Addr().String()); err == nil {
			conns[i][1], err = l.Accept()
		}
	}
	if err != nil {
		return err
	}
	if err := rig.InParallel(pairs, pairs, func(i int) error { return rig.Exchange(conns[i][0], conns[i][1], 2*MiB, MiB) }); err != nil {
		return err
	}
	fmt.Println(transports[0].Stats().Budget)
	_, err = io.Copy(io.Discard, os.Stdin)
	runtime.KeepAlive(&conns) // Closed ones would give their memory back in any case.
	return err
})

func TestGuestTransportsShareOneBudgetAndGiveItBack(t *testing.T) {
	testbed.Guest(t)
	child := twoTransports.Unprivileged("unlimited").Start(t)
	pinned := func() int64 { return testbed.UsageOf(t, child.Pid).Pinned }
	var most atomic.Int64
	busy, rested := context.WithCancel(t.Context())
	watched := rig.Start(func() error {
		for ; busy.Err() == nil; time.Sleep(20 * time.Millisecond) {
			most.Store(max(most.Load(), pinned()))
		}
		return nil
	})
	budget, err := strconv.ParseInt(child.Line(), 10, 64)
	rested()
	require.NoError(t, errors.Join(err, watched()))

	assert.EqualValues(t, 256*MiB, budget)
	assert.Greater(t, most.Load(), int64(4*MiB), "they were busy")
	assert.LessOrEqual(t, most.Load(), budget)
	testbed.Eventually(t, "only the floors are pinned", func() bool { return pinned() <= 16*rdma.FloorSize })
	require.NoError(t, child.Wait())
}

// On the simulated device there is time to ask for more than the budget has.
func TestBusyTransportsStayWithinTheSharedBudget(t *testing.T) {
	const cgroup = 64 * MiB
	sim := rig.NewFabric(t).NewHost(simdev.MLX5())
	sim.SetCgroupLimit(cgroup)
	host := rdma.NewHost(sim)
	r := &rig.Rig{TB: t, Server: &rig.Party{Sim: sim}, Client: &rig.Party{Sim: sim}}
	for _, p := range []*rig.Party{r.Server, r.Client} {
		var err error
		p.Transport, err = rig.NewTransportOn(host, rig.Strict)
		require.NoError(t, err)
		defer p.Close()
	}

	var exchanges []func() error
	var most atomic.Int64
	for range 16 {
		a, b := r.Pair()
		exchanges = append(exchanges, func() error {
			defer func() { most.Store(max(most.Load(), sim.Live().Pinned)) }()
			return rig.Exchange(a, b, 2*MiB, MiB)
		})
	}
	idle := sim.Live().Pinned
	require.NoError(t, rig.All(exchanges...))
	assert.True(t, host.Pressed(), "they wanted more")
	assert.LessOrEqual(t, most.Load(), int64(cgroup/8))
	testbed.Eventually(t, "the loans are back", func() bool { return sim.Live().Pinned <= idle })
}

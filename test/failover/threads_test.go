package failover

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var (
	outageFor    = flag.Duration("outage", 6*time.Second, "how long the RDMA port stays dropped under 30 connections")
	crowdClients = flag.Int("crowd-clients", 60, "how many clients a killed server has")
)

var echoingServer = testbed.NewRole("echoing server", func(args []string) error {
	port, _ := strconv.Atoi(args[1])
	transport, err := conn.NewTransport(conn.Config{Device: args[0], RDMAPort: port})
	if err != nil {
		return err
	}
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			for b := make([]byte, 1); ; {
				if _, err := c.Read(b); err != nil {
					return
				}
				_, _ = c.Write(b) // The next Read fails too.
			}
		}()
	}
})

// holdingClients dials a number of connections from ten Transports, and obeys its input:
// "echo" sends a byte round each, "drain" reads each to its end, and "close" closes the
// Transports. After each it prints how many connections are on RDMA.
var holdingClients = testbed.NewRole("holding clients", func(args []string) error {
	n, _ := strconv.Atoi(args[2])
	transports := make([]*conn.Transport, 10)
	for i := range transports {
		var err error
		transports[i], err = conn.NewTransport(conn.Config{Device: args[0], MaxPinned: 32 * rig.MiB})
		if err != nil {
			return err
		}
	}
	conns := make([]net.Conn, n)
	for i := range conns {
		var err error
		conns[i], err = transports[i%len(transports)].DialContext(context.Background(), "tcp", args[1])
		if err != nil {
			return err
		}
	}
	for command := "count"; ; {
		errs := make([]error, n)
		var all sync.WaitGroup
		for i, c := range conns {
			all.Go(func() {
				switch b := make([]byte, 1); command {
				case "echo":
					_, _ = c.Write(b) // The Read fails too.
					_, errs[i] = c.Read(b)
				case "drain":
					_, _ = io.Copy(io.Discard, c) // A killed server resets them.
				case "close":
					_ = transports[i%len(transports)].Close() // It has the same resets to report.
				}
			})
		}
		all.Wait()
		onRDMA := 0
		for i, c := range conns {
			if errs[i] != nil {
				return errs[i]
			}
			if info, _ := conn.InfoOf(c); info.RDMA {
				onRDMA++
			} else if command == "count" {
				fmt.Fprintln(os.Stderr, i, info.Fallback)
			}
		}
		fmt.Println(onRDMA)
		if _, err := fmt.Scanln(&command); err != nil {
			return nil //nolint:nilerr // The test has ended.
		}
	}
})

func order(child *testbed.Child, command string) string {
	child.Say(command)
	return child.Line()
}

func queuePairsOf(t *testing.T, pid int) int {
	return strings.Count(testbed.Shell(t, "rdma resource show qp"), fmt.Sprintf(" pid %d ", pid))
}

// Go never ends a thread that it has made for C, so each count is also the peak.
func TestGuestDroppedSiwPortCostsFewThreadsAndLeavesNothing(t *testing.T) {
	const rdmaPort, clients = 7479, 30
	testbed.Guest(t)
	link, _ := testbed.LinkOf("siw0")
	server := echoingServer.Start(t, link.Device, strconv.Itoa(rdmaPort))
	client := holdingClients.Start(t, link.Device, server.Line(), strconv.Itoa(clients))
	require.Equal(t, strconv.Itoa(clients), client.Line())
	order(client, "echo")
	before := testbed.UsageOf(t, client.Pid)

	drop := link.Drop(rdmaPort)
	testbed.Shell(t, drop.Cause)
	defer testbed.Shell(t, drop.Mend)
	require.Equal(t, "0", order(client, "echo"))
	for began := time.Now(); time.Since(began) < *outageFor; time.Sleep(time.Second) {
		require.Equal(t, "0", order(client, "echo"))
		require.LessOrEqual(t, queuePairsOf(t, client.Pid), clients)
	}
	during := testbed.UsageOf(t, client.Pid)
	assert.LessOrEqual(t, during.Threads, before.Threads+10)

	order(client, "close")
	time.Sleep(1500 * time.Millisecond) // A knock at the port is never cut short, and lasts a second.
	after := testbed.UsageOf(t, client.Pid)
	t.Logf("before %+v, during %+v, after %+v", before, during, after)
	assert.Zero(t, queuePairsOf(t, client.Pid))
	assert.Less(t, after.Descriptors, 16)
	assert.LessOrEqual(t, after.Threads, before.Threads+10)
}

func TestGuestCrowdThatIsCutOffAtOnceNeedsFewThreads(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		for _, victim := range []string{"server", "clients"} {
			t.Run(victim, func(t *testing.T) {
				server := echoingServer.Start(t, device, "0")
				client := holdingClients.Start(t, device, server.Line(), strconv.Itoa(*crowdClients))
				require.Equal(t, strconv.Itoa(*crowdClients), client.Line())

				began, survivor := time.Now(), server
				if victim == "server" {
					survivor = client
					require.NoError(t, server.Signal(os.Kill))
					order(client, "drain")
					order(client, "close")
				} else {
					require.NoError(t, client.Signal(os.Kill))
				}
				testbed.Eventually(t, "the survivor has let go", func() bool {
					time.Sleep(100 * time.Millisecond)
					return testbed.UsageOf(t, survivor.Pid).Descriptors < 20
				})
				threads := testbed.UsageOf(t, survivor.Pid).Threads
				t.Logf("%d threads, after %v", threads, time.Since(began))
				assert.Less(t, threads, 50)
			})
		}
	})
}

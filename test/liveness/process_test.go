//go:build unix

package liveness

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var killRounds = flag.Int("kill-rounds", 2, "how many clients TestGuestKilledClientsLeaveNothingBehind kills")

// echoAll echoes until the listener is closed, and counts the clean ends.
func echoAll(l net.Listener, cleanEnds *atomic.Int64) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			if _, err := io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 128*KiB)); err == nil {
				cleanEnds.Add(1)
			}
		}()
	}
}

// echoed sends n checked bytes in one write, and expects them back.
func echoed(c net.Conn, n int) error { return rig.OneWay(c, c, n) }

// echoer takes a device. It prints its address, and answers each line with the
// number of streams that have ended cleanly.
var echoer = testbed.NewRole("echoer", func(args []string) error {
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: args[0]})
	if err != nil {
		return err
	}
	l, err := t.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	var cleanEnds atomic.Int64
	go echoAll(l, &cleanEnds)
	fmt.Println(l.Addr())
	for in := bufio.NewScanner(os.Stdin); in.Scan(); {
		fmt.Println(cleanEnds.Load())
	}
	return t.Close()
})

// busyClient takes a device, an address, a number of connections, and how many of
// them make large transfers. It prints a line once all have had an echo, and keeps
// them busy until its input ends.
var busyClient = testbed.NewRole("busy client", func(args []string) error {
	t, err := conn.NewTransport(conn.Config{Device: args[0]})
	if err != nil {
		return err
	}
	count, _ := strconv.Atoi(args[2])
	large, _ := strconv.Atoi(args[3])
	var stopping atomic.Bool
	var warm sync.WaitGroup
	loops := make([]func() error, count)
	for i := range loops {
		c, err := t.DialContext(context.Background(), "tcp", args[1])
		if err != nil {
			return err
		}
		if info, _ := conn.InfoOf(c); !info.RDMA {
			return info.Fallback
		}
		size := 1000
		if i < large {
			size = 300 * KiB
		}
		warm.Add(1)
		loops[i] = func() error {
			err := echoed(c, size)
			warm.Done()
			for warm.Wait(); err == nil && !stopping.Load(); {
				err = echoed(c, size)
			}
			return err
		}
	}
	go func() {
		warm.Wait()
		fmt.Println("busy")
		_, _ = io.Copy(io.Discard, os.Stdin)
		stopping.Store(true)
	}()
	if err := rig.All(loops...); err != nil {
		return err
	}
	return t.Close()
})

func TestGuestKilledClientsLeaveNothingBehind(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		server := echoer.Start(t, device)
		address := server.Line()
		type holdings struct {
			descriptors, queuePairs int
			pinned                  int64
		}
		held := func() holdings {
			usage := testbed.UsageOf(t, server.Pid)
			// The kernel names the thread that made each, so the clients' are counted too.
			queuePairs, err := strconv.Atoi(strings.TrimSpace(testbed.Shell(t, "rdma resource show "+device+` | sed 's/.* qp \([0-9]*\).*/\1/'`)))
			require.NoError(t, err)
			return holdings{usage.Descriptors, queuePairs, usage.Pinned}
		}
		idle := held()

		for round := range *killRounds {
			client := busyClient.Start(t, device, address, "100", "4")
			require.Equal(t, "busy", client.Line(), "round %d", round)
			if round == 0 {
				busy := held()
				t.Logf("idle %+v, busy %+v", idle, busy)
				require.Equal(t, idle.queuePairs+200, busy.queuePairs)
			}
			require.NoError(t, client.Kill())
			require.Error(t, client.Wait())
		}

		began := time.Now()
		for now := held(); now != idle; now = held() {
			require.Less(t, time.Since(began), testbed.Patience, "it holds %+v", now)
			time.Sleep(200 * time.Millisecond)
		}
		t.Logf("after %d rounds it was back at idle in %v", *killRounds, time.Since(began).Round(time.Millisecond))
		server.Say("")
		assert.Equal(t, "0", server.Line(), "streams that ended cleanly")

		c, err := rig.NewParty(t, nil, conn.Config{Mode: conn.RequireRDMA, Device: device}).Dial(address)
		require.NoError(t, err)
		rig.RequireRDMA(t, c)
		require.NoError(t, echoed(c, 300*KiB))
		require.NoError(t, c.Close())
		require.NoError(t, server.Wait())
	})
}

func TestDeviceStoppedClientStallsOnlyItself(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		assert.Empty(t, stopAClient(t, device, 64*MiB, 2*time.Second))
		// Long enough for its loans to be taken back, if it has any just then.
		t.Logf("short of memory, the failovers were %v", stopAClient(t, device, rig.Tight.MaxPinned, 7*time.Second))
	})
}

// stopAClient stops one in mid-rendezvous while another makes large transfers. It
// returns the server's failovers.
func stopAClient(t *testing.T, device string, budget int64, pause time.Duration) map[conn.Reason]int64 {
	server := rig.NewParty(t, nil, conn.Config{Device: device, MaxPinned: budget})
	l := server.ListenOnLoopback(t)
	go echoAll(l, new(atomic.Int64))
	stopped := busyClient.Start(t, device, l.Addr().String(), "4", "4")
	require.Equal(t, "busy", stopped.Line())
	require.NoError(t, stopped.Signal(syscall.SIGSTOP))

	c, err := rig.NewParty(t, nil, conn.Config{Mode: conn.RequireRDMA, Device: device}).Dial(l.Addr().String())
	require.NoError(t, err)
	rig.RequireRDMA(t, c)
	for began := time.Now(); rig.StatsOf(t, c).Rendezvous.Bytes < MiB || time.Since(began) < pause; time.Sleep(100 * time.Millisecond) {
		require.Less(t, time.Since(began), testbed.Patience)
		require.NoError(t, echoed(c, 300*KiB))
	}
	require.NoError(t, stopped.Signal(syscall.SIGCONT))
	require.NoError(t, stopped.Wait())
	return server.Stats().Failovers
}

package rdma

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testbed"
)

// kernelStacks says where in the kernel the process's threads are.
func kernelStacks(tb testing.TB) string {
	files, err := filepath.Glob("/proc/self/task/*/stack")
	require.NoError(tb, err)
	var stacks []byte
	for _, file := range files {
		stack, _ := os.ReadFile(file) // The thread may have ended.
		stacks = append(stacks, stack...)
	}
	require.NotEmpty(tb, stacks)
	return string(stacks)
}

func TestGuestDeadSiwPeersHoldFewThreadsAndHoldNobodyUp(t *testing.T) {
	const firstPort, deadPorts, diallers = 20000, 50, 100
	testbed.Guest(t)
	r := newDeviceRig(t, "siw0")
	requests := make(chan *Request, diallers)
	healing := r.server.Listen(firstPort, r.opts, func(req *Request) { requests <- req })
	defer healing.Close()
	addr := r.endpoints(healing)[0].Addr.Addr()
	r.connect()
	testbed.Shell(r, fmt.Sprintf(`echo 'table inet dead { chain in { type filter hook input priority 0; tcp dport %d-%d drop; }; }' | nft -f -`,
		firstPort, firstPort+deadPorts-1))
	repair := sync.OnceFunc(func() { testbed.Shell(r, "nft delete table inet dead") })
	defer repair()
	defer time.Sleep(3500 * time.Millisecond) // A knock that is answered keeps its descriptor for 3 s.

	ctx, cancel := context.WithCancel(r.ctx)
	var dials sync.WaitGroup
	defer dials.Wait()
	defer cancel()
	before := testbed.UsageOf(r, os.Getpid()).Threads
	for i := range diallers {
		host := r.client.WithBudget(1 << 20)
		if i >= 5 {
			host = r.client
		}
		r.Cleanup(host.Trim)
		q, err := host.Resolve(ctx, netip.AddrPortFrom(addr, uint16(firstPort+i%deadPorts)), r.opts)
		require.NoError(r, err)
		dials.Go(func() {
			defer q.Close()
			assert.Error(r, q.Connect(ctx, nil, 4096))
		})
	}

	client, server := r.connect()
	client.sendTo(server, Floor, []byte("others are not held up"))
	testbed.Eventually(r, "no thread is left in rdma_connect", func() bool {
		return !strings.Contains(kernelStacks(r), "siw_connect")
	})
	assert.LessOrEqual(r, testbed.UsageOf(r, os.Getpid()).Threads, before+10)

	repair()
	await(r, requests).Reject()
	await(r, requests).Reject()
}

func TestGuestSiwListenerOutlivesDialsThatGiveUp(t *testing.T) {
	testbed.Guest(t)
	r := newDeviceRig(t, "siw0")
	l := r.server.Listen(0, r.opts, (*Request).Reject)
	defer l.Close()
	addr := r.endpoints(l)[0].Addr
	for i := range 60 {
		q, err := r.client.Resolve(r.ctx, addr, r.opts)
		require.NoError(r, err)
		ctx, cancel := context.WithTimeout(r.ctx, time.Duration(i)*100*time.Microsecond)
		assert.Error(r, q.Connect(ctx, nil, 4096))
		cancel()
		q.Close()
	}
	assert.Contains(r, testbed.Shell(r, "ss -Hltn"), addr.String())
}

func TestGuestSiwDialsPassOverThePortsOfTCPSockets(t *testing.T) {
	const firstPort, ports, oneIn = 30000, 400, 8
	testbed.Guest(t)
	r := newDeviceRig(t, "siw0")
	l, requests := r.listen()
	const setting = "/proc/sys/net/ipv4/ip_local_port_range"
	defer testbed.Shell(r, fmt.Sprintf("echo '%s' >%s", strings.TrimSpace(testbed.Shell(r, "cat "+setting)), setting))
	testbed.Shell(r, fmt.Sprintf("echo %d %d >%s", firstPort, firstPort+ports-1, setting))
	for port := firstPort; port < firstPort+ports; port += oneIn {
		taken, err := net.Listen("tcp", fmt.Sprintf(":%d", port))
		require.NoError(r, err)
		r.Cleanup(func() { assert.NoError(r, taken.Close()) })
	}
	for range 5 * oneIn {
		_, _, err := r.tryConnect(r.endpoints(l)[0], requests)
		require.NoError(r, err)
	}
}

// Go's runtime signals its threads to preempt them, and so does the profiler. A signal that
// lands in soft-iWARP's connect closes the new connection, which can end the listener.
func TestGuestSiwListenerOutlivesSignalsToItsDiallers(t *testing.T) {
	testbed.Guest(t)
	r := newDeviceRig(t, "siw0")
	l, requests := r.listen()
	threads, err := os.ReadDir("/proc/self/task")
	require.NoError(r, err)

	ctx, cancel := context.WithCancel(r.ctx)
	var signalling sync.WaitGroup
	defer signalling.Wait()
	defer cancel()
	signalling.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(200 * time.Microsecond) {
			for _, thread := range threads {
				id, _ := strconv.Atoi(thread.Name())
				_ = unix.Tgkill(os.Getpid(), id, unix.SIGURG) // The thread may have ended.
			}
		}
	})
	for range 30 {
		_, _, err := r.tryConnect(r.endpoints(l)[0], requests)
		require.NoError(r, err)
	}
}

package sharing

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

func TestStreamsAndHTTPBetweenProcesses(t *testing.T) {
	c := startNeighbour(t, "echo", "").dial()
	for _, n := range []int{1, 64, 20 * KiB, 5 * MiB} {
		require.NoError(t, echo(c, n))
	}
	stats := rig.StatsOf(t, c)
	assert.Equal(t, stats.BytesReceived, stats.SharedMemory.Bytes)
	assert.Zero(t, stats.TCP.Bytes)

	web := startNeighbour(t, "http", "")
	client := http.Client{Transport: &http.Transport{DialContext: web.client.DialContext}}
	defer client.CloseIdleConnections()
	body, err := rig.BodyOf(client.Get("http://" + web.address + "/near"))
	require.NoError(t, err)
	assert.Equal(t, "/near", body)
	assert.Equal(t, 1, web.client.Stats().SharedMemoryConns)
}

func TestWindowsAndBatchesBetweenProcesses(t *testing.T) {
	n := startNeighbour(t, "window", "")
	c, ctx, handle := n.dialMessages(), t.Context(), make([]byte, 100)
	size, err := c.ReceiveInto(ctx, handle)
	require.NoError(t, err)
	var h conn.Handle
	require.NoError(t, h.UnmarshalBinary(handle[:size]))

	want := testbed.Bytes(1, MiB)
	require.NoError(t, c.Put(ctx, h, 0, want))
	local, err := n.client.Alloc(MiB)
	require.NoError(t, err)
	const half = MiB / 2
	require.NoError(t, c.GetBatch(ctx, h, local, []conn.Segment{{Local: 0, Remote: half, Size: half}, {Local: half, Remote: 0, Size: half}}))
	assert.NoError(t, rig.CheckBytes(append(local.Bytes()[half:MiB:MiB], local.Bytes()[:half]...), 1, MiB))
	assert.NoError(t, local.Release())
}

func TestAKilledPeerGivesItsBytesAndThenAReset(t *testing.T) {
	for _, c := range [][2]int{{1, 1}, {3000, 1}, {200 * KiB, 200 * KiB}, {3 * MiB, 70 * KiB}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			n := startNeighbour(t, "die", "", fmt.Sprint(c[0]), fmt.Sprint(c[1]))
			stream := n.dial()
			if c[0] < MiB {
				testbed.Eventually(t, "the peer is dead", func() bool { return strings.Contains(procFile(t, n.Pid, "stat"), ") Z ") })
			}
			require.NoError(t, testbed.Expect(stream, c[0], c[0]))
			_, err := stream.Read(make([]byte, 1))
			assert.ErrorIs(t, err, syscall.ECONNRESET)
		})
	}
}

func TestAKilledPeerGivesItsMessagesAndThenAReset(t *testing.T) {
	c, p := startNeighbour(t, "die after messages", "").dialMessages(), make([]byte, MiB)
	for _, want := range lastMessages {
		n, err := c.ReceiveInto(t.Context(), p)
		require.NoError(t, err)
		require.NoError(t, rig.CheckBytes(p[:n], want, want))
	}
	_, err := c.ReceiveInto(t.Context(), p)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestAPeerMayDieRightAfterClose(t *testing.T) {
	c := startNeighbour(t, "leave", "", fmt.Sprint(250*KiB)).dial()
	n, err := io.Copy(testbed.NewStream(250*KiB), c)
	assert.NoError(t, err)
	assert.EqualValues(t, 250*KiB, n)
}

func TestCloseDoesNotWaitForAFrozenPeer(t *testing.T) {
	n := startNeighbour(t, "count", "")
	c := n.dial()
	n.freeze()
	require.NoError(t, testbed.Send(c, 1, 250*KiB, 1000))
	require.NoError(t, c.Close())
	require.NoError(t, n.client.Close())
	assert.Zero(t, rig.StatsOf(t, c).TCP.Bytes)

	require.NoError(t, n.Signal(syscall.SIGCONT))
	assert.Equal(t, fmt.Sprint(250*KiB, " <nil>"), n.Line())
}

func (n *neighbour) freeze() {
	require.NoError(n.t, n.Signal(syscall.SIGSTOP))
	testbed.Eventually(n.t, "the peer has stopped", func() bool { return strings.Contains(procFile(n.t, n.Pid, "stat"), ") T ") })
}

// The engine starts without a link, and what it holds by then must come before what goes straight into the ring.
func TestMessagesOutlastAListenerThatWasFrozenAtTheDial(t *testing.T) {
	n := startNeighbour(t, "echo messages", "")
	n.dialMessages()
	n.freeze()
	hurried, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
	defer cancel()
	c, err := n.client.DialMessages(hurried, "tcp", n.address)
	require.NoError(t, err)
	sizes := []int{1, 20 * KiB, 100, 30 * KiB, 7}
	for i, size := range sizes {
		if i == 2 {
			require.NoError(t, n.Signal(syscall.SIGCONT))
		}
		require.NoError(t, c.Send(t.Context(), testbed.Bytes(size, size)))
	}
	p := make([]byte, MiB)
	for _, size := range sizes {
		got, err := c.ReceiveInto(t.Context(), p)
		require.NoError(t, err)
		require.NoError(t, rig.CheckBytes(p[:got], size, size))
	}
	requireShared(t, c.Info())
}

func TestAPeerThatIsKilledWhileFrozenEndsEveryCall(t *testing.T) {
	n := startNeighbour(t, "echo messages", "")
	defer leavesNothing(t)()
	c := n.dialMessages()
	defer c.Close()
	n.freeze()
	send := rig.Start(func() error {
		for p := make([]byte, 30*KiB); ; {
			if err := c.Send(t.Context(), p); err != nil {
				return err
			}
		}
	})
	receive := rig.Start(func() error {
		_, err := c.ReceiveInto(t.Context(), nil)
		return err
	})
	testbed.Eventually(t, "a large ring is in use", func() bool { return c.Stats().SharedMemory.Bytes > 100*KiB })
	require.NoError(t, n.Kill())
	assert.ErrorIs(t, send(), syscall.ECONNRESET)
	assert.ErrorIs(t, receive(), syscall.ECONNRESET)
}

func procFile(t *testing.T, pid int, name string) string {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	require.NoError(t, err)
	return string(text)
}

// sharedBytes adds up a process's mappings of rings, both its own and its peers'.
func sharedBytes(t *testing.T, pid int) (total int) {
	for line := range strings.Lines(procFile(t, pid, "maps")) {
		var from, to uint64
		if _, err := fmt.Sscanf(line, "%x-%x", &from, &to); err == nil && strings.Contains(line, "/memfd:verbline") {
			total += int(to - from)
		}
	}
	return total
}

// switches returns what changes whenever one of a process's threads runs.
func switches(t *testing.T, pid int) (all string) {
	tasks, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid))
	require.NoError(t, err)
	for _, task := range tasks {
		_, counts, _ := strings.Cut(procFile(t, pid, "task/"+filepath.Base(task)+"/status"), "voluntary_ctxt_switches")
		all += counts
	}
	return all
}

func TestIdleConnectionsCostLittleAndLeaveNothing(t *testing.T) {
	const count = 100
	n := startNeighbour(t, "echo", "")
	require.NoError(t, echo(n.dial(), MiB)) // What the first makes is for the whole process.
	inUse := func() int {
		heap := rig.LiveHeap()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(heap) + int(stats.StackInuse)
	}
	before := inUse()
	for range count {
		require.NoError(t, echo(n.dial(), 100*KiB))
	}
	testbed.Eventually(t, "only small rings are left", func() bool {
		return sharedBytes(t, n.Pid) == (count+1)*32*KiB && sharedBytes(t, os.Getpid()) == (count+1)*32*KiB
	})
	each := 32*KiB + (inUse()-before)/count
	t.Logf("%d bytes for each idle connection", each)
	assert.LessOrEqual(t, each, 64*KiB)
	assert.EqualValues(t, (count+1)*16*KiB, n.client.Stats().SharedMemoryBytes)
	testbed.Eventually(t, "the server does not run for half a second", func() bool {
		was := switches(t, n.Pid)
		time.Sleep(500 * time.Millisecond)
		return was == switches(t, n.Pid)
	})

	sign := "@verbline/tcp/" + n.address
	require.Contains(t, procFile(t, os.Getpid(), "net/unix"), sign)
	require.NoError(t, n.Kill())
	testbed.Eventually(t, "no ring and no name is left", func() bool {
		return sharedBytes(t, os.Getpid()) == 0 && !strings.Contains(procFile(t, os.Getpid(), "net/unix"), sign)
	})
}

func TestDifferentUsersConnect(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("only root can start a process as another user")
	}
	n := startNeighbour(t, "echo", "nobody")
	require.Contains(t, procFile(t, n.Pid, "status"), "Uid:\t65534")
	assert.NoError(t, echo(n.dial(), MiB))
}

// forbidMemfd does to the process what a strict seccomp profile would.
func forbidMemfd() error {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_MEMFD_CREATE, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

func TestSeccompLeavesTheSocketAndAReason(t *testing.T) {
	n := startNeighbour(t, "echo", "no memfd")
	c, err := n.client.Dial(n.address)
	require.NoError(t, err)
	why := whyUnshared(t, c)
	assert.Equal(t, conn.ReasonNoDevice, why.Reason)
	assert.True(t, why.Peer)
	assert.ErrorContains(t, why, "memfd_create: operation not permitted")
	assert.Implements(t, (*syscall.Conn)(nil), c, "it is the bare socket")
	assert.NoError(t, echo(c, MiB))
	assert.Zero(t, n.client.Stats().SharedMemoryBytes)
}

// isolated accepts in a network namespace that no other process is in, on a socket that it made
// before it moved there. So its addresses look local, and only the abstract socket can tell.
var isolated = testbed.NewRole("isolated", func([]string) error {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		fmt.Println("refused:", err)
		return nil
	}
	fmt.Println(inner.Addr())
	socket, acceptErr := inner.Accept()
	t, err := conn.NewTransport(sharing)
	if err := errors.Join(acceptErr, err); err != nil {
		return err
	}
	c, err := t.MessageServer(context.Background(), socket)
	if err != nil {
		return err
	}
	return errors.Join(c.Send(context.Background(), []byte(c.Info().SharedMemoryFallback.Error())), c.Close())
})

func TestAnotherNetworkNamespaceLeavesTCPAndAReason(t *testing.T) {
	address := isolated.Start(t).Line()
	if strings.HasPrefix(address, "refused") {
		t.Skip("a network namespace was", address)
	}
	c, err := rig.NewParty(t, rig.NewFabric(t).NewHost(), sharing).DialMessages(t.Context(), "tcp", address)
	require.NoError(t, err)
	assert.False(t, c.Info().SharedMemory)
	assert.Equal(t, conn.ReasonNoRoute, rig.ReasonOf(t, c.Info().SharedMemoryFallback).Reason)
	p := make([]byte, KiB)
	n, err := c.ReceiveInto(t.Context(), p)
	require.NoError(t, err)
	assert.Contains(t, string(p[:n]), "another network namespace")
}

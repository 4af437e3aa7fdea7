package conformance

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

var (
	adds       = flag.Int("adds", 200, "how often each client of TestEightClientsAddExactly, and of its twin on devices, adds")
	largestMiB = flag.Int("largest-mib", 66, "the size of TestLargestMessage's messages, in MiB")
)

func TestEightClientsAddExactly(t *testing.T) {
	addTogether(rig.Unhurried(rig.NewMessageRig(rig.TCPOnly(t, conn.Config{}), false)), 8, *adds)
}

func TestDeviceEightClientsAddExactly(t *testing.T) {
	times := *adds
	if testing.Short() {
		times /= 4
	}
	testbed.EachDevice(t, func(t *testing.T, device string) {
		addTogether(rig.Unhurried(rig.NewMessageRig(rig.OnDevice(t, device, rig.Strict), true)), 8, times)
	})
}

// accumulateUpTo4MiB is the OSU benchmark that times out on iWARP under MPI.
func accumulateUpTo4MiB(r *rig.MessageRig, factor int) {
	a, b := r.Pair()
	memory, h := r.Expose(b, 4*MiB, conn.MayUpdate)
	values, want := make([]int64, 4*MiB/8), make([]int64, 4*MiB/8)
	for i := range values {
		values[i] = int64(i + 1)
	}
	for n := 1; n <= len(values); n = min(n*factor, max(len(values), n+1)) {
		require.NoError(r, errors.Join(conn.Accumulate(r.Ctx, a, h, 0, conn.Sum, values[:n]), a.Flush(r.Ctx)))
		for i, v := range values[:n] {
			want[i] += v
		}
		end := min(n+1, len(want))
		require.True(r, slices.Equal(want[:end], rig.Numbers[int64](memory)[:end]), "%d bytes", 8*n)
	}
	old := make([]int64, 200*KiB/8)
	require.NoError(r, conn.GetAccumulate(r.Ctx, a, h, 8, conn.Replace, values[:len(old)], old))
	assert.True(r, slices.Equal(want[1:][:len(old)], old))
	assert.True(r, slices.Equal(values[:len(old)], rig.Numbers[int64](memory)[1:][:len(old)]))
}

func TestAccumulateUpTo4MiB(t *testing.T) {
	accumulateUpTo4MiB(rig.NewMessageRig(rig.Simulate(t, simdev.QedrIWARP(), rig.Strict), true), 16)
}

func TestDeviceAccumulateUpTo4MiB(t *testing.T) {
	factor := 2
	if testing.Short() {
		factor = 16
	}
	testbed.EachDevice(t, func(t *testing.T, device string) {
		accumulateUpTo4MiB(rig.NewMessageRig(rig.OnDevice(t, device, rig.Strict), true), factor)
	})
}

func TestLargestMessage(t *testing.T) {
	n := *largestMiB * MiB
	for name, m := range map[string]rig.Medium{"mlx5": rig.Simulated(simdev.MLX5()), "TCP": rig.TCPOnly} {
		t.Run(name, func(t *testing.T) {
			r := rig.Unhurried(rig.NewMessageRig(m(t, conn.Config{MaxMessage: n, MaxPinned: 2 * int64(n)}), name != "TCP"))
			a, b := r.Pair()
			source := r.Kept(r.Client, 1, n)
			require.ErrorIs(t, a.Send(r.Ctx, source.Bytes(), []byte{0}), conn.ErrTooLarge)

			sent := rig.Start(func() error { return a.Send(r.Ctx, source.Bytes()) })
			require.NoError(t, errors.Join(r.Expect(b, 1, n), sent()))
			if r.Pins {
				require.NoError(t, r.Transfer(a, b, source, r.Kept(r.Server, 0, n)))
				assert.EqualValues(t, n, a.Stats().Direct.Bytes)
			}
		})
	}
}

// The test starts itself again as an unprivileged user. Both ends of every
// connection then share the one limit.
func TestGuestMessageConformanceIn64KiB(t *testing.T) {
	testbed.Guest(t)
	if os.Geteuid() == 0 {
		self, err := os.Executable()
		require.NoError(t, err)
		report := testbed.Shell(t, fmt.Sprintf(
			"prlimit --memlock=65536 setpriv --reuid=65534 --regid=65534 --clear-groups %q -test.v -test.run '^%s$'", self, t.Name()))
		passed := regexp.MustCompile(`PASS: \w+/.*`).FindAllString(report, -1)
		t.Log(strings.Join(passed, "\n"))
		assert.Len(t, passed, len(commonPromises()))
		return
	}
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	require.EqualValues(t, 64*KiB, limit.Cur)
	conformMessages(t, medium{newRig: rig.Requiring("rxe0")})
}

// windowServer takes a device. It prints its address, sends its client the handle
// of a MiB, and checks the window at the next message.
var windowServer = testbed.NewRole("window server", func(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*testbed.Patience)
	defer cancel()
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: args[0]})
	if err != nil {
		return err
	}
	defer t.Close()
	var (
		l      *conn.MessageListener
		c      *conn.MessageConn
		memory conn.Buffer
		w      *conn.Window
	)
	return rig.InTurn(
		func() (err error) { l, err = t.ListenMessages("tcp", "127.0.0.1:0"); return err },
		func() (err error) { fmt.Println(l.Addr()); c, err = l.Accept(); return err },
		func() (err error) { memory, err = t.Alloc(MiB); return err },
		func() (err error) { _, err = testbed.NewStream(1).Read(memory.Bytes()); return err },
		func() (err error) { w, err = c.Expose(ctx, rig.Whole(memory), rig.MayAll); return err },
		func() error { handle, _ := w.Handle().MarshalBinary(); return c.Send(ctx, handle) },
		func() error { _, err := c.ReceiveInto(ctx, nil); return err },
		func() error { return rig.CheckBytes(memory.Bytes(), 3, MiB) },
	)
})

// allStopped reports whether every thread of a process has been stopped.
func allStopped(tb testing.TB, pid int) bool {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	require.NoError(tb, err)
	return !slices.ContainsFunc(threads, func(thread os.DirEntry) bool {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/status", pid, thread.Name()))
		return !bytes.Contains(status, []byte("T (stopped)"))
	})
}

func TestDevicePutAndGetFinishWhileTheTargetIsStopped(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		r := rig.NewMessageRig(rig.OnDevice(t, device, rig.Strict), true)
		target := windowServer.Start(t, device)
		c, err := r.Client.DialMessages(r.Ctx, "tcp", target.Line())
		require.NoError(t, err)
		require.True(t, c.Info().RDMA)
		var h conn.Handle
		encoded, err := c.Receive(r.Ctx)
		require.NoError(t, errors.Join(err, h.UnmarshalBinary(encoded.Bytes()), encoded.Release()))
		require.NoError(t, target.Signal(unix.SIGSTOP))
		testbed.Eventually(t, "the target has stopped", func() bool { return allStopped(t, target.Pid) })

		got := make([]byte, MiB)
		require.NoError(t, errors.Join(c.Get(r.Ctx, h, 0, got), rig.CheckBytes(got, 1, MiB)))
		require.NoError(t, errors.Join(c.Put(r.Ctx, h, 0, testbed.Bytes(2, MiB)), c.Get(r.Ctx, h, 0, got), rig.CheckBytes(got, 2, MiB)))
		require.NoError(t, c.PutBuffer(r.Ctx, h, 0, r.Alloc(r.Client, 3, MiB)))
		// iWARP confirms a write only by a reply, which Flush asks of the library.
		if c.Info().Protocol != "iWARP" {
			require.NoError(t, c.Flush(r.Ctx))
		}
		_, err = c.FetchAdd(r.Briefly(), h, 0, 0)
		require.ErrorIs(t, err, context.DeadlineExceeded, "the library does that")

		require.NoError(t, target.Signal(unix.SIGCONT))
		require.NoError(t, errors.Join(c.Flush(r.Ctx), c.Send(r.Ctx), target.Wait()))
	})
}

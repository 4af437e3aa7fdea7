package failover

import (
	"errors"
	"flag"
	"io"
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
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// Nothing can spin in virtual time, so these tests repeat the faults in real time.
// None of them depends on how long anything takes. They do not run in parallel,
// because the default Spin limits the spinners of the whole process.

var pollingRuns = flag.Int("polling-runs", 30, "how many seeds the random tests try in real time, for each Spin")

// atCompletion is atInstant for real time. The fault falls on each process in turn.
func atCompletion(fault func(*rig.Bubble, *rig.Process)) breakage {
	return func(b *rig.Bubble, step int) func() bool {
		return b.AtCompletion(step, func() { fault(b, []*rig.Process{b.Client, b.Server}[step%2]) })
	}
}

// pollingBreakages leave out a muted path, which takes seconds to notice at each
// step. TestReturnsInMidTransferWhilePolling has that.
var pollingBreakages = []namedBreakage{
	{"request lost", on(simdev.MLX5()), atRequest(false)},
	{"request delivered on iWARP", on(simdev.CXGB4()), atRequest(true)},
	{"next call fails", on(simdev.QedrRoCE()), atCompletion(func(_ *rig.Bubble, p *rig.Process) { p.Sim.FailCall(1) })},
	{"path cut", on(simdev.QIB()), atCompletion(func(b *rig.Bubble, _ *rig.Process) { b.Fabric.Cut() })},
	{"device removed", on(simdev.IRDMA()), atCompletion(func(_ *rig.Bubble, p *rig.Process) { p.Sim.Remove(p.Device) })},
}

func TestBreakAtEveryStepWhilePolling(t *testing.T) {
	for name, test := range map[string]func(*testing.T, *rig.Clock, []namedBreakage){
		"streams": breakStreams, "messages": breakMessages, "windows": breakWindows, "batches": breakBatches,
	} {
		t.Run(name, func(t *testing.T) {
			rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) { test(t, clock, pollingBreakages) })
		})
	}
}

func TestBreakAtEveryStepUnderRequireRDMAWhilePolling(t *testing.T) {
	rig.WhilePolling(t, breakUnderRequireRDMA)
}

func TestKilledAtEveryStepWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) {
		killAtEveryStep(t, clock, atCompletion(func(b *rig.Bubble, _ *rig.Process) { b.Server.Kill() }))
	})
}

func TestRandomFaultsLoseNothingWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) {
		seen := talkUnderRandomFaults(t, clock, onePort, *pollingRuns)
		if seen.runs >= 20 {
			assert.Greater(t, seen.failovers, seen.runs/4)
		}
	})
}

func TestRandomFaultsLoseNoMessageOrOperationWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) {
		seen := sendUnderRandomFaults(t, clock, onePort, *pollingRuns/2)
		if seen.runs >= 20 {
			assert.Greater(t, seen.failovers, seen.runs/4)
		}
	})
}

func TestRemovedDeviceIsLetGoWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) {
		// The removal meets the poller at a different point each time.
		for range 10 {
			removeUnderAPausedPeer(t, clock)
		}
	})
}

func TestMessagesAndWindowsFollowTheConnectionWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) { followThereAndBack(t, clock, simdev.MLX5()) })
}

// The faults run side by side, because each spends seconds waiting to return.
func TestReturnsInMidTransferWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) {
		var running sync.WaitGroup
		for _, fault := range pathFaults {
			running.Go(func() {
				t.Run(fault.name, func(t *testing.T) {
					clock.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) { returnTwice(b, fault.cause, fault.mend) })
				})
			})
		}
		running.Wait()
	})
}

func returnTwice(b *rig.Bubble, cause, mend func(*rig.Bubble)) {
	b.TCPLatency = 5 * time.Millisecond // Payload is then in flight at each switch.
	client, server := b.Connect(b.Client)
	stop := rig.Trickle(client, server, 10*time.Millisecond)
	for range 2 {
		cause(b)
		b.Await(false, testbed.Patience, client, server)
		testbed.Eventually(b, "the queue pairs are gone", func() bool { return b.Client.Sim.Live().QPs+b.Server.Sim.Live().QPs == 0 })
		mend(b)
		b.Await(true, testbed.Patience, client, server)
		for _, c := range []net.Conn{client, server} {
			before := rig.StatsOf(b, c).Eager.Bytes
			testbed.Eventually(b, "it sends over RDMA again", func() bool { return rig.StatsOf(b, c).Eager.Bytes > before })
		}
	}
	require.NoError(b, stop())
	assert.EqualValues(b, 2, rig.StatsOf(b, client).Failovers)
	assert.EqualValues(b, 2, rig.StatsOf(b, server).Failovers)
}

// lastByte ends a spinning read with no error.
const lastByte = 1

// startSpinningRead has the client read until it meets an error or lastByte. The
// background poller parks instead of spinning, and hands over to a blocked Read
// only at a completion, so the server sends other bytes until the Read has spun.
func startSpinningRead(b *rig.Bubble, client, server net.Conn) <-chan error {
	ended := make(chan error, 1)
	go func() {
		var got [1]byte
		var err error
		for err == nil && got[0] != lastByte {
			_, err = client.Read(got[:])
		}
		ended <- err
	}()
	testbed.Eventually(b, "the Read spins", func() bool {
		if b.Clock.HasSpun() {
			return true
		}
		_, err := server.Write([]byte{0})
		require.NoError(b, err)
		return false
	})
	return ended
}

// With so long a Spin a Read never parks, so each event has to interrupt its spin.
func TestEveryEventInterruptsASpinner(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(b *rig.Bubble, client, server net.Conn) error
		want error // from the client's Read
	}{
		"Close":            {func(_ *rig.Bubble, client, _ net.Conn) error { return client.Close() }, net.ErrClosed},
		"the peer's Close": {func(_ *rig.Bubble, _, server net.Conn) error { return server.Close() }, io.EOF},
		"a deadline": {func(_ *rig.Bubble, client, _ net.Conn) error {
			return client.SetReadDeadline(time.Unix(1, 0))
		}, os.ErrDeadlineExceeded},
		"the peer's death": {func(b *rig.Bubble, _, _ net.Conn) error { b.Server.Kill(); return nil }, syscall.ECONNRESET},
		"a failover": {func(b *rig.Bubble, client, server net.Conn) error {
			rig.RemoveClientDevice(b)
			b.Await(false, testbed.Patience, client, server)
			_, err := server.Write([]byte{lastByte})
			return err
		}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			rig.RealTime(time.Hour).InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				client, server := b.Connect(b.Client)
				read := startSpinningRead(b, client, server)

				// Close may give up waiting for a peer that has no processor.
				if err := c.end(b, client, server); !errors.Is(err, os.ErrDeadlineExceeded) {
					require.NoError(b, err)
				}
				assert.ErrorIs(b, rig.Within(b, read), c.want)
			})
		})
	}
}

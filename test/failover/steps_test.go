package failover

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// hop is the latency of the RDMA link in a scripted exchange.
const hop = 10 * time.Microsecond

// scriptEnd is one end of the scripted exchange. It does nothing after an error.
type scriptEnd struct {
	net.Conn
	in, out *testbed.Stream
	err     error
}

func (e *scriptEnd) write(sizes ...int) {
	for _, n := range sizes {
		if e.err == nil {
			p := make([]byte, n)
			_, _ = e.out.Read(p)
			_, e.err = e.Write(p)
		}
	}
}

func (e *scriptEnd) read(n int) {
	if e.err == nil {
		if _, e.err = io.CopyN(e.in, e.Conn, int64(n)); errors.Is(e.err, io.EOF) {
			e.err = errors.New("a clean end in mid-stream")
		}
	}
}

func (e *scriptEnd) do(f func() error) {
	if e.err == nil {
		e.err = f()
	}
}

func (e *scriptEnd) readEnd() error {
	n, err := io.Copy(io.Discard, e.Conn)
	if n > 0 {
		return fmt.Errorf("%d bytes too many", n)
	}
	return err
}

// scripted has writes of over 16 KiB go by rendezvous, to keep the script short.
var scripted = conn.Config{EagerLimit: 16 * KiB}

// playScript takes a connection through every state, and returns each end's error.
func playScript(client, server net.Conn) (clientErr, serverErr error) {
	c := &scriptEnd{Conn: client, out: testbed.NewStream(1), in: testbed.NewStream(2)}
	s := &scriptEnd{Conn: server, out: testbed.NewStream(2), in: testbed.NewStream(1)}
	served := rig.Start(func() error {
		s.read(64)
		s.write(64)
		s.write(400, 400, 400, 400) // both at once, past the credits
		s.read(6 * KiB)
		s.write(17 * KiB) // a rendezvous each way
		s.read(70 * KiB)
		s.do(s.readEnd)
		s.write(100, 20*KiB, 3*KiB) // half closed, and then closing
		if err := s.Close(); s.err == nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		return s.err
	})
	c.write(64)
	c.read(64)
	c.write(6 * KiB)
	c.read(1600)
	time.Sleep(4 * hop) // idle
	c.write(70 * KiB)
	c.do(func() error { return rig.CloseWrite(client) })
	c.read(17*KiB + 100 + 23*KiB)
	c.do(c.readEnd)
	if err := c.Close(); c.err == nil {
		c.err = err
	}
	return c.err, served()
}

// A breakage arranges a fault at a given step. It returns a function that says,
// after the exchange, whether that had as many steps.
type breakage func(b *rig.Bubble, step int) (reached func() bool)

func atRequest(delivered bool) breakage {
	return func(b *rig.Bubble, step int) func() bool {
		last := b.Fabric.Requests() + step
		b.Fabric.BreakRequest(step, delivered)
		return func() bool { return b.Fabric.Requests() >= last }
	}
}

func atCall(of func(*rig.Bubble) *rig.Process) breakage {
	return func(b *rig.Bubble, step int) func() bool {
		of(b).Sim.FailCall(step)
		return func() bool { return of(b).Sim.Failed() != "" }
	}
}

// atInstant has a step at each hop, and one between hops.
func atInstant(fault func(*rig.Bubble)) breakage {
	return func(b *rig.Bubble, step int) func() bool {
		timer := time.AfterFunc(time.Duration(step-1)*hop/2, func() { fault(b) })
		return func() bool { return !timer.Stop() }
	}
}

// A setting runs a test between two hosts.
type setting func(*testing.T, *rig.Clock, conn.Config, func(*rig.Bubble))

// on gives each host one device.
func on(profile simdev.Profile) setting {
	return func(t *testing.T, clock *rig.Clock, cfg conn.Config, test func(*rig.Bubble)) {
		clock.InBubble(t, profile, cfg, test)
	}
}

// A namedBreakage is a breakage, and where it is tried.
type namedBreakage struct {
	name    string
	setting setting
	arrange breakage
}

var breakages = []namedBreakage{
	{"request lost", on(simdev.MLX5()), atRequest(false)},
	{"request delivered", on(simdev.MLX5()), atRequest(true)},
	{"request lost on iWARP", on(simdev.CXGB4()), atRequest(false)},
	{"request delivered with no inline data", on(simdev.QIB()), atRequest(true)},
	{"client's call fails", on(simdev.QedrRoCE()), atCall(func(b *rig.Bubble) *rig.Process { return b.Client })},
	{"server's call fails", on(simdev.MLX5()), atCall(func(b *rig.Bubble) *rig.Process { return b.Server })},
	{"path cut", on(simdev.QedrRoCE()), atInstant(func(b *rig.Bubble) { b.Fabric.Cut() })},
	{"path muted", on(simdev.MLX5()), atInstant(func(b *rig.Bubble) { b.Fabric.Mute() })},
	{"client's device removed", on(simdev.QedrRoCE()), atInstant(rig.RemoveClientDevice)},
	{"server's device removed", on(simdev.IRDMA()), atInstant(rig.RemoveServerDevice)},
	{"both devices removed", on(simdev.MLX5()), atInstant(func(b *rig.Bubble) { rig.RemoveClientDevice(b); rig.RemoveServerDevice(b) })},
}

// paceLink gives the RDMA link its latency. Real time has none, because a timer
// would outlast a spin.
func paceLink(b *rig.Bubble) {
	if b.Clock.IsReal() {
		b.Fabric.SetRetryTime(hop)
	} else {
		b.Fabric.SetLink(simdev.Link{Latency: hop})
	}
}

// atEveryStep plays the script once for each step of a breakage, and passes on the
// errors. TCP is by turns faster and slower than RDMA, so that each link overtakes
// the other.
func atEveryStep(t *testing.T, clock *rig.Clock, in setting, cfg conn.Config, arrange breakage, check func(b *rig.Bubble, clientErr, serverErr error)) {
	for step, reached := 1, true; reached; step++ {
		in(t, clock, cfg, func(b *rig.Bubble) {
			b.Cleanup(func() {
				if b.Failed() {
					b.Logf("at step %d", step)
				}
			})
			b.TCPLatency = time.Duration(step%3) * hop
			client, server := b.Connect(b.Client)
			paceLink(b)
			wasReached := arrange(b, step)
			clientErr, serverErr := playScript(client, server)
			reached = wasReached()
			check(b, clientErr, serverErr)
			require.Less(b, step, 1000, "the exchange should have ended long ago")
		})
	}
}

func TestBreakAtEveryStepLosesNothing(t *testing.T) { breakStreams(t, rig.VirtualTime, breakages) }

func breakStreams(t *testing.T, clock *rig.Clock, breakages []namedBreakage) {
	for _, breakage := range breakages {
		t.Run(breakage.name, func(t *testing.T) {
			steps, failedOver := 0, 0
			atEveryStep(t, clock, breakage.setting, scripted, breakage.arrange, func(b *rig.Bubble, clientErr, serverErr error) {
				require.NoError(b, errors.Join(clientErr, serverErr))
				if steps++; b.Server.Stats().Total.Failovers > 0 {
					failedOver++
				}
			})
			// A refused loan is no cause for one, and nor is a break after the last byte.
			t.Logf("%d steps, %d failovers", steps, failedOver)
			require.Greater(t, failedOver, steps/4)
		})
	}
}

func TestBreakAtEveryStepUnderRequireRDMA(t *testing.T) { breakUnderRequireRDMA(t, rig.VirtualTime) }

func breakUnderRequireRDMA(t *testing.T, clock *rig.Clock) {
	cfg := scripted
	cfg.Mode = conn.RequireRDMA
	failures := 0
	atEveryStep(t, clock, on(simdev.MLX5()), cfg, atRequest(false), func(b *rig.Bubble, clientErr, serverErr error) {
		for _, err := range []error{clientErr, serverErr} {
			if err != nil {
				failures++
				require.Equal(b, conn.ReasonPath, rig.ReasonOf(b, err).Reason)
				require.ErrorContains(b, err, "status 12")
			}
		}
		require.Zero(b, b.Client.Stats().Total.TCP)
		require.Zero(b, b.Server.Stats().Total.TCP)
	})
	require.Greater(t, failures, 20)
}

func TestKilledAtEveryStepIsNoCleanEnd(t *testing.T) {
	killAtEveryStep(t, rig.VirtualTime, atInstant(func(b *rig.Bubble) { b.Server.Kill() }))
}

func killAtEveryStep(t *testing.T, clock *rig.Clock, kill breakage) {
	resets := 0
	atEveryStep(t, clock, on(simdev.MLX5()), scripted, func(b *rig.Bubble, step int) func() bool {
		b.Fabric.BreakAfter(step % 2 * 9) // Every other run has failed over by the middle.
		b.Fabric.SetRetryTime(hop)
		return kill(b, step)
	}, func(b *rig.Bubble, clientErr, _ error) {
		if clientErr != nil {
			resets++
			require.ErrorIs(b, clientErr, syscall.ECONNRESET)
		}
	})
	require.Greater(t, resets, 10)
}

package load

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

// A passingFault keeps new connections from RDMA until it is mended.
type passingFault struct {
	name        string
	reason      conn.Reason
	cause, mend func(*rig.Bubble)
}

func passingFaults() []passingFault {
	repair := func(b *rig.Bubble) { b.Fabric.Repair() }
	faults := []passingFault{
		{"cut", conn.ReasonPath, func(b *rig.Bubble) { b.Fabric.Cut() }, repair},
		{"silent", conn.ReasonPath, func(b *rig.Bubble) { b.Fabric.Mute() }, repair},
	}
	for name, end := range map[string]func(*rig.Bubble) *rig.Process{
		"client": func(b *rig.Bubble) *rig.Process { return b.Client },
		"server": func(b *rig.Bubble) *rig.Process { return b.Server },
	} {
		port := func(state verbs.PortState) func(*rig.Bubble) {
			return func(b *rig.Bubble) {
				end(b).Sim.SetPortState(end(b).Device, state)
				time.Sleep(2 * time.Second)
			}
		}
		fail := func(call string, err error, times int) func(*rig.Bubble) {
			return func(b *rig.Bubble) { end(b).Sim.Fail(call, err, times) }
		}
		faults = append(faults,
			passingFault{name + "'s port down", conn.ReasonPortDown, port(verbs.PortDown), port(verbs.PortActive)},
			passingFault{name + " refuses RTR", conn.ReasonDevice, fail("Modify RTR", syscall.EINVAL, -1), fail("Modify RTR", nil, 0)},
			passingFault{name + " cannot pin", conn.ReasonMemory, fail("Register", syscall.ENOMEM, -1), fail("Register", nil, 0)},
		)
	}
	return faults
}

func eachPassingFault(t *testing.T, test func(*rig.Bubble, passingFault)) {
	for _, fault := range passingFaults() {
		t.Run(fault.name, func(t *testing.T) {
			t.Parallel()
			rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				time.Sleep(time.Minute) // What Listen has learned is stale by now.
				fault.cause(b)
				test(b, fault)
			})
		})
	}
}

func TestStreamMovesToRDMAOnceTheFaultHasPassed(t *testing.T) {
	eachPassingFault(t, func(b *rig.Bubble, fault passingFault) {
		client, server := b.ConnectOn(rig.TCP, b.Client)
		stop := rig.Trickle(client, server, 30*time.Millisecond)
		time.Sleep(2 * time.Minute)
		assert.Equal(b, fault.reason, rig.FallbackOf(b, client).Reason)
		for _, p := range []*rig.Process{b.Client, b.Server} {
			assert.Equal(b, map[conn.Reason]int64{fault.reason: 1}, p.Stats().Fallbacks)
			assert.Equal(b, 1, p.Stats().WaitingConns)
		}

		fault.mend(b)
		b.Await(true, 30*time.Second, client, server)
		time.Sleep(time.Second)
		require.NoError(b, stop())
		for _, p := range []*rig.Process{b.Client, b.Server} {
			stats := p.Stats()
			assert.Equal(b, []int64{0, 1, 0}, []int64{int64(stats.WaitingConns), stats.Total.MovesToRDMA, stats.Total.Failovers})
			assert.Positive(b, stats.Total.Eager.Bytes)
		}
	})
}

func TestMessagesAndWindowsMoveToRDMAOnceTheFaultHasPassed(t *testing.T) {
	eachPassingFault(t, func(b *rig.Bubble, fault passingFault) {
		r := b.Messages()
		r.Expecting(rig.TCP)
		client, server := r.Pair()
		memory, h := r.Expose(server, 64*KiB, rig.MayAll)
		put := func(text string) {
			require.NoError(b, client.Put(r.Ctx, h, 0, []byte(text)))
			require.NoError(b, client.Flush(r.Ctx))
			assert.Equal(b, text, string(memory.Bytes()[:len(text)]))
		}
		put("over TCP")

		fault.mend(b)
		b.AwaitMessages(true, client, server)
		time.Sleep(time.Second)
		put("over RDMA")
		assert.EqualValues(b, len("over RDMA"), client.Stats().OneSided.Bytes, "the device serves a window from before the move")
	})
}

func TestOneProbeStandsForAllConnections(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		conns := s.dialAll(100, 0, 0, s.Client)
		s.Fabric.Cut()
		s.echoAll(conns) // These fail over.
		conns = append(conns, s.dialAll(100, 0, time.Second, s.Client)...)
		time.Sleep(time.Minute)
		before := s.Client.Sim.Count("NewQP")
		time.Sleep(10 * time.Minute)
		assert.InDelta(s, 60, s.Client.Sim.Count("NewQP")-before, 25, "one every 15 to 20 s, on each of two addresses")
		assert.Equal(s, 200, s.Client.Stats().WaitingConns)
		for _, c := range conns {
			assert.Equal(s, conn.ReasonPath, rig.FallbackOf(s, c).Reason)
		}

		s.Fabric.Repair()
		s.requireAllOnRDMA(25*time.Second, conns)
	})
}

func TestProbeOutlivesTheConnectionThatMakesIt(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		s.Fabric.Mute()
		conns := s.dialAll(40, 0, 0, s.Client)
		for len(conns) > 1 {
			time.Sleep(1700 * time.Millisecond)
			require.NoError(s, conns[0].Close())
			conns = conns[1:]
		}
		s.Fabric.Repair()
		s.requireAllOnRDMA(25*time.Second, conns)
	})
}

func TestLastingReasonLeavesTheBareSocket(t *testing.T) {
	elsewhere := conn.Config{Networks: []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}}
	mlx5 := rig.Devices(simdev.MLX5())
	for name, r := range map[string]*rig.Rig{
		"a TCPOnly server":            rig.SimulateHosts(t, mlx5, mlx5, lazy, conn.Config{Mode: conn.TCPOnly}),
		"a server with no device":     rig.SimulateHosts(t, mlx5, nil, lazy, lazy),
		"a client with no device":     rig.SimulateHosts(t, nil, mlx5, lazy, lazy),
		"outside the client networks": rig.SimulateHosts(t, mlx5, mlx5, elsewhere, conn.Config{}),
		"outside the server networks": rig.SimulateHosts(t, mlx5, mlx5, conn.Config{}, elsewhere),
	} {
		client, server := r.Expecting(rig.TCP).WorkingPair()
		for _, c := range []net.Conn{client, server} {
			assert.Implements(t, new(syscall.Conn), c, name)
		}
		assert.Zero(t, r.Client.Stats().WaitingConns+r.Server.Stats().WaitingConns, name)
	}
}

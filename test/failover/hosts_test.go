package failover

import (
	"fmt"
	"io"
	"net"
	"net/netip"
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

// A guestEnd is one guest's part in a test between two. Guest 1 listens.
type guestEnd struct {
	*testing.T
	host     int
	link     testbed.GuestLink
	rdmaPort int
	party    *rig.Party
	address  string
	listener net.Listener
}

// twoHostPorts gives each test ports of its own, the same on both guests.
var twoHostPorts = 7600

func onEachLink(t *testing.T, cfg conn.Config, test func(*guestEnd)) {
	host := testbed.Host(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		link, ok := testbed.LinkOf(device)
		require.True(t, ok)
		twoHostPorts += 2
		cfg.Device, cfg.RDMAPort = device, twoHostPorts+1
		c := &guestEnd{T: t, host: host, link: link, rdmaPort: cfg.RDMAPort, party: rig.NewParty(t, nil, cfg),
			address: netip.AddrPortFrom(link.Addr(1), uint16(twoHostPorts)).String()}
		if host == 1 {
			var err error
			c.listener, err = c.party.Listen("tcp", c.address)
			require.NoError(t, err)
		}
		testbed.Meet(t, "listening")
		test(c)
		testbed.Meet(t, "finished")
	})
}

// connect returns this guest's end of a new connection on RDMA.
func (c *guestEnd) connect() net.Conn {
	end := c.connectOnAnything()
	rig.RequireRDMA(c, end)
	return end
}

func (c *guestEnd) connectOnAnything() (end net.Conn) {
	var err error
	if c.host == 1 {
		end, err = c.listener.Accept()
	} else {
		end, err = c.party.Dial(c.address)
	}
	require.NoError(c, err)
	return end
}

// inflict causes a fault on the given guest, until mend is called or the test ends.
func (c *guestEnd) inflict(fault testbed.Fault, host int) (mend func()) {
	if c.host != host {
		return func() {}
	}
	began := time.Now()
	testbed.Shell(c, fault.Cause)
	c.Logf("%s: the command took %v", fault.Name, time.Since(began).Round(time.Millisecond))
	mend = sync.OnceFunc(func() { testbed.Shell(c, fault.Mend) })
	c.Cleanup(mend)
	return mend
}

// A flow is a checked transfer both ways, eager and by rendezvous in turn.
type flow struct {
	received, longestPause atomic.Int64
	stopping               atomic.Bool
	ended                  chan struct{}
	err                    error
}

func (c *guestEnd) startFlow(end net.Conn) *flow { return startFlow(end, c.host) }

func startFlow(end net.Conn, host int) *flow {
	f := &flow{ended: make(chan struct{})}
	go func() {
		defer close(f.ended)
		f.err = rig.All(func() error {
			out, p := testbed.NewStream(host), make([]byte, 100*KiB)
			for i := 0; !f.stopping.Load(); i++ {
				p = p[:[]int{64, 3000, 100 * KiB, 20 * KiB}[i%4]]
				_, _ = out.Read(p)
				if _, err := end.Write(p); err != nil {
					return err
				}
				time.Sleep(2 * time.Millisecond) // The commands need a processor too.
			}
			return rig.CloseWrite(end)
		}, func() error {
			in, p := testbed.NewStream(3-host), make([]byte, 64*KiB)
			for {
				began := time.Now()
				n, err := end.Read(p)
				if err == io.EOF { //nolint:errorlint // It must be bare.
					return nil
				} else if err != nil {
					return err
				}
				f.longestPause.Store(max(f.longestPause.Load(), int64(time.Since(began))))
				if _, err := in.Write(p[:n]); err != nil {
					return err
				}
				f.received.Add(int64(n))
			}
		})
	}()
	return f
}

func (f *flow) wait() error {
	<-f.ended
	return f.err
}

// until waits for a condition, and fails if the flow ends first.
func (f *flow) until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	testbed.Eventually(t, what, func() bool {
		select {
		case <-f.ended:
			t.Fatalf("waiting until %s, the flow ended: %v", what, f.err)
		default:
		}
		return holds()
	})
}

// expect waits for n more bytes, and returns the longest pause
// since the last call.
func (f *flow) expect(t testing.TB, n int64) time.Duration {
	t.Helper()
	goal := f.received.Load() + n
	f.until(t, "data flows", func() bool { return f.received.Load() >= goal })
	return time.Duration(f.longestPause.Swap(0)).Round(time.Millisecond)
}

func (f *flow) stop(t testing.TB) {
	testbed.Meet(t, "stopping")
	f.stopping.Store(true)
	require.NoError(t, f.wait())
}

// outlive inflicts a fault on the given guests in turn, under one flow.
func (c *guestEnd) outlive(fault testbed.Fault, hosts []int, reasons ...conn.Reason) {
	end := c.connect()
	f := c.startFlow(end)
	for _, host := range hosts {
		f.expect(c, 300*KiB)
		testbed.Meet(c, fmt.Sprint("flowing", host))
		f.longestPause.Store(0)
		mend := c.inflict(fault, host)
		f.until(c, "it is on TCP", func() bool { return !rig.InfoOf(c, end).RDMA })
		why := rig.FallbackOf(c, end)
		c.Logf("%s on guest %d: data paused for %v: %v", fault.Name, host, f.expect(c, 600*KiB), why)
		assert.Contains(c, reasons, why.Reason)
		if c.link.Device == "siw0" {
			assert.NotContains(c, why.Error(), "4791")
		}
		testbed.Meet(c, fmt.Sprint("on TCP", host))

		began := time.Now()
		mend()
		f.until(c, "the connection is back on RDMA", func() bool { return rig.InfoOf(c, end).RDMA })
		c.Logf("back on RDMA after %v", time.Since(began).Round(time.Millisecond))
		before := rig.StatsOf(c, end)
		f.until(c, "it sends by rendezvous", func() bool { return rig.StatsOf(c, end).Rendezvous != before.Rendezvous })
		assert.Equal(c, before.TCP, rig.StatsOf(c, end).TCP)
		testbed.Meet(c, fmt.Sprint("back", host))
	}
	f.stop(c)
	assert.GreaterOrEqual(c, rig.StatsOf(c, end).Failovers, int64(len(hosts)))
}

func TestTwoHostsOutliveDroppedPackets(t *testing.T) {
	onEachLink(t, conn.Config{}, func(c *guestEnd) { c.outlive(c.link.Drop(c.rdmaPort), []int{2}, conn.ReasonPath) })
}

func TestTwoHostsMoveToRDMAOnceThePathOpens(t *testing.T) {
	onEachLink(t, conn.Config{}, func(c *guestEnd) {
		mend := c.inflict(c.link.Drop(c.rdmaPort), 1)
		testbed.Meet(c, "blocked")
		end := c.connectOnAnything()
		assert.Equal(c, conn.ReasonPath, rig.FallbackOf(c, end).Reason)
		f := c.startFlow(end)
		f.expect(c, 300*KiB)
		assert.Equal(c, 1, c.party.Stats().WaitingConns)
		testbed.Meet(c, "on TCP")

		began := time.Now()
		mend()
		f.until(c, "it sends by rendezvous", func() bool { return rig.StatsOf(c, end).Rendezvous.Bytes > 0 })
		c.Logf("on RDMA after %v", time.Since(began).Round(time.Millisecond))
		f.stop(c)
		rig.RequireRDMA(c, end)
	})
}

// The path may fail before the kernel tells anybody of the removal.
func TestTwoHostsOutliveADeletedDevice(t *testing.T) {
	onEachLink(t, conn.Config{}, func(c *guestEnd) { c.outlive(c.link.Remove(), []int{1, 2}, conn.ReasonDevice, conn.ReasonPath) })
}

// Loss may end a queue pair, by several time-outs in a row, but no byte may suffer.
func TestTwoHostsAtOnePercentLoss(t *testing.T) {
	onEachLink(t, conn.Config{}, func(c *guestEnd) {
		end := c.connect()
		testbed.Meet(c, "connected")
		c.inflict(c.link.Lose(), c.host)
		f := c.startFlow(end)
		var pause time.Duration
		var packets, lost int
		for lost < 5 {
			pause = max(pause, f.expect(c, 2*MiB))
			_, err := fmt.Sscan(testbed.Shell(c, "nft list table inet lose_"+c.link.Device+" | grep -o 'packets [0-9]*' | cut -c9-"), &packets, &lost)
			require.NoError(c, err)
			require.Less(c, packets, 100_000, "nothing is being lost")
		}
		f.stop(c)
		stats := rig.StatsOf(c, end)
		c.Logf("with %d of %d packets lost, the longest pause was %v; %+v", lost, packets, pause, stats)
		assert.Greater(c, stats.Eager.Bytes+stats.Rendezvous.Bytes, int64(300*KiB))
	})
}

func TestTwoHostsNoticeAVanishedHost(t *testing.T) {
	const keepAlive = 4 * time.Second
	onEachLink(t, conn.Config{KeepAlive: keepAlive}, func(c *guestEnd) {
		idle, busy, moved := c.connect(), c.connect(), c.connect()
		onTCP := c.startFlow(moved)
		testbed.Meet(c, "connected")
		c.inflict(c.link.Drop(c.rdmaPort), 1) // The other two are idle, and do not notice.
		onTCP.until(c, "it is on TCP", func() bool { return !rig.InfoOf(c, moved).RDMA })
		onTCP.expect(c, 300*KiB)
		testbed.Meet(c, "on TCP")
		rig.RequireRDMA(c, idle, busy)
		c.inflict(c.link.Isolate(), c.host)
		began := time.Now()
		for _, end := range []net.Conn{idle, busy, moved} {
			require.NoError(c, end.SetDeadline(began.Add(testbed.Patience)))
		}

		noticed := func(name string, wait func() error) func() error {
			return func() error {
				assert.ErrorIs(c, wait(), syscall.ETIMEDOUT, name)
				c.Logf("with a keep-alive of %v, the %s connection ended after %v", keepAlive, name, time.Since(began).Round(time.Millisecond))
				return nil
			}
		}
		_ = rig.All(noticed("busy", c.startFlow(busy).wait), noticed("failed-over", onTCP.wait), noticed("idle", func() error {
			_, err := idle.Read(make([]byte, 1))
			return err
		}))
		testbed.Meet(c, "noticed")
	})
}

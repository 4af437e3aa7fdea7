package sharing

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/link/shm"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// Each side writes this many lines in a handshake that ends on shared memory.
const linesEach = 3

// A haltingSocket calls halt before one of its writes, which are counted from 1.
type haltingSocket struct {
	net.Conn
	left atomic.Int32
	halt func()
}

func haltAt(line int, socket net.Conn, halt func()) net.Conn {
	s := &haltingSocket{Conn: socket, halt: halt}
	s.left.Store(int32(line))
	return s
}

func (s *haltingSocket) Write(p []byte) (int, error) {
	if s.left.Add(-1) == 0 {
		s.halt()
	}
	return s.Conn.Write(p)
}

// leavesNothing returns a check that the process is back to the rings and descriptors that it has now.
func leavesNothing(t *testing.T) (check func()) {
	descriptors := func() int { return testbed.UsageOf(t, os.Getpid()).Descriptors }
	used, open := shm.Used(), descriptors()
	return func() {
		testbed.Eventually(t, "rings and descriptors are given back", func() bool {
			return shm.Used() <= used && sharedBytes(t, os.Getpid()) <= 2*int(used) && descriptors() <= open
		})
	}
}

func TestAHandshakeThatStopsAtAnyLineLeavesNothing(t *testing.T) {
	r := rig.Sharing(t, conn.Config{})
	r.WorkingPair()
	shakes := [2]func(context.Context, net.Conn) (*conn.MessageConn, error){r.Client.MessageClient, r.Server.MessageServer}
	for step := range 2 * linesEach {
		side, line := step%2, step/2+1
		for _, fault := range []string{"dies", "is cancelled", "freezes until its peer gives up"} {
			t.Run(fmt.Sprintf("at line %d a side %s", step+1, fault), func(t *testing.T) {
				defer leavesNothing(t)()
				var sockets [2]net.Conn
				sockets[0], sockets[1] = testbed.TCPPair(t)
				var contexts [2]context.Context
				var cancels [2]context.CancelFunc
				for i := range contexts {
					contexts[i], cancels[i] = context.WithCancel(t.Context())
					defer cancels[i]()
				}
				returned := [2]chan struct{}{make(chan struct{}), make(chan struct{})}
				bare, halted := sockets[side], false
				sockets[side] = haltAt(line, bare, func() {
					halted = true
					switch fault {
					case "dies":
						_ = bare.Close()
					case "is cancelled":
						cancels[side]()
					default:
						cancels[1-side]()
						<-returned[1-side]
					}
				})
				var errs [2]error
				_ = rig.InParallel(2, 2, func(i int) error {
					c, err := shakes[i](contexts[i], sockets[i])
					close(returned[i])
					if err == nil { // It may have had its last line, and then learns from the connection.
						_, err = c.ReceiveInto(contexts[i], nil)
						_ = c.Close()
					}
					errs[i] = err
					return nil
				})
				assert.True(t, halted)
				assert.Error(t, errs[0])
				assert.Error(t, errs[1])
			})
		}
	}
}

// A haltingListener accepts halting sockets.
type haltingListener struct {
	net.Listener
	line int
	halt func()
}

func (l haltingListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return haltAt(l.line, socket, l.halt), nil
}

func TestADialOutlastsAListenerThatFreezesMidWay(t *testing.T) {
	for line := 2; line <= linesEach; line++ { // Before its first, it cannot be told from a plain server.
		t.Run(fmt.Sprint(line), func(t *testing.T) {
			r, thaw := rig.Sharing(t, conn.Config{}), make(chan struct{})
			l, err := r.Server.Upgrade(haltingListener{rig.ListenPlain(t), line, func() { <-thaw }})
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
			defer cancel()
			client, err := r.Client.DialContext(ctx, "tcp", l.Addr().String())
			if err == nil {
				err = testbed.Send(client, 1, 40*KiB, KiB)
			}
			close(thaw)
			require.NoError(t, err)

			server, err := l.Accept()
			require.NoError(t, err)
			require.NoError(t, testbed.Expect(server, 1, 40*KiB))
			require.NoError(t, rig.Exchange(client, server, 100*KiB, 10*KiB))
			requireShared(t, rig.InfoOf(t, client))
		})
	}
}

var stormSize = flag.Int("storm", 300, "how many connections the storm dials at once")

func TestAStormGetsSharedMemoryAndLeavesNothing(t *testing.T) {
	n := startNeighbour(t, "echo", "")
	require.NoError(t, echo(n.dial(), 1))
	check, before := leavesNothing(t), testbed.UsageOf(t, n.Pid)

	conns := make([]net.Conn, *stormSize)
	err := rig.InParallel(len(conns), len(conns), func(i int) (err error) {
		if conns[i], err = n.client.Dial(n.address); err != nil {
			return err
		}
		return echo(conns[i], 50*KiB)
	})
	require.NoError(t, err, n.client.Log.Lines())
	stats := n.client.Stats()
	assert.Empty(t, stats.SharedMemoryFallbacks, "%s", n.client.Log.Lines())
	assert.Equal(t, len(conns)+1, stats.SharedMemoryConns)
	t.Logf("the server has %d threads", testbed.UsageOf(t, n.Pid).Threads)

	require.NoError(t, rig.InParallel(len(conns), len(conns), func(i int) error { return conns[i].Close() }))
	check()
	testbed.Eventually(t, "the server has let go", func() bool {
		return testbed.UsageOf(t, n.Pid).Descriptors <= before.Descriptors && sharedBytes(t, n.Pid) == 32*KiB
	})
}

// Connecting all the sockets first would make the hellos late, and overflow the listener's queue.
func TestDialsWithoutADeviceTakeTurns(t *testing.T) {
	const dials, turns = 64, 16
	var connecting, most atomic.Int32
	var mu sync.Mutex
	r := rig.Sharing(t, conn.Config{Dialer: &net.Dialer{Control: func(string, string, syscall.RawConn) error {
		mu.Lock()
		most.Store(max(most.Load(), connecting.Add(1)))
		mu.Unlock()
		time.Sleep(10 * time.Millisecond)
		connecting.Add(-1)
		return nil
	}}})
	address := r.Address()
	require.NoError(t, rig.InParallel(dials, dials, func(int) error {
		_, err := r.Client.Dial(address)
		return err
	}))
	assert.LessOrEqual(t, int(most.Load()), 2*turns, "a turn that has outlasted its lease lets one more in")
	assert.Equal(t, dials, r.Client.Stats().SharedMemoryConns)
}

func TestCallsThatRaceWithTheEndTouchNoRingThatIsGone(t *testing.T) {
	r := rig.Sharing(t, conn.Config{})
	r.WorkingPair()
	defer leavesNothing(t)()
	for round := range 60 {
		client, server := r.Pair()
		ends := []net.Conn{client, server}
		var calls sync.WaitGroup
		for _, c := range append(ends, ends...) {
			check := func(err error) {
				known := []error{io.EOF, net.ErrClosed, syscall.EPIPE, syscall.ECONNRESET}
				for _, k := range known {
					if errors.Is(err, k) {
						return
					}
				}
				t.Error(err)
			}
			for _, call := range []func([]byte) (int, error){c.Read, c.Write} {
				calls.Go(func() {
					var err error
					for p := make([]byte, 64<<(round%12)); err == nil; {
						_, err = call(p)
					}
					check(err)
				})
			}
		}
		time.Sleep(time.Duration(round%5) * 200 * time.Microsecond)
		assert.NoError(t, ends[round%2].Close())
		calls.Wait()
		assert.NoError(t, ends[1-round%2].Close())
	}
}

package hostile

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

const (
	silentCrowd   = 5000
	maxUnfinished = 4096

	// Under a limit of fewDescriptors, a listener with a device takes this many clients.
	fewDescriptors = 1024
	seats          = fewDescriptors / 8 / 2
)

// limitDescriptors lowers the limit until the test ends, which must not be parallel.
func limitDescriptors(t *testing.T) {
	var old syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &old))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: fewDescriptors, Max: old.Max}))
	t.Cleanup(func() { assert.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &old)) })
}

// closedByPeer reports whether the socket has ended, and waits no longer than that
// takes to see.
func closedByPeer(socket net.Conn) bool {
	_ = socket.SetReadDeadline(time.Now().Add(time.Microsecond))
	_, err := io.Copy(io.Discard, socket)
	return !errors.Is(err, os.ErrDeadlineExceeded)
}

func helloFrom(tb testing.TB, socket net.Conn, terms wire.Terms) []byte {
	terms.Version, terms.Window = wire.Version, MiB
	line, err := (&wire.Line{Hello: &wire.Hello{
		Terms: terms, Kind: wire.KindStream, From: handshake.AddrPort(socket.LocalAddr()),
	}}).Encode(wire.DiallerWord)
	require.NoError(tb, err)
	return line
}

// dialAndSay connects, and sends so many halves of a hello.
func dialAndSay(b *rig.Bubble, halves int) net.Conn {
	socket, _ := b.Sockets.Dial(0)
	line := helloFrom(b, socket, wire.Terms{})
	_, err := socket.Write(line[:len(line)*halves/2])
	require.NoError(b, err)
	synctest.Wait()
	return socket
}

func TestSilentSocketsAreCappedAndTimedOut(t *testing.T) {
	limitDescriptors(t)
	for name, c := range map[string]struct {
		halves  int
		patient time.Duration
	}{
		"silent":           {0, 750 * time.Millisecond},
		"within the hello": {1, 750 * time.Millisecond},
		"after the hello":  {2, 5 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
				simulatedServer(b).besideHealthyTraffic(func() {
					live, began := b.Server.Sim.Live(), time.Now()
					crowd := make([]net.Conn, seats)
					for i := range crowd {
						crowd[i] = dialAndSay(b, c.halves)
					}
					assert.Equal(b, live, b.Server.Sim.Live(), "nothing is pinned before the token comes back")

					client, server := b.Connect(b.Client)
					require.NoError(b, rig.Exchange(client, server, 100, 100))
					assert.Equal(b, c.patient, time.Since(began))
					open := func() int { return len(slices.DeleteFunc(slices.Clone(crowd), closedByPeer)) }
					assert.Equal(b, seats-1, open(), "one client needs one seat")

					time.Sleep(15 * time.Second)
					assert.Zero(b, open())
				})
			})
		})
	}
}

func TestSilentSocketsCostLittleMemory(t *testing.T) {
	const crowd = 200
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		heap := rig.LiveHeap()
		for range crowd {
			dialAndSay(b, 0)
		}
		assert.Less(b, (rig.LiveHeap()-heap)/crowd, int64(4*KiB))
	})
}

func TestSilentSocketsMakeRoomBeforeStalledHandshakes(t *testing.T) {
	limitDescriptors(t)
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		stalled := dialAndSay(b, 2)
		time.Sleep(6 * time.Second)
		oldest := dialAndSay(b, 0)
		time.Sleep(time.Second)
		for range seats - 2 {
			dialAndSay(b, 0)
		}
		time.Sleep(time.Second)

		began := time.Now()
		b.Connect(b.Client)
		assert.Zero(b, time.Since(began))
		assert.True(b, closedByPeer(oldest))
		assert.False(b, closedByPeer(stalled))
	})
}

// Without RequireRDMA a silent socket may be a client that waits for a greeting,
// so it reaches the application, as it would on TCP.
func TestSilentSocketsAreAllAccepted(t *testing.T) {
	limitDescriptors(t)
	rig.InBubble(t, simdev.MLX5(), conn.Config{HelloWait: time.Hour}, func(b *rig.Bubble) {
		crowd := make([]net.Conn, 4*seats)
		dialled := rig.Start(func() error {
			for i := range crowd {
				crowd[i], _ = b.Sockets.Dial(0)
			}
			return nil
		})
		began := time.Now()
		for i := range crowd {
			c, err := b.Listener.Accept()
			require.NoError(b, err)
			require.Equal(b, conn.ReasonPlainPeer, rig.FallbackOf(b, c).Reason)
			require.Equal(b, i < len(crowd)-seats, time.Since(began) < time.Minute, "only a full listener cuts the wait short")
		}
		require.NoError(b, dialled())
		assert.False(b, slices.ContainsFunc(crowd, closedByPeer))
	})
}

// A handshake that may queue for a device, and cannot begin on TCP, is given longer.
func TestHandshakeIsTimedFromItsHello(t *testing.T) {
	for _, c := range []struct {
		server conn.Config
		terms  wire.Terms
		within time.Duration
	}{
		{rig.Strict, wire.Terms{}, 15 * time.Second},
		{rig.Strict, wire.Terms{Features: wire.LateRDMA}, 75 * time.Second},
		{conn.Config{HelloWait: time.Minute}, wire.Terms{Features: wire.LateRDMA, Strict: true}, 75 * time.Second},
		{conn.Config{HelloWait: time.Minute}, wire.Terms{Strict: true}, 15 * time.Second},
	} {
		rig.InBubble(t, simdev.MLX5(), c.server, func(b *rig.Bubble) {
			socket := dialAndSay(b, 0)
			time.Sleep(10 * time.Second)
			_, err := socket.Write(helloFrom(b, socket, c.terms))
			require.NoError(b, err)
			began := time.Now()
			_, err = io.Copy(io.Discard, socket)
			require.NoError(b, err)
			assert.Equal(b, c.within, time.Since(began), "%+v", c.terms)
		})
	}
}

func TestDeviceSilentSocketsKeepNobodyOut(t *testing.T) {
	// The device plays no part until a token comes back, so one will do.
	s, count := deviceServer(t, testbed.Devices(t)[0], rig.Strict), silentCrowd
	if testing.Short() {
		count /= 10
	}
	s.besideHealthyTraffic(func() {
		goroutines, pinned := runtime.NumGoroutine(), s.server.Stats().Pinned
		for range count {
			defer s.dial().Close()
		}
		assert.LessOrEqual(t, s.server.Stats().Pinned, pinned+MiB, "more than the healthy connection could borrow")

		began := time.Now()
		client, server := s.connect()
		t.Logf("behind %d silent sockets, a client connected in %v", count, time.Since(began))
		require.NoError(t, rig.Exchange(client, server, 100, 100))
		testbed.Eventually(t, "the handshakes are within their cap", func() bool {
			return runtime.NumGoroutine()-goroutines < maxUnfinished+50
		})
	})
}

// A rogue that returns its token and then stalls does pin memory, for a while.
func TestHandshakeWithoutAVerdictIsTimedOut(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		s := simulatedServer(b)
		s.besideHealthyTraffic(func() {
			for _, proves := range []bool{false, true} {
				r := s.greet()
				require.NoError(b, r.requestQueuePair(r.offer.Token))
				require.NotNil(b, r.receiveLine().Ready)
				if proves {
					require.NoError(b, r.qp.Prove(r.ctx, true))
				}
				require.Equal(b, 2, b.Server.Sim.Live().QPs)
				time.Sleep(15*time.Second + time.Millisecond)
				assert.Equal(b, 1, b.Server.Sim.Live().QPs)
				assert.True(b, closedByPeer(r.socket))
			}
		})
	})
}

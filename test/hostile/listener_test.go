package hostile

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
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
)

// closedByPeer reports whether the socket has ended, and waits no longer than that
// takes to see.
func closedByPeer(socket net.Conn) bool {
	_ = socket.SetReadDeadline(time.Now().Add(time.Microsecond))
	_, err := io.Copy(io.Discard, socket)
	return !errors.Is(err, os.ErrDeadlineExceeded)
}

func TestSilentSocketsAreCappedAndTimedOut(t *testing.T) {
	hello := func(socket net.Conn) []byte {
		line, err := (&wire.Line{Hello: &wire.Hello{
			Terms: wire.Terms{Version: wire.Version, Window: MiB}, Kind: wire.KindStream, From: handshake.AddrPort(socket.LocalAddr()),
		}}).Encode(wire.DiallerWord)
		require.NoError(t, err)
		return line
	}
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		s := simulatedServer(b)
		s.besideHealthyTraffic(func() {
			live, heap := b.Server.Sim.Live(), rig.LiveHeap()
			crowd := make([]net.Conn, silentCrowd)
			for i := range crowd {
				// Most say nothing, and some stop within their hello or after it.
				crowd[i] = s.dial()
				if line := hello(crowd[i]); i%50 < 2 {
					_, err := crowd[i].Write(line[:len(line)/(1+i%50)])
					require.NoError(b, err)
				}
			}
			synctest.Wait()
			assert.Equal(b, live, b.Server.Sim.Live(), "nothing is pinned before the token comes back")
			assert.Less(b, (rig.LiveHeap()-heap)/silentCrowd, int64(4*KiB))
			for i, socket := range crowd {
				require.Equal(b, i < silentCrowd-maxUnfinished, closedByPeer(socket), "socket %d", i)
			}

			began := time.Now()
			client, server := b.Connect(b.Client)
			require.NoError(b, rig.Exchange(client, server, 100, 100))
			assert.Zero(b, time.Since(began))

			time.Sleep(15 * time.Second)
			for i, socket := range crowd {
				require.True(b, closedByPeer(socket), "socket %d", i)
			}
		})
	})
}

// Without RequireRDMA a silent socket may be a client that waits for a greeting,
// so it reaches the application, as it would on TCP.
func TestSilentSocketsDoNotHoldUpAccept(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		for range silentCrowd {
			b.Sockets.Dial(0)
		}
		began := time.Now()
		client, server := b.Connect(b.Client)
		require.NoError(b, rig.Exchange(client, server, 100, 100))
		assert.Zero(b, time.Since(began))

		for range maxUnfinished - 1 {
			c, err := b.Listener.Accept()
			require.NoError(b, err)
			require.Equal(b, conn.ReasonPlainPeer, rig.FallbackOf(b, c).Reason)
		}
	})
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

package liveness

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// tailAfter is how long Close waits for an acknowledgement over RDMA.
const tailAfter = 5 * time.Millisecond

// freeze pauses a process once its connections have fallen idle.
func freeze(p *rig.Process) {
	time.Sleep(2 * time.Second)
	p.Pause(true)
}

// timeClose requires a Close to succeed, and returns how long it took.
func timeClose(tb testing.TB, c io.Closer) time.Duration {
	tb.Helper()
	began := time.Now()
	require.NoError(tb, c.Close())
	return time.Since(began)
}

// exitAndThaw ends the client's process, and wakes the server long afterwards.
func exitAndThaw(b *rig.Bubble) {
	require.NoError(b, b.Client.Close())
	b.Client.Kill()
	assert.Zero(b, b.Client.Sim.Live())
	time.Sleep(30 * time.Minute)
	b.Server.Pause(false)
}

// readToEnd fails unless r has the first n bytes of stream 1, and then ends cleanly.
func readToEnd(r io.Reader, n int) error {
	got, err := io.Copy(testbed.NewStream(1), r)
	if err != nil || got != int64(n) {
		return fmt.Errorf("read %d of %d bytes, and then: %w", got, n, cmp.Or(err, io.EOF))
	}
	return nil
}

func TestTailReachesAFrozenPeerAfterItsWriterHasExited(t *testing.T) {
	for _, size := range []int{1, 1000, 32*KiB + 1, 64 * KiB, 127 * KiB} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			inEachPathState(t, func(b *rig.Bubble, client, server net.Conn) {
				var wait time.Duration
				if rig.InfoOf(b, client).RDMA {
					wait = tailAfter
				}
				freeze(b.Server)
				require.NoError(b, testbed.Send(client, 1, size, size))
				assert.Equal(b, wait, timeClose(b, client))
				assert.EqualValues(b, size, rig.StatsOf(b, client).TCP.Bytes, "each byte crosses the socket once")
				failovers := rig.StatsOf(b, server).Failovers

				exitAndThaw(b)
				require.NoError(b, readToEnd(server, size))
				assert.EqualValues(b, size, rig.StatsOf(b, server).BytesReceived)
				assert.Equal(b, failovers, rig.StatsOf(b, server).Failovers, "a tail is no failover")
			})
		})
	}
}

func TestTailTooLargeForTheSocketWaits(t *testing.T) {
	for _, pause := range []time.Duration{20 * time.Second, 40 * time.Second} {
		t.Run(pause.String(), func(t *testing.T) {
			inEachPathState(t, func(b *rig.Bubble, client, server net.Conn) {
				freeze(b.Server)
				require.NoError(b, testbed.Send(client, 1, 200*KiB, 100*KiB))
				began := time.Now()
				assert.ErrorIs(b, client.Close(), os.ErrDeadlineExceeded)
				assert.InDelta(b, time.Second, time.Since(began), float64(tailAfter))

				time.Sleep(pause)
				assert.Zero(b, b.Client.Sim.Live().QPs)
				b.Server.Pause(false)
				if err := readToEnd(server, 200*KiB); pause < 30*time.Second {
					assert.NoError(b, err)
				} else {
					assert.ErrorIs(b, err, syscall.ECONNRESET)
				}
			})
		})
	}
}

// A spiedSocket shows what is about to be written.
type spiedSocket struct {
	*testbed.Socket
	spy func([]byte)
}

func (s spiedSocket) Write(p []byte) (int, error) {
	s.spy(p)
	return s.Socket.Write(p)
}

func TestTailGoesAtOnceInTheMiddleOfAChangeOfLink(t *testing.T) {
	// Each leaves the server frozen, and returns what must follow the client's Close.
	for name, enter := range map[string]func(b *rig.Bubble, client, server net.Conn, spy *func([]byte)) (after func()){
		"draining": func(b *rig.Bubble, _, _ net.Conn, _ *func([]byte)) func() {
			freeze(b.Server)
			destroy := make(chan struct{})
			b.Client.Sim.Fail("Modify ERR", syscall.EIO, -1)
			b.Client.Sim.BeforeDestroy(func() { <-destroy })
			b.Client.Sim.Fail("Post", syscall.EIO, 1)
			return func() { close(destroy) }
		},
		"awaiting the offset": func(b *rig.Bubble, _, _ net.Conn, _ *func([]byte)) func() {
			freeze(b.Server)
			rig.RemoveClientDevice(b)
			return func() {}
		},
		"standing by": func(b *rig.Bubble, client, server net.Conn, spy *func([]byte)) func() {
			pathStates["after a failover"](b, client, server)
			saidYes := make(chan struct{})
			*spy = func(p []byte) {
				if bytes.Contains(p, []byte(`{"verdict":{}}`)) {
					b.Server.Pause(true)
					close(saidYes)
				}
			}
			b.Client.Sim.Restore(b.Client.Device)
			rig.Within(b, saidYes)
			return func() {}
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				own, accepted := b.Sockets.Dial(0)
				b.Server.Sockets = append(b.Server.Sockets, accepted)
				spy := func([]byte) {}
				client, err := b.Client.DialOver(b.Context(), spiedSocket{own, func(p []byte) { spy(p) }})
				require.NoError(b, err)
				server, err := b.Listener.Accept()
				require.NoError(b, err)
				rig.RequireRDMA(b, client, server)

				after := enter(b, client, server, &spy)
				require.NoError(b, testbed.Send(client, 1, 64*KiB, 1000))
				time.Sleep(100 * time.Millisecond)
				require.Zero(b, rig.StatsOf(b, client).TCP, "the path should be holding the payload back")
				assert.Zero(b, timeClose(b, client))
				after()
				exitAndThaw(b)
				require.NoError(b, readToEnd(server, 64*KiB))
			})
		})
	}
}

func TestNoTailWhileAcknowledgementsCome(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Server.Sim.Fail("Register", nil, -1) // With no loans, a round trip carries 1.5 KiB.
		b.Fabric.SetLink(simdev.Link{Latency: time.Millisecond})
		require.NoError(b, testbed.Send(client, 1, 200*KiB, KiB))
		assert.Greater(b, timeClose(b, client), 20*tailAfter)
		assert.Zero(b, rig.StatsOf(b, client).TCP)
		require.NoError(b, readToEnd(server, 200*KiB))
	})
}

// On a slow link the same bytes come both ways at once.
func TestTailOvertakesTheLinkAtAnyPoint(t *testing.T) {
	for latency := time.Millisecond; latency < 12*time.Millisecond; latency += 500 * time.Microsecond {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			b.TCPLatency = latency
			client, server := b.Connect(b.Client)
			require.NoError(b, rig.OneWay(client, server, 100*KiB)) // It has staging now.
			time.Sleep(500 * time.Millisecond)
			b.Fabric.SetLink(simdev.Link{Latency: 3 * time.Millisecond, BitsPerSecond: 2e8})
			read := rig.Start(func() error { return readToEnd(server, 120*KiB) })
			require.NoError(b, testbed.Send(client, 1, 120*KiB, 40*KiB))
			require.NoError(b, client.Close())
			require.NoError(b, read())
			assert.NotZero(b, rig.StatsOf(b, client).TCP.Bytes)
		})
	}
}

func TestRequireRDMASendsNoTail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), conn.Config{}, rig.Strict)
		client, server := b.Connect(b.Client)
		freeze(b.Server)
		require.NoError(b, testbed.Send(client, 1, 1000, 1000))
		began := time.Now()
		assert.ErrorIs(b, client.Close(), os.ErrDeadlineExceeded)
		assert.Equal(b, time.Second, time.Since(began))
		b.Server.Pause(false)
		require.NoError(b, readToEnd(server, 1000))
		assert.Zero(b, rig.StatsOf(b, client).TCP)
	})
}

func TestBothSidesMaySendATail(t *testing.T) {
	inEachPathState(t, func(b *rig.Bubble, client, server net.Conn) {
		freeze(b.Server)
		b.Fabric.Mute()
		require.NoError(b, testbed.Send(client, 1, 1000, 1000))
		require.NoError(b, testbed.Send(server, 1, 1000, 1000))
		closed := rig.Start(server.Close)
		assert.LessOrEqual(b, timeClose(b, client), tailAfter)
		time.Sleep(tailAfter)
		b.Server.Pause(false)
		assert.NoError(b, closed())
		synctest.Wait()
		assert.True(b, rig.HasEnded(client) && rig.HasEnded(server))
	})
}

func TestTailOfMessagesReachesAFrozenPeer(t *testing.T) {
	for name, mode := range map[string]conn.Mode{"RDMA": 0, "TCP": conn.TCPOnly} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.CXGB4(), conn.Config{Mode: mode}, func(b *rig.Bubble) {
				r := b.Messages()
				client, server := r.Pair()
				// An operation that has been flushed gives Close nothing to wait for.
				window, err := server.Expose(r.Ctx, b.Server.Register(make([]byte, 8)), conn.MayPut)
				require.NoError(b, err)
				require.NoError(b, client.Put(r.Ctx, window.Handle(), 0, []byte("put")))
				require.NoError(b, client.Flush(r.Ctx))

				freeze(b.Server)
				sizes := []int{0, 1000, 70 * KiB, 1}
				for i, size := range sizes {
					require.NoError(b, client.Send(r.Ctx, testbed.Bytes(i, size)))
				}
				assert.LessOrEqual(b, timeClose(b, client), tailAfter)
				exitAndThaw(b)
				for i, size := range sizes {
					require.NoError(b, r.Expect(server, i, size))
				}
				_, err = server.Receive(r.Ctx)
				assert.Equal(b, io.EOF, err)
			})
		})
	}
}

// The body is longer than the byte window, and its WRITEs are still on their way when the
// tail brings the same bytes.
func TestNoWriteLandsInABodyThatATailHasCompleted(t *testing.T) {
	const size = 5 * MiB
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		b.Fabric.SetLink(simdev.Link{Latency: 200 * time.Millisecond})
		received := rig.Start(func() error {
			into, err := b.Server.Alloc(size)
			require.NoError(b, err)
			body, err := server.ReceiveBuffer(context.Background(), func([]byte, int) conn.Buffer { return into })
			if err != nil {
				return err
			}
			assert.NoError(b, rig.CheckBytes(body.Bytes(), 1, size))
			clear(body.Bytes())
			time.Sleep(5 * time.Second)
			assert.Equal(b, size, bytes.Count(body.Bytes(), []byte{0}), "bytes that were left alone")
			return body.Release()
		})
		body, err := b.Client.Alloc(size)
		require.NoError(b, err)
		copy(body.Bytes(), testbed.Bytes(1, size))
		require.NoError(b, client.SendBuffer(r.Ctx, nil, body))

		// The sender's device goes on, so only the receiver can keep the WRITEs out.
		destroy := make(chan struct{})
		defer close(destroy)
		b.Client.Sim.Fail("Modify ERR", syscall.EIO, -1)
		b.Client.Sim.BeforeDestroy(func() { <-destroy })
		require.NoError(b, client.Close())
		require.NoError(b, received())
		assert.NotZero(b, client.Stats().Direct.Bytes)
		assert.GreaterOrEqual(b, client.Stats().TCP.Bytes, int64(size))
	})
}

// A slowKernel cannot vouch for a socket's bytes before a certain time.
type slowKernel struct {
	*testbed.Socket
	safeAt *time.Time
}

func (k slowKernel) Entrust() bool { return !time.Now().Before(*k.safeAt) }

func TestCloseWaitsUntilTheKernelCanVouchForTheTail(t *testing.T) {
	for _, after := range []time.Duration{100 * time.Millisecond, time.Hour} {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			own, accepted := b.Sockets.Dial(0)
			b.Server.Sockets = append(b.Server.Sockets, accepted)
			var safeAt time.Time
			client, err := b.Client.DialOver(b.Context(), slowKernel{own, &safeAt})
			require.NoError(b, err)
			server, err := b.Listener.Accept()
			require.NoError(b, err)
			rig.RequireRDMA(b, client, server)

			freeze(b.Server)
			safeAt = time.Now().Add(after)
			require.NoError(b, testbed.Send(client, 1, 1000, 1000))
			if after < time.Second {
				assert.InDelta(b, after, timeClose(b, client), float64(10*time.Millisecond))
			} else {
				assert.ErrorIs(b, client.Close(), os.ErrDeadlineExceeded)
			}
			b.Server.Pause(false)
			require.NoError(b, readToEnd(server, 1000))
		})
	}
}

// A proxiedSocket has another address than its peer sees.
type proxiedSocket struct{ *testbed.Socket }

func (proxiedSocket) LocalAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 99} }

func TestNoTailIsLeftWithAProxy(t *testing.T) {
	for closer := range 2 {
		rig.InBubble(t, simdev.MLX5(), conn.Config{Mode: conn.TCPOnly}, func(b *rig.Bubble) {
			r := b.Messages()
			own, accepted := testbed.Sockets(0)
			client, server, err := r.PairOver(proxiedSocket{own}, accepted)
			require.NoError(b, err)
			c, peer := []*conn.MessageConn{client, server}[closer], []*testbed.Socket{accepted, own}[closer]
			peer.Pause(true)
			defer peer.Pause(false)
			require.NoError(b, c.Send(r.Ctx, []byte("last")))
			assert.ErrorIs(b, c.Close(), os.ErrDeadlineExceeded)
		})
	}
}

package load

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"runtime"
	"runtime/debug"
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

const lastWords = 1000

// dropping returns a rig's media, whose Transports close what is dropped.
func dropping(t *testing.T, test func(*rig.Rig)) {
	for name, medium := range map[string]rig.Medium{
		"rdma": rig.Simulated(simdev.MLX5()), "fallback": rig.RawTCP, "tcp only": rig.TCPOnly,
		"lazy": func(t *testing.T, _ conn.Config) *rig.Rig {
			return rig.Simulate(t, simdev.MLX5(), lazy).Expecting(rig.TCP)
		},
	} {
		t.Run(name, func(t *testing.T) { test(closingDropped(medium(t, conn.Config{}))) })
	}
}

func closingDropped(r *rig.Rig) *rig.Rig {
	r.Client.CloseDropped()
	r.Server.CloseDropped()
	return r
}

func newTransport(tb testing.TB, cfg conn.Config) *conn.Transport {
	t, err := conn.NewTransport(cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = t.Close() })
	return t
}

// onHost returns a rig whose Transports are made as an application's are.
func onHost(t *testing.T, cfg conn.Config, want rig.Carrier) *rig.Rig {
	return &rig.Rig{TB: t, Want: want, Client: &rig.Party{Transport: newTransport(t, cfg)}, Server: &rig.Party{Transport: newTransport(t, cfg)}}
}

// collectOnlyOnDemand lets a test count collections.
func collectOnlyOnDemand(tb testing.TB) {
	was := debug.SetGCPercent(-1)
	tb.Cleanup(func() { debug.SetGCPercent(was) })
}

// collectOften gives every cleanup that is due the time to run.
func collectOften() {
	for range 4 {
		time.Sleep(5 * time.Millisecond)
		runtime.GC()
	}
}

func descriptors(tb testing.TB) int { return testbed.UsageOf(tb, os.Getpid()).Descriptors }

// leavesNothing runs drop, collects once, runs then, and waits for all to be given back.
func leavesNothing(r *rig.Rig, drop, then func()) {
	collectOnlyOnDemand(r)
	before := descriptors(r)
	drop()
	require.Greater(r, descriptors(r), before)
	runtime.GC()
	then()
	testbed.Eventually(r, "all is given back", func() bool {
		for _, p := range []*rig.Party{r.Client, r.Server} {
			if len(p.Conns()) > 0 || p.Stats().Pinned > 0 || p.Sim != nil && p.Sim.Live().QPs > 0 {
				return false
			}
		}
		return descriptors(r) <= before
	})
}

func expectLastWords(tb testing.TB, peers []net.Conn) {
	for _, c := range peers {
		got, err := io.ReadAll(c)
		require.NoError(tb, err)
		require.NoError(tb, rig.CheckBytes(got, 1, lastWords))
		require.NoError(tb, c.Close())
	}
}

// dropStreams drops the dialler's end, the listener's or both, in turn.
func dropStreams(r *rig.Rig, n int) {
	var peers []net.Conn
	leavesNothing(r, func() {
		for i := range n {
			dropped, peer := r.Pair()
			if i%3 == 1 {
				dropped, peer = peer, dropped
			}
			require.NoError(r, testbed.Send(dropped, 1, lastWords, lastWords))
			if i%3 != 2 {
				peers = append(peers, peer)
			}
		}
		r.Listener = nil
	}, func() { expectLastWords(r, peers) })
}

func dropMessageConns(r *rig.Rig, n int) {
	var m *rig.MessageRig
	var peers []*conn.MessageConn
	leavesNothing(r, func() {
		m = rig.NewMessageRig(r, false)
		for i := range n {
			dropped, peer := m.Pair()
			if i%2 == 1 {
				dropped, peer = peer, dropped
			}
			_, err := dropped.Expose(m.Ctx, m.Alloc(r.Client, 1, 4*KiB), conn.MayGet)
			require.NoError(r, err)
			require.NoError(r, dropped.Send(m.Ctx, testbed.Bytes(1, lastWords)))
			peers = append(peers, peer)
		}
		m.MessageListener = nil
	}, func() {
		for _, c := range peers {
			require.NoError(r, m.Expect(c, 1, lastWords))
			require.Equal(r, io.EOF, m.Expect(c, 1, 0))
			require.NoError(r, c.Close())
		}
	})
}

func TestDroppedStreamsAreClosed(t *testing.T) {
	t.Run("net", func(t *testing.T) {
		var peers []net.Conn
		leavesNothing(onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP), func() {
			l, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			for range 100 {
				dropped, err := net.Dial("tcp", l.Addr().String())
				require.NoError(t, err)
				require.NoError(t, testbed.Send(dropped, 1, lastWords, lastWords))
				peer, err := l.Accept()
				require.NoError(t, err)
				peers = append(peers, peer)
			}
		}, func() { expectLastWords(t, peers) })
	})
	t.Run("host", func(t *testing.T) { dropStreams(onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP), 100) })
	dropping(t, func(r *rig.Rig) { dropStreams(r, 30) })
}

func TestDroppedMessageConnsAreClosed(t *testing.T) {
	t.Run("host", func(t *testing.T) { dropMessageConns(onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP), 100) })
	dropping(t, func(r *rig.Rig) { dropMessageConns(r, 10) })
}

func TestWaitingForDoneKeepsAMessageConnOpen(t *testing.T) {
	r := rig.NewMessageRig(onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP), false)
	var done <-chan struct{}
	var peer *conn.MessageConn
	leavesNothing(r.Rig, func() {
		var watched *conn.MessageConn
		watched, peer = r.Pair()
		done = watched.Done()
	}, func() {
		collectOften()
		require.NoError(t, peer.Err())
		require.NoError(t, peer.Close())
		rig.Within(t, done)
		testbed.Eventually(t, "the collector has closed it", func() bool { runtime.GC(); return len(r.Client.Conns()) == 0 })
	})
}

func TestDeviceDroppedConnectionsAreClosed(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		cfg := conn.Config{Device: device, Mode: conn.RequireRDMA}
		// librdmacm opens each device on first use, and keeps it.
		first := onHost(t, cfg, rig.RDMA)
		first.Pair()
		require.NoError(t, rig.InTurn(first.Client.Close, first.Server.Close))

		t.Run("streams", func(t *testing.T) { dropStreams(onHost(t, cfg, rig.RDMA), 30) })
		t.Run("messages", func(t *testing.T) { dropMessageConns(onHost(t, cfg, rig.RDMA), 20) })
	})
}

// Each listener has a client that it has not returned, which must be closed with it.
func TestDroppedListenersAreClosed(t *testing.T) {
	dropping(t, func(r *rig.Rig) {
		var clients []net.Conn
		leavesNothing(r, func() {
			for range 10 {
				inner, err := net.Listen("tcp", "127.0.0.1:0")
				require.NoError(r, err)
				upgraded, err := r.Server.Upgrade(inner)
				require.NoError(r, err)
				for _, l := range []net.Listener{upgraded, r.Server.ListenOnLoopback(r)} {
					c, err := r.Client.Dial(l.Addr().String())
					require.NoError(r, err)
					clients = append(clients, c)
				}
				_, err = r.Server.ListenMessages("tcp", "127.0.0.1:0")
				require.NoError(r, err)
			}
		}, func() {
			for _, c := range clients {
				require.NoError(r, c.SetDeadline(time.Now().Add(testbed.Patience)))
				_, err := c.Read(make([]byte, 1))
				require.Error(r, err)
				require.NotErrorIs(r, err, os.ErrDeadlineExceeded)
				_ = c.Close()
			}
		})
	})
}

// The listener's end has a goroutine that waits for a late hello.
func TestDroppedStreamOfASilentClientIsClosed(t *testing.T) {
	r := onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP)
	var client net.Conn
	leavesNothing(r, func() {
		var err error
		client, err = net.Dial("tcp", r.Address())
		require.NoError(t, err)
		require.NoError(t, client.SetDeadline(time.Now().Add(testbed.Patience)))
		dropped, err := r.Listener.Accept()
		require.NoError(t, err)
		_, err = dropped.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		require.NoError(t, testbed.Send(dropped, 1, lastWords, lastWords))
		r.Listener = nil
	}, func() { expectLastWords(t, []net.Conn{client}) })
}

// The server has stopped answering, so the dial returns before its handshake has ended.
func TestDroppedPendingStreamIsClosed(t *testing.T) {
	collectOnlyOnDemand(t)
	r := closingDropped(rig.Simulate(t, simdev.MLX5(), conn.Config{}))
	client, server := r.Pair()
	require.NoError(t, rig.InTurn(client.Close, server.Close, r.Listener.Close))
	stopped, err := net.Listen("tcp", r.Address())
	require.NoError(t, err)
	defer stopped.Close()

	func() {
		ctx, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
		defer cancel()
		dropped, err := r.Client.DialContext(ctx, "tcp", r.Address())
		require.NoError(t, err)
		require.NoError(t, testbed.Send(dropped, 1, lastWords, lastWords))
		require.Equal(t, 1, r.Client.Stats().WaitingConns)
	}()
	runtime.GC()
	testbed.Eventually(t, "the stream is closed", func() bool { return len(r.Client.Conns()) == 0 })
	require.NoError(t, stopped.(*net.TCPListener).SetDeadline(time.Now().Add(testbed.Patience)))
	greeted, err := stopped.Accept()
	require.NoError(t, err)
	defer greeted.Close()
	plain, err := stopped.Accept()
	require.NoError(t, err)
	expectLastWords(t, []net.Conn{plain})
}

// Each call is the last use of its connection, and blocks until the peer acts.
func TestBlockedCallKeepsItsStream(t *testing.T) {
	const size = 12 * MiB
	payload := testbed.Bytes(1, size)
	drain := func(peer net.Conn) error { return testbed.Expect(peer, 1, size) }
	speak := func(peer net.Conn) error {
		return rig.InTurn(func() error { return testbed.Send(peer, 1, 1, 1) }, peer.Close)
	}
	dropping(t, func(r *rig.Rig) {
		var finish []func() error
		block := func(call func(net.Conn) (int64, error), want int64, unblock func(net.Conn) error) {
			own, peer := r.Pair()
			handed := make(chan net.Conn, 1)
			handed <- own
			wait := rig.Start(func() error {
				n, err := call(<-handed)
				assert.Equal(r, want, n)
				return err
			})
			finish = append(finish, func() error { return unblock(peer) }, wait)
		}
		block(func(c net.Conn) (int64, error) { n, err := c.Read(make([]byte, 1)); return int64(n), err }, 1, speak)
		block(func(c net.Conn) (int64, error) { return c.(io.WriterTo).WriteTo(io.Discard) }, 1, speak)
		block(func(c net.Conn) (int64, error) { n, err := c.Write(payload); return int64(n), err }, size, drain)
		block(func(c net.Conn) (int64, error) { return c.(io.ReaderFrom).ReadFrom(bytes.NewReader(payload)) }, size, drain)
		block(func(c net.Conn) (int64, error) { return conn.WriteBuffers(c, net.Buffers{payload}) }, size, drain)
		block(func(c net.Conn) (int64, error) { return (&net.Buffers{payload[:1], payload[1:]}).WriteTo(c) }, size, drain)
		collectOften()
		require.NoError(r, rig.InTurn(finish...))
	})
}

func TestBlockedAcceptKeepsItsListener(t *testing.T) {
	r := onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP)
	streams := r.Server.ListenOnLoopback(t)
	messages, err := r.Server.ListenMessages("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	streamsAt, messagesAt := streams.Addr().String(), messages.Addr().String()
	accepted := make(chan error, 2)
	go func() { _, err := streams.Accept(); accepted <- err }()
	go func() { _, err := messages.Accept(); accepted <- err }()
	collectOften()
	stream, err := r.Client.Dial(streamsAt)
	require.NoError(t, err)
	defer stream.Close()
	messageConn, err := r.Client.DialMessages(t.Context(), "tcp", messagesAt)
	require.NoError(t, err)
	defer messageConn.Close()
	require.NoError(t, rig.Within(t, accepted))
	require.NoError(t, rig.Within(t, accepted))
}

func TestCallsAndWindowsKeepTheirMessageConn(t *testing.T) {
	const size, count = 256 * KiB, 8
	dropping(t, func(r *rig.Rig) {
		m := rig.NewMessageRig(r, false)
		ended := make(chan error, 2)
		receiver, sendsLate := m.Pair()
		go func() { _, err := receiver.ReceiveInto(m.Ctx, make([]byte, 1)); ended <- err }()
		sender, receivesLate := m.Pair()
		batch := make([]conn.Message, count)
		for i := range batch {
			batch[i].Body = [][]byte{testbed.Bytes(1, size)}
		}
		go func() { _, err := sender.SendBatch(m.Ctx, batch...); ended <- err }()
		target, initiator := m.Pair()
		window, err := target.Expose(m.Ctx, m.Alloc(r.Client, 1, 8), conn.MayGet)
		require.NoError(r, err)

		collectOften()
		require.NoError(r, sendsLate.Send(m.Ctx, []byte{1}))
		for range count {
			require.NoError(r, m.Expect(receivesLate, 1, size))
		}
		require.NoError(r, rig.Within(r, ended))
		require.NoError(r, rig.Within(r, ended))
		got := make([]byte, 8)
		require.NoError(r, initiator.Get(m.Ctx, window.Handle(), 0, got))
		require.NoError(r, rig.CheckBytes(got, 1, 8))
		require.NoError(r, window.Revoke(m.Ctx))
	})
}

func TestRawConnKeepsItsSocket(t *testing.T) {
	r := onHost(t, conn.Config{Mode: conn.TCPOnly}, rig.TCP)
	for _, hasRead := range []bool{false, true} {
		own, peer := r.Pair()
		if hasRead {
			require.NoError(t, rig.OneWay(peer, own, 100))
		}
		raw, err := own.(syscall.Conn).SyscallConn()
		require.NoError(t, err)
		collectOften()
		require.NoError(t, raw.Control(func(uintptr) {}))
		collectOften()
		_, err = peer.Read(make([]byte, 1))
		require.Equal(t, io.EOF, err)
	}
}

// A cleanup that touched the bubble's channels would abort the process.
func TestNothingIsCollectedInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := newTransport(t, conn.Config{Mode: conn.TCPOnly})
		inner := testbed.NewSocketListener()
		_, err := transport.Upgrade(inner)
		require.NoError(t, err)
		own, _ := inner.Dial(0)
		_, err = own.Write([]byte("plain"))
		require.NoError(t, err)
		collectOften()
		assert.Len(t, transport.Conns(), 1)
	})
}

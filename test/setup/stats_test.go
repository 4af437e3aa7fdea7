package setup

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestStatsCountTraffic(t *testing.T)       { onSimulated(t, statsCountTraffic) }
func TestDeviceStatsCountTraffic(t *testing.T) { onEachDevice(t, statsCountTraffic) }

func statsCountTraffic(t *testing.T, newParty newPartyFunc) {
	cfg := conn.Config{Mode: conn.RequireRDMA, MaxPinned: 64 * MiB}
	r := &rig.Rig{TB: t, Client: newParty(t, cfg), Server: newParty(t, cfg)}
	assert.Zero(t, r.Client.Stats().Pinned)
	a, b := r.Pair()

	for range 3 {
		require.NoError(t, ask(a, "ping", ""))
		require.NoError(t, ask(b, "", "ping"))
	}
	assert.Equal(t, conn.Traffic{Transfers: 3, Bytes: 12}, rig.StatsOf(t, a).Eager)
	assert.Zero(t, rig.StatsOf(t, a).Rendezvous)
	assert.Equal(t, conn.ConnStats{BytesReceived: 12}, rig.StatsOf(t, b))

	require.NoError(t, rig.All(func() error { return testbed.Send(a, 1, MiB, MiB) }, func() error { return testbed.Expect(b, 1, MiB) }))
	sent := rig.StatsOf(t, a)
	assert.EqualValues(t, 12+MiB, sent.Eager.Bytes+sent.Rendezvous.Bytes)
	assert.Positive(t, sent.Rendezvous.Transfers)
	assert.Zero(t, sent.TCP)
	assert.EqualValues(t, 12+MiB, rig.StatsOf(t, b).BytesReceived)

	stats := r.Client.Stats()
	assert.Equal(t, sent, stats.Total)
	assert.Equal(t, 1, stats.RDMAConns)
	info := rig.InfoOf(t, a)
	assert.Equal(t, []string{info.Device + ":1"}, info.Rails)
	assert.Equal(t, conn.DeviceStats{Conns: 1, BytesSent: 12 + MiB}, stats.Devices[info.Device])
	assert.Zero(t, stats.TCPConns)
	assert.Positive(t, stats.Pinned)
	assert.LessOrEqual(t, stats.Pinned, stats.Budget)
	assert.LessOrEqual(t, stats.Budget, cfg.MaxPinned)

	require.NoError(t, a.Close())
	assert.Zero(t, r.Client.Stats().RDMAConns)
	assert.EqualValues(t, 1, r.Client.Stats().RDMAOpened)
	require.NoError(t, r.Client.Close())
	assert.Equal(t, sent, r.Client.Stats().Total, "totals outlive their connections")
	assert.Zero(t, r.Client.Stats().Pinned)
}

func TestPinnedIsWhatTheDeviceHolds(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	r.Pair()
	assert.Positive(t, r.Client.Stats().Pinned)
	assert.Equal(t, r.Client.Sim.Live().Pinned, r.Client.Stats().Pinned)
}

func TestStatsCountCreditStalls(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	a, _ := r.Pair()
	require.NoError(t, ask(a, "ping", ""))
	assert.Zero(t, rig.StatsOf(t, a).CreditStalls)

	// This is more than a new connection's receives hold.
	require.NoError(t, testbed.Send(a, 1, 40*KiB, 40*KiB))
	assert.Positive(t, rig.StatsOf(t, a).CreditStalls)
	assert.Positive(t, r.Client.Stats().Total.CreditStalls)
}

func TestStatsCountTrafficOnTCP(t *testing.T) {
	r := rig.RawTCP(t, conn.Config{})
	a, b := r.Pair()
	require.NoError(t, ask(a, "one ", ""))
	_, err := conn.WriteBuffers(a, net.Buffers{[]byte("two "), []byte("three ")})
	require.NoError(t, err)
	_, err = io.CopyN(a, testbed.NewStream(1), 6)
	require.NoError(t, err)
	require.NoError(t, a.Close())
	_, err = io.Copy(io.Discard, b)
	require.NoError(t, err)

	client, server := r.Client.Stats(), r.Server.Stats()
	assert.Equal(t, conn.ConnStats{TCP: conn.Traffic{Transfers: 3, Bytes: 20}}, client.Total)
	assert.Equal(t, conn.ConnStats{BytesReceived: 20}, server.Total)
	assert.Zero(t, client.TCPConns)
	assert.Zero(t, client.RDMAOpened)
	assert.Equal(t, 1, server.TCPConns)
	assert.Equal(t, map[conn.Reason]int64{conn.ReasonNoDevice: 1}, client.Fallbacks)
	assert.Equal(t, map[conn.Reason]int64{conn.ReasonNoDevice: 1}, server.Fallbacks)
}

// This is how a proxy's connections end.
func TestStatsCountACopyThatCloseEnds(t *testing.T) {
	r := rig.RawTCP(t, conn.Config{})
	a, b := r.Pair()
	copied := rig.Start(func() error { _, err := io.Copy(b, b); return err })
	require.NoError(t, ask(a, "ping", "ping"))
	require.NoError(t, b.Close())
	require.ErrorIs(t, copied(), net.ErrClosed)
	total := r.Server.Stats().Total
	assert.EqualValues(t, 4, total.BytesReceived)
	assert.EqualValues(t, 4, total.TCP.Bytes)
}

func TestFailoverIsCountedAndLogged(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	a, b := r.Pair()
	other, _ := r.Pair()
	r.Client.Sim.Remove("mlx5_0")
	rig.AwaitTCP(t, a, b, other)
	require.NoError(t, rig.Exchange(a, b, KiB, KiB))
	testbed.Eventually(t, "both are counted and one is logged", func() bool {
		return r.Client.Stats().Failovers[conn.ReasonDevice] == 2 && len(r.Client.Log.Lines()) > 0
	})

	stats := r.Client.Stats()
	assert.Len(t, stats.Failovers, 1)
	assert.Empty(t, stats.Fallbacks)
	assert.Zero(t, stats.RDMAConns)
	assert.Equal(t, 2, stats.TCPConns)
	assert.EqualValues(t, 2, stats.Total.Failovers)
	assert.EqualValues(t, KiB, stats.Total.TCP.Bytes)
	assert.EqualValues(t, 1, rig.StatsOf(t, a).Failovers)
	require.Len(t, r.Client.Log.Lines(), 1)
	assert.Contains(t, r.Client.Log.Lines()[0], `level=WARN msg="verbline: a connection has moved from RDMA to TCP" reason=device`)
}

func TestStatsAreACopy(t *testing.T) {
	r := rig.RawTCP(t, conn.Config{})
	r.Pair()
	before := r.Client.Stats()
	r.Pair()
	assert.EqualValues(t, 1, before.Fallbacks[conn.ReasonNoDevice])
	assert.EqualValues(t, 2, r.Client.Stats().Fallbacks[conn.ReasonNoDevice])
}

// Prometheus takes a counter that falls for a restart.
func TestTotalsNeverFall(t *testing.T) {
	t.Parallel()
	for _, cfg := range []conn.Config{rig.Strict, {Mode: conn.TCPOnly}} {
		r := rig.Simulate(t, simdev.MLX5(), cfg)
		l := r.Server.ListenOnLoopback(t)
		serveEach(t, l, echoBack)
		const conns = 100
		done := make(chan error, 1)
		go func() {
			var err error
			for i := 0; i < conns && err == nil; i++ {
				var c net.Conn
				if c, err = r.Client.Dial(l.Addr().String()); err == nil {
					err = errors.Join(ask(c, "ping", "ping"), c.Close())
				}
			}
			done <- err
		}()
		for last := int64(0); len(done) == 0; runtime.Gosched() {
			now := r.Client.Stats().Total.BytesReceived
			require.GreaterOrEqual(t, now, last)
			last = now
		}
		require.NoError(t, <-done)
		assert.EqualValues(t, 4*conns, r.Client.Stats().Total.BytesReceived)
	}
}

func TestConnsListsTheOpenOnes(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{})
	_, fast := r.Pair()
	_, gone := r.Pair()
	require.NoError(t, gone.Close())
	require.NoError(t, ask(dialPlain(t, r.Address()), "ping", ""))
	slow, err := r.Listener.Accept()
	require.NoError(t, err)
	require.NoError(t, ask(slow, "pong", "ping"))

	var want []conn.ConnSnapshot
	for _, c := range []net.Conn{fast, slow} {
		want = append(want, conn.ConnSnapshot{LocalAddr: c.LocalAddr(), RemoteAddr: c.RemoteAddr(), Info: rig.InfoOf(t, c), Stats: rig.StatsOf(t, c)})
	}
	assert.ElementsMatch(t, want, r.Server.Conns())
	assert.Equal(t, "mlx5_0", want[0].Info.Device)
	assert.Equal(t, conn.ReasonPlainPeer, rig.ReasonOf(t, want[1].Info.Fallback).Reason)
}

func TestInfoAndStatsSeeThroughWrappers(t *testing.T) {
	a, _ := rig.Simulate(t, simdev.MLX5(), rig.Strict).Pair()
	require.NoError(t, ask(a, "ping", ""))
	wrapped := tls.Client(tls.Client(a, nil), nil)
	rig.RequireRDMA(t, wrapped)
	assert.EqualValues(t, 4, rig.StatsOf(t, wrapped).Eager.Bytes)

	plain := dialPlain(t, rig.ListenPlain(t).Addr().String())
	for _, foreign := range []net.Conn{nil, plain, tls.Client(plain, nil)} {
		_, hasInfo := conn.InfoOf(foreign)
		_, hasStats := conn.StatsOf(foreign)
		assert.False(t, hasInfo || hasStats)
	}
}

func TestLoggerReportsARepeatedCauseOnce(t *testing.T) {
	r := rig.RawTCP(t, conn.Config{})
	echo := rig.ListenPlain(t)
	serveEach(t, echo, echoBack)
	for range 5 {
		r.Pair()
		_, err := r.Client.Dial(echo.Addr().String())
		require.NoError(t, err)
	}
	assert.Equal(t, map[conn.Reason]int64{conn.ReasonNoDevice: 5, conn.ReasonPlainPeer: 5}, r.Client.Stats().Fallbacks)
	lines := r.Client.Log.Lines()
	require.Len(t, lines, 2)
	const form = `level=%s msg="verbline: using TCP instead of RDMA" reason=%s error=".+" peer=%s$`
	assert.Regexp(t, fmt.Sprintf(form, "WARN", "no_device", r.Address()), lines[0])
	assert.Regexp(t, fmt.Sprintf(form, "INFO", "plain_peer", echo.Addr()), lines[1])
}

func TestRefusedClientsAreCountedAndLoggedOnce(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	a, b := r.Pair()
	require.NoError(t, rig.Exchange(a, b, KiB, KiB))
	assert.Empty(t, r.Server.Log.Lines(), "success is silent")

	for range 3 {
		err := ask(dialPlain(t, r.Address()), "?", "!")
		require.True(t, errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
	}
	assert.Equal(t, map[conn.Reason]int64{conn.ReasonPlainPeer: 3}, r.Server.Stats().Refusals)
	assert.Empty(t, r.Server.Stats().Fallbacks)
	require.Len(t, r.Server.Log.Lines(), 1)
	assert.Contains(t, r.Server.Log.Lines()[0], `level=WARN msg="verbline: no connection, since RDMA is required" reason=plain_peer`)
}

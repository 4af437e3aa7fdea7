package sharing

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/link/shm"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

func whyUnshared(t *testing.T, c net.Conn) *conn.FallbackError {
	t.Helper()
	info := rig.InfoOf(t, c)
	require.False(t, info.SharedMemory)
	return rig.ReasonOf(t, info.SharedMemoryFallback)
}

func TestWhoGetsIt(t *testing.T) {
	card, cards := rig.Devices(simdev.MLX5()), rig.Devices(simdev.MLX5(), simdev.MLX5())
	strict, plain := conn.Config{SharedMemory: true, Mode: conn.RequireRDMA}, conn.Config{SharedMemory: true, Mode: conn.TCPOnly}
	for name, c := range map[string]struct {
		clientHas, serverHas []simdev.Profile
		client, server       conn.Config
		want                 rig.Carrier
		reasons              [2]conn.Reason
	}{
		"before RDMA":          {card, card, sharing, sharing, rig.SharedMemory, [2]conn.Reason{}},
		"with several rails":   {cards, cards, sharing, sharing, rig.SharedMemory, [2]conn.Reason{}},
		"one device":           {nil, card, sharing, sharing, rig.SharedMemory, [2]conn.Reason{}},
		"the other device":     {card, nil, sharing, sharing, rig.SharedMemory, [2]conn.Reason{}},
		"lazy":                 {card, card, conn.Config{SharedMemory: true, LazyRDMA: true}, sharing, rig.SharedMemory, [2]conn.Reason{}},
		"only the dialler":     {card, card, sharing, conn.Config{}, rig.RDMA, [2]conn.Reason{conn.ReasonPlainPeer, ""}},
		"only the listener":    {card, card, conn.Config{}, sharing, rig.RDMA, [2]conn.Reason{"", conn.ReasonPlainPeer}},
		"no device, no switch": {nil, nil, sharing, conn.Config{}, rig.TCP, [2]conn.Reason{conn.ReasonPlainPeer, ""}},
		"a strict dialler":     {card, card, strict, sharing, rig.RDMA, [2]conn.Reason{conn.ReasonDisabled, conn.ReasonPlainPeer}},
		"a strict listener":    {card, card, sharing, strict, rig.RDMA, [2]conn.Reason{conn.ReasonPlainPeer, conn.ReasonDisabled}},
		"a dialler on TCP":     {card, card, plain, sharing, rig.TCP, [2]conn.Reason{conn.ReasonDisabled, conn.ReasonPlainPeer}},
		"a listener on TCP":    {card, card, sharing, plain, rig.TCP, [2]conn.Reason{conn.ReasonPlainPeer, conn.ReasonDisabled}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := rig.SimulateHosts(t, c.clientHas, c.serverHas, c.client, c.server).Expecting(c.want)
			client, server := r.WorkingPair()
			rig.NewMessageRig(r, false).Pair()
			for i, end := range []net.Conn{client, server} {
				stats := []*rig.Party{r.Client, r.Server}[i].Stats()
				if c.reasons[i] == "" {
					assert.NoError(t, rig.InfoOf(t, end).SharedMemoryFallback)
					assert.Empty(t, stats.SharedMemoryFallbacks)
				} else {
					assert.Equal(t, c.reasons[i], whyUnshared(t, end).Reason)
					assert.Equal(t, map[conn.Reason]int64{c.reasons[i]: 2}, stats.SharedMemoryFallbacks)
				}
				if c.want == rig.SharedMemory {
					assert.Equal(t, []int64{2, 2, 0, 0, 0}, []int64{int64(stats.SharedMemoryConns), stats.SharedMemoryOpened, int64(stats.TCPConns), stats.RDMAOpened, stats.Pinned})
					assert.Empty(t, stats.Fallbacks)
				}
			}
		})
	}
}

func TestEveryKindOfAddressGetsIt(t *testing.T) {
	r := rig.Sharing(t, conn.Config{})
	for _, c := range [][3]string{{"tcp", "", "127.0.0.1"}, {"tcp4", "", "127.0.0.2"}, {"tcp", "127.0.0.3", "127.0.0.3"}, {"tcp", "", "localhost"}} {
		l, err := r.Server.Listen(c[0], c[1]+":0")
		require.NoError(t, err)
		_, port, _ := net.SplitHostPort(l.Addr().String())
		client, err := r.Client.Dial(net.JoinHostPort(c[2], port))
		require.NoError(t, err)
		requireShared(t, rig.InfoOf(t, client))
	}
	assert.ErrorIs(t, shm.CheckLocal(netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("203.0.113.77")), shm.ErrElsewhere)
}

func TestAListenerThatSharesAPortInheritsTheSign(t *testing.T) {
	r := rig.Sharing(t, conn.Config{ReusePort: true})
	second, err := r.Server.Listen("tcp", r.Address())
	require.NoError(t, err)
	require.NoError(t, r.Listener.Close())
	r.Listener = second
	_, err = r.Client.Dial(r.Address())
	require.NoError(t, err)
	_, err = second.Accept()
	require.NoError(t, err)
	r.WorkingPair()
}

func TestAPlainLocalServerGetsNoHello(t *testing.T) {
	l := rig.ListenPlain(t)
	c, err := rig.Sharing(t, conn.Config{}).Client.Dial(l.Addr().String())
	require.NoError(t, err)
	assert.Equal(t, conn.ReasonPlainPeer, whyUnshared(t, c).Reason)
	assert.Equal(t, conn.ReasonNoDevice, rig.FallbackOf(t, c).Reason)
	_, err = io.WriteString(c, "first")
	require.NoError(t, err)
	require.NoError(t, c.Close())
	accepted, err := l.Accept()
	require.NoError(t, err)
	defer accepted.Close()
	got, err := io.ReadAll(accepted)
	require.NoError(t, err)
	assert.Equal(t, "first", string(got))
}

// relay passes each client of l on to address, until l is closed.
func relay(l net.Listener, address string) {
	for in, err := l.Accept(); err == nil; in, err = l.Accept() {
		out, err := net.Dial("tcp", address)
		if err != nil {
			return
		}
		for _, way := range [][2]net.Conn{{in, out}, {out, in}} {
			go func() {
				defer way[0].Close()
				_, _ = io.Copy(way[0], way[1])
			}()
		}
	}
}

func TestAProxyIsNeverBypassed(t *testing.T) {
	r, proxy := rig.Sharing(t, conn.Config{BypassProxy: true}), rig.ListenPlain(t)
	go relay(proxy, r.Address())
	// Even a sign on the proxy's port only makes the dialler ask.
	defer shm.NewSign(handshake.AddrPort(proxy.Addr()), false).Close()
	client, err := r.Client.Dial(proxy.Addr().String())
	require.NoError(t, err)
	server, err := r.Listener.Accept()
	require.NoError(t, err)
	require.NoError(t, rig.Exchange(client, server, 100*KiB, 10*KiB))
	for _, end := range []net.Conn{client, server} {
		assert.Equal(t, conn.ReasonProxy, whyUnshared(t, end).Reason)
		assert.EqualValues(t, 100*KiB, rig.StatsOf(t, end).TCP.Bytes)
	}
}

func TestADiallerThatBringsNothingGetsTheOrdinaryOffer(t *testing.T) {
	r := rig.Sharing(t, conn.Config{})
	socket, err := net.Dial("tcp", r.Address())
	require.NoError(t, err)
	defer socket.Close()
	require.NoError(t, socket.SetDeadline(time.Now().Add(testbed.Patience)))
	lines := &handshake.Socket{Conn: socket, Dialler: true}
	answerTo := func(line wire.Line) *wire.Line {
		require.NoError(t, lines.Send(&line))
		answer, err := lines.Receive()
		require.NoError(t, err)
		return answer
	}
	terms := wire.Terms{Version: wire.Version, Features: wire.SharedMemory, Window: MiB}
	invitation := answerTo(wire.Line{Hello: &wire.Hello{Terms: terms, Kind: wire.KindStream, From: handshake.AddrPort(socket.LocalAddr())}})
	require.Len(t, invitation.Share.Token, shm.SecretSize)
	assert.Contains(t, answerTo(wire.Line{Share: &wire.Share{}}).Share.Refusal.Text, "did not bring the token")
	offer, err := handshake.ReceiveOffer(lines)
	require.NoError(t, err)
	assert.Equal(t, string(conn.ReasonNoDevice), offer.Refusal.Code)
}

func TestABadSwitchIsNamed(t *testing.T) {
	t.Setenv("VERBLINE_SHARED_MEMORY", "perhaps")
	_, err := conn.NewTransport(conn.Config{})
	assert.ErrorContains(t, err, "VERBLINE_SHARED_MEMORY")
}

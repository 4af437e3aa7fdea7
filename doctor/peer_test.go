package doctor

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// serveOnce reads one client's hello, and leaves the rest to answer.
func serveOnce(t *testing.T, answer func(*handshake.Socket)) (address string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var serving sync.WaitGroup
	t.Cleanup(func() {
		l.Close()
		serving.Wait()
	})
	serving.Go(func() {
		c, err := l.Accept()
		if !assert.NoError(t, err) {
			return
		}
		defer c.Close()
		lines := &handshake.Socket{Conn: c}
		if _, err := lines.Receive(); assert.NoError(t, err) {
			answer(lines)
		}
	})
	return l.Addr().String()
}

func sending(t *testing.T, line wire.Line) string {
	return serveOnce(t, func(s *handshake.Socket) { assert.NoError(t, s.Send(&line)) })
}

var anOffer = &wire.Offer{Endpoints: []wire.Endpoint{{Addr: netip.MustParseAddrPort("127.0.0.1:7471"), MTU: 1024, IWARP: true}}}

func TestPathIsTestedAsFarAsItGoesWithoutADevice(t *testing.T) {
	refusing := func(code conn.Reason, text string) string {
		return sending(t, wire.Line{Offer: &wire.Offer{Refusal: &wire.Reason{Code: string(code), Text: text}}})
	}
	transport, err := conn.NewTransport(conn.Config{Mode: conn.TCPOnly})
	require.NoError(t, err)
	defer transport.Close()
	tcpOnly, err := transport.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer tcpOnly.Close() // Or the collector would, once its address has been taken.
	web := serveOnce(t, func(s *handshake.Socket) { fmt.Fprint(s.Conn, "HTTP/1.1 400 Bad Request\r\n\r\n") })

	const rest = "skipped route, skipped connect, skipped proof"
	for _, c := range []struct{ address, want, says string }{
		{"127.0.0.1", "failed tcp no_tcp, skipped hello, skipped peer_rdma, " + rest, "missing port"},
		{web, "failed hello plain_peer, skipped peer_rdma, " + rest, "not a verbline handshake"},
		{sending(t, wire.Line{Ready: &wire.Ready{}}), "failed hello incompatible, skipped peer_rdma, " + rest, "not an offer"},
		{tcpOnly.Addr().String(), "failed peer_rdma peer_unable, " + rest, "the peer reports: RDMA is switched off"},
		{refusing(conn.ReasonProxy, "a NAT"), "failed peer_rdma proxy, " + rest, "BypassProxy"},
		{refusing("new", "\x1b[2J\nok"), "failed peer_rdma peer_unable, " + rest, "reports: ?[2J?ok"},
		{sending(t, wire.Line{Offer: &wire.Offer{}}), "failed peer_rdma incompatible, " + rest, "no way"},
		{sending(t, wire.Line{Offer: anOffer}), rest, "127.0.0.1:7471 with MTU 1024 (iWARP)"},
	} {
		var e exam
		assert.False(t, e.path(t.Context(), c.address, nil))
		assert.Len(t, e.findings, len(pathSteps))
		assert.Equal(t, c.want, complaints(e.findings))
		assert.Contains(t, Report{Findings: e.findings}.String(), c.says)
	}
}

func TestContextEndsTheWaitForASilentPeer(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	address := serveOnce(t, func(s *handshake.Socket) {
		cancel()
		_, _ = io.Copy(io.Discard, s.Conn)
	})
	var e exam
	assert.False(t, e.path(ctx, address, nil))
	assert.Contains(t, complaints(e.findings), "failed hello interrupted")
}

func TestFailedDialIsBlamedOnItsStep(t *testing.T) {
	v := pathCheck{offer: anOffer, ports: []port{
		{Selector: rdma.Selector{Device: "r"}, protocol: roce},
		{Selector: rdma.Selector{Device: "w"}, protocol: iWARP},
		{Selector: rdma.Selector{Device: "b"}, protocol: infiniBand},
	}}
	own := func(err error) error {
		return &conn.FallbackError{Reason: conn.Reason(handshake.Classify(err).Code), Err: err}
	}
	step := func(op, device string, err error) error { return own(&rdma.OpError{Op: op, Device: device, Err: err}) }
	peers := func(reason conn.Reason) error { return &conn.FallbackError{Reason: reason, Peer: true, Err: io.EOF} }

	for err, want := range map[error]string{
		step("choose an address", "", rdma.ErrNoRoute):          "route no_route",
		step("resolve 127.0.0.1", "", rdma.ErrUnreachable):      "route no_route",
		own(&rdma.MemoryError{}):                                "route budget",
		step("connect", "r", rdma.ErrUnreachable):               "connect roce_blocked",
		step("connect", "r", rdma.ErrRejected):                  "connect path",
		step("connect", "w", rdma.ErrRejected):                  "connect iwarp_blocked",
		step("connect", "b", rdma.ErrUnreachable):               "connect path",
		step("move the queue pair to RTR", "r", syscall.EINVAL): "connect device",
		peers(conn.ReasonMemory):                                "connect peer_unable",
		peers(conn.ReasonPath):                                  "proof path_mtu",
		step("prove the path", "w", rdma.ErrUnreachable):        "proof path_mtu",
		own(&rdma.CompletionError{Device: "r", Status: 12}):     "proof path_mtu",
		own(&rdma.CompletionError{Device: "b", Status: 12}):     "proof path",
	} {
		check, d, _ := v.blame(&net.OpError{Op: "dial", Err: err})
		assert.Equal(t, want, check+" "+d.cause, "%v", err)
	}
}

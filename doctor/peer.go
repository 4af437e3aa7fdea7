package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// answerWithin bounds the TCP connection, and then the answer to the hello.
const answerWithin = 5 * time.Second

var pathSteps = []string{checkTCP, checkHello, checkPeerRDMA, checkRoute, checkConnect, checkProof}

// A pathCheck tests the path to one peer. It connects twice: first by itself, to
// read the offer, which needs no RDMA here; then through conn, so that the verdict
// is the one that a program would get.
type pathCheck struct {
	*exam
	ctx   context.Context
	peer  string
	ports []port
	offer *wire.Offer
}

// path reports whether the path to peer was proved.
func (e *exam) path(ctx context.Context, peer string, ports []port) bool {
	p := pathCheck{exam: e, ctx: ctx, peer: peer, ports: ports}
	return p.greet() && p.readOffer() && p.dial()
}

// stop fails a step, and skips those after it. It returns false.
func (p *pathCheck) stop(check string, d diagnosis, summary string) bool {
	if p.ctx.Err() != nil {
		d, summary = interrupted(), context.Cause(p.ctx).Error()
	}
	p.fail(check, p.peer, d, summary)
	p.skip("the step "+check+" failed", pathSteps[slices.Index(pathSteps, check)+1:]...)
	return false
}

func (p *pathCheck) greet() bool {
	ctx, cancel := context.WithTimeout(p.ctx, answerWithin)
	defer cancel()
	socket, err := cmp.Or(p.cfg.Dialer, new(net.Dialer)).DialContext(ctx, "tcp", p.peer)
	if err != nil {
		return p.stop(checkTCP, noTCP(), err.Error())
	}
	defer socket.Close()
	defer context.AfterFunc(p.ctx, func() { _ = socket.Close() })()
	p.pass(checkTCP, p.peer, "connected from %s", socket.LocalAddr())

	_ = socket.SetDeadline(time.Now().Add(answerWithin)) // On a closed socket the next call fails too.
	side := handshake.Side{Settings: handshake.Settings{Strict: true, BypassProxy: p.cfg.BypassProxy}}
	lines := &handshake.Socket{Conn: socket, Dialler: true}
	var line *wire.Line
	err = side.Hello(lines, handshake.Call{Local: handshake.AddrPort(socket.LocalAddr())})
	if err == nil {
		line, err = lines.Receive()
	}
	switch {
	case err != nil:
		return p.stop(checkHello, plainPeer(), fmt.Sprintf("the server did not answer as verbline does: %v", err))
	case line.Offer == nil:
		return p.stop(checkHello, incompatible(), "the peer's answer is not an offer")
	}
	p.offer = line.Offer
	p.pass(checkHello, p.peer, "the peer speaks version %d of verbline's protocol", p.offer.Version)
	return true
}

func (p *pathCheck) readOffer() bool {
	if r := p.offer.Refusal; r != nil {
		if reason := conn.Reason(r.Code); reason == conn.ReasonOverload || reason == conn.ReasonLazy {
			p.pass(checkPeerRDMA, p.peer, "it has RDMA, and put its offer off for now (%s)", reason)
			return true
		}
		return p.stop(checkPeerRDMA, refusedBy(conn.Reason(r.Code)), "the peer reports: "+wire.Printable([]byte(r.Text)))
	}
	var ways []string
	for _, e := range p.offer.Endpoints {
		way := fmt.Sprintf("%s with MTU %d", wire.Printable([]byte(e.Addr.String())), e.MTU)
		if e.IWARP {
			way += " (iWARP)"
		}
		ways = append(ways, way)
	}
	for _, s := range p.offer.Sites {
		ways = append(ways, fmt.Sprintf("LID %d with MTU %d", s.LID, s.MTU))
	}
	if len(ways) == 0 {
		return p.stop(checkPeerRDMA, incompatible(), "the peer offers no way to reach it")
	}
	p.pass(checkPeerRDMA, p.peer, "it offers %s", strings.Join(ways, ", "))
	return true
}

func (p *pathCheck) dial() bool {
	if len(p.ports) == 0 {
		p.skip("this host has no usable port", checkRoute, checkConnect, checkProof)
		return false
	}
	var trace handshake.Trace
	info, err := p.connect(&trace)
	if err == nil {
		p.pass(checkRoute, p.peer, "through %s:%d", info.Device, info.Port)
		p.pass(checkConnect, p.peer, "the queue pairs are connected over %s", info.Protocol)
		p.pass(checkProof, p.peer, "a message of several packets went each way, with an MTU of %d; "+
			"the other ways of sending would reach the peer's application, so they were not tried", info.MTU)
		return p.proveRails(trace.Rails)
	}

	check, d, summary := p.blame(err)
	if d.cause == overload().cause {
		return p.stop(checkRoute, d, summary) // No step is known to have been tried.
	}
	if check != checkRoute {
		p.pass(checkRoute, p.peer, "an RDMA device leads to the peer")
	}
	if check == checkProof {
		p.pass(checkConnect, p.peer, "the queue pairs are connected")
	}
	return p.stop(check, d, summary)
}

func (p *pathCheck) connect(trace *handshake.Trace) (conn.Info, error) {
	t, err := p.transport(p.cfg)
	if err != nil {
		return conn.Info{}, err
	}
	defer t.Close()
	c, err := t.DialContext(handshake.WithTrace(p.ctx, trace), "tcp", p.peer)
	if err != nil {
		return conn.Info{}, err
	}
	info, _ := conn.InfoOf(c)
	return info, info.Fallback
}

// blame returns the step at which a dial failed, and the likeliest cause. Where
// the error does not show that a step was passed, the earlier one is blamed.
func (p *pathCheck) blame(err error) (check string, _ diagnosis, summary string) {
	why, op, failed := new(conn.FallbackError), new(rdma.OpError), new(rdma.CompletionError)
	errors.As(err, &why)
	errors.As(err, &op)
	summary = describe(err)
	protocol := func(device string) string {
		// A peer's error names no device of this host's.
		return p.ports[max(slices.IndexFunc(p.ports, func(own port) bool { return own.Device == device }), 0)].protocol
	}

	switch {
	case why.Peer && why.Reason != conn.ReasonPath:
		return checkConnect, refusedBy(why.Reason), summary
	case why.Reason == conn.ReasonNoRoute, strings.HasPrefix(op.Op, "resolve "):
		return checkRoute, noRoute(), summary
	case why.Reason != conn.ReasonPath:
		if op.Op == "connect" || strings.HasSuffix(op.Op, "RTR") || strings.HasSuffix(op.Op, "RTS") {
			return checkConnect, diagnose(err), summary
		}
		return checkRoute, diagnose(err), summary

	// The dialler gives up on connecting before the listener does, so a listener
	// that complains of the path, or hangs up, has got as far as the proof.
	case errors.As(err, &failed), op.Op == "prove the path", why.Peer, errors.Is(err, rdma.ErrDisconnected):
		if protocol(cmp.Or(failed.Device, op.Device)) == infiniBand {
			return checkProof, deadPath(infiniBand), summary
		}
		return checkProof, pathMTU(), "small packets pass and large ones do not, so a hop's MTU is probably too small: " + summary

	case protocol(op.Device) == iWARP:
		i := slices.IndexFunc(p.offer.Endpoints, func(e wire.Endpoint) bool { return e.IWARP })
		if i >= 0 {
			return checkConnect, iwarpBlocked(), fmt.Sprintf(
				"the listener's port answers and its RDMA port does not, so a firewall probably blocks TCP %d: %s", p.offer.Endpoints[i].Addr.Port(), summary)
		}
	case strings.Contains(op.Hint, hint.DeadPath(hint.RoCEv1)): // It uses no UDP.
		return checkConnect, deadPath(hint.RoCEv1), summary
	case protocol(op.Device) == roce && errors.Is(err, rdma.ErrUnreachable):
		return checkConnect, roceBlocked(), "TCP reaches the peer and RoCE does not, so a firewall probably drops UDP 4791: " + summary
	}
	return checkConnect, deadPath(protocol(op.Device)), summary
}

package conn

import (
	"context"
	"net"
	"net/netip"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/link/shm"
	"github.com/verbline/verbline/internal/wire"
)

// featuresFor returns what a Transport states in its terms.
func featuresFor(cfg Config) wire.Features {
	if cfg.SharedMemory && cfg.Mode == Auto {
		return wire.Supported | wire.SharedMemory
	}
	return wire.Supported
}

func (t *Transport) sharesMemory() bool { return t.side.Features.Has(wire.SharedMemory) }

// mayShareWith reports whether the peer of socket could get shared memory.
func (t *Transport) mayShareWith(socket net.Conn) bool {
	return t.sharesMemory() && t.side.MayShare(handshake.CallOn(socket, false))
}

// runIfSigned is the dial of a stream that can never have RDMA, as unable says. It sends a hello
// only if the listener has a sign. A dial to another host sends none, and so waits for no turn.
func (d *dial) runIfSigned(ctx context.Context, n *negotiation, unable *handshake.Refusal) (net.Conn, error) {
	bare := agreement{plain: unable}
	open := func() error {
		return n.connectAnd(ctx, func(socket net.Conn) {
			bare.socket, bare.unshared = socket, d.t.side.SeekSign(handshake.CallOn(socket, false))
			if bare.unshared == nil {
				n.greet(socket)
			}
		})
	}
	if _, known := d.t.servers.lastAnswer(d.address); known || namesThisHost(d.address) {
		bare.err = n.inTurn(ctx, open)
	} else {
		bare.err = open()
	}
	if bare.err != nil || bare.unshared != nil {
		return d.establish(bare)
	}
	return d.await(ctx, n)
}

// namesThisHost reports whether address is local, as far as can be told without a resolver.
func namesThisHost(address string) bool {
	host, _, _ := net.SplitHostPort(address) // A bad address fails the dial itself.
	ip, err := netip.ParseAddr(host)
	return host == "" || host == "localhost" || err == nil && shm.CheckLocal(netip.Addr{}, ip.Unmap()) == nil
}

// noteUnshared counts a connection that has no shared memory, and returns its
// [Info.SharedMemoryFallback]. known is the handshake's reason, if that had one.
func (t *Transport) noteUnshared(socket net.Conn, known *handshake.Refusal) *FallbackError {
	if !t.cfg.SharedMemory {
		return nil
	}
	if known == nil {
		known = t.side.WhyNotShared(handshake.CallOn(socket, false))
	}
	why := fallback(known)
	t.record(unshared, why, socket.RemoteAddr())
	return why
}

// without adds why there is no shared memory, unless that is nil.
func (i Info) without(why *FallbackError) Info {
	if why != nil {
		i.SharedMemoryFallback = why
	}
	return i
}

// signFor tells local diallers without a device that inner would share memory. It returns
// nil if it would not. A listener for messages needs no sign, since it gets a hello anyway.
func (t *Transport) signFor(inner net.Listener, network string, messages bool) *shm.Sign {
	if !t.sharesMemory() || messages {
		return nil
	}
	return shm.NewSign(handshake.AddrPort(inner.Addr()), network != "tcp6")
}

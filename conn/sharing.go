package conn

import (
	"net"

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

package shm

import (
	"errors"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"
)

// A Sign is an abstract name that says that a TCP listener would share memory. Anyone can take
// such a name, so it only tells a dialler that a hello is worth sending.
type Sign struct {
	mu     sync.Mutex
	wanted []netip.AddrPort
	held   []socket
}

// NewSign puts up the sign of a listener. dual says that one on every IPv6 address takes IPv4 too.
func NewSign(addr netip.AddrPort, dual bool) *Sign {
	s := &Sign{wanted: []netip.AddrPort{addr}}
	if dual && addr.Addr() == netip.IPv6Unspecified() {
		s.wanted = append(s.wanted, netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()))
	}
	s.Renew()
	return s
}

// Renew takes the names that could not be had before. Among listeners that share a
// port, only one holds them at a time.
func (s *Sign) Renew() {
	s.mu.Lock()
	defer s.mu.Unlock()
	var missing []netip.AddrPort
	for _, addr := range s.wanted {
		held, err := newSocket(unix.SOCK_DGRAM)
		if err == nil {
			_ = unix.Shutdown(int(held), unix.SHUT_RD) // Otherwise it would only hold what strangers sent.
			err = unix.Bind(int(held), signAt(addr))
		}
		if err != nil {
			held.close()
			missing = append(missing, addr)
			continue
		}
		s.held = append(s.held, held)
	}
	s.wanted = missing
}

// Close takes the sign down.
func (s *Sign) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, held := range s.held {
		held.close()
	}
	s.wanted, s.held = nil, nil
}

func signAt(addr netip.AddrPort) *unix.SockaddrUnix { return abstract("tcp/" + addr.String()) }

// HasSign reports whether the listener that a dial to a local address has reached has a sign.
func HasSign(addr netip.AddrPort) (bool, error) {
	s, err := newSocket(unix.SOCK_DGRAM)
	if err != nil {
		return false, err
	}
	defer s.close()
	every := netip.IPv6Unspecified()
	if addr.Addr().Is4() {
		every = netip.IPv4Unspecified()
	}
	for _, at := range []netip.AddrPort{addr, netip.AddrPortFrom(every, addr.Port())} {
		switch err := unix.Connect(int(s), signAt(at)); {
		case err == nil:
			return true, nil
		case !errors.Is(err, unix.ECONNREFUSED):
			return false, systemError("connect to an abstract socket", err)
		}
	}
	return false, nil
}

// CheckLocal returns an error unless a socket's peer has an address of this network namespace.
func CheckLocal(own, peer netip.Addr) error {
	if peer.IsValid() && (peer.IsLoopback() || peer == own || canBind(peer)) {
		return nil
	}
	return ErrElsewhere
}

func canBind(addr netip.Addr) bool {
	family, at := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.As16()})
	if addr.Is4() {
		family, at = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4()}
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer closeFile(fd)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) // Without it, a port is held for a moment.
	return unix.Bind(fd, at) == nil
}

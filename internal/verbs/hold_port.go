//go:build linux && cgo

package verbs

import (
	"net/netip"

	"golang.org/x/sys/unix"
)

// A heldPort is a TCP socket that keeps an iWARP id's port from the host's own
// stack. iWARP is TCP on the wire, but rdma_cm picks ports without asking TCP, and most
// cards then take the packets before the host sees them.
type heldPort struct{ fd int }

// holdPort fails with EADDRINUSE if a TCP socket has the port. Until exclude is called
// it lets in the drivers that bind a socket themselves, as siw and erdma do.
func holdPort(addr netip.AddrPort) (*heldPort, error) {
	sa, err := newSockaddr(addr)
	if err != nil {
		return nil, err
	}
	var local unix.Sockaddr = &unix.SockaddrInet4{Port: int(addr.Port()), Addr: sa.ip4}
	if sa.family == unix.AF_INET6 {
		local = &unix.SockaddrInet6{Port: int(addr.Port()), Addr: sa.ip6, ZoneId: sa.scope}
	}
	fd, err := unix.Socket(int(sa.family), unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err == nil {
		err = unix.Bind(fd, local)
	}
	if err != nil {
		discard(fd)
		return nil, err
	}
	return &heldPort{fd}, nil
}

// exclude keeps any further socket from listening on the port.
func (p *heldPort) exclude() error {
	return unix.SetsockoptInt(p.fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 0)
}

func (p *heldPort) close() { discard(p.fd) }

//go:build linux && cgo

package verbs

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hostAddresses lists the usable addresses of running interfaces other than
// loopback. It reads the address table once; net.Interface.Addrs would read all
// of it for each interface.
func hostAddresses() ([]AddressGroup, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, bareErrno(err)
	}
	const up = net.FlagUp | net.FlagRunning
	running := make(map[uint32]string)
	for _, ifi := range interfaces {
		if ifi.Flags&(up|net.FlagLoopback) == up {
			running[uint32(ifi.Index)] = ifi.Name
		}
	}

	table, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(table)
	if err != nil {
		return nil, err
	}
	var groups []AddressGroup
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWADDR || len(m.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		header := (*unix.IfAddrmsg)(unsafe.Pointer(&m.Data[0]))
		name, ok := running[header.Index]
		if !ok || header.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) != 0 {
			continue
		}
		addr := ownAddress(m.Data[unix.SizeofIfAddrmsg:])
		if addr.IsLinkLocalUnicast() {
			addr = addr.WithZone(name)
		}
		if addr.IsValid() && !addr.IsLoopback() {
			groups = addAddress(groups, int(header.Index), addr)
		}
	}
	return groups, nil
}

// addAddress relies on the kernel's order, which is by family and then by interface.
func addAddress(groups []AddressGroup, iface int, addr netip.Addr) []AddressGroup {
	if n := len(groups); n == 0 || groups[n-1].Interface != iface || groups[n-1].Addrs[0].Is4() != addr.Is4() {
		groups = append(groups, AddressGroup{Interface: iface})
	}
	last := &groups[len(groups)-1]
	last.Addrs = append(last.Addrs, addr)
	return groups
}

// ownAddress returns an interface's own address. It prefers IFA_LOCAL, since where
// both are given IFA_ADDRESS may be the far end of a point-to-point link.
func ownAddress(attrs []byte) (addr netip.Addr) {
	for len(attrs) >= unix.SizeofRtAttr {
		size, kind := int(binary.NativeEndian.Uint16(attrs)), binary.NativeEndian.Uint16(attrs[2:])
		if size < unix.SizeofRtAttr || size > len(attrs) {
			break
		}
		if kind == unix.IFA_LOCAL || kind == unix.IFA_ADDRESS && !addr.IsValid() {
			addr, _ = netip.AddrFromSlice(attrs[unix.SizeofRtAttr:size])
		}
		attrs = attrs[min((size+unix.RTA_ALIGNTO-1)&^(unix.RTA_ALIGNTO-1), len(attrs)):]
	}
	return addr
}

// routeSource is the source address of the route to dst. It sends nothing.
func routeSource(dst netip.AddrPort) (netip.Addr, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(dst))
	if err != nil {
		return netip.Addr{}, bareErrno(err)
	}
	defer conn.Close()
	local, _ := conn.LocalAddr().(*net.UDPAddr)
	return local.AddrPort().Addr(), nil
}

func bareErrno(err error) error {
	var errno syscall.Errno
	if errors.As(err, &errno) {
		return errno
	}
	return err
}

// A sockaddr holds a sockaddr_in or a sockaddr_in6.
type sockaddr struct {
	family uint16
	port   [2]byte
	ip4    [4]byte // For IPv6, these bytes hold the flow label.
	ip6    [16]byte
	scope  uint32
}

func newSockaddr(addr netip.AddrPort) (*sockaddr, error) {
	sa := &sockaddr{}
	binary.BigEndian.PutUint16(sa.port[:], addr.Port())
	switch ip := addr.Addr().Unmap(); {
	case ip.Is4():
		sa.family, sa.ip4 = unix.AF_INET, ip.As4()
	case ip.Is6():
		scope, err := zoneIndex(ip.Zone())
		if err != nil {
			return nil, err
		}
		sa.family, sa.ip6, sa.scope = unix.AF_INET6, ip.As16(), scope
	default:
		return nil, syscall.EINVAL
	}
	return sa, nil
}

func (sa *sockaddr) addrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(sa.port[:])
	switch sa.family {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.ip4), port)
	case unix.AF_INET6:
		ip := netip.AddrFrom16(sa.ip6)
		if ip.IsLinkLocalUnicast() && sa.scope != 0 {
			ip = ip.WithZone(zoneName(sa.scope))
		}
		return netip.AddrPortFrom(ip, port)
	default:
		return netip.AddrPort{}
	}
}

func zoneIndex(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	if ifi, err := net.InterfaceByName(zone); err == nil {
		return uint32(ifi.Index), nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	return 0, syscall.ENODEV
}

func zoneName(index uint32) string {
	if ifi, err := net.InterfaceByIndex(int(index)); err == nil {
		return ifi.Name
	}
	return strconv.FormatUint(uint64(index), 10)
}

//go:build linux && cgo

package verbs

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// findRoute is "ip route get fibmatch DST from SRC oif INTERFACE".
func findRoute(iface int, src, dst netip.Addr) Route {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return UnknownRoute
	}
	defer discard(fd)
	if unix.Sendto(fd, routeQuery(iface, src, dst), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil {
		return UnknownRoute
	}
	// The kernel has answered by the time that the send returns.
	var answer [4 << 10]byte
	n, _, err := unix.Recvfrom(fd, answer[:], unix.MSG_DONTWAIT)
	if err != nil {
		return UnknownRoute
	}
	return parseRoute(answer[:n])
}

func parseRoute(answer []byte) Route {
	messages, err := syscall.ParseNetlinkMessage(answer)
	if err != nil || len(messages) == 0 || len(messages[0].Data) < unix.SizeofRtMsg {
		return UnknownRoute
	}
	m := &messages[0]
	if m.Header.Type == unix.NLMSG_ERROR {
		if errno := syscall.Errno(-int32(binary.NativeEndian.Uint32(m.Data))); errno == unix.ENETUNREACH || errno == unix.EHOSTUNREACH {
			return NoRoute
		}
		return UnknownRoute
	}
	attrs, err := syscall.ParseNetlinkRouteAttr(m)
	if err != nil {
		return UnknownRoute
	}
	for _, a := range attrs {
		if kind := a.Attr.Type; kind == unix.RTA_GATEWAY || kind == unix.RTA_VIA || kind == unix.RTA_MULTIPATH {
			return ViaRouter
		}
	}
	return OnLink
}

func routeQuery(iface int, src, dst netip.Addr) []byte {
	order := binary.NativeEndian
	header := unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(dst.BitLen()), Src_len: uint8(src.BitLen()), Flags: unix.RTM_F_FIB_MATCH}
	if dst.Is4() {
		header.Family = unix.AF_INET
	}
	// Neither structure has a member that Append could refuse.
	query, _ := binary.Append(nil, order, unix.NlMsghdr{Type: unix.RTM_GETROUTE, Flags: unix.NLM_F_REQUEST})
	query, _ = binary.Append(query, order, header)
	add := func(kind uint16, value []byte) {
		query = order.AppendUint16(query, uint16(unix.SizeofRtAttr+len(value)))
		query = append(order.AppendUint16(query, kind), value...)
	}
	add(unix.RTA_DST, dst.AsSlice())
	add(unix.RTA_SRC, src.AsSlice())
	add(unix.RTA_OIF, order.AppendUint32(nil, uint32(iface)))
	order.PutUint32(query, uint32(len(query)))
	return query
}

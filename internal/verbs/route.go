//go:build linux && cgo

package verbs

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// lacksRoute reports whether the kernel says that no route leads from src to dst through
// the interface. It is "ip route get fibmatch DST from SRC oif INTERFACE".
func lacksRoute(iface int, src, dst netip.Addr) bool {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return false
	}
	defer discard(fd)
	if unix.Sendto(fd, routeQuery(iface, src, dst), 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}) != nil {
		return false
	}
	// The kernel has answered by the time that the send returns. A route's details may be cut off.
	var answer [unix.SizeofNlMsghdr + 4]byte
	n, _, err := unix.Recvfrom(fd, answer[:], unix.MSG_DONTWAIT)
	if err != nil || n < len(answer) || binary.NativeEndian.Uint16(answer[4:]) != unix.NLMSG_ERROR {
		return false
	}
	errno := syscall.Errno(-int32(binary.NativeEndian.Uint32(answer[unix.SizeofNlMsghdr:])))
	return errno == unix.ENETUNREACH || errno == unix.EHOSTUNREACH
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

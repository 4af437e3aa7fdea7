package conn

import (
	"net"

	"golang.org/x/sys/unix"
)

// entrust readies a socket to be closed with no loss of what it still has to send, and
// reports whether it could.
//
// Linux resets a closed socket that has or gets unread bytes, and drops what the peer's
// kernel has not taken yet. The peer's library may write at any time, so unless all has
// been taken, the socket must get no more bytes and be left with none.
func entrust(socket *net.TCPConn) (safe bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // A closed socket is not safe.
			untaken, err := unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ)
			safe = err == nil && untaken == 0 || ignoreInput(int(fd)) == nil
		})
	}
	return safe
}

// ignoreInput gives a socket a filter that keeps one byte of each segment. TCP keeps the
// whole header regardless, so acknowledgements still count and payload is never seen.
// The filter lasts as long as the kernel keeps the socket.
func ignoreInput(fd int) error {
	keepOneByte := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1}
	if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &keepOneByte}); err != nil {
		return err
	}
	var unread [4 << 10]byte
	for {
		n, _, err := unix.Recvfrom(fd, unread[:], unix.MSG_DONTWAIT|unix.MSG_TRUNC)
		if err != nil || n == 0 {
			// A reset is no failure. What was discarded before it may have been the peer's
			// word that it has everything, and TCP's Close does not report one either.
			return nil
		}
	}
}

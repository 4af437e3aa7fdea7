package conn

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// longestTick is the most by which the kernel's clock can overstate a time.
const longestTick = 10 * time.Millisecond

// silentFor returns how long ago, at least, the peer connected or last sent bytes.
func silentFor(socket *net.TCPConn) (silence time.Duration) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
				silence = max(time.Duration(info.Last_data_recv)*time.Millisecond-longestTick, 0)
			}
		})
	}
	return silence
}

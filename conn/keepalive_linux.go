package conn

import (
	"math"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// setUserTimeout sets TCP_USER_TIMEOUT. A socket that refuses still works.
func setUserTimeout(socket *net.TCPConn, limit time.Duration) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(limit.Milliseconds(), math.MaxInt32)))
		})
	}
}

// unanswered returns how long the peer's host has ignored what the kernel keeps
// sending it, or 0 if it answers.
func unanswered(socket *net.TCPConn) (silence time.Duration) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			// Unread bytes may be the peer's last, which a process that was paused has yet to see.
			if unread, _ := unix.IoctlGetUint32(int(fd), unix.SIOCINQ); unread > 0 {
				return
			}
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			// An idle connection's last acknowledgement is old too, so its age counts
			// only once several retransmissions or probes have failed.
			if err == nil && max(info.Retransmits, info.Probes) >= keepAliveProbes {
				silence = time.Duration(info.Last_ack_recv) * time.Millisecond
			}
		})
	}
	return silence
}

// reaches reports whether the peer's kernel has acknowledged all that was written, or all
// that it has room for.
func reaches(socket *net.TCPConn) (reached bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // A closed socket reaches nobody.
			untaken, err := unix.IoctlGetUint32(int(fd), unix.SIOCOUTQ)
			if err != nil || untaken == 0 {
				reached = err == nil
				return
			}
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			reached = err == nil && info.Unacked == 0 && info.Probes == 0 && info.Snd_wnd < info.Snd_mss
		})
	}
	return reached
}

//go:build unix

package handshake

import (
	"errors"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// peek returns up to n of the next bytes, and leaves them in the socket. It waits
// for more until enough returns true, or the peer has finished sending. Its errors
// are those of Read.
func peek(c net.Conn, n int, enough func(seen string) bool) (seen string, err error) {
	tcp, ok := c.(*net.TCPConn)
	if !ok {
		return "", errNoPeek
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return "", err
	}
	buffer := make([]byte, n)
	var recvErr error
	look := func(fd uintptr) bool {
		n, _, recvErr = unix.Recvfrom(int(fd), buffer, unix.MSG_PEEK|dontWait)
		seen = string(buffer[:max(n, 0)])
		return !errors.Is(recvErr, unix.EAGAIN) && (n <= 0 || enough(seen))
	}
	err = raw.Read(func(fd uintptr) bool {
		if look(fd) {
			return true
		}
		if seen == "" || !polls(fd, peerFinished) {
			return false
		}
		// More bytes may have come just before the end.
		if !look(fd) {
			n = 0
		}
		return true
	})
	var op *net.OpError
	switch {
	case errors.As(err, &op):
		err = op.Err
	case recvErr != nil:
		err = os.NewSyscallError("read", recvErr)
	case n == 0:
		return "", io.EOF
	default:
		return seen, nil
	}
	return "", &net.OpError{Op: "read", Net: c.LocalAddr().Network(), Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

// readable reports whether a read of c would return at once, and whether that can be
// told. Unlike a peek, it ignores deadlines and leaves a reset for the next read.
func readable(c net.Conn) (ready, known bool) {
	tcp, ok := c.(*net.TCPConn)
	if !ok {
		return false, false
	}
	raw, err := tcp.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { ready = polls(fd, unix.POLLIN) })
	}
	return ready || err != nil, true
}

// polls reports whether the socket has one of the events now, or has failed.
func polls(fd uintptr, events int16) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: events}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

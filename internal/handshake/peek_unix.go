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
// for more until enough returns true. Its errors are those of Read.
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
	err = raw.Read(func(fd uintptr) bool {
		n, _, recvErr = unix.Recvfrom(int(fd), buffer, unix.MSG_PEEK)
		seen = string(buffer[:max(n, 0)])
		return !errors.Is(recvErr, unix.EAGAIN) && (n <= 0 || enough(seen))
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

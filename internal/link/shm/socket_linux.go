package shm

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket is the descriptor of a Unix socket. None of its methods blocks.
type socket int

func newSocket(kind int) (socket, error) {
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, systemError("socket", err)
	}
	return socket(fd), nil
}

var errNoVisitor = errors.New("nobody has connected")

func (s socket) accept() (socket, error) {
	fd, _, err := unix.Accept4(int(s), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
	switch {
	case errors.Is(err, unix.EAGAIN):
		return -1, errNoVisitor
	case err != nil:
		return -1, systemError("accept", err)
	}
	socket(fd).keepUrgentData()
	return socket(fd), nil
}

// keepUrgentData stops a read from discarding such data, and closing its files unseen.
func (s socket) keepUrgentData() {
	_ = unix.SetsockoptInt(int(s), unix.SOL_SOCKET, unix.SO_OOBINLINE, 1) // Every socket has that option.
}

// abstract returns an address that is in no file system, and is gone once its socket is.
func abstract(name string) *unix.SockaddrUnix { return &unix.SockaddrUnix{Name: "@verbline/" + name} }

func (s socket) close() { closeFile(int(s)) }

var bellByte byte

// ring wakes the peer. It fails only if the peer has gone or never empties its socket.
func (s socket) ring() {
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s), uintptr(unsafe.Pointer(&bellByte)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}

var (
	errPeerGone     = fmt.Errorf("the peer has closed its Unix socket: %w", unix.EPIPE)
	errNoDescriptor = fmt.Errorf("%w: the process has no descriptor left for the peer's ring, or may not receive one", ErrShortage)
	errSeveralFiles = errors.New("several files at once")
)

// pass sends a few bytes with a file.
func (s socket) pass(p []byte, fd int) error {
	switch err := unix.Sendmsg(int(s), p, unix.UnixRights(fd), nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL); {
	case errors.Is(err, unix.EPIPE), errors.Is(err, unix.ECONNRESET):
		return errPeerGone
	case err != nil:
		return systemError("sendmsg", err)
	}
	return nil
}

// A receipt is the memory that receive needs, so that it allocates none.
type receipt struct {
	header  unix.Msghdr
	vector  unix.Iovec
	control struct {
		unix.Cmsghdr
		fd int32
	}
	bytes [2 * napsPerSweep]byte
}

// receive takes some bytes, or none if there are none, and the file that came with them or -1.
// After an error they all stay in the socket.
//
// It peeks before it reads, since a read closes every file for which it has no descriptor.
// That would lose a ring, and could block as [dropFile] never does.
func (s socket) receive(r *receipt) (p []byte, fd int, err error) {
	r.vector.Base, r.header = &r.bytes[0], unix.Msghdr{Iov: &r.vector, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&r.control))}
	r.vector.SetLen(len(r.bytes))
	r.header.SetControllen(unix.CmsgLen(4)) // That is room for one file.
	n, _, errno := unix.Syscall(unix.SYS_RECVMSG, uintptr(s), uintptr(unsafe.Pointer(&r.header)), unix.MSG_DONTWAIT|unix.MSG_PEEK|unix.MSG_CMSG_CLOEXEC)
	if errno != 0 || n == 0 {
		return nil, -1, nil // The connection's own socket tells of a peer that has gone.
	}
	fd = -1
	if int(r.header.Controllen) >= unix.CmsgLen(4) && r.control.Level == unix.SOL_SOCKET && r.control.Type == unix.SCM_RIGHTS {
		fd = int(r.control.fd)
	}
	switch hasMoreFiles := r.header.Flags&unix.MSG_CTRUNC != 0; {
	case hasMoreFiles && fd < 0:
		return nil, -1, errNoDescriptor
	case hasMoreFiles:
		dropFile(fd)
		return nil, -1, errSeveralFiles
	}
	_, _ = unix.Read(int(s), r.bytes[:n]) // These are the bytes that were just seen.
	return r.bytes[:n], fd, nil
}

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

// abstract returns an address that is in no file system, and is gone once its socket is.
func abstract(name string) *unix.SockaddrUnix { return &unix.SockaddrUnix{Name: "@verbline/" + name} }

func (s socket) close() { closeFile(int(s)) }

var bellByte byte

// ring wakes the peer. It fails only if the peer has gone or never empties its socket.
func (s socket) ring() {
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(s), uintptr(unsafe.Pointer(&bellByte)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
}

// pass sends a few bytes with a file.
func (s socket) pass(p []byte, fd int) error {
	if err := unix.Sendmsg(int(s), p, unix.UnixRights(fd), nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL); err != nil {
		return systemError("sendmsg", err)
	}
	return nil
}

var errNoDescriptor = fmt.Errorf("%w: the process has no descriptor left for the peer's ring, or may not receive one", ErrShortage)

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
// If the process has no descriptor to spare, both stay in the socket.
func (s socket) receive(r *receipt) (p []byte, fd int, err error) {
	r.vector.Base, r.header = &r.bytes[0], unix.Msghdr{Iov: &r.vector, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&r.control))}
	r.vector.SetLen(len(r.bytes))
	r.header.SetControllen(unix.CmsgLen(4)) // The kernel drops any further files.
	n, _, errno := unix.Syscall(unix.SYS_RECVMSG, uintptr(s), uintptr(unsafe.Pointer(&r.header)), unix.MSG_DONTWAIT|unix.MSG_PEEK|unix.MSG_CMSG_CLOEXEC)
	fd = -1
	switch {
	case errno != 0 || n == 0: // The connection's own socket tells of a peer that has gone.
		return nil, -1, nil
	case int(r.header.Controllen) >= unix.CmsgLen(4) && r.control.Level == unix.SOL_SOCKET && r.control.Type == unix.SCM_RIGHTS:
		fd = int(r.control.fd)
	case r.header.Flags&unix.MSG_CTRUNC != 0:
		return nil, -1, errNoDescriptor
	}
	_, _ = unix.Read(int(s), r.bytes[:n]) // These are the bytes that were just seen.
	return r.bytes[:n], fd, nil
}

// takeSegment maps a file from the peer, and closes it unless the error is a shortage.
func takeSegment(fd, size int) (segment, error) {
	s, err := mapSegment(fd, size)
	switch {
	case err == nil:
		closeFile(fd)
	case !errors.Is(err, ErrShortage):
		dropFile(fd)
	}
	return s, err
}

// dropFile closes a file of unknown kind, which could block for as long as the peer likes.
func dropFile(fd int) {
	if fd >= 0 {
		go closeFile(fd)
	}
}

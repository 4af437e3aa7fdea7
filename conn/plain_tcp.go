package conn

import (
	"errors"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"
)

// fileLookEvery is how often File looks whether a silent client has spoken.
const fileLookEvery = 2 * time.Millisecond

var errBytesTaken = errors.New("the peer's first bytes have left the socket: call Read before using its descriptor")

// A userTCPConn is the userConn of a plainConn on a TCP socket. It adds SetNoDelay,
// SyscallConn and the like. The socket lies one level down, so that userConn's methods
// come first. It is embedded because [net.Buffers] finds its vectored write by an
// unexported method.
type userTCPConn struct {
	userConn
	tcpSocket
	plain *plainConn
}

type tcpSocket struct{ *net.TCPConn }

func newUserTCPConn(c *plainConn, socket *net.TCPConn) *userTCPConn {
	u := &userTCPConn{userConn: userConn{connection: c}, tcpSocket: tcpSocket{socket}, plain: c}
	u.cleanup = whenDropped(c.t, u, func() { c.endDropped(socket) })
	return u
}

// endDropped allows for the two uses of the socket that do not keep a userTCPConn alive.
func (c *plainConn) endDropped(socket *net.TCPConn) {
	if c.lent.Load() {
		// Package net closes the socket once the RawConn is garbage too.
		c.t.forget(c)
		return
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Write(func(uintptr) bool { return true }) // This waits for a vectored write.
	}
	closeDropped(c)
}

// SyscallConn gives the socket's own RawConn only once the screen is lifted, because
// package os splices from that without calling its Read.
func (u *userTCPConn) SyscallConn() (syscall.RawConn, error) {
	defer runtime.KeepAlive(u)
	raw, err := u.TCPConn.SyscallConn()
	switch {
	case err != nil:
		return nil, err
	case u.plain.screened.Load():
		return screenedRawConn{raw, u}, nil
	}
	u.plain.lent.Store(true)
	return raw, nil
}

// File duplicates the descriptor. Nothing screens what is read from that, so a
// listener's end first gives a silent client some more time for its hello. It cannot
// wait for good, since the client may be waiting for what is written to the file.
func (u *userTCPConn) File() (*os.File, error) {
	defer runtime.KeepAlive(u)
	c := u.plain
	if c.screened.Load() {
		s := c.screen
		for !s.dialler && !s.opening.Begun() && time.Since(s.madeAt) < helloWithin {
			time.Sleep(fileLookEvery)
		}
		if s.opening.Begun() {
			if err := c.clearDescriptor(); err != nil {
				return nil, opError(c, "file", withoutAddresses(err))
			}
		}
	}
	return u.TCPConn.File()
}

// clearDescriptor waits until the socket's next bytes are the application's next.
func (c *plainConn) clearDescriptor() error {
	c.screen.lock()
	defer c.screen.unlock()
	err := c.passScreen()
	if err == nil && c.screened.Load() {
		return errBytesTaken
	}
	return err
}

// A screenedRawConn is a RawConn whose Read goes through the screen.
type screenedRawConn struct {
	syscall.RawConn
	user *userTCPConn
}

func (r screenedRawConn) Control(f func(fd uintptr)) error {
	return r.user.after(r.RawConn.Control(f))
}

func (r screenedRawConn) Write(f func(fd uintptr) (done bool)) error {
	return r.user.after(r.RawConn.Write(f))
}

func (r screenedRawConn) Read(f func(fd uintptr) (done bool)) error {
	defer runtime.KeepAlive(r.user)
	c := r.user.plain
	if !c.screened.Load() {
		return r.RawConn.Read(f)
	}
	if !c.screen.opening.Begun() {
		// Pools test an idle connection with a read that must not wait.
		done := false
		err := r.Control(func(fd uintptr) { done = f(fd) })
		if done || err != nil {
			return err
		}
	}
	if err := c.clearDescriptor(); err != nil {
		return opError(c, "raw-read", withoutAddresses(err))
	}
	return r.RawConn.Read(f)
}

package conn

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"
)

// fileLookEvery is how often File looks whether a silent client has spoken.
const fileLookEvery = 2 * time.Millisecond

var errBytesTaken = errors.New("the peer's first bytes have left the socket: call Read before using its descriptor")

// A plainTCPConn adds SetNoDelay, SyscallConn and the like. The socket lies one
// level down, so that plainConn's methods come first. It is embedded because
// [net.Buffers] finds its vectored write by an unexported method.
type plainTCPConn struct {
	*plainConn
	tcpSocket
}

type tcpSocket struct{ *net.TCPConn }

// SyscallConn gives the socket's own RawConn only once the screen is lifted, because
// package os splices from that without calling its Read.
func (c *plainTCPConn) SyscallConn() (syscall.RawConn, error) {
	raw, err := c.TCPConn.SyscallConn()
	if err != nil || !c.screened.Load() {
		return raw, err
	}
	return screenedRawConn{raw, c.plainConn}, nil
}

// File duplicates the descriptor. Nothing screens what is read from that, so a
// listener's end first gives a silent client some more time for its hello. It cannot
// wait for good, since the client may be waiting for what is written to the file.
func (c *plainTCPConn) File() (*os.File, error) {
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
	return c.TCPConn.File()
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
	conn *plainConn
}

func (r screenedRawConn) Read(f func(fd uintptr) (done bool)) error {
	c := r.conn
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

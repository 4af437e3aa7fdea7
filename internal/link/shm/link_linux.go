package shm

import (
	"os"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/link"
)

// A Link is one end of a pair of rings.
type Link struct {
	conn       link.Conn
	own, peers *status // These lie in the first segments of out and in.

	socket socket
	file   *os.File // It owns the socket, and lets a goroutine wait for that in the netpoller.
	raw    syscall.RawConn

	// The engine's lock guards these.
	out     writer
	stopped bool
	rungFor uint64 // The peer has been woken from the nap with this number.

	// These belong to the poller while there is one, and otherwise the engine's lock guards them.
	in      reader
	sleeper sleeper

	interrupted atomic.Bool
}

var _ link.Durable = (*Link)(nil)

// newLink takes over its arguments, even if it fails.
func newLink(s socket, own, peers segment) (*Link, error) {
	l := &Link{own: statusOf(own), peers: statusOf(peers), socket: s, file: os.NewFile(uintptr(s), "shared memory's socket")}
	l.out.cursor, l.in.cursor, l.in.file = newCursor(own), newCursor(peers), -1
	spare.addLinks(1)
	l.sleeper.look = l.lookBeforeSleeping
	var err error
	l.raw, err = l.file.SyscallConn()
	if err == nil {
		err = l.file.SetReadDeadline(noDeadline) // It fails if the netpoller has refused the socket.
	}
	if err != nil {
		l.Discard()
		return nil, systemError("wait on a socket", err)
	}
	return l, nil
}

// Attach implements [link.Polled].
func (l *Link) Attach(c link.Conn) {
	l.conn = c
	c.Stream.Out.Sink = l
}

// Port implements [link.Polled]. The link has no device.
func (*Link) Port() link.Port { return link.Port{} }

// Counts implements [link.Polled]. No frame can be lost, so there are none for a probe to ask about.
func (*Link) Counts() link.Counts { return link.Counts{} }

// Failure implements [link.Polled]. The link never fails by itself.
func (*Link) Failure() (isSymptomOnly bool, err error) { return false, nil }

// StopSending implements [link.Polled].
func (l *Link) StopSending() { l.stopped = true }

// Disconnect implements [link.Polled]. The peer never could write to this side's memory.
func (*Link) Disconnect() bool { return true }

// Destroy implements [link.Polled].
func (l *Link) Destroy() {
	l.socket.dropWith(func() { _ = l.file.Close() })
	dropFile(l.in.file)
	spare.addLinks(-1)
}

// Release implements [link.Polled]. The engine has no poller by now and holds its lock, so
// nothing else refers to the mappings.
func (l *Link) Release() {
	l.stopped, l.own, l.peers = true, nil, nil
	l.out.free()
	l.in.free()
}

// Discard implements [link.Polled].
func (l *Link) Discard() {
	l.Destroy()
	l.Release()
}

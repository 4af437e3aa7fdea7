package shm

import (
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A peer can pass any file, and closing some takes as long as it likes: a socket that
// lingers, or a file on FUSE. So does closing a Unix socket that still holds such a file.
// Those are closed in the background, where each holds a thread.
const (
	maxClosing  = 8
	maxUnclosed = 128 // While this many are closing or waiting to, no link is made.
)

var (
	closing  = make(chan struct{}, maxClosing)
	unclosed atomic.Int32
)

func closeInBackground(closeIt func()) {
	unclosed.Add(1)
	go func() {
		closing <- struct{}{}
		closeIt()
		<-closing
		unclosed.Add(-1)
	}()
}

func checkUnclosed() error {
	if n := unclosed.Load(); n >= maxUnclosed {
		return fmt.Errorf("%w: %d files that peers have passed are slow to close", ErrShortage, n)
	}
	return nil
}

// dropFile closes a file from the peer, unless fd is negative. It never blocks.
func dropFile(fd int) {
	switch {
	case fd < 0:
	case isMemory(fd):
		closeFile(fd)
	default:
		closeInBackground(func() { closeFile(fd) })
	}
}

func isMemory(fd int) bool {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil
}

// drop closes a socket on which a peer may have sent something. It never blocks.
func (s socket) drop() { s.dropWith(s.close) }

// dropWith is drop for a socket that only closeIt may close.
func (s socket) dropWith(closeIt func()) {
	_ = unix.Shutdown(int(s), unix.SHUT_RDWR) // Nothing more can come, and what was sent stays with the peer.
	var r receipt
	for range maxReceives {
		p, fd, err := s.receive(&r)
		if err == nil && len(p) == 0 {
			closeIt()
			return
		}
		isHonest := err == nil && (fd < 0 || isMemory(fd))
		dropFile(fd)
		if !isHonest {
			break
		}
	}
	closeInBackground(closeIt)
}

// dropListener is drop for a listening socket, whose visitors may have sent something.
func (s socket) dropListener() {
	_ = unix.Shutdown(int(s), unix.SHUT_RD) // Nobody else can connect.
	for {
		visitor, err := s.accept()
		switch {
		case err == nil:
			visitor.drop()
		case errors.Is(err, errNoVisitor):
			s.close()
			return
		default:
			closeInBackground(s.close)
			return
		}
	}
}

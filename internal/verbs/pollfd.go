//go:build linux && cgo

package verbs

import (
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// adopt hands fd to Go's netpoller, so that waiting on it parks a goroutine and
// not a thread. The file owns fd, which is closed on failure.
func adopt(fd int, name string) (*os.File, syscall.RawConn, error) {
	// These descriptors have no other flag to keep, so it need not be asked for.
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		_ = unix.Close(fd)
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fd), name)
	raw, err := file.SyscallConn()
	if err == nil && file.SetReadDeadline(time.Time{}) != nil {
		// NewFile hides epoll's refusal, which means too little memory or too many watches.
		err = syscall.ENOSPC
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, err
	}
	return file, raw, nil
}

// An eventSource waits on a duplicate of a library's event descriptor.
type eventSource struct {
	file   *os.File
	raw    syscall.RawConn
	closed atomic.Bool
}

func newEventSource(fd int, name string) (*eventSource, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	file, raw, err := adopt(dup, name)
	if err != nil {
		return nil, err
	}
	return &eventSource{file: file, raw: raw}, nil
}

// next calls take, parking for as long as it gives EAGAIN.
func (s *eventSource) next(take func() error) error {
	var err error
	waitErr := s.raw.Read(func(uintptr) bool {
		err = take()
		return !errors.Is(err, syscall.EAGAIN)
	})
	switch {
	case waitErr == nil:
		return err
	case s.closed.Load():
		return ErrClosed
	default:
		return errDescriptor
	}
}

// interrupt makes next fail from now on, and does not wait for it.
func (s *eventSource) interrupt() {
	_ = s.file.SetReadDeadline(time.Unix(1, 0)) // It fails only once the source is closed.
}

// close ends next, and returns once no take is running. It reports whether this
// was the first call.
func (s *eventSource) close() bool {
	wasClosed := s.closed.Swap(true)
	if wasClosed {
		return false
	}
	_ = s.file.Close() // Nothing was written, so nothing can be lost.
	return true
}

// errDescriptor stands for the netpoller's report of an error condition. A
// removed device causes one, and reading the descriptor would give this.
const errDescriptor = syscall.EIO

package conn

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

// A screen stands between a plainConn's readers and its socket, until the peer's first
// bytes are known to be the application's, and those that left the socket have been read.
type screen struct {
	opening *handshake.Opening
	madeAt  time.Time
	dialler bool
	answers bool        // It is set if a late hello can be answered in place.
	retry   signal      // It is raised by a new read deadline, and by Close.
	hungUp  atomic.Bool // It is set if a late hello has ended the connection.

	// turn is a lock for opening and the fields below. It is held while the socket is
	// read, so the read deadline bounds the wait for it too.
	turn     chan struct{}
	watchFor string // A peer that starts with this text has verbline after all.
	verdict  error  // Every read fails with it.
	lost     error  // The socket reports an error only once, so the next read fails with it.
}

func newScreen(socket net.Conn, seen []byte, watchFor string) *screen {
	return &screen{
		opening: handshake.NewOpening(socket, seen), madeAt: time.Now(), dialler: watchFor == wire.NotAStream,
		retry: newSignal(), turn: make(chan struct{}, 1), watchFor: watchFor,
	}
}

func (s *screen) lock()   { s.turn <- struct{}{} }
func (s *screen) unlock() { <-s.turn }

// readScreened returns 0 and no error if the socket is to be read instead.
func (c *plainConn) readScreened(p []byte) (int, error) {
	s := c.screen
	s.lock()
	defer s.unlock()
	if err := c.passScreen(); err != nil {
		return 0, err
	}
	n := copy(p, s.opening.Taken)
	s.opening.Taken = s.opening.Taken[n:]
	c.liftScreen()
	return n, nil
}

// passScreen waits until the application may read, and else returns the read's error.
// The caller holds the screen's lock.
func (c *plainConn) passScreen() error {
	s := c.screen
	if c.closed.Load() {
		return opError(c, "read", net.ErrClosed)
	}
	if err := c.judge(); err != nil {
		return err
	}
	if s.verdict != nil {
		return opError(c, "read", s.verdict)
	}
	lost := s.lost
	s.lost = nil
	c.liftScreen()
	return lost
}

// liftScreen opens the way to the socket, if the screen has nothing left to do.
func (c *plainConn) liftScreen() {
	s := c.screen
	if s.watchFor == "" && s.verdict == nil && s.lost == nil && len(s.opening.Taken) == 0 {
		s.opening.Taken = nil
		c.screened.Store(false)
	}
}

// judge waits for the peer's first bytes, and deals with them if they are verbline's.
// It fails only by a timeout, and can then be called again. The caller holds the
// screen's lock.
func (c *plainConn) judge() error {
	s := c.screen
	if s.watchFor == "" {
		return nil
	}
	found, err := s.opening.Screen(s.watchFor)
	if found && s.answers {
		err = c.answerLateHello()
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return err
	case !found:
		s.lost = err
	case s.dialler:
		s.verdict = ErrMismatch
	case !s.answers || err != nil:
		// The hello's sender dials again when the connection ends.
		s.verdict = syscall.ECONNRESET
		s.hungUp.Store(true)
		_ = c.Conn.Close()
	}
	s.watchFor = ""
	c.decide(errPlainClient)
	return nil
}

func (c *plainConn) hasHungUp() bool { return c.screen != nil && c.screen.hungUp.Load() }

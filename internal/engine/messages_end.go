package engine

import (
	"errors"
	"fmt"
	"io"
	"net"
)

// Such a peer knows only the stream's own end, after which this side could send nothing of
// the library's. It could then neither receive more than the quota, nor serve a window.
var errCannotCloseWrite = fmt.Errorf("%w: the peer's verbline is too old for CloseWrite on a message connection", errors.ErrUnsupported)

// CloseWrite ends this side's messages. The stream stays open for the library's own items.
func (m *Messages) CloseWrite() error {
	m.e.mu.Lock()
	defer m.e.unlock()
	switch {
	case m.e.stream.End.Closed():
		return net.ErrClosed
	case !m.conn.QueuesOffers:
		return errCannotCloseWrite
	}
	m.conn.Sender.End()
	return nil
}

// An ending is what the application is told of the connection's end.
type ending struct {
	err  error
	done chan struct{} // It is made when somebody first asks for it.
}

// announceEnd is called at Close, and when the stream ends. The first call counts.
func (m *Messages) announceEnd() {
	s := m.e.stream
	switch {
	case m.ending.err != nil:
		return
	case s.End.Closed():
		m.ending.err = net.ErrClosed
	case s.End.PeerClosed() && errors.Is(s.EndOfInput(), io.EOF):
		m.ending.err = io.EOF
	default:
		m.ending.err = s.End.Cause()
	}
	if m.ending.done != nil {
		close(m.ending.done)
	}
}

// Done returns a channel that is closed once [Messages.Err] is not nil.
func (m *Messages) Done() <-chan struct{} {
	m.e.mu.Lock()
	defer m.e.unlock()
	if m.ending.done == nil {
		m.ending.done = make(chan struct{})
		if m.ending.err != nil {
			close(m.ending.done)
		}
	}
	return m.ending.done
}

// Err returns why the connection has ended, or nil. After the peer's Close it is [io.EOF].
func (m *Messages) Err() error {
	m.e.mu.Lock()
	defer m.e.unlock()
	return m.ending.err
}

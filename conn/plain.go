package conn

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/handshake"
)

// A plainConn is a stream that fell back to TCP. Nothing frames its bytes, so it
// has the kernel's speed, sendfile and splice.
type plainConn struct {
	net.Conn
	t *Transport

	// why is nil while a late hello may yet give the reason.
	why      *FallbackError
	deciding sync.Once
	unshared *FallbackError

	writes, sent, received atomic.Int64
	closed                 atomic.Bool

	// copies counts the calls of ReadFrom and WriteTo that are under way. They count
	// their bytes only when they end, so the Transport keeps the connection until then.
	copies atomic.Int32

	// lent is set once the application has had the socket's own RawConn.
	lent atomic.Bool

	// screened is set while every read must go through screen.
	screened atomic.Bool
	screen   *screen
}

// newPlainConn takes over socket, from which seen has been read. If the peer's first
// bytes are not yet known, watchFor is the text with which a verbline peer would start.
// unshared is why it has no shared memory, if that is known.
func (t *Transport) newPlainConn(socket net.Conn, why, unshared *handshake.Refusal, seen []byte, watchFor string) (net.Conn, error) {
	c := t.wrapSocket(socket, unshared, seen, watchFor)
	c.decide(why)
	return t.admit(c)
}

func (t *Transport) wrapSocket(socket net.Conn, unshared *handshake.Refusal, seen []byte, watchFor string) *plainConn {
	c := &plainConn{Conn: socket, t: t, unshared: t.noteUnshared(socket, unshared)}
	if len(seen) > 0 || watchFor != "" {
		c.screen = newScreen(socket, seen, watchFor)
		c.screened.Store(true)
	}
	return c
}

// decide settles and counts the reason for the fallback, unless that has been done.
func (c *plainConn) decide(refusal *handshake.Refusal) {
	isNew := false
	c.deciding.Do(func() {
		c.why = fallback(refusal)
		isNew = c.t.count(fellBack, c.why)
	})
	if isNew {
		c.t.log(fellBack, c.why, c.RemoteAddr()) // The logger may ask about c, so this comes after Do.
	}
}

func (c *plainConn) Read(p []byte) (n int, err error) {
	if c.screened.Load() {
		if len(p) == 0 && !c.closed.Load() {
			return 0, nil // The socket would make this wait behind the screen's own read.
		}
		n, err = c.readScreened(p)
	}
	if n == 0 && err == nil {
		n, err = c.Conn.Read(p)
	}
	c.received.Add(int64(n))
	return n, err
}

func (c *plainConn) SetDeadline(t time.Time) error {
	if !c.screened.Load() {
		return c.Conn.SetDeadline(t)
	}
	if err := c.SetWriteDeadline(t); err != nil {
		return err
	}
	return c.SetReadDeadline(t)
}

func (c *plainConn) SetReadDeadline(t time.Time) error {
	if !c.screened.Load() {
		return c.Conn.SetReadDeadline(t)
	}
	defer c.screen.retry.raise()
	return c.screen.opening.SetDeadline(t)
}

func (c *plainConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.countWrite(int64(n))
	return n, c.writeError(err)
}

func (c *plainConn) writeBuffers(buffers net.Buffers) (int64, error) {
	n, err := writeAll(c.Conn, buffers)
	c.countWrite(n)
	return n, c.writeError(err)
}

// writeError gives a reset for a socket that the screen closed, and not the application.
func (c *plainConn) writeError(err error) error {
	if err != nil && c.hasHungUp() && !c.closed.Load() {
		return opError(c, "write", syscall.ECONNRESET)
	}
	return err
}

func (c *plainConn) countWrite(n int64) {
	if n > 0 {
		c.writes.Add(1)
		c.sent.Add(n)
		c.decide(errPlainClient)
	}
}

func (c *plainConn) ReadFrom(r io.Reader) (int64, error) {
	c.copies.Add(1)
	defer c.endCopy()
	n, err := io.Copy(c.Conn, r)
	c.countWrite(n)
	return n, err
}

func (c *plainConn) WriteTo(w io.Writer) (total int64, err error) {
	c.copies.Add(1)
	defer c.endCopy()
	first := make([]byte, 512)
	for c.screened.Load() {
		n, err := c.Read(first)
		if errors.Is(err, io.EOF) {
			return total, nil
		}
		if err == nil {
			n, err = w.Write(first[:n])
		}
		total += int64(n)
		if err != nil {
			return total, err
		}
	}
	n, err := io.Copy(w, c.Conn)
	c.received.Add(n)
	return total + n, err
}

func (c *plainConn) endCopy() {
	left := c.copies.Add(-1)
	if left == 0 && c.closed.Load() {
		c.t.forget(c)
	}
}

func (c *plainConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return opError(c, "close", errors.ErrUnsupported)
}

func (c *plainConn) Close() error {
	c.decide(errPlainClient)
	err := c.Conn.Close()
	c.closed.Store(true)
	if c.screen != nil {
		c.screen.retry.raise()
	}
	if c.copies.Load() == 0 {
		c.t.forget(c)
	}
	return err
}

func (c *plainConn) info() Info {
	c.decide(errPlainClient)
	return Info{Fallback: c.why, RailInfo: noRails}.without(c.unshared)
}

func (c *plainConn) stats() ConnStats {
	return ConnStats{TCP: Traffic{Transfers: c.writes.Load(), Bytes: c.sent.Load()}, BytesReceived: c.received.Load()}
}

func (c *plainConn) isClosed() bool { return c.closed.Load() }

func (c *plainConn) mayUseTCP() bool { return true }

func (c *plainConn) abort() {
	if tcp, ok := c.Conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0) // It fails only once the socket is closed.
	}
}

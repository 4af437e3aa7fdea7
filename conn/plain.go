package conn

import (
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

// A plainConn is a stream that fell back to TCP. Nothing frames its bytes, so it
// has the kernel's speed, sendfile and splice.
type plainConn struct {
	net.Conn
	t    *Transport
	self connection // The application holds this: the plainConn, or a plainTCPConn around it.
	why  *FallbackError

	writes, sent, received atomic.Int64
	closed                 atomic.Bool

	// copies counts the calls of ReadFrom and WriteTo that are under way. They count
	// their bytes only when they end, so the Transport keeps the connection until then.
	copies atomic.Int32

	// peeked is set while Read must deal with unread or watchFor before the socket.
	peeked   atomic.Bool
	peekMu   sync.Mutex
	unread   []byte // The handshake took these bytes from the socket.
	watchFor string // A peer that starts with this text has verbline after all.
}

// A plainTCPConn adds SetNoDelay, SyscallConn and the like. The socket lies one
// level down, so that plainConn's methods come first.
type plainTCPConn struct {
	*plainConn
	tcpSocket
}

type tcpSocket struct{ *net.TCPConn }

// newPlainConn takes over socket, from which seen has been read. If the peer has
// sent nothing yet, watchFor is the text with which a verbline peer would start.
func (t *Transport) newPlainConn(socket net.Conn, why *handshake.Refusal, seen []byte, watchFor string) (net.Conn, error) {
	c := &plainConn{Conn: socket, t: t, why: fallback(why), unread: seen, watchFor: watchFor}
	c.peeked.Store(len(seen) > 0 || watchFor != "")
	c.self = c
	if tcp, ok := socket.(*net.TCPConn); ok {
		c.self = &plainTCPConn{c, tcpSocket{tcp}}
	}
	t.record(fellBack, c.why, socket.RemoteAddr())
	return t.admit(c.self)
}

func (c *plainConn) Read(p []byte) (n int, err error) {
	if c.peeked.Load() && len(p) > 0 {
		n, err = c.readPeeked(p)
	}
	if n == 0 && err == nil {
		n, err = c.Conn.Read(p)
	}
	c.received.Add(int64(n))
	return n, err
}

// readPeeked returns 0 and no error if the socket is to be read instead.
func (c *plainConn) readPeeked(p []byte) (int, error) {
	c.peekMu.Lock()
	defer c.peekMu.Unlock()
	if c.watchFor != "" {
		found, taken, err := handshake.StartsWith(c.Conn, c.watchFor)
		switch {
		case found && c.watchFor == wire.NotAStream:
			return 0, opError(c, "read", ErrMismatch)
		case found:
			// The application must not see a late hello. Its sender dials again
			// when the connection ends.
			_ = c.Conn.Close()
			return 0, opError(c, "read", syscall.ECONNRESET)
		case err != nil && len(taken) == 0:
			return 0, err
		}
		c.watchFor, c.unread = "", taken
	} else if _, err := c.Conn.Read(nil); err != nil {
		return 0, err // It is closed.
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	if len(c.unread) == 0 {
		c.unread = nil
		c.peeked.Store(false)
	}
	return n, nil
}

func (c *plainConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.countWrite(int64(n))
	return n, err
}

func (c *plainConn) writeBuffers(buffers net.Buffers) (int64, error) {
	n, err := writeAll(c.Conn, buffers)
	c.countWrite(n)
	return n, err
}

func (c *plainConn) countWrite(n int64) {
	if n > 0 {
		c.writes.Add(1)
		c.sent.Add(n)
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
	for c.peeked.Load() {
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
		c.t.forget(c.self)
	}
}

func (c *plainConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return opError(c, "close", errors.ErrUnsupported)
}

func (c *plainConn) Close() error {
	err := c.Conn.Close()
	c.closed.Store(true)
	if c.copies.Load() == 0 {
		c.t.forget(c.self)
	}
	return err
}

func (c *plainConn) info() Info { return Info{Fallback: c.why} }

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

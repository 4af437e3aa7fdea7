package conn

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/handshake"
)

const (
	// maxHeld is what a pending stream takes before Write waits. A new socket takes as
	// much, so passing it on does not wait for the server's Read.
	maxHeld = 64 << 10

	// deliverWithin is how long Close has to hand those bytes to the kernel.
	deliverWithin = time.Second
)

// A pendingStream stands for a stream whose dial has returned before the server's last
// word. Until then nobody knows whether its bytes need framing, so it holds them.
type pendingStream struct {
	dial   *dial
	local  net.Addr
	cancel func() // It ends the negotiation.

	// Nothing crosses this pipe. Calls block on one end, which keeps their deadlines,
	// and the other is closed to wake them.
	waiting, waker net.Conn

	settled chan struct{} // It is closed once became or err is set.
	closing sync.Once
	became  atomic.Pointer[connection]

	mu                  sync.Mutex
	err                 error
	held                []byte
	readBy, writeBy     time.Time
	writeClosed, closed bool
}

// newPendingStream takes over n.
func newPendingStream(n *negotiation, local net.Addr) (net.Conn, error) {
	c := &pendingStream{dial: n.dial, local: local, cancel: n.cancel, settled: make(chan struct{})}
	c.waiting, c.waker = net.Pipe()
	if !n.t.track(c) {
		n.abandon()
		return nil, net.ErrClosed
	}
	n.t.busy.Go(func() { c.settle(<-n.done) })
	return c, nil
}

// settle makes the stream what the negotiation has come to.
func (c *pendingStream) settle(a agreement) {
	defer close(c.settled)
	defer c.waker.Close()
	made, err := c.dial.establish(a) // That may call the Logger, which may ask about c.
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		c.err = withoutAddresses(err)
		return
	}

	// The application's next call meets whatever makes these fail.
	conn := made.(connection)
	if len(c.held) > 0 {
		_ = conn.SetWriteDeadline(time.Now().Add(handshakeWithin))
		if _, err := conn.Write(c.held); errors.Is(err, os.ErrDeadlineExceeded) {
			discard(conn)
		}
		c.held = nil
	}
	_, _ = conn.SetReadDeadline(c.readBy), conn.SetWriteDeadline(c.writeBy)
	if c.writeClosed {
		_ = conn.CloseWrite()
	}
	c.dial.t.forget(c) // The Transport has the new connection in its place.
	c.became.Store(&conn)
}

// current returns the connection that the stream has become, or nil.
func (c *pendingStream) current() connection {
	if conn := c.became.Load(); conn != nil {
		return *conn
	}
	return nil
}

// await returns the connection that the stream becomes. block is the pipe's Read or Write.
func (c *pendingStream) await(op string, block func([]byte) (int, error)) (connection, error) {
	if conn := c.current(); conn != nil {
		return conn, nil
	}
	if _, err := block(make([]byte, 1)); errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, opError(c, op, os.ErrDeadlineExceeded)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, opError(c, op, net.ErrClosed)
	}
	return c.current(), opError(c, op, c.err)
}

func (c *pendingStream) Read(p []byte) (int, error) {
	if len(p) == 0 && !c.isClosed() {
		return 0, nil
	}
	conn, err := c.await("read", c.waiting.Read)
	if err != nil {
		return 0, err
	}
	return conn.Read(p)
}

func (c *pendingStream) WriteTo(w io.Writer) (int64, error) {
	conn, err := c.await("read", c.waiting.Read)
	if err != nil {
		return 0, err
	}
	return io.Copy(w, conn)
}

func (c *pendingStream) Write(p []byte) (int, error) {
	if conn := c.current(); conn != nil {
		return conn.Write(p)
	}
	n, err := c.writeBuffers(net.Buffers{p})
	return int(n), err
}

func (c *pendingStream) writeBuffers(buffers net.Buffers) (int64, error) {
	switch held, err := c.hold(buffers); {
	case err != nil:
		return 0, opError(c, "write", err)
	case held:
		return int64(sizeOf(buffers)), nil
	}
	conn, err := c.await("write", c.waiting.Write)
	if err != nil {
		return 0, err
	}
	return conn.writeBuffers(buffers)
}

// hold keeps the whole of a write, if the stream is still pending and has room.
func (c *pendingStream) hold(buffers net.Buffers) (held bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.current() != nil || c.err != nil || c.closed:
		return false, nil
	case c.writeClosed:
		return false, syscall.EPIPE
	case !c.writeBy.IsZero() && !time.Now().Before(c.writeBy):
		return false, os.ErrDeadlineExceeded
	case len(c.held)+sizeOf(buffers) > maxHeld:
		return false, nil
	}
	for _, p := range buffers {
		c.held = append(c.held, p...)
	}
	return true, nil
}

func (c *pendingStream) ReadFrom(r io.Reader) (int64, error) {
	if conn := c.current(); conn != nil {
		return io.Copy(conn, r)
	}
	return io.Copy(struct{ io.Writer }{c}, r)
}

// change applies a call to the connection that the stream has become, or else notes it.
func (c *pendingStream) change(op string, apply func(connection) error, note func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch conn := c.current(); {
	case conn != nil:
		return apply(conn)
	case c.closed:
		return opError(c, op, net.ErrClosed)
	}
	note()
	return nil
}

func (c *pendingStream) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

func (c *pendingStream) SetReadDeadline(t time.Time) error {
	return c.change("set", func(conn connection) error { return conn.SetReadDeadline(t) }, func() {
		c.readBy = t
		_ = c.waiting.SetReadDeadline(t) // It fails only once nothing can block.
	})
}

func (c *pendingStream) SetWriteDeadline(t time.Time) error {
	return c.change("set", func(conn connection) error { return conn.SetWriteDeadline(t) }, func() {
		c.writeBy = t
		_ = c.waiting.SetWriteDeadline(t) // It fails only once nothing can block.
	})
}

func (c *pendingStream) CloseWrite() error {
	return c.change("close", connection.CloseWrite, func() { c.writeClosed = true })
}

func (c *pendingStream) Close() error {
	err := opError(c, "close", net.ErrClosed)
	c.closing.Do(func() { err = c.close() })
	return err
}

func (c *pendingStream) close() error {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	_ = c.waiting.Close()
	c.cancel()
	<-c.settled
	if conn := c.current(); conn != nil {
		return conn.Close()
	}
	defer c.dial.t.forget(c)
	if err := c.deliverPlainly(); err != nil {
		return opError(c, "close", fmt.Errorf("%d bytes have not arrived: %w", len(c.held), withoutAddresses(err)))
	}
	return nil
}

// deliverPlainly sends what is held on a plain connection of its own, if only Close has
// kept it back. A paused server's kernel takes that, so the program may exit.
func (c *pendingStream) deliverPlainly() error {
	switch {
	case len(c.held) == 0:
		return nil
	case !errors.Is(c.err, context.Canceled) && !errors.Is(c.err, net.ErrClosed):
		return c.err
	}
	by := time.Now().Add(deliverWithin)
	ctx, cancel := context.WithDeadline(context.Background(), by)
	defer cancel()
	socket, err := c.dial.connect(ctx)
	if err != nil {
		return err
	}
	_ = socket.SetDeadline(by) // On a closed socket the write fails too.
	_, err = socket.Write(c.held)
	return errors.Join(err, socket.Close())
}

func (c *pendingStream) LocalAddr() net.Addr {
	if conn := c.current(); conn != nil {
		return conn.LocalAddr()
	}
	return c.local
}

func (c *pendingStream) RemoteAddr() net.Addr {
	if conn := c.current(); conn != nil {
		return conn.RemoteAddr()
	}
	return c.dial.remote
}

func (c *pendingStream) info() Info {
	if conn := c.current(); conn != nil {
		return conn.info()
	}
	return Info{Fallback: fallback(handshake.ErrSlowServer), RailInfo: noRails}
}

func (c *pendingStream) stats() ConnStats {
	if conn := c.current(); conn != nil {
		return conn.stats()
	}
	return ConnStats{}
}

func (c *pendingStream) isClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed
}

func (c *pendingStream) mayUseTCP() bool { return true }

func (c *pendingStream) awaitsRDMA() bool {
	select {
	case <-c.settled:
		return false
	default:
		return true
	}
}

func (c *pendingStream) abort() {
	if conn := c.current(); conn != nil {
		conn.abort()
	}
}

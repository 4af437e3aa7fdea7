package conn

import (
	"io"
	"net"
	"runtime"
	"time"
)

// A userConn is the application's reference to a connection, which is closed when that
// is dropped.
type userConn struct {
	connection
	cleanup runtime.Cleanup
}

// handOut returns what the application is to hold of a new connection, unless err is set.
func (t *Transport) handOut(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	if plain, ok := c.(*plainConn); ok {
		if tcp, ok := plain.Conn.(*net.TCPConn); ok {
			return newUserTCPConn(plain, tcp), nil
		}
	}
	inner := c.(connection)
	u := &userConn{connection: inner}
	u.cleanup = whenDropped(t, u, func() { closeDropped(inner) })
	return u, nil
}

func closeDropped(c connection) {
	if !c.isClosed() {
		_ = c.Close() // Nobody is left to tell.
	}
}

func (u *userConn) Read(p []byte) (int, error) {
	n, err := u.connection.Read(p)
	runtime.KeepAlive(u)
	return n, err
}

func (u *userConn) Write(p []byte) (int, error) {
	n, err := u.connection.Write(p)
	runtime.KeepAlive(u)
	return n, err
}

func (u *userConn) writeBuffers(buffers net.Buffers) (int64, error) {
	n, err := u.connection.writeBuffers(buffers)
	runtime.KeepAlive(u)
	return n, err
}

func (u *userConn) ReadFrom(r io.Reader) (int64, error) {
	defer runtime.KeepAlive(u)
	if r == nil {
		return 0, opError(u, "readfrom", errNilReader)
	}
	return u.connection.ReadFrom(r)
}

func (u *userConn) WriteTo(w io.Writer) (int64, error) {
	defer runtime.KeepAlive(u)
	if w == nil {
		return 0, opError(u, "writeto", errNilWriter)
	}
	return u.connection.WriteTo(w)
}

func (u *userConn) SetDeadline(t time.Time) error {
	return u.after(u.connection.SetDeadline(t))
}

func (u *userConn) SetReadDeadline(t time.Time) error {
	return u.after(u.connection.SetReadDeadline(t))
}

func (u *userConn) SetWriteDeadline(t time.Time) error {
	return u.after(u.connection.SetWriteDeadline(t))
}

func (u *userConn) CloseWrite() error { return u.after(u.connection.CloseWrite()) }

func (u *userConn) Close() error {
	u.cleanup.Stop()
	return u.after(u.connection.Close())
}

// after keeps u alive until the call that gave err has returned.
func (u *userConn) after(err error) error {
	runtime.KeepAlive(u)
	return err
}

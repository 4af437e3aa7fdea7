package tcp

import "time"

// StopWriting is called when the stream has ended and its last records are written.
// It reports whether the socket should linger: closing it while the peer's records
// still come would draw a reset, which drops the FinAck if that is not out yet.
func (l *Link) StopWriting() (linger bool) {
	l.dead = true
	end := &l.conn.Stream.End
	return end.PeerClosed() && !end.Closed() && !end.Violated()
}

// LimitWrites makes writes fail that have not finished by the deadline.
func (l *Link) LimitWrites(deadline time.Time) {
	_ = l.socket.SetWriteDeadline(deadline) // On a closed socket they fail anyway.
}

// Linger is called without the lock. It closes the socket's sending half, and lets
// the reader go on until the peer closes or the deadline passes.
func (l *Link) Linger(deadline time.Time) {
	half, ok := l.socket.(interface{ CloseWrite() error })
	if !ok || half.CloseWrite() != nil || l.socket.SetReadDeadline(deadline) != nil {
		l.Close()
	}
}

// Close is called without the lock. A second call does no harm.
func (l *Link) Close() {
	_ = l.socket.Close() // Nobody is left to report it to.
}

package tcp

// A Kernel is what lies under a socket, and may outlive the process. Its methods do not block.
type Kernel interface {
	// AllowPause lifts any limit on how long the peer may leave written bytes untaken.
	AllowPause()

	// Entrust reports whether all that has been written will be delivered even if the
	// socket is closed now, whatever the peer sends. If so, the socket may no longer
	// be fit to read.
	Entrust() bool
}

func (l *Link) tailDue() bool {
	if !l.conn.Stream.End.SendsTail() {
		return false
	}
	_, n := l.conn.Stream.Out.TailFrom(l.carried)
	return n > 0
}

// TailWritten reports whether the kernel has all of the tail, and the Fin. No batch may
// be under way.
func (l *Link) TailWritten() bool {
	s := l.conn.Stream
	return s.End.SendsTail() && !l.dead && max(l.carried, s.Out.Acked()) == s.Out.Written()
}

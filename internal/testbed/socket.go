package testbed

import (
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"
)

// socketBuffer is how much a Socket takes while its peer is not reading.
const socketBuffer = 128 << 10

// A Socket is one end of a TCP connection in memory. Unlike the kernel's, it lets
// the clock of a [testing/synctest] bubble run, and unlike [net.Pipe] it has a
// buffer and a latency.
type Socket struct {
	changed *sync.Cond // shared with the peer
	peer    *Socket
	addr    *net.TCPAddr
	latency time.Duration

	arriving        []segment
	buffered        int
	closed, paused  bool
	cut             bool
	failure         error
	readBy, writeBy time.Time
}

type segment struct {
	data []byte    // nil ends the stream
	due  time.Time // It is zero while the path is cut.
}

// send puts data on its way to the peer.
func (s *Socket) send(data []byte) {
	sent := segment{data: data}
	if !s.cut {
		sent.due = time.Now().Add(s.latency)
	}
	s.peer.arriving = append(s.peer.arriving, sent)
}

// Sockets returns the two ends of a connection with the given latency each way.
func Sockets(latency time.Duration) (dialler, listener *Socket) {
	changed := sync.NewCond(new(sync.Mutex))
	end := func(port int) *Socket {
		return &Socket{changed: changed, latency: latency, addr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port}}
	}
	dialler, listener = end(2), end(1)
	dialler.peer, listener.peer = listener, dialler
	return dialler, listener
}

func (s *Socket) change(f func()) {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	f()
	s.changed.Broadcast()
}

// await waits until ready holds, which it may come to do by itself at the time
// that it returns.
func (s *Socket) await(deadline *time.Time, ready func() (bool, time.Time)) error {
	for {
		now := time.Now()
		switch ok, due := ready(); {
		case s.closed:
			return net.ErrClosed
		case s.paused:
			s.changed.Wait()
		case s.failure != nil:
			return s.failure
		case !deadline.IsZero() && !now.Before(*deadline):
			return os.ErrDeadlineExceeded
		case ok:
			return nil
		case due.After(now) && (deadline.IsZero() || due.Before(*deadline)):
			s.sleepUntil(due)
		default:
			s.sleepUntil(*deadline)
		}
	}
}

func (s *Socket) sleepUntil(t time.Time) {
	if !t.IsZero() {
		defer time.AfterFunc(time.Until(t), func() { s.change(func() {}) }).Stop()
	}
	s.changed.Wait()
}

func (s *Socket) Read(p []byte) (n int, err error) {
	s.change(func() {
		err = s.await(&s.readBy, func() (bool, time.Time) {
			if len(s.arriving) == 0 || s.arriving[0].due.IsZero() {
				return false, time.Time{}
			}
			return !time.Now().Before(s.arriving[0].due), s.arriving[0].due
		})
		if err != nil {
			return
		}
		first := &s.arriving[0]
		if first.data == nil {
			err = io.EOF
			return
		}
		n = copy(p, first.data)
		s.buffered -= n
		if first.data = first.data[n:]; len(first.data) == 0 {
			s.arriving = slices.Delete(s.arriving, 0, 1)
		}
	})
	return n, err
}

func (s *Socket) Write(p []byte) (n int, err error) {
	for to := s.peer; n < len(p) && err == nil; {
		s.change(func() {
			refused := func() bool { return to.closed && !s.cut }
			err = s.await(&s.writeBy, func() (bool, time.Time) { return to.buffered < socketBuffer || refused(), time.Time{} })
			if err == nil && refused() {
				err = syscall.EPIPE
			}
			if err == nil {
				data := slices.Clone(p[n:min(len(p), n+socketBuffer-to.buffered)])
				s.send(data)
				to.buffered += len(data)
				n += len(data)
			}
		})
	}
	return n, err
}

// Close lets the peer read what was written, and then [io.EOF].
func (s *Socket) Close() error {
	s.change(func() {
		s.closed = true
		if !s.cut { // Otherwise the peer's kernel still waits for those bytes to be taken.
			s.arriving = nil
		}
		s.send(nil)
	})
	return nil
}

// A HalfClosable is a Socket with CloseWrite.
type HalfClosable struct{ *Socket }

// CloseWrite lets the peer read what was written, and then [io.EOF].
func (s HalfClosable) CloseWrite() error {
	s.change(func() { s.send(nil) })
	return nil
}

// Pause holds up this end's reads and writes, as if its process had been stopped.
func (s *Socket) Pause(on bool) { s.change(func() { s.paused = on }) }

// Cut takes the connection's path away, or gives it back. Nothing is lost meanwhile, and
// neither end is told.
func (s *Socket) Cut(on bool) {
	s.change(func() {
		now := time.Now()
		for _, end := range []*Socket{s, s.peer} {
			end.cut = on
			for i := range end.arriving {
				switch due := &end.arriving[i].due; {
				case on && due.After(now):
					*due = time.Time{}
				case !on && due.IsZero():
					*due = now.Add(s.latency)
				}
			}
		}
	})
}

// TimeOut ends this end as the kernel does when its keep-alive has run out.
func (s *Socket) TimeOut() { s.change(func() { s.failure = syscall.ETIMEDOUT }) }

// Reaches reports whether all that has been written has a path to the peer.
func (s *Socket) Reaches() (reaches bool) {
	s.change(func() {
		reaches = !slices.ContainsFunc(s.peer.arriving, func(sent segment) bool { return sent.due.IsZero() })
	})
	return reaches
}

// AllowPause does nothing, as a Socket never gives up on its peer.
func (*Socket) AllowPause() {}

// Entrust reports true, as what has been written lies with the peer already.
func (*Socket) Entrust() bool { return true }

// LocalAddr implements [net.Conn].
func (s *Socket) LocalAddr() net.Addr { return s.addr }

// RemoteAddr implements [net.Conn].
func (s *Socket) RemoteAddr() net.Addr { return s.peer.addr }

// SetDeadline implements [net.Conn].
func (s *Socket) SetDeadline(t time.Time) error {
	s.change(func() { s.readBy, s.writeBy = t, t })
	return nil
}

// SetReadDeadline implements [net.Conn].
func (s *Socket) SetReadDeadline(t time.Time) error {
	s.change(func() { s.readBy = t })
	return nil
}

// SetWriteDeadline implements [net.Conn].
func (s *Socket) SetWriteDeadline(t time.Time) error {
	s.change(func() { s.writeBy = t })
	return nil
}

// A SocketListener is a [net.Listener] of Sockets.
type SocketListener struct {
	dialled chan *Socket
	closed  chan struct{}
	closing sync.Once
}

// NewSocketListener returns a listener with no backlog.
func NewSocketListener() *SocketListener {
	return &SocketListener{dialled: make(chan *Socket), closed: make(chan struct{})}
}

// Dial returns a new connection, and the end that Accept has returned.
func (l *SocketListener) Dial(latency time.Duration) (own, accepted *Socket) {
	own, accepted = Sockets(latency)
	l.Queue(accepted)
	return own, accepted
}

// Queue waits until Accept has returned the socket, or closes it if the listener is closed.
func (l *SocketListener) Queue(accepted *Socket) {
	select {
	case l.dialled <- accepted:
	case <-l.closed:
		_ = accepted.Close()
	}
}

// Accept implements [net.Listener].
func (l *SocketListener) Accept() (net.Conn, error) {
	select {
	case s := <-l.dialled:
		return s, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

// Close implements [net.Listener].
func (l *SocketListener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return nil
}

// Addr implements [net.Listener].
func (l *SocketListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 1} }

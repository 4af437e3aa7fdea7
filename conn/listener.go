package conn

import (
	"container/list"
	"context"
	"net"
	"sync"

	"github.com/libp2p/go-reuseport"
)

const (
	// maxUnfinished caps the handshakes under way. At the cap the oldest is
	// cancelled, so silent sockets cannot keep real clients out.
	maxUnfinished = 4096

	// maxWaiting is how many connections may wait for Accept before newer ones
	// are left in the kernel's queue.
	maxWaiting = 1024
)

// Listen listens on "tcp", "tcp4" or "tcp6", as [net.Listen] does. The listener
// serves clients with and without verbline on that one port. Handshakes run in
// the background, and Accept never returns the failure of one.
//
// With [RequireRDMA], Listen fails if the host has no usable device.
func (t *Transport) Listen(network, address string) (net.Listener, error) {
	return t.listenOn(network, address, false)
}

func (t *Transport) listenOn(network, address string, messages bool) (net.Listener, error) {
	var config net.ListenConfig
	if t.cfg.ReusePort {
		config.Control = reuseport.Control
	}
	return t.listen(network, messages, func() (net.Listener, error) { return config.Listen(t.ctx, network, address) })
}

// Upgrade is [Transport.Listen] on a TCP listener that exists already, such as
// one from systemd. Unless it fails, it takes over inner.
func (t *Transport) Upgrade(inner net.Listener) (net.Listener, error) {
	return t.listen(inner.Addr().Network(), false, func() (net.Listener, error) { return inner, nil })
}

func (t *Transport) listen(network string, messages bool, open func() (net.Listener, error)) (net.Listener, error) {
	if err := t.beginCall(network); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	defer t.busy.Done()
	if t.side.Strict {
		if refusal := t.side.Unable(); refusal != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Err: fallback(refusal)}
		}
	}
	inner, err := open()
	if err != nil {
		return nil, err
	}

	l := &listener{t: t, inner: inner, messages: messages, accepted: make(chan accepted), stopRDMA: t.side.Listen()}
	l.room.L = &l.mu
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	l.running.Go(l.serve)

	t.mu.Lock()
	t.busy.Add(1)
	t.listeners[l] = struct{}{}
	t.mu.Unlock()
	if t.ctx.Err() != nil {
		_ = l.Close() // Accept will say so.
	}
	return l, nil
}

type listener struct {
	t        *Transport
	inner    net.Listener
	messages bool
	stopRDMA func()
	accepted chan accepted

	ctx     context.Context // Close cancels it.
	cancel  context.CancelFunc
	running sync.WaitGroup
	closing sync.Once

	mu         sync.Mutex
	room       sync.Cond // It is signalled when waiting falls.
	unfinished list.List // It holds each handshake's context.CancelFunc, oldest first.
	waiting    int       // This many connections wait for Accept.
}

type accepted struct {
	conn net.Conn
	err  error
}

func (l *listener) Addr() net.Addr { return l.inner.Addr() }

func (l *listener) Accept() (net.Conn, error) {
	if l.ctx.Err() == nil {
		select {
		case a := <-l.accepted:
			return a.conn, a.err
		case <-l.ctx.Done():
		}
	}
	return nil, l.closedError("accept")
}

func (l *listener) closedError(op string) error {
	return &net.OpError{Op: op, Net: l.Addr().Network(), Addr: l.Addr(), Err: net.ErrClosed}
}

// Close also closes the connections that Accept has not returned.
func (l *listener) Close() error {
	err := l.closedError("close")
	l.closing.Do(func() {
		l.cancel()
		err = l.inner.Close()
		l.running.Wait()
		l.stopRDMA()

		l.t.mu.Lock()
		delete(l.t.listeners, l)
		l.t.mu.Unlock()
		l.t.busy.Done()
	})
	return err
}

func (l *listener) serve() {
	for l.ctx.Err() == nil {
		socket, err := l.inner.Accept()
		if err != nil {
			if l.ctx.Err() == nil {
				l.offer(accepted{err: err}) // The caller of Accept paces the retries.
			}
			continue
		}
		ctx, cancel := context.WithCancel(l.ctx)
		entry := l.beginHandshake(cancel)
		l.running.Go(func() {
			c, _ := l.t.handshakeAsListener(ctx, socket, l.messages) // Accept is for clients that succeed.
			cancel()
			l.finishHandshake(entry, c)
		})
	}
}

// beginHandshake notes a handshake, once there is room for its connection.
func (l *listener) beginHandshake(cancel context.CancelFunc) *list.Element {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.waiting >= maxWaiting {
		l.room.Wait()
	}
	if l.unfinished.Len() >= maxUnfinished {
		l.unfinished.Remove(l.unfinished.Front()).(context.CancelFunc)()
	}
	return l.unfinished.PushBack(cancel)
}

// finishHandshake ends a handshake, and holds its connection, if any, for Accept.
func (l *listener) finishHandshake(entry *list.Element, c net.Conn) {
	l.mu.Lock()
	l.unfinished.Remove(entry)
	l.waiting++
	l.mu.Unlock()
	if c != nil && !l.offer(accepted{conn: c}) {
		discard(c.(connection))
	}
	l.mu.Lock()
	l.waiting--
	l.room.Signal()
	l.mu.Unlock()
}

// offer hands a to a caller of Accept, or reports false if the listener closes first.
func (l *listener) offer(a accepted) bool {
	select {
	case l.accepted <- a:
		return true
	case <-l.ctx.Done():
		return false
	}
}

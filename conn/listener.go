package conn

import (
	"context"
	"errors"
	"net"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/libp2p/go-reuseport"

	"github.com/verbline/verbline/internal/link/shm"
)

// A listener that is out of descriptors tries again after a pause, which doubles
// between these bounds.
const (
	firstAcceptPause = time.Millisecond
	lastAcceptPause  = 100 * time.Millisecond
)

// shortages are the errors of accept(2) that pass when something is freed.
var shortages = []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOBUFS, syscall.ENOMEM}

// Listen listens on "tcp", "tcp4" or "tcp6", as [net.Listen] does. The listener
// serves clients with and without verbline on that one port. Handshakes run in
// the background, and Accept never returns the failure of one. The clients that
// Accept has yet to return take about an eighth of the process's limit on
// descriptors at most, and further ones wait in the kernel's queue.
//
// With [RequireRDMA], Listen fails if the host has no usable device.
func (t *Transport) Listen(network, address string) (net.Listener, error) {
	return t.listenOn(network, address, false)
}

func (t *Transport) listenOn(network, address string, messages bool) (net.Listener, error) {
	return t.listen(network, messages, func() (net.Listener, error) {
		var config net.ListenConfig
		if t.cfg.ReusePort {
			config.Control = reuseport.Control
		}
		return config.Listen(t.ctx, network, address)
	})
}

// Upgrade is [Transport.Listen] on a TCP listener that exists already, such as
// one from systemd. Unless it fails, it takes over inner.
func (t *Transport) Upgrade(inner net.Listener) (net.Listener, error) {
	if isNil(inner) {
		return nil, &net.OpError{Op: "listen", Net: "tcp", Err: errNilListener}
	}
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

	l := &listener{
		t: t, inner: inner, messages: messages, stopRDMA: t.side.Listen(), sign: t.signFor(inner, network, messages),
		lobby: openLobby(), accepted: make(chan accepted), called: newSignal(),
	}
	l.ctx, l.cancel = context.WithCancel(t.ctx)
	l.running.Go(l.serve)

	t.mu.Lock()
	t.busy.Add(1)
	t.listeners[l] = struct{}{}
	t.mu.Unlock()
	if t.ctx.Err() != nil {
		_ = l.Close() // Accept will say so.
	}
	u := &userListener{listener: l}
	u.cleanup = whenDropped(t, u, func() { _ = l.Close() })
	return u, nil
}

// A userListener is the application's reference to a listener, which is closed when that
// is dropped.
type userListener struct {
	*listener
	cleanup runtime.Cleanup
}

func (u *userListener) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(u)
	return u.t.handOut(u.listener.Accept())
}

func (u *userListener) Close() error {
	defer runtime.KeepAlive(u)
	u.cleanup.Stop()
	return u.listener.Close()
}

type listener struct {
	t        *Transport
	inner    net.Listener
	messages bool
	stopRDMA func()
	sign     *shm.Sign // It is nil unless the listener would share memory.
	lobby    *lobby
	accepted chan accepted
	called   signal // Each call of Accept raises it.

	ctx     context.Context // Close cancels it.
	cancel  context.CancelFunc
	running sync.WaitGroup
	closing sync.Once
}

type accepted struct {
	conn net.Conn
	err  error
}

func (l *listener) Addr() net.Addr { return l.inner.Addr() }

func (l *listener) Accept() (net.Conn, error) {
	for l.ctx.Err() == nil {
		l.called.raise()
		select {
		case a := <-l.accepted:
			if c, plain := a.conn.(interface{ hasHungUp() bool }); plain && c.hasHungUp() {
				_ = a.conn.Close() // Its late handshake failed while it waited here.
				continue
			}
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
		if l.sign != nil {
			l.sign.Close() // The port's next owner must not inherit it.
		}
		err = l.inner.Close()
		l.running.Wait()
		l.lobby.close()
		l.stopRDMA()

		l.t.mu.Lock()
		delete(l.t.listeners, l)
		l.t.mu.Unlock()
		l.t.busy.Done()
	})
	return err
}

// serve takes sockets from the kernel, and starts their handshakes. It takes one
// more than there is room for, since that is how it learns that room is needed.
func (l *listener) serve() {
	for {
		socket := l.nextSocket()
		if socket == nil {
			return
		}
		descriptors := rdmaDescriptors
		if l.sign != nil {
			l.sign.Renew()
		}
		if l.t.neverRDMA() && !l.t.sharesMemory() {
			descriptors = 1
		}
		seat := l.lobby.enter(l.ctx, descriptors)
		if seat == nil {
			_ = socket.Close() // The listener has closed.
			return
		}
		l.running.Add(1)
		l.t.workers.Go(func() {
			defer l.running.Done()
			defer seat.leave()
			c, err := l.t.handshakeAsListener(withSeat(l.ctx, seat), socket, l.messages)
			if err != nil {
				return // Accept is for clients that succeed.
			}
			seat.finishHandshake()
			if !l.offer(accepted{conn: c}) {
				discard(c.(connection))
			}
		})
	}
}

// nextSocket returns the next client's socket, or nil once the listener has closed.
// It passes errors on to the callers of Accept, who pace the retries.
func (l *listener) nextSocket() net.Conn {
	for pause := firstAcceptPause; l.ctx.Err() == nil; {
		socket, err := l.inner.Accept()
		switch {
		case err == nil:
			return socket
		case l.ctx.Err() != nil:
		case !isShortage(err):
			l.offer(accepted{err: err})
		case !l.reportShortage(err):
			l.called.await(l.ctx, pause)
			pause = min(2*pause, lastAcceptPause)
		}
	}
	return nil
}

func isShortage(err error) bool {
	return slices.ContainsFunc(shortages, func(shortage error) bool { return errors.Is(err, shortage) })
}

// reportShortage gives err to a caller that is in Accept now, and has no other client
// to wait for. By the time of a later call the shortage may be over.
func (l *listener) reportShortage(err error) bool {
	if !l.lobby.isEmpty() {
		return false
	}
	select {
	case l.accepted <- accepted{err: err}:
		return true
	default:
		return false
	}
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

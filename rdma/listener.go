package rdma

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

const (
	// backlog is large because a request that overflows it waits seconds for
	// its retry.
	backlog = 1024

	// rescanAfter bounds how long a new address or device goes unnoticed.
	rescanAfter = time.Second

	// bindTries is how often to try one address. On iWARP a port that rdma_cm picks
	// as free may be taken by a TCP socket.
	bindTries = 8
)

// An Endpoint is an address on which a [Listener] takes requests.
type Endpoint struct {
	Addr  netip.AddrPort // Addr is the IP address and RDMA port to pass to Host.Resolve.
	MTU   int            // MTU is the active MTU of the device's port, in bytes.
	IWARP bool           // IWARP is set if the device speaks iWARP, as the dialler's then must.
}

// A Listener takes rdma_cm requests on every address of the ports that it was
// given. It binds each address separately, since a wildcard would hide a device
// that failed to listen, and would not be told when one is removed.
type Listener struct {
	host   *Host
	opts   Options
	port   uint16
	handle func(*Request)

	mu      sync.Mutex
	bound   []*binding
	err     error // If nothing is bound, it says why.
	scanned time.Time
	closed  bool
}

type binding struct {
	Endpoint
	id   *cmID
	dev  *device
	tag  uint64
	port uint8
}

// Listen returns a listener on the given RDMA port, or on free ones if that is 0.
// handle must not block, and owns the request that it is given.
func (h *Host) Listen(port uint16, opts Options, handle func(*Request)) *Listener {
	return &Listener{host: h, opts: opts, port: port, handle: handle}
}

// Endpoints returns where the listener can be reached now, binding new addresses
// and dropping dead ones. If there are none, it says why.
func (l *Listener) Endpoints() ([]Endpoint, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil, opError("listen", "", verbs.ErrClosed)
	}
	if len(l.bound) == 0 || time.Since(l.scanned) > rescanAfter {
		l.err, l.scanned = l.rescan(), time.Now()
	}
	if len(l.bound) == 0 {
		return nil, l.err
	}
	endpoints := make([]Endpoint, len(l.bound))
	for i, b := range l.bound {
		endpoints[i] = b.Endpoint
	}
	return endpoints, nil
}

// rescan brings the bindings up to date. Its error matters only if nothing is bound.
func (l *Listener) rescan() error {
	unusable := l.host.Usable(l.opts.Selector)
	var addrs []netip.Addr
	if unusable == nil {
		addrs, unusable = l.host.addresses()
	}
	l.drop(func(b *binding) bool {
		port, _, err := b.dev.activePort(b.port)
		b.MTU = port.MTU
		return err != nil || !slices.Contains(addrs, b.Addr.Addr())
	})
	if unusable != nil {
		return unusable
	}

	var cause error
	for _, addr := range addrs {
		if slices.ContainsFunc(l.bound, func(b *binding) bool { return b.Addr.Addr() == addr }) {
			continue
		}
		err := l.bind(addr)
		for try := 1; try < bindTries && l.port == 0 && errors.Is(err, syscall.EADDRINUSE); try++ {
			err = l.bind(addr)
		}
		if err != nil && cause == nil {
			cause = err
		}
	}
	if cause == nil && len(l.bound) == 0 {
		_, cause = l.host.Ports(l.opts.Selector) // Usable's answer may have been an old one.
	}
	if cause != nil {
		return cause
	}
	return &OpError{Op: "listen", Device: l.opts.Selector.Device, Err: ErrNoAddress,
		Hint: "give the RDMA interface an address; " + doctorHint}
}

// bind listens on addr, unless it is on none of the listener's ports.
func (l *Listener) bind(addr netip.Addr) (err error) {
	id, err := l.host.bindID(netip.AddrPortFrom(addr, l.port), l.opts.Selector)
	if id == nil {
		return err
	}
	name, portNum := id.raw.Device()
	b := &binding{id: id, port: portNum}
	defer func() {
		if err != nil {
			b.close()
		}
	}()

	b.dev, err = l.host.acquire(name)
	if err != nil {
		return err
	}
	ports, err := b.dev.usablePorts(Selector{Port: int(portNum)})
	if err != nil {
		return err
	}
	b.Endpoint = Endpoint{Addr: netip.AddrPortFrom(addr, id.raw.LocalAddr().Port()), MTU: ports[0].MTU, IWARP: b.dev.attr.IWARP}

	ended := func(error) { go l.unbind(b) }
	b.tag, err = b.dev.watch(ended)
	if err != nil {
		return err
	}
	if err := id.attach(name, ended); err != nil {
		return err
	}
	if err := id.setTrafficClass(l.opts.TrafficClass); err != nil {
		return err
	}
	id.m.mu.Lock()
	id.onRequest = func(id *cmID, param verbs.ConnParam) { l.handle(&Request{listener: l, id: id, param: param}) }
	id.m.mu.Unlock()
	if err := id.raw.Listen(backlog); err != nil {
		return listenError(b.Addr, err)
	}
	l.bound = append(l.bound, b)
	return nil
}

func listenError(addr netip.AddrPort, err error) error {
	hint := doctorHint
	if errors.Is(err, syscall.EADDRINUSE) {
		hint = "each process needs an RDMA port of its own, which on iWARP must be a free TCP port too"
	}
	return &OpError{Op: "listen on " + addr.String(), Err: err, Hint: hint}
}

func (b *binding) close() {
	b.id.close()
	if b.dev != nil {
		b.dev.unwatch(b.tag)
		b.dev.release()
	}
}

func (l *Listener) unbind(dead *binding) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.drop(func(b *binding) bool { return b == dead })
	l.scanned = time.Time{}
}

func (l *Listener) drop(dead func(*binding) bool) {
	l.bound = slices.DeleteFunc(l.bound, func(b *binding) bool {
		if !dead(b) {
			return false
		}
		b.close()
		return true
	})
}

// Close stops listening. Queue pairs that were accepted live on.
func (l *Listener) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	l.drop(func(*binding) bool { return true })
}

// A Request is a peer's attempt to connect. Nothing is pinned for it yet. Call
// exactly one of QueuePair and Reject.
type Request struct {
	listener *Listener
	id       *cmID
	param    verbs.ConnParam
}

// Data returns what the peer passed to [QueuePair.Connect], perhaps padded.
func (r *Request) Data() []byte { return r.param.PrivateData }

// Reject refuses the request.
func (r *Request) Reject() { r.id.reject() }

// QueuePair returns a queue pair for the request. Post receives, then call
// [QueuePair.Accept].
func (r *Request) QueuePair() (*QueuePair, error) {
	q, err := r.listener.host.queuePairFor(r.id, r.listener.opts)
	if err == nil {
		q.peerParam = r.param
	}
	return q, err
}

package rdma

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/known"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// backlog is large because a request that overflows it waits seconds for
	// its retry.
	backlog = 1024

	// rescanAfter is the age at which a call of Endpoints refreshes them. It is also how
	// often a listener looks for a change of address, so that an idle one keeps up.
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

	// scans finds out why nothing is bound. That is a value if the listener can be
	// reached by hand, so that such offers do not wait for a scan, and else an error.
	scans *known.Fact[error]

	scanDue atomic.Bool // The next checkAddresses starts a scan, whatever it finds.

	changing turn // It guards the fields below it, and is held across slow calls.
	bound    []*binding
	closed   bool
	failing  bool                  // The last scan left nothing bound.
	hadPort  map[netip.Addr]uint16 // An address that is bound again gets its old port if it can, since peers keep endpoints.
	tried    map[groupKey]int      // This many of a long group's addresses have had their turn.
	groups   []verbs.AddressGroup  // These were the host's addresses at the last scan.
	watch    *time.Timer           // It runs checkAddresses.

	mu        sync.Mutex
	endpoints []Endpoint              // These are the bindings' as of the last change.
	ports     map[netip.Addr]ports.ID // It has each endpoint's port.
	cm        verbs.CM                // This is the channel of the newest binding that there has been.
}

type binding struct {
	Endpoint
	id   *cmID
	dev  *device
	tag  uint64
	port uint8
}

// Listen returns a listener on the given RDMA port, or on free ones if that is 0.
// handle must not block, and owns the request that it is given. If it is nil, every
// request is rejected.
func (h *Host) Listen(port uint16, opts Options, handle func(*Request)) *Listener {
	made(h)
	if handle == nil {
		handle = (*Request).Reject
	}
	l := &Listener{host: h, opts: opts, port: port, handle: handle, changing: newTurn(), tried: map[groupKey]int{}, hadPort: map[netip.Addr]uint16{}}
	l.scans = known.New(rescanAfter, l.scan)
	h.survey.addListener(l)
	return l
}

// Endpoints returns where the listener can be reached or, if nowhere, says why. It
// answers from what is known, and binds new addresses and drops dead ones in the
// background. It waits for that only when there is no way to reach the listener.
func (l *Listener) Endpoints() ([]Endpoint, error) {
	if l.isZero() {
		return nil, zeroError(l)
	}
	unbound, err := l.scans.Get()
	endpoints := l.published()
	if len(endpoints) == 0 && unbound == nil && err == nil {
		l.scans.Forget() // The last binding has gone since the scan.
		unbound, err = l.scans.Get()
		endpoints = l.published()
	}
	if len(endpoints) > 0 {
		if err := l.revive(); err != nil {
			return nil, err
		}
		return endpoints, nil
	}
	return nil, cmp.Or(err, unbound, opError("listen", l.opts.Selector.Device, ErrDeviceRemoved))
}

// revive makes sure that a request can be taken, before a peer is invited to send one.
func (l *Listener) revive() error {
	l.mu.Lock()
	cm := l.cm
	l.mu.Unlock()
	return channelError("open rdma_cm again", cm.Revive())
}

func (l *Listener) published() []Endpoint {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.endpoints)
}

func (l *Listener) portOf(addr netip.Addr) ports.ID {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ports[addr]
}

// publish makes the bindings the listener's endpoints. The caller has l.changing.
func (l *Listener) publish() {
	endpoints, ids := make([]Endpoint, len(l.bound)), make(map[netip.Addr]ports.ID, len(l.bound))
	for i, b := range l.bound {
		endpoints[i], ids[b.Addr.Addr()] = b.Endpoint, ports.ID{Device: b.dev.name, Num: int(b.port)}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endpoints, l.ports = endpoints, ids
	if len(l.bound) > 0 {
		l.cm = l.bound[len(l.bound)-1].id.m.cm
	}
}

// scan is the look behind l.scans.
func (l *Listener) scan() (unbound, err error) {
	l.changing.take()
	defer l.changing.give()
	if l.closed {
		return nil, opError("listen", "", verbs.ErrClosed)
	}
	defer l.publish()
	err = l.rebind()
	again := l.failing
	l.failing = len(l.bound) == 0
	if !l.failing {
		return nil, nil
	}
	if err == nil {
		_, err = l.host.Ports(l.opts.Selector) // Usable's answer may have been an old one.
	}
	if err == nil {
		err = &OpError{Op: "listen", Device: l.opts.Selector.Device, Err: ErrNoAddress,
			Hint: "give the RDMA interface an address; " + doctorHint}
	}
	if !again && !errors.Is(err, ErrNoAddress) {
		return nil, err // It may be a passing fault, so the next offer tries again.
	}
	if sites, _ := l.host.Sites(l.opts.Selector, false); len(sites) > 0 {
		return err, nil
	}
	return nil, err
}

// checkAddresses starts a scan if the host's addresses have changed. Not every device
// raises an event for that, and one that is not open raises none.
func (l *Listener) checkAddresses() {
	l.changing.take()
	defer l.changing.give()
	if l.closed {
		return
	}
	groups, err := l.host.addresses()
	if l.scanDue.Swap(false) || err == nil && !sameAddresses(groups, l.groups) {
		l.scans.Refresh()
	}
	if err == nil {
		l.groups = groups
	}
	l.watch.Reset(rescanAfter)
}

// followMove scans now, and again later, since GIDs move some time after the event.
func (l *Listener) followMove() {
	l.scanDue.Store(true)
	l.scans.Refresh()
}

// bind listens on addr, unless it is on none of the listener's ports.
func (l *Listener) bind(addr netip.Addr, port uint16) (err error) {
	id, err := l.host.bindID(netip.AddrPortFrom(addr, port), l.opts.Selector)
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
	usable, err := b.dev.usablePorts(Selector{Port: int(portNum)})
	if err != nil {
		return err
	}
	b.Endpoint = Endpoint{Addr: netip.AddrPortFrom(addr, id.raw.LocalAddr().Port()), MTU: usable[0].MTU, IWARP: b.dev.attr.IWARP}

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
	id.onMove = l.followMove
	id.onRequest = func(id *cmID, param verbs.ConnParam) { l.handle(&Request{listener: l, id: id, param: param}) }
	id.m.mu.Unlock()
	if err := id.raw.Listen(backlog); err != nil {
		return listenError(b.Addr, err)
	}
	l.bound, l.hadPort[addr] = append(l.bound, b), b.Addr.Port()
	return nil
}

func listenError(addr netip.AddrPort, err error) error {
	hint := hintFor(err, doctorHint)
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
	l.changing.take()
	defer l.changing.give()
	l.drop(func(b *binding) bool { return b == dead })
	if len(l.bound) > 0 {
		l.scans.Refresh()
	}
}

func (l *Listener) drop(dead func(*binding) bool) {
	l.bound = slices.DeleteFunc(l.bound, func(b *binding) bool {
		if !dead(b) {
			return false
		}
		b.close()
		return true
	})
	l.publish()
}

// Close stops listening. Queue pairs that were accepted live on.
func (l *Listener) Close() {
	made(l)
	l.host.survey.removeListener(l)
	l.changing.take()
	defer l.changing.give()
	l.closed = true
	if l.watch != nil {
		l.watch.Stop()
	}
	l.scans.Forget()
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
func (r *Request) Data() []byte { return notNil(r).param.PrivateData }

// Reject refuses the request.
func (r *Request) Reject() { made(r).id.reject() }

// QueuePair returns a queue pair for the request. Post receives, then call
// [QueuePair.Accept].
func (r *Request) QueuePair() (*QueuePair, error) {
	if r.isZero() {
		return nil, zeroError(r)
	}
	q, err := r.listener.host.queuePairFor(r.id, r.listener.opts)
	if err == nil {
		q.peerParam = r.param
	}
	return q, err
}

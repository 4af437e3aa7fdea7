package simdev

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

type idState uint8

const (
	idle idState = iota
	bound
	listening
	addrResolved
	routeResolved
	connecting // The dialler has sent its request.
	responded  // The dialler has the answer.
	requested  // The listener has a request.
	accepted   // The listener has answered.
	connected
)

var idStateNames = [...]string{
	"idle", "bound", "listening", "address resolved", "route resolved",
	"connecting", "responded", "requested", "accepted", "connected",
}

type id struct {
	handle
	cm      *cm
	tag     uint32
	state   idState
	owned   bool // The caller has been given it, and must close it.
	ended   bool // Its connection is over, whatever state it reached.
	removed bool
	tos     uint8
	class   uint8 // This is the traffic class of its route.
	room    int   // A listener's backlog has this many places left.

	a             *adapter
	local, remote netip.AddrPort
	mtu           int

	listener, peer *id
	qp             *qp
	mine, theirs   verbs.ConnParam // Both are from this side's point of view.
}

const (
	firstEphemeral = 32768
	ephemeralPorts = 28232
	defaultBacklog = 256
)

func (i *id) String() string { return fmt.Sprintf("%v id %d", i.cm.host, i.tag) }
func (i *id) Tag() uint64    { return uint64(i.tag) }

func (i *id) Device() (string, uint8) {
	i.f.mu.Lock()
	defer i.f.unlock()
	if i.usable(i, "Device") != nil || i.a == nil {
		return "", 0
	}
	return i.a.name, onlyPort
}

func (i *id) LocalAddr() netip.AddrPort {
	i.f.mu.Lock()
	defer i.f.unlock()
	if i.usable(i, "LocalAddr") != nil {
		return netip.AddrPort{}
	}
	return i.local
}

// begin starts a call that needs one of the given states, if any are given.
func (i *id) begin(c call, usualErrno syscall.Errno, states ...idState) error {
	if err := i.usable(i, c.String()); err != nil {
		return err
	}
	if err := i.cm.host.faults.check(c, usualErrno); err != nil {
		return err
	}
	switch {
	case i.removed:
		return syscall.ENODEV
	case states == nil:
	case i.ended && (c == callQPAttr || c == callAccept || c == callEstablish):
		return syscall.ECONNRESET
	case i.ended:
		return syscall.EINVAL // This is not misuse, since the peer may leave at any moment.
	case !slices.Contains(states, i.state):
		return i.misuse(i, syscall.EINVAL, fmt.Sprintf("%v in state %q", c, idStateNames[i.state]))
	}
	return nil
}

func (i *id) report(e verbs.CMEvent) {
	if !i.closed {
		e.Tag = i.Tag()
		i.cm.add(e, i)
	}
}

func (i *id) SetTOS(tos uint8) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callSetTOS, syscall.EINVAL); err != nil {
		return err
	}
	i.tos = tos
	return nil
}

func (i *id) Bind(addr netip.AddrPort) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callBindAddr, syscall.EADDRNOTAVAIL, idle); err != nil {
		return err
	}
	return i.bind(addr.Addr().Unmap(), addr.Port())
}

func (i *id) bind(addr netip.Addr, port uint16) error {
	h := i.cm.host
	a := i.f.byAddr[addr]
	switch {
	case addr.IsUnspecified() || addr.IsLoopback():
	case a == nil || a.host != h || !slices.Contains(a.addrs, addr):
		return syscall.EADDRNOTAVAIL
	case a.removed:
		return syscall.ENODEV
	}
	if port == 0 {
		port = h.freePort()
		if port == 0 {
			return syscall.EADDRNOTAVAIL
		}
	}
	for _, other := range h.ports[port] {
		switch taken := other.local.Addr(); {
		case covers(taken, addr) || covers(addr, taken):
			return syscall.EADDRNOTAVAIL
		case taken == addr:
			return syscall.EADDRINUSE
		}
	}
	h.ports[port] = append(h.ports[port], i)
	i.local, i.state = netip.AddrPortFrom(addr, port), bound
	if a != nil {
		i.attach(a)
	}
	return nil
}

// covers reports whether wildcard is a wildcard address that includes addr.
func covers(wildcard, addr netip.Addr) bool {
	return wildcard.IsUnspecified() && (wildcard.Is6() || addr.Is4())
}

func (h *Host) freePort() uint16 {
	for range ephemeralPorts {
		h.nextPort = (h.nextPort + 1) % ephemeralPorts
		if port := firstEphemeral + h.nextPort; len(h.ports[port]) == 0 {
			return port
		}
	}
	return 0
}

func (i *id) attach(a *adapter) {
	i.a = a
	a.ids[i.tag] = i
}

func (i *id) Listen(backlog int) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callListen, syscall.EADDRINUSE, idle, bound); err != nil {
		return err
	}
	if i.state == idle {
		if err := i.bind(netip.IPv4Unspecified(), 0); err != nil {
			return err
		}
	}
	i.state, i.room = listening, cmp.Or(max(backlog, 0), defaultBacklog)
	return nil
}

func (i *id) ResolveAddr(src netip.Addr, dst netip.AddrPort, _ time.Duration) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callResolveAddr, syscall.ENODEV, idle, bound); err != nil {
		return err
	}
	to := dst.Addr().Unmap()
	if i.state == idle {
		if err := i.bind(cmp.Or(src.Unmap(), netip.IPv6Unspecified()), 0); err != nil {
			return err
		}
	}
	a := i.route(to)
	if a == nil {
		i.report(verbs.CMEvent{Type: verbs.CMAddrError, Status: -int(syscall.ENODEV)})
		return nil
	}
	i.attach(a)
	i.local = netip.AddrPortFrom(a.addrFor(to), i.local.Port())
	i.remote = netip.AddrPortFrom(to, dst.Port())
	i.state = addrResolved
	i.report(verbs.CMEvent{Type: verbs.CMAddrResolved})
	return nil
}

// route picks the adapter for dst: its owner, else the first on its subnet or that speaks
// its transport, else the first that only shares its network.
func (i *id) route(dst netip.Addr) *adapter {
	to := i.f.byAddr[dst]
	if to == nil || !slices.Contains(to.addrs, dst) || to.state != verbs.PortActive {
		return nil
	}
	src := i.local.Addr()
	if i.cm.host.routesBySource && src.IsUnspecified() {
		return nil
	}
	var best *adapter
	for _, a := range i.cm.host.adapters {
		from := a.addrFor(dst)
		if !a.up() || !a.routes(to) || !from.IsValid() || from != src && !src.IsUnspecified() {
			continue
		}
		if best == nil || a == to || a.speaks(to) && !best.speaks(to) || best != to && a.Subnet == to.Subnet && best.Subnet != to.Subnet {
			best = a
		}
	}
	return best
}

func (i *id) ResolveRoute(time.Duration) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callResolveRoute, syscall.ENODEV, addrResolved); err != nil {
		return err
	}
	i.state, i.class, i.mtu = routeResolved, i.tos, i.a.MTU
	i.report(verbs.CMEvent{Type: verbs.CMRouteResolved})
	return nil
}

func (i *id) Close() error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.usable(i, "Close"); err != nil {
		return err
	}
	i.destroy()
	if i.state == listening {
		i.cm.dropRequests(i)
	}
	h, port := i.cm.host, i.local.Port()
	h.ports[port] = slices.DeleteFunc(h.ports[port], func(o *id) bool { return o == i })
	if len(h.ports[port]) == 0 {
		delete(h.ports, port)
	}
	i.cm.ids--
	h.live.IDs--
	return nil
}

func (i *id) destroy() {
	i.closed = true
	i.hangUp()
	i.failQP()
	if i.a != nil {
		delete(i.a.ids, i.tag)
	}
}

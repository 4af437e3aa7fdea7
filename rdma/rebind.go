package rdma

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

// maxBound is the most addresses of one family that a listener binds on one interface.
// An offer has room for far fewer.
const maxBound = 256

// A groupKey names a [verbs.AddressGroup].
type groupKey struct {
	iface int
	ipv4  bool
}

// rebind brings the bindings up to date. Its error matters only if nothing is bound.
func (l *Listener) rebind() error {
	unusable := l.host.Usable(l.opts.Selector)
	var groups []verbs.AddressGroup
	if unusable == nil {
		groups, unusable = l.host.addresses()
	}
	if verbs.IsShortage(unusable) {
		return unusable // Nothing was learned, and the bindings still work.
	}
	l.dropDead(groups)
	if unusable != nil {
		return unusable
	}
	l.groups = groups
	if l.watch == nil {
		l.watch = time.AfterFunc(rescanAfter, l.checkAddresses)
	}

	var cause error
	for _, group := range groups {
		cause = cmp.Or(cause, l.bindGroup(group))
	}
	l.awaitRepairs()
	return cause
}

// awaitRepairs keeps the scans going while one of several ports is lost. Nothing announces its
// return, and a connection may need it before any offer does.
func (l *Listener) awaitRepairs() {
	if len(l.hadPort) == len(l.bound) {
		return
	}
	for addr := range l.hadPort {
		switch {
		case l.bindingOf(addr) != nil:
		case len(l.bound) > 0 && slices.ContainsFunc(l.groups, func(g verbs.AddressGroup) bool { return slices.Contains(g.Addrs, addr) }):
			l.scanDue.Store(true)
		case len(l.hadPort) > len(l.bound)+maxBound:
			delete(l.hadPort, addr)
		}
	}
}

// dropDead drops the bindings whose address has gone, or whose port is down.
func (l *Listener) dropDead(groups []verbs.AddressGroup) {
	type portID struct {
		dev *device
		num uint8
	}
	type portState struct {
		mtu  int
		down bool
	}
	ports := map[portID]portState{}
	l.drop(func(b *binding) bool {
		state, known := ports[portID{b.dev, b.port}]
		if !known {
			port, _, err := b.dev.activePort(b.port)
			state = portState{mtu: port.MTU, down: err != nil && !verbs.IsShortage(err)}
			ports[portID{b.dev, b.port}] = state
		}
		b.MTU = cmp.Or(state.mtu, b.MTU)
		return state.down || !slices.ContainsFunc(groups, b.isIn)
	})
}

func (b *binding) isIn(group verbs.AddressGroup) bool {
	return slices.Contains(group.Addrs, b.Addr.Addr())
}

// bindGroup binds an interface's addresses. Of a long list it takes a sample and, if that
// finds a device, the next few in turn. So no scan is long, whatever the host has.
func (l *Listener) bindGroup(group verbs.AddressGroup) error {
	cause := l.followAll(sample(group.Addrs))
	if len(group.Addrs) <= fewAddresses {
		return cause
	}
	key, bound := groupKey{group.Interface, group.Addrs[0].Is4()}, 0
	for _, b := range l.bound {
		if b.isIn(group) {
			bound++
		}
	}
	if bound == 0 {
		delete(l.tried, key)
		return cause
	}
	for range fewAddresses {
		addr := group.Addrs[l.tried[key]%len(group.Addrs)]
		l.tried[key]++
		fresh := l.bindingOf(addr) == nil
		if fresh && bound >= maxBound {
			continue
		}
		cause = cmp.Or(cause, l.follow(addr))
		if fresh && l.bindingOf(addr) != nil {
			bound++
		}
	}
	if l.tried[key] < len(group.Addrs) && bound < maxBound {
		l.scanDue.Store(true)
	}
	return cause
}

func (l *Listener) followAll(addrs []netip.Addr) (cause error) {
	for _, addr := range addrs {
		cause = cmp.Or(cause, l.follow(addr))
	}
	return cause
}

func (l *Listener) bindingOf(addr netip.Addr) *binding {
	i := slices.IndexFunc(l.bound, func(b *binding) bool { return b.Addr.Addr() == addr })
	if i < 0 {
		return nil
	}
	return l.bound[i]
}

// follow listens on addr, on the device that has it now. A bond can move an address to
// another device with no event, and an id takes requests only on its own.
func (l *Listener) follow(addr netip.Addr) error {
	if old := l.bindingOf(addr); old != nil {
		device, port, err := l.host.portOf(addr)
		if device == "" || device == old.dev.name && port == old.port {
			return err
		}
		l.drop(func(b *binding) bool { return b == old })
	}
	err := l.bind(addr, cmp.Or(l.port, l.hadPort[addr]))
	for try := 1; try < bindTries && l.port == 0 && errors.Is(err, syscall.EADDRINUSE); try++ {
		err = l.bind(addr, 0)
	}
	return err
}

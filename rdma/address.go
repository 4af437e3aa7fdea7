package rdma

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// fewAddresses is the most addresses of one family that an interface can have for each to
// be tried every time. Trying one takes an rdma_cm id and several system calls.
const fewAddresses = 16

// addresses lists the host's addresses that a peer could use.
func (h *Host) addresses() ([]verbs.AddressGroup, error) {
	driver, err := h.load()
	if err != nil {
		return nil, libraryError(err)
	}
	all, err := driver.Addresses()
	// A link-local address means nothing to the peer without an interface's name.
	local := func(a netip.Addr) bool { return a.IsLoopback() || a.Is6() && a.IsLinkLocalUnicast() }
	var groups []verbs.AddressGroup
	for _, group := range all {
		if slices.ContainsFunc(group.Addrs, local) {
			group.Addrs = slices.DeleteFunc(slices.Clone(group.Addrs), local)
		}
		if len(group.Addrs) > 0 {
			groups = append(groups, group)
		}
	}
	return groups, opError("list addresses", "", err)
}

func sameAddresses(a, b []verbs.AddressGroup) bool {
	return slices.EqualFunc(a, b, func(a, b verbs.AddressGroup) bool {
		return a.Interface == b.Interface && slices.Equal(a.Addrs, b.Addrs)
	})
}

// sample returns enough of an interface's addresses to tell whether it has a device. A GID
// table that overflows keeps the oldest, which IPv4 lists first and IPv6 last.
func sample(addrs []netip.Addr) []netip.Addr {
	if len(addrs) <= fewAddresses {
		return addrs
	}
	return slices.Concat(addrs[:2], addrs[len(addrs)-2:])
}

// bindID returns an id bound to addr, or nil and no error if addr is on no port
// that sel matches.
func (h *Host) bindID(addr netip.AddrPort, sel Selector) (*cmID, error) {
	id, err := h.newID()
	if err != nil {
		return nil, err
	}
	err = id.raw.Bind(addr)
	if err == nil {
		if device, port := id.raw.Device(); device != "" && sel.matches(device, int(port)) {
			return id, nil
		}
	}
	id.close()
	if err == nil || errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL) {
		return nil, nil
	}
	return nil, listenError(addr, err)
}

// portOf returns the port that addr is on now. The device is "" if there is none.
func (h *Host) portOf(addr netip.Addr) (device string, port uint8, err error) {
	id, err := h.bindID(netip.AddrPortFrom(addr, 0), Selector{})
	if id == nil {
		return "", 0, err
	}
	defer id.close()
	device, port = id.raw.Device()
	return device, port, nil
}

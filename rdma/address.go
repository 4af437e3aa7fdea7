package rdma

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"
)

// addresses lists the host's addresses that a peer could use.
func (h *Host) addresses() ([]netip.Addr, error) {
	driver, err := h.load()
	if err != nil {
		return nil, libraryError(err)
	}
	addrs, err := driver.Addresses()
	// A link-local address means nothing to the peer without an interface's name.
	local := func(a netip.Addr) bool { return a.IsLoopback() || a.Is6() && a.IsLinkLocalUnicast() }
	return slices.DeleteFunc(slices.Clone(addrs), local), opError("list addresses", "", err)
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

// addressesOf lists the addresses on the ports that sel matches, as far as they
// can be found.
func (h *Host) addressesOf(sel Selector) []netip.Addr {
	addrs, _ := h.addresses()
	return slices.DeleteFunc(addrs, func(addr netip.Addr) bool {
		id, _ := h.bindID(netip.AddrPortFrom(addr, 0), sel)
		if id != nil {
			id.close()
		}
		return id == nil
	})
}

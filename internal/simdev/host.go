package simdev

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// A Host is one process on one machine. Methods that name a device panic if the
// host never had it.
type Host struct {
	f        *Fabric
	number   int
	adapters []*adapter
	live     Live
	faults   faults

	lockLimit, cgroupLimit, pinnedElsewhere int64

	pageSize      int64
	doorbellPages int64 // These bytes are pinned besides those of live.

	ports    map[uint16][]*id
	nextPort uint16

	otherAddrs     []verbs.AddressGroup // These are on interfaces with no device.
	routesBySource bool
}

var _ verbs.Driver = (*Host)(nil)

// Live counts what a host has made and not closed.
type Live struct {
	Devices, CMs, IDs, CQs, QPs, Regions, Windows int

	Relaxed int // Relaxed counts those of Regions that have relaxed ordering.

	Pinned int64 // Pinned counts the bytes that those objects pin, apart from shared doorbell pages.
}

// NewHost adds a host with a device for each profile, and no memory limits. A
// fabric has addresses for 508 devices.
func (f *Fabric) NewHost(profiles ...Profile) *Host {
	f.mu.Lock()
	defer f.unlock()
	f.hosts++
	h := &Host{
		f: f, number: f.hosts,
		lockLimit: verbs.Unlimited, cgroupLimit: verbs.Unlimited, pageSize: int64(os.Getpagesize()),
		ports: make(map[uint16][]*id),
	}
	seen := make(map[string]int)
	for _, p := range profiles {
		h.adapters = append(h.adapters, newAdapter(h, fmt.Sprintf("%s_%d", p.Name, seen[p.Name]), p))
		seen[p.Name]++
	}
	return h
}

// String names the host as violations do.
func (h *Host) String() string { return fmt.Sprintf("host %d", h.number) }

// Devices implements [verbs.Driver].
func (h *Host) Devices() ([]string, error) {
	h.f.mu.Lock()
	defer h.f.unlock()
	if err := h.faults.check(callDevices, syscall.ENOMEM); err != nil {
		return nil, err
	}
	var names []string
	for _, a := range h.adapters {
		if !a.removed {
			names = append(names, a.name)
		}
	}
	return names, nil
}

// LacksInfiniBand implements [verbs.Driver].
func (h *Host) LacksInfiniBand(name string) bool {
	a := h.find(name)
	return a != nil && !a.InfiniBand
}

// Addresses implements [verbs.Driver]. As on a real host, the list begins with
// the loopback addresses, which belong to no device.
func (h *Host) Addresses() ([]verbs.AddressGroup, error) {
	h.f.mu.Lock()
	defer h.f.unlock()
	if err := h.faults.check(callAddresses, syscall.EMFILE); err != nil {
		return nil, err
	}
	groups := []verbs.AddressGroup{{Addrs: []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}}, {Addrs: []netip.Addr{netip.IPv6Loopback()}}}
	for _, a := range h.adapters {
		if a.state != verbs.PortActive {
			continue
		}
		for _, otherFamily := range []func(netip.Addr) bool{netip.Addr.Is6, netip.Addr.Is4} {
			if addrs := slices.DeleteFunc(slices.Clone(a.addrs), otherFamily); len(addrs) > 0 {
				groups = append(groups, verbs.AddressGroup{Interface: int(a.lid), Addrs: addrs})
			}
		}
	}
	return append(groups, h.otherAddrs...), nil
}

// AddAddresses gives a device more addresses, of one family. If device is "", they are
// on a new interface that has none.
func (h *Host) AddAddresses(device string, addrs []netip.Addr) {
	h.f.mu.Lock()
	defer h.f.unlock()
	if device == "" {
		h.otherAddrs = append(h.otherAddrs, verbs.AddressGroup{Interface: -1 - len(h.otherAddrs), Addrs: addrs})
		return
	}
	h.mustFind(device).own(addrs)
}

func (a *adapter) own(addrs []netip.Addr) {
	a.addrs = append(a.addrs, addrs...)
	for _, addr := range addrs {
		a.host.f.byAddr[addr] = a
	}
}

// SwapAddresses gives each of two devices the other's addresses, as when a bond fails
// over. Ids stay on the device that they are bound to. If the bond's MAC address changes
// too, they get CMAddrChange.
func (h *Host) SwapAddresses(first, second string, macChanges bool) {
	a, b := h.mustFind(first), h.mustFind(second)
	h.f.mu.Lock()
	defer h.f.unlock()
	ofA, ofB := a.addrs, b.addrs
	a.addrs, b.addrs, a.gids, b.gids = nil, nil, b.gids, a.gids
	a.own(ofB)
	b.own(ofA)
	if macChanges {
		for _, i := range append(inOrder(a.ids), inOrder(b.ids)...) {
			i.report(verbs.CMEvent{Type: verbs.CMAddrChange})
		}
	}
}

// RouteBySource leaves the host no route but those that a source address selects, as
// with "ip rule add from ADDRESS".
func (h *Host) RouteBySource() {
	h.f.mu.Lock()
	defer h.f.unlock()
	h.routesBySource = true
}

// Route implements [verbs.Driver].
func (h *Host) Route(_ int, src, dst netip.Addr) verbs.Route {
	h.f.mu.Lock()
	defer h.f.unlock()
	switch from, to := h.f.byAddr[src], h.f.byAddr[dst]; {
	case from == nil || to == nil || !from.routes(to):
		return verbs.NoRoute
	case from.Subnet != to.Subnet:
		return verbs.ViaRouter
	}
	return verbs.OnLink
}

// Ports implements [verbs.Driver].
func (h *Host) Ports() []verbs.PortSummary {
	h.f.mu.Lock()
	defer h.f.unlock()
	var ports []verbs.PortSummary
	for _, a := range h.adapters {
		if !a.removed {
			ports = append(ports, verbs.PortSummary{
				Device: a.name, Num: onlyPort, Active: a.up(), InfiniBand: a.InfiniBand, IWARP: a.IWARP, Rate: a.Rate, NUMANode: a.NUMANode,
			})
		}
	}
	return ports
}

// DeviceNames lists the host's devices, removed ones too.
func (h *Host) DeviceNames() []string {
	names := make([]string, len(h.adapters))
	for i, a := range h.adapters {
		names[i] = a.name
	}
	return names
}

// DeviceAddrs lists a device's IP addresses, IPv4 first.
func (h *Host) DeviceAddrs(device string) []netip.Addr {
	return slices.Clone(h.mustFind(device).addrs)
}

// Live is zero when nothing has leaked.
func (h *Host) Live() Live {
	h.f.mu.Lock()
	defer h.f.unlock()
	return h.live
}

// QPs returns the attributes of the live queue pairs, by device and then age.
func (h *Host) QPs() []verbs.QPAttr {
	h.f.mu.Lock()
	defer h.f.unlock()
	var attrs []verbs.QPAttr
	for _, a := range h.adapters {
		for _, q := range inOrder(a.qps) {
			attrs = append(attrs, q.attr)
		}
	}
	return attrs
}

// SetPortState changes a device's only port, which carries traffic only while
// it is active.
func (h *Host) SetPortState(device string, state verbs.PortState) {
	a := h.mustFind(device)
	h.f.mu.Lock()
	defer h.f.unlock()
	was := a.state
	a.state = state
	switch {
	case was == state:
	case state == verbs.PortActive:
		a.raise(verbs.EventPortActive)
		h.f.retryStalled()
	case was == verbs.PortActive:
		a.raise(verbs.EventPortError)
	}
}

// Remove unplugs a device and leaves its IP addresses. Ids that are bound to it
// get CMDeviceRemoval; wildcard listeners get nothing.
func (h *Host) Remove(device string) {
	a := h.mustFind(device)
	h.f.mu.Lock()
	defer h.f.unlock()
	if a.removed {
		return
	}
	a.removed = true
	for _, i := range inOrder(a.ids) {
		i.removed = true
		i.report(verbs.CMEvent{Type: verbs.CMDeviceRemoval})
	}
	clear(a.ids)
	if a.RemovalIsFatal {
		a.raise(verbs.EventDeviceFatal)
	}
	for _, d := range a.devices {
		d.removed = true
	}
	a.devices = nil
	if a.RemovalFlushes {
		for _, q := range inOrder(a.qps) {
			q.fail()
		}
	}
}

// Restore brings a device back. What was made before its removal stays dead.
func (h *Host) Restore(device string) {
	a := h.mustFind(device)
	h.f.mu.Lock()
	defer h.f.unlock()
	a.removed = false
}

func (h *Host) find(device string) *adapter {
	for _, a := range h.adapters {
		if a.name == device {
			return a
		}
	}
	return nil
}

func (h *Host) mustFind(device string) *adapter {
	a := h.find(device)
	if a == nil {
		panic(fmt.Sprintf("simdev: %v has no device %q", h, device))
	}
	return a
}

// inOrder lists a map's values by serial number, so that runs repeat.
func inOrder[T any](m map[uint32]*T) []*T {
	values := make([]*T, 0, len(m))
	for _, k := range slices.Sorted(maps.Keys(m)) {
		values = append(values, m[k])
	}
	return values
}

package simdev

import (
	"fmt"
	"maps"
	"net/netip"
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

	ports    map[uint16][]*id
	nextPort uint16
}

var _ verbs.Driver = (*Host)(nil)

// Live counts what a host has made and not closed.
type Live struct {
	Devices, CMs, IDs, CQs, QPs, Regions, Windows int

	Pinned int64 // Pinned counts the bytes that those objects pin.
}

// NewHost adds a host with a device for each profile, and no memory limits. A
// fabric has addresses for 508 devices.
func (f *Fabric) NewHost(profiles ...Profile) *Host {
	f.mu.Lock()
	defer f.unlock()
	f.hosts++
	h := &Host{
		f: f, number: f.hosts,
		lockLimit: verbs.Unlimited, cgroupLimit: verbs.Unlimited,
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
func (h *Host) Addresses() ([]netip.Addr, error) {
	h.f.mu.Lock()
	defer h.f.unlock()
	if err := h.faults.check(callAddresses, syscall.EMFILE); err != nil {
		return nil, err
	}
	addrs := []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	for _, a := range h.adapters {
		if a.state == verbs.PortActive {
			addrs = append(addrs, a.addrs...)
		}
	}
	return addrs, nil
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

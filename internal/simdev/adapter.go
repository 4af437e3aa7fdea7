package simdev

import (
	"net/netip"
	"slices"

	"github.com/verbline/verbline/internal/verbs"
)

// An adapter is a card with one port. Each Open makes a device on it.
type adapter struct {
	Profile

	host    *Host
	name    string
	lid     uint16
	addrs   []netip.Addr
	gids    [gidTableLen]verbs.GIDEntry // A zero entry is a hole.
	state   verbs.PortState
	removed bool
	cable   cable
	sent    int64
	idleAt  instant // By then it will have sent all that it was given.

	firmwareIdleAt instant // By then it will have made every queue pair that was asked for.

	devices []*device
	qps     map[uint32]*qp
	ids     map[uint32]*id
	keys    keyTable
}

const (
	onlyPort    = 1
	gidTableLen = 8
	defaultPKey = 0xffff
	fullMember  = 0x8000
)

// These are two of the three documentation networks. Test machines often use the other.
var networks = [...][3]byte{{198, 51, 100}, {203, 0, 113}}

func newAdapter(h *Host, name string, p Profile) *adapter {
	f := h.f
	n := len(f.adapters)
	if n >= 254*len(networks) {
		panic("simdev: the fabric has run out of addresses")
	}
	a := &adapter{
		Profile: p, host: h, name: name, lid: uint16(n + 1), state: verbs.PortActive,
		qps: make(map[uint32]*qp), ids: make(map[uint32]*id),
	}
	a.PKeys = slices.Clone(p.PKeys)
	if a.PKeys == nil {
		a.PKeys = []uint16{defaultPKey}
	}
	f.adapters = append(f.adapters, a)
	f.paced = f.paced || p.Rate > 0

	hi, lo := byte(a.lid>>8), byte(a.lid)
	if !p.NoIPoIB {
		if net := networks[n/254]; !p.IPv6Only {
			a.addrs = append(a.addrs, netip.AddrFrom4([4]byte{net[0], net[1], net[2], byte(n%254 + 1)}))
		}
		a.addrs = append(a.addrs, netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 14: hi, 15: lo}))
	}
	linkLocal := netip.AddrFrom16([16]byte{0xfe, 0x80, 8: 2, 14: hi, 15: lo})
	f.byAddr[linkLocal] = a
	for _, addr := range a.addrs {
		f.byAddr[addr] = a
	}
	a.fillGIDs(linkLocal)
	return a
}

// fillGIDs lays a RoCE table out so that neither index 0 nor the first match
// is the entry to use, and a search must step over a hole.
func (a *adapter) fillGIDs(linkLocal netip.Addr) {
	if !a.roce() {
		a.gids[0].GID = linkLocal.As16()
		return
	}
	for i, addr := range append([]netip.Addr{linkLocal}, a.addrs...) {
		a.gids[3*i] = verbs.GIDEntry{GID: addr.As16(), Type: verbs.GIDRoCEv1}
		a.gids[3*i+1] = verbs.GIDEntry{GID: addr.As16(), Type: verbs.GIDRoCEv2}
	}
}

func (a *adapter) String() string { return a.host.String() + " " + a.name }

func (a *adapter) up() bool { return a.state == verbs.PortActive && !a.removed }

// routes reports whether IP packets pass between a and b.
func (a *adapter) routes(b *adapter) bool {
	return a.Network == b.Network && a.InfiniBand == b.InfiniBand
}

// speaks reports whether RDMA passes between a and b.
func (a *adapter) speaks(b *adapter) bool { return a.routes(b) && a.IWARP == b.IWARP }

// addrFor returns the adapter's address in dst's family, or the zero Addr.
func (a *adapter) addrFor(dst netip.Addr) netip.Addr {
	for _, addr := range a.addrs {
		if addr.Is4() == dst.Is4() {
			return addr
		}
	}
	return netip.Addr{}
}

func (a *adapter) gid(index int) (verbs.GIDEntry, bool) {
	if index < 0 || index >= gidTableLen {
		return verbs.GIDEntry{}, false
	}
	return a.gids[index], a.gids[index] != verbs.GIDEntry{}
}

func (a *adapter) raise(t verbs.EventType) {
	for _, d := range a.devices {
		d.raise(t, 0)
	}
}

// Package ports names a host's ports, and holds what choosing among them needs to know.
// Package rdma finds that out and installs the hooks here, so that its own API need not grow.
package ports

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// An ID names a port. In a [List], a Num of 0 stands for all the ports of the device.
type ID struct {
	Device string
	Num    int
}

// String returns a name such as "mlx5_0:1".
func (id ID) String() string { return id.Device + ":" + strconv.Itoa(id.Num) }

// Compare orders ports by device, and then by number.
func (id ID) Compare(other ID) int {
	return cmp.Or(cmp.Compare(id.Device, other.Device), cmp.Compare(id.Num, other.Num))
}

// A Port is an active port of this host.
type Port struct {
	ID
	InfiniBand, IWARP bool

	Rate     int64 // Rate is in bits a second, or 0 if unknown.
	NUMANode int   // NUMANode is negative if unknown.
}

// Find looks a port up by its name. Of one that is not listed, nothing else is known.
func Find(active []Port, id ID) (_ Port, listed bool) {
	i := slices.IndexFunc(active, func(p Port) bool { return p.ID == id })
	if i < 0 {
		return Port{ID: id, NUMANode: -1}, false
	}
	return active[i], true
}

// A Lead is a local port from which a route leads to some address.
type Lead struct {
	Port   ID
	Source netip.Addr // Source is the port's address that has the route.
	OnLink bool       // OnLink is set if the two addresses share a subnet.
}

// SharedBits counts the leading bits that two addresses of one family have in common.
func SharedBits(a, b netip.Addr) int {
	x, y := a.As16(), b.As16()
	for i := range x {
		if x[i] != y[i] {
			return 8*i + bits.LeadingZeros8(x[i]^y[i])
		}
	}
	return 8 * len(x)
}

// A List is the devices and ports that a program may use.
type List []ID

// ParseList reads a text such as "mlx5_0,mlx5_1:1". An empty text is an empty list.
func ParseList(text string) (List, error) {
	if text == "" {
		return nil, nil
	}
	var list List
	for item := range strings.SplitSeq(text, ",") {
		name, port, hasPort := strings.Cut(strings.TrimSpace(item), ":")
		num, err := strconv.ParseUint(port, 10, 8)
		if name == "" || hasPort && (err != nil || num == 0) {
			return nil, fmt.Errorf("%q is not a device: use a name such as mlx5_0, or one with a port from 1, such as mlx5_0:1, "+
				"or several with commas between them", text)
		}
		list = append(list, ID{name, int(num)})
	}
	return list, nil
}

// Has reports whether the list allows a port or, if num is 0, any port of the device. An
// empty list allows all. Letter case does not matter.
func (l List) Has(device string, num int) bool {
	return len(l) == 0 || slices.ContainsFunc(l, func(id ID) bool {
		return strings.EqualFold(id.Device, device) && (id.Num == 0 || num == 0 || id.Num == num)
	})
}

// Hooks reach into package rdma. The type parameters stand for its types of the same
// names, which this package cannot import.
type Hooks[Host, Options, Listener, LocalSite, QueuePair any] struct {
	// Active lists the ports that the options allow, in the order of their IDs. Only the first
	// call waits. The caller must not change the result.
	Active func(*Host, Options) []Port

	// AwaitFresh waits for a new look at the ports if the last is old, and then for endpoints
	// and sites to be found on any new port. Each of the two waits has the given patience.
	AwaitFresh func(ctx context.Context, h *Host, opts Options, patience time.Duration)

	// HadSeveral reports whether Active has ever listed more than one. If not, and the last
	// look is old, it waits that long for a new one.
	HadSeveral func(h *Host, opts Options, patience time.Duration) bool

	// Recheck has the next call of Active wait for a new look, unless the last is very recent.
	Recheck func(*Host)

	// Leads lists the allowed ports that have a route to dst. It sends nothing.
	Leads func(ctx context.Context, h *Host, opts Options, dst netip.Addr) []Lead

	// ResolveFrom is Host.Resolve from one source address, and from no other.
	ResolveFrom func(ctx context.Context, h *Host, opts Options, src netip.Addr, dst netip.AddrPort) (*QueuePair, error)

	// QueuePairs counts those that the Host has on a port.
	QueuePairs func(*Host, ID) int

	// OfEndpoint returns the zero ID if the listener no longer has the address.
	OfEndpoint func(*Listener, netip.Addr) ID
	OfSite     func(LocalSite) ID
}

// someHooks is met by Hooks alone, whatever its type arguments.
type someHooks interface{ isHooks() }

func (Hooks[_, _, _, _, _]) isHooks() {}

var installed someHooks

// Install records the hooks. Package rdma calls it once, as it is initialised.
func Install[Host, Options, Listener, LocalSite, QueuePair any](hooks Hooks[Host, Options, Listener, LocalSite, QueuePair]) {
	installed = hooks
}

// Installed returns the hooks. It panics unless its type arguments are rdma's.
func Installed[Host, Options, Listener, LocalSite, QueuePair any]() Hooks[Host, Options, Listener, LocalSite, QueuePair] {
	return installed.(Hooks[Host, Options, Listener, LocalSite, QueuePair])
}

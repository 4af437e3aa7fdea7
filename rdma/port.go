package rdma

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/verbs"
)

// A Port is one port of a device.
type Port struct {
	Device   string     // Device is the device's name, such as "mlx5_0".
	Num      int        // Num is the port's number, from 1.
	Protocol string     // Protocol is "RoCE v2", "RoCE v1", "iWARP" or "InfiniBand".
	IWARP    bool       // IWARP is set if Protocol is "iWARP".
	GID      netip.Addr // GID is the port's first GID, or the one that a queue pair sends from.
	MTU      int        // MTU is the port's active MTU in bytes, or that of a queue pair's path.
}

// A Selector narrows the choice of ports. The zero value matches them all.
type Selector struct {
	// Device is a device's name, in any letter case, or a list such as "mlx5_0,mlx5_1:1".
	// Empty matches every device.
	Device string

	Port int // Port is a port's number, from 1. Zero matches every port.
}

// ParseSelector reads "rxe0", "qedr1:1", a list of those with commas between them, or ""
// for any port. A list is kept whole in Device.
func ParseSelector(s string) (Selector, error) {
	list, err := ports.ParseList(s)
	switch {
	case err != nil:
		return Selector{}, err
	case len(list) == 1:
		return Selector{Device: list[0].Device, Port: list[0].Num}, nil
	}
	return Selector{Device: s}, nil
}

// list returns the devices and ports that Device names. What is no list is taken for a
// name, which no device has.
func (s Selector) list() ports.List {
	list, err := ports.ParseList(s.Device)
	if err != nil {
		return ports.List{{Device: s.Device}}
	}
	return list
}

func (s Selector) matches(device string, port int) bool {
	return (s.Port == 0 || s.Port == port) && (strings.EqualFold(s.Device, device) || s.list().Has(device, port))
}

// portOn returns the number of a port that the selector asks for on a device, or 0.
func (s Selector) portOn(device string) int {
	for _, id := range s.list() {
		if s.Port == 0 && strings.EqualFold(id.Device, device) {
			return id.Num
		}
	}
	return s.Port
}

// usablePorts lists the device's active ports, or says why there are none.
func (d *device) usablePorts(sel Selector) ([]Port, error) {
	if err := d.checkRC(); err != nil {
		return nil, err
	}
	var usable []Port
	var causes []error
	for num := 1; num <= int(d.attr.Ports); num++ {
		if !sel.matches(d.name, num) {
			continue
		}
		port, _, err := d.activePort(uint8(num))
		causes = append(causes, err)
		if err == nil {
			usable = append(usable, port)
		}
	}
	switch {
	case len(usable) > 0:
		return usable, nil
	case len(causes) == 0:
		return nil, &OpError{Op: fmt.Sprintf("find port %d", sel.portOn(d.name)), Device: d.name, Err: ErrNoDevice,
			Hint: fmt.Sprintf("its ports are 1 to %d", d.attr.Ports)}
	}
	return nil, joinCauses(causes)
}

// activePort describes a port as it is now, by its first GID.
func (d *device) activePort(num uint8) (Port, verbs.PortAttr, error) {
	attr, err := d.raw.Port(num)
	if err != nil {
		return Port{}, attr, opError(fmt.Sprintf("query port %d", num), d.name, err)
	}
	if attr.State != verbs.PortActive {
		advice := "bring the link up, and check the cable"
		if attr.State == verbs.PortInit && !attr.Ethernet {
			advice = "the fabric needs a subnet manager, such as opensm"
		}
		return Port{}, attr, &OpError{Op: fmt.Sprintf("use port %d", num), Device: d.name, Err: ErrPortDown, Hint: advice}
	}
	port := Port{Device: d.name, Num: int(num), IWARP: d.attr.IWARP, MTU: attr.MTU}
	first := d.firstGID(port, attr)
	port.GID, port.Protocol = first.gid, first.protocol
	return port, attr, nil
}

// A firstGID is how a port is shown until a queue pair has a path.
type firstGID struct {
	gid      netip.Addr
	protocol string
	read     time.Time
}

// firstGIDFor is how long the queue pairs of a port share one reading, unless the port has
// an event. Not every device raises one for a change of GID.
const firstGIDFor = time.Second

func (d *device) firstGID(port Port, attr verbs.PortAttr) firstGID {
	d.mu.Lock()
	known := d.firstGIDs
	first := known[port.Num]
	d.mu.Unlock()
	if first.gid.IsValid() && time.Since(first.read) < firstGIDFor {
		return first
	}
	d.describe(&port, attr, 0)
	if port.Protocol == hint.RoCEv1 && d.hasRoCEv2(uint8(port.Num)) {
		port.Protocol = hint.RoCEv2
	}
	first = firstGID{port.GID, port.Protocol, time.Now()}
	d.mu.Lock()
	defer d.mu.Unlock()
	known[port.Num] = first // After an event this map is no longer the device's.
	return first
}

func (d *device) forgetGIDs() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.firstGIDs = map[int]firstGID{}
}

// hasRoCEv2 is for a port whose first GID is of version 1. The kernel begins the table with
// a default GID for each version that the port has, and rdma_cm prefers version 2.
func (d *device) hasRoCEv2(num uint8) bool {
	entry, err := d.raw.GID(num, 1)
	return err == nil && entry.Type == verbs.GIDRoCEv2
}

// describe fills in the fields that depend on the GID in use. They are only for
// display, so a GID that cannot be read is left out.
func (d *device) describe(port *Port, attr verbs.PortAttr, gidIndex int) {
	entry, err := d.raw.GID(uint8(port.Num), gidIndex)
	if err == nil {
		port.GID = netip.AddrFrom16(entry.GID)
	}
	switch {
	case d.attr.IWARP:
		port.Protocol = hint.IWARP
	case !attr.Ethernet:
		port.Protocol = hint.InfiniBand
	case err == nil && entry.Type != verbs.GIDRoCEv2:
		port.Protocol = hint.RoCEv1
	default:
		port.Protocol = hint.RoCEv2
	}
}

package rdma

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/verbline/verbline/internal/hint"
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
	Device string // Device is a device's name, in any letter case. Empty matches every device.
	Port   int    // Port is a port's number, from 1. Zero matches every port.
}

// ParseSelector reads "rxe0", "qedr1:1", or "" for any port.
func ParseSelector(s string) (Selector, error) {
	name, port, hasPort := strings.Cut(s, ":")
	if !hasPort {
		return Selector{Device: name}, nil
	}
	num, err := strconv.ParseUint(port, 10, 8)
	if err != nil || num == 0 || name == "" {
		return Selector{}, fmt.Errorf("%q is not a device: use a name such as mlx5_0, or one with a port from 1, such as mlx5_0:1", s)
	}
	return Selector{Device: name, Port: int(num)}, nil
}

func (s Selector) matches(device string, port int) bool {
	return (s.Device == "" || strings.EqualFold(s.Device, device)) && (s.Port == 0 || s.Port == port)
}

// usablePorts lists the device's active ports, or says why there are none.
func (d *device) usablePorts(sel Selector) ([]Port, error) {
	if err := d.checkRC(); err != nil {
		return nil, err
	}
	var ports []Port
	var causes []error
	for num := 1; num <= int(d.attr.Ports); num++ {
		if !sel.matches(d.name, num) {
			continue
		}
		port, _, err := d.activePort(uint8(num))
		causes = append(causes, err)
		if err == nil {
			ports = append(ports, port)
		}
	}
	switch {
	case len(ports) > 0:
		return ports, nil
	case len(causes) == 0:
		return nil, &OpError{Op: fmt.Sprintf("find port %d", sel.Port), Device: d.name, Err: ErrNoDevice,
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
	d.describe(&port, attr, 0)
	if port.Protocol == hint.RoCEv1 && d.hasRoCEv2(num) {
		port.Protocol = hint.RoCEv2
	}
	return port, attr, nil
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

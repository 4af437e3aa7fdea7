package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/verbline/verbline/rdma"
)

// These are a port's protocols. The version of RoCE depends on the route, not the port.
const (
	roce       = "RoCE"
	iWARP      = "iWARP"
	infiniBand = "InfiniBand"
)

const (
	// unknownInterface stands in a remedy for a name that could not be found.
	unknownInterface = "INTERFACE"

	// usualMTU is what RoCE gets from Ethernet's usual 1500.
	usualMTU = 1024
)

// A port is an active port, with what the later checks need to know of it.
type port struct {
	rdma.Selector
	protocol string
	mtu      int
	netdev   string
}

func portName(s rdma.Selector) string { return fmt.Sprintf("%s:%d", s.Device, s.Port) }

func (e *exam) ports(devices []string) (active []port) {
	for _, device := range devices {
		for _, num := range e.portNumbers(device) {
			if p, ok := e.port(rdma.Selector{Device: device, Port: num}); ok {
				active = append(active, p)
			}
		}
	}
	return active
}

// portNumbers includes a port that is named and does not exist, so that its check fails.
func (e *exam) portNumbers(device string) (nums []int) {
	if e.selector.Port != 0 {
		return []int{e.selector.Port}
	}
	wanted := e.wanted()
	for i := range max(len(e.list(sysDevices, device, "ports")), 1) {
		if wanted.Has(device, i+1) {
			nums = append(nums, i+1)
		}
	}
	for _, id := range wanted {
		if id.Num != 0 && strings.EqualFold(id.Device, device) && !slices.Contains(nums, id.Num) {
			nums = append(nums, id.Num)
		}
	}
	return nums
}

func (e *exam) port(sel rdma.Selector) (port, bool) {
	name, dir := portName(sel), fmt.Sprintf("%s/%s/ports/%d", sysDevices, sel.Device, sel.Port)
	p := port{Selector: sel, netdev: e.netdev(sel.Device, dir)}
	found, err := e.host.Ports(sel)
	switch {
	case err == nil:
		p.protocol, _, _ = strings.Cut(found[0].Protocol, " ")
		p.mtu = found[0].MTU
		e.pass(checkPorts, name, "active, %s", p.protocol)
	case errors.Is(err, rdma.ErrNoDevice):
		e.fail(checkPorts, name, wrongDevice(), err.Error())
	case !errors.Is(err, rdma.ErrPortDown):
		e.fail(checkPorts, name, diagnose(err), describe(err))
	case e.read(dir, "link_layer") == infiniBand && strings.HasSuffix(e.read(dir, "state"), "INIT"):
		e.fail(checkPorts, name, noSubnetManager(), "the link is up, but no subnet manager has set the port up")
	default:
		e.fail(checkPorts, name, portDown(p.netdev), "the port is not active")
	}
	return p, err == nil
}

// netdev names a port's network interface. A port that is down may have no GID
// to tell by.
func (m machine) netdev(device, portDir string) string {
	if name := m.read(portDir, "gid_attrs/ndevs/0"); name != "" {
		return name
	}
	if name := m.read(sysDevices, device, "parent"); name != "" {
		return name
	}
	if names := m.list(sysDevices, device, "device/net"); len(names) == 1 {
		return names[0]
	}
	return unknownInterface
}

// addresses returns the ports that a peer could connect to.
func (e *exam) addresses(ports []port, hasCM bool) []port {
	return slices.DeleteFunc(ports, func(p port) bool {
		name := portName(p.Selector)
		addrs, err := e.addressesOf(p)
		switch {
		case err == nil:
			e.pass(checkAddresses, name, "%s", strings.Join(addrs, ", "))
		case p.protocol == infiniBand:
			e.pass(checkAddresses, name, "none that rdma_cm can use, and InfiniBand needs none")
			return false
		case !hasCM:
			e.skip(name+" needs rdma_cm", checkAddresses)
		case errors.Is(err, rdma.ErrNoAddress):
			e.fail(checkAddresses, name, noAddress(p.netdev), "its interface has no IP address here, other than a link-local one")
		default:
			e.fail(checkAddresses, name, diagnose(err), describe(err))
		}
		return err != nil
	})
}

// addressesOf finds p's addresses as a listener does.
func (e *exam) addressesOf(p port) (addrs []string, err error) {
	l := e.host.Listen(0, rdma.Options{Selector: p.Selector}, (*rdma.Request).Reject)
	defer l.Close()
	endpoints, err := l.Endpoints()
	for _, endpoint := range endpoints {
		addrs = append(addrs, endpoint.Addr.Addr().String())
	}
	return addrs, err
}

func (e *exam) mtus(ports []port) {
	for _, p := range ports {
		name, summary := portName(p.Selector), strconv.Itoa(p.mtu)
		link, err := strconv.Atoi(e.read("sys/class/net", p.netdev, "mtu"))
		if err == nil {
			summary += fmt.Sprintf(", on %s with an MTU of %d", p.netdev, link)
		}
		switch {
		case p.protocol == roce && err == nil && link <= p.mtu:
			e.warn(checkMTU, name, smallMTU(p.netdev), summary+": full packets do not fit the interface")
		case p.protocol == roce && p.mtu < usualMTU:
			e.warn(checkMTU, name, smallMTU(p.netdev), summary+": packets this small are slow")
		default:
			e.pass(checkMTU, name, "%s", summary)
		}
	}
}

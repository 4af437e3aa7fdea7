package testbed

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A GuestLink is one of the devices that scripts/vm gives a guest.
type GuestLink struct {
	Device, netdev, subnet string
}

var guestLinks = map[string]GuestLink{
	"rxe0": {"rxe0", "roce0", "192.0.2"},
	"siw0": {"siw0", "iwarp0", "198.51.100"},
	"rxe1": {"rxe1", "iwarp0", "198.51.100"},
	"siw1": {"siw1", "roce0", "192.0.2"},
}

// LinkOf returns the link of rxe0 or siw0, or of the rxe1 that [TwoRails] makes.
func LinkOf(device string) (GuestLink, bool) {
	link, ok := guestLinks[device]
	return link, ok
}

// TwoRails gives each guest of a pair soft-RoCE on its second cable too, until the test
// ends, and returns when both have it. Call it before anything that opens a device, whose
// clean-up must come first.
func TwoRails(tb testing.TB) [2]GuestLink {
	tb.Helper()
	onBothGuests(tb, SecondRail())
	return [2]GuestLink{guestLinks["rxe0"], guestLinks["rxe1"]}
}

// TwoIWARPRails is [TwoRails] with soft-iWARP on both cables.
func TwoIWARPRails(tb testing.TB) [2]GuestLink {
	tb.Helper()
	onBothGuests(tb, swapDevice("rxe0", "siw1"))
	return [2]GuestLink{guestLinks["siw1"], guestLinks["siw0"]}
}

// newPortKnownAfter is how long docs/rails.md says that a process may take to use a new port.
const newPortKnownAfter = time.Second

func onBothGuests(tb testing.TB, swap Fault) {
	tb.Helper()
	Host(tb)
	Shell(tb, swap.Cause)
	tb.Cleanup(func() {
		Shell(tb, swap.Mend)
		if !tb.Failed() {
			Meet(tb, "one rail")
		}
	})
	Meet(tb, "two rails")
	time.Sleep(newPortKnownAfter)
}

// SecondRail puts rxe1 in the place of siw0.
func SecondRail() Fault { return swapDevice("siw0", "rxe1") }

func swapDevice(usual, other string) Fault {
	old, made := guestLinks[usual].Remove(), guestLinks[other].Remove()
	return Fault{"second rail", old.Cause + "; " + made.Mend, "if [ -e /sys/class/infiniband/" + other + " ]; then " + made.Cause + "; fi; " + old.Mend}
}

func (l GuestLink) driver() string { return strings.TrimRight(l.Device, "0123456789") }

// Addr returns the address of guest 1 or 2 on the link.
func (l GuestLink) Addr(host int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf("%s.%d", l.subnet, host))
}

// A Fault is a script that harms a guest, and one that puts it back.
type Fault struct{ Name, Cause, Mend string }

// Drop drops RDMA's incoming packets, and leaves the rest of IP alive. iWARP uses
// the TCP port rdmaPort. Within one guest soft-RoCE passes no firewall.
func (l GuestLink) Drop(rdmaPort int) Fault {
	if l.driver() == "rxe" {
		return l.firewall("drop", "iifname "+l.netdev+" udp dport 4791 drop")
	}
	return l.firewall("drop", fmt.Sprintf("tcp dport %d drop; tcp sport %[1]d drop", rdmaPort))
}

// DropLarge drops RoCE's incoming packets of more than 1,500 bytes.
func (l GuestLink) DropLarge() Fault {
	return l.firewall("large", "iifname "+l.netdev+" udp dport 4791 meta length gt 1500 drop")
}

// Down takes the link's interface down, and with it the port and TCP over it. On Linux 6.12
// that ends rdma_cm on a soft-RoCE device for good, so the mend then makes the device anew.
func (l GuestLink) Down() Fault {
	keepIPv6 := "echo 1 > /proc/sys/net/ipv6/conf/" + l.netdev + "/keep_addr_on_down; "
	renew := fmt.Sprintf("if rdma res show qp link %s/1 | grep 'GSI state ERR'; then %s; %s; fi", l.Device, l.Remove().Cause, l.Remove().Mend)
	return Fault{"down", keepIPv6 + "ip link set " + l.netdev + " down", "ip link set " + l.netdev + " up; " + renew}
}

// Isolate drops everything that comes in on the link.
func (l GuestLink) Isolate() Fault { return l.firewall("isolate", "iifname "+l.netdev+" drop") }

func (l GuestLink) firewall(name, rules string) Fault {
	table := "table inet " + name + "_" + l.Device
	return Fault{name, "echo '" + table + " { chain in { type filter hook input priority 0; " + rules + "; }; }' | nft -f -", "nft delete " + table}
}

// Lose loses 1% of the packets that come in on the link, and counts both kinds.
//
// It does not use netem. Changing a queue discipline fails the packets being sent
// just then, after which soft-RoCE may make no more connections.
func (l GuestLink) Lose() Fault {
	return l.firewall("lose", fmt.Sprintf("iifname %s counter meta random < %d counter drop", l.netdev, 1<<32/100))
}

// Remove deletes the device, which takes until every process has let go of it.
func (l GuestLink) Remove() Fault {
	return Fault{"remove", "rdma link delete " + l.Device,
		fmt.Sprintf("rdma link add %s type %s netdev %s; chmod 666 /dev/infiniband/*", l.Device, l.driver(), l.netdev)}
}

// Meet waits until the other guest of a pair has come to the same point of the
// same test. It needs no network, and fails if the other has failed.
func Meet(tb testing.TB, point string) {
	tb.Helper()
	host := Host(tb)
	file := func(point string, host int) string {
		return fmt.Sprintf("/meeting/%s.%s.%d", strings.ReplaceAll(tb.Name(), "/", "."), point, host)
	}
	exists := func(name string) bool {
		_, err := os.Stat(name)
		return err == nil
	}
	tb.Cleanup(func() {
		if tb.Failed() {
			_ = os.WriteFile(file("failed", host), nil, 0o644) // Or the other waits in vain.
		}
	})
	require.NoError(tb, os.WriteFile(file(point, host), nil, 0o644))
	for began := time.Now(); !exists(file(point, 3-host)); time.Sleep(20 * time.Millisecond) {
		require.False(tb, exists(file("failed", 3-host)), "the other guest has failed")
		require.Less(tb, time.Since(began), 2*Patience, "waiting for the other guest at %q", point)
	}
}

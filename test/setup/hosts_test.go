//go:build linux

package setup

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

func TestTwoHostsJoinedOnlyBySourceRouting(t *testing.T) {
	host := testbed.Host(t)
	for cable, link := range []struct{ netdev, device string }{{"roce0", "rxe0"}, {"iwarp0", "siw0"}} {
		t.Run(link.device, func(t *testing.T) {
			// The peer stands in for the router.
			names := strings.NewReplacer("SELF", fmt.Sprintf("10.%d.0.1", host), "ROUTER", fmt.Sprintf("10.%d.0.254", host),
				"LINK", link.netdev, "MAC", fmt.Sprintf("52:54:00:00:0%d:0%d", cable, 3-host))
			testbed.Shell(t, names.Replace(`ip addr add SELF/24 dev LINK; ip neigh replace ROUTER lladdr MAC dev LINK
				ip rule add from SELF lookup 100; ip route add default via ROUTER dev LINK table 100`))
			defer testbed.Shell(t, names.Replace(`ip route flush table 100; ip rule del from SELF lookup 100
				ip neigh del ROUTER dev LINK; ip addr del SELF/24 dev LINK`))

			// The guests' usual addresses are left to TCP.
			p := rig.NewParty(t, nil, conn.Config{Mode: conn.RequireRDMA, Networks: []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}})
			port := 7490 + cable
			l, err := p.Listen("tcp", fmt.Sprintf("192.0.2.%d:%d", host, port))
			require.NoError(t, err)
			for _, dialler := range []int{1, 2, 1} {
				var c net.Conn
				if host == dialler {
					testbed.Eventually(t, "the peer listens", func() bool {
						c, err = p.Dial(fmt.Sprintf("192.0.2.%d:%d", 3-host, port))
						return !errors.Is(err, syscall.ECONNREFUSED)
					})
				} else {
					c, err = l.Accept()
				}
				require.NoError(t, err)
				rig.RequireRDMA(t, c)
				assert.Equal(t, link.device, rig.InfoOf(t, c).Device)
				require.NoError(t, rig.All(
					func() error { return testbed.Send(c, host, 64*KiB, 64*KiB) },
					func() error { return testbed.Expect(c, 3-host, 64*KiB) },
				))
				require.NoError(t, c.Close())
			}
			testbed.Meet(t, "routed by source on "+link.device)
		})
	}
}

func TestStaticProgramBlamesItsLinking(t *testing.T) {
	if !rig.BuiltWithCgo() {
		t.Skip("without cgo there is no C library to link")
	}
	program := filepath.Join(t.TempDir(), "static")
	out, err := exec.Command("go", "build", "-o", program, "-ldflags=-s -w -linkmode external -extldflags -static", "./testdata/static").CombinedOutput()
	require.NoError(t, err, "%s", out)
	out, err = exec.Command(program).CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Regexp(t, "^no_library: .*statically linked.*without -static", string(out))
}

func TestGuestRDMACgroupIsNamed(t *testing.T) {
	testbed.Shell(t, `mkdir /tmp/cgroup; mount -t cgroup2 none /tmp/cgroup
		echo +rdma >/tmp/cgroup/cgroup.subtree_control; mkdir /tmp/cgroup/limited`)
	t.Cleanup(func() { testbed.Shell(t, "rmdir /tmp/cgroup/limited; umount /tmp/cgroup; rmdir /tmp/cgroup") })
	const device = "rxe0" // The kernel counts in the same way for every driver.
	free := puppetRole.Start(t, device)
	dialFree := "dial " + command(free, "listen")
	limit := func(limits string) {
		testbed.Shell(t, fmt.Sprintf("echo %s %s >/tmp/cgroup/limited/rdma.max", device, limits))
	}
	// Linux 6.12 can crash at a device's removal if a cgroup was removed with limits on it.
	defer limit("hca_handle=max hca_object=max")
	for _, limits := range []string{"hca_handle=1 hca_object=max", "hca_handle=max hca_object=3"} {
		limit(limits)
		limited := puppetRole.Start(t, device)
		testbed.Shell(t, fmt.Sprintf("echo %d >/tmp/cgroup/limited/cgroup.procs", limited.Pid))
		assert.Regexp(t, "rdma cgroup.*hca_handle.*hca_object", command(limited, dialFree), limits)
		dialLimited := "dial " + command(limited, "listen")
		assert.Regexp(t, "rdma cgroup.*hca_handle.*hca_object", command(free, dialLimited), limits)

		limit("hca_handle=2 hca_object=max")
		testbed.Eventually(t, "the raised limit is enough", func() bool { return command(limited, dialFree) == "ok" })
		tell(t, limited, "talk")
		require.NoError(t, limited.Wait())
	}
}

func TestGuestRemovalOpensNoOtherDevice(t *testing.T) {
	testbed.Shell(t, `ip link add spare type dummy; ip link set spare up; ip addr add 203.0.113.1/24 dev spare`)
	defer testbed.Shell(t, "ip link delete spare")
	child := puppetRole.Start(t, "spare0")
	for range 2 {
		testbed.Shell(t, "rdma link add spare0 type siw netdev spare; chmod 666 /dev/infiniband/*")
		server := puppetRole.Start(t, "spare0")
		dial := "dial " + command(server, "listen")
		testbed.Eventually(t, "the device is found", func() bool { return !strings.Contains(command(child, dial), "no RDMA device") })
		tell(t, child, dial)
		require.NoError(t, server.Kill())
		tell(t, child, "close")
		testbed.Shell(t, "rdma link delete spare0") // It returns when every process has let go.
		testbed.Eventually(t, "no device is open", func() bool {
			return !strings.Contains(testbed.Shell(t, fmt.Sprintf("ls -l /proc/%d/fd || true", child.Pid)), "uverbs")
		})
	}
}

func TestGuestListenerFollowsItsAddressToAnotherDevice(t *testing.T) {
	const moving = "203.0.113.9"
	testbed.Shell(t, "ip addr add "+moving+"/32 dev roce0")
	defer testbed.Shell(t, "ip addr del "+moving+"/32 dev iwarp0 || ip addr del "+moving+"/32 dev roce0")
	l := rdma.System().Listen(0, rdma.Options{}, (*rdma.Request).Reject)
	defer l.Close()
	await := func(iwarp bool) {
		testbed.Eventually(t, "the address is bound on its device", func() bool {
			endpoints, _ := l.Endpoints()
			for _, e := range endpoints {
				if e.Addr.Addr().String() == moving {
					return e.IWARP == iwarp
				}
			}
			return false
		})
	}
	await(false)
	testbed.Shell(t, "ip addr add "+moving+"/32 dev iwarp0; ip addr del "+moving+"/32 dev roce0")
	await(true)
}

// The kernel is slow to add thousands, and a few hundred take the same path.
func TestGuestManyAddressesLeaveRDMAWorking(t *testing.T) {
	testbed.Shell(t, `ip link add crowded type dummy; ip link set crowded up
		seq 0 499 | awk '{ printf "addr add 10.%d.%d.1/32 dev crowded\n", 8 + $1 / 250, $1 % 250 }' | ip -batch -`)
	defer testbed.Shell(t, "ip link delete crowded")
	server, client := puppetRole.Start(t, ""), puppetRole.Start(t, "")
	tell(t, client, "dial "+command(server, "listen"), "talk")

	// The long table is kept, and must still be read again when it changes.
	testbed.Shell(t, "ip addr add 203.0.113.7/32 dev roce0")
	defer testbed.Shell(t, "ip addr del 203.0.113.7/32 dev roce0")
	testbed.Eventually(t, "the new address is bound", func() bool { return strings.Contains(command(server, "endpoints"), "203.0.113.7:") })
}

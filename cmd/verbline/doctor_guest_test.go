package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/doctor"
	"github.com/verbline/verbline/internal/testbed"
)

// A guestLink is how scripts/vm sets up a device.
type guestLink struct {
	device, kind, netdev string
	prefixes             []string // to which the host's number is added
}

func guestLinks(t *testing.T) (links []guestLink) {
	testbed.Guest(t)
	for _, device := range testbed.Devices(t) {
		links = append(links, map[string]guestLink{
			"rxe0": {"rxe0", "rxe", "roce0", []string{"192.0.2.%s/24", "2001:db8::%s/64 nodad"}},
			"siw0": {"siw0", "siw", "iwarp0", []string{"198.51.100.%s/24"}},
		}[device])
	}
	return links
}

// raise is a script that brings the link up, with its addresses.
func (l guestLink) raise() string {
	script := "ip link set " + l.netdev + " up\n"
	for _, prefix := range l.prefixes {
		script += fmt.Sprintf("ip address replace "+prefix+" dev %s\n", cmp.Or(os.Getenv("VERBLINE_TEST_HOST"), "1"), l.netdev)
	}
	return script
}

// restoreLinks makes the devices anew, since soft-RoCE cannot reach itself once
// its link has been down.
func restoreLinks(t *testing.T, links []guestLink) {
	script := "for device in $(ls /sys/class/infiniband); do rdma link delete $device; done\n"
	for _, l := range links {
		script += l.raise() + fmt.Sprintf("rdma link add %s type %s netdev %s\n", l.device, l.kind, l.netdev)
	}
	testbed.Shell(t, script+"chmod 666 /dev/infiniband/*")
	for _, l := range links {
		l.await(t, "state", "ACTIVE")
	}
}

// await waits until one of the port's files has the text: the kernel follows a
// change of the link in its own time.
func (l guestLink) await(t *testing.T, pattern, text string) {
	testbed.Eventually(t, l.device+" has "+text, func() bool {
		files, _ := filepath.Glob("/sys/class/infiniband/" + l.device + "/ports/1/" + pattern)
		for _, file := range files {
			if data, _ := os.ReadFile(file); strings.Contains(string(data), text) {
				return true
			}
		}
		return false
	})
}

// onLinks runs a script for each link.
func onLinks(t *testing.T, links []guestLink, script string) {
	var all string
	for _, l := range links {
		all += strings.NewReplacer("DEVICE", l.device, "NETDEV", l.netdev).Replace(script) + "\n"
	}
	testbed.Shell(t, all)
}

// requireRemedies requires a remedy for each place, with the text that follows it.
func requireRemedies(t *testing.T, f doctor.Finding, placesAndTexts ...string) {
	t.Helper()
	remedies := map[string]string{}
	for _, r := range f.Remedies {
		remedies[r.Where] = r.Text
	}
	for i := 0; i < len(placesAndTexts); i += 2 {
		require.Contains(t, remedies[placesAndTexts[i]], placesAndTexts[i+1])
	}
}

// follow runs the command in a finding's first remedy that starts with pattern.
func follow(t *testing.T, f doctor.Finding, pattern string) {
	t.Helper()
	command := regexp.MustCompile(`sudo (` + pattern + `.*)`).FindStringSubmatch(f.Remedies[0].Text)
	require.NotNil(t, command)
	testbed.Shell(t, command[1])
}

func TestGuestDoctorNamesNoLibrary(t *testing.T) {
	testbed.Guest(t)
	for missing, kept := range map[string][]string{
		"libibverbs.so.1": nil,
		"librdmacm.so.1":  {"libibverbs.so.1", "libnl-3.so.200", "libnl-route-3.so.200", "libibverbs/librxe-*"},
	} {
		f := requireProblems(t, runDoctorCommand(t, withOnlyLibraries(t, kept...), 1, "--device rxe0"), "failed libraries no_library")
		require.Contains(t, f.Summary, missing+": cannot open shared object file")
		requireRemedies(t, f, "shell", "install libibverbs1 librdmacm1", "docker", "RUN", "kubernetes", "image")
	}
}

func TestGuestDoctorNamesNoProvider(t *testing.T) {
	testbed.Guest(t)
	f := requireProblems(t, runDoctorCommand(t, hiding("/usr/lib/x86_64-linux-gnu/libibverbs"), 1, ""), "failed providers no_provider")
	require.Equal(t, "rxe0", f.Subject)
	requireRemedies(t, f, "shell", "ibverbs-providers", "docker", "ibverbs-providers")
}

func TestGuestDoctorNamesNoDeviceFile(t *testing.T) {
	testbed.Guest(t)
	f := requireProblems(t, runDoctorCommand(t, hiding("/dev/infiniband"), 1, ""), "failed permissions no_device_file")
	requireRemedies(t, f, "systemd", "PrivateDevices=no", "docker", "--device /dev/infiniband", "kubernetes", "device plugin")
}

func TestGuestDoctorNamesNoPermission(t *testing.T) {
	for _, files := range []string{"uverbs", "rdma_cm"} {
		t.Run(files, func(t *testing.T) {
			testbed.Shell(t, "chmod 600 /dev/infiniband/"+files+"*")
			defer testbed.Shell(t, "chmod 666 /dev/infiniband/*")
			f := requireProblems(t, runDoctorCommand(t, asNobody("unlimited"), 1, ""), "failed permissions no_permission")
			require.Contains(t, f.Subject, "/dev/infiniband/"+files)
			requireRemedies(t, f, "shell", "chmod", "systemd", "DeviceAllow", "docker", "--device", "kubernetes", "device plugin")
		})
	}
}

func TestGuestDoctorNamesTheLockedMemoryLimit(t *testing.T) {
	testbed.Guest(t)
	// RDMA works within 64 KiB, for a few connections.
	report := runDoctorCommand(t, asNobody("65536"), 0, "--device rxe0")
	f := requireProblems(t, report, "warning memory memlock", "warning loopback memlock")
	require.Contains(t, f.Summary, "64 KiB")
	require.Contains(t, passedChecks(report), "loopback")
	requireRemedies(t, f, "shell", "ulimit -l", "systemd", "LimitMEMLOCK=", "docker", "--ulimit memlock=", "kubernetes", "IPC_LOCK")

	requireProblems(t, runDoctorCommand(t, asNobody("0"), 1, "--device rxe0"), "failed memory memlock", "failed loopback memlock")
}

// Each step breaks the machine further, so that it is put back only once.
func TestGuestDoctorNamesWhatIsWrongWithTheDevices(t *testing.T) {
	links := guestLinks(t)
	restore := sync.OnceFunc(func() { restoreLinks(t, links) })
	defer restore()
	const flush = "ip address flush dev NETDEV scope global"

	if len(links) > 1 {
		t.Run("one port is enough", func(t *testing.T) {
			onLinks(t, links[1:], flush)
			f := requireProblems(t, runDoctorCommand(t, nil, 0, ""), "warning addresses no_address")
			require.Equal(t, "siw0:1", f.Subject)
			requireRemedies(t, f, "shell", "dev iwarp0")
		})
	}
	t.Run("no address", func(t *testing.T) {
		onLinks(t, links, flush)
		f := requireProblems(t, runDoctorCommand(t, nil, 1, ""), "failed addresses no_address")
		requireRemedies(t, f, "shell", "dev roce0", "docker", "--network host", "kubernetes", "hostNetwork")
	})
	t.Run("port down", func(t *testing.T) {
		onLinks(t, links, "ip link set NETDEV down")
		for _, l := range links {
			l.await(t, "state", "DOWN")
		}
		f := requireProblems(t, runDoctorCommand(t, nil, 1, ""), "failed ports port_down")
		requireRemedies(t, f, "shell", "ip link set roce0 up")
	})
	t.Run("no device", func(t *testing.T) {
		onLinks(t, links, "rdma link delete DEVICE")
		testbed.Shell(t, links[0].raise())
		f := requireProblems(t, runDoctorCommand(t, nil, 1, ""), "failed devices no_device")
		requireRemedies(t, f, "shell", "TCP is faster than soft-RoCE")

		follow(t, f, "rdma link add")
		requireProblems(t, runDoctorCommand(t, nil, 0, ""))
	})

	// Other tests share the guest, so it must be whole again.
	restore()
	report := runDoctorCommand(t, asNobody("8388608"), 0, "")
	requireProblems(t, report)
	require.Equal(t, len(links), strings.Count(report.String(), ": checked data"))
}

// Host 1 listens behind one firewall after another, and host 2 asks the doctor.
func TestTwoHostsDoctorNamesWhatBlocksThePath(t *testing.T) {
	host := testbed.Host(t)
	if host == 1 {
		_, stdout, _ := startCommand(t, "pingpong --listen :18516 --rdma-port 18517")
		require.True(t, stdout.Scan())
	}
	const greeted = localChecks + " tcp hello peer_rdma route"
	for _, c := range []struct {
		name, device, drop string
		passed, complaint  string
		says               string
	}{
		{"RoCE", "rxe0", "", greeted + " connect proof", "", "RoCE v2"},
		{"UDP 4791", "rxe0", "udp dport 4791", greeted, "failed connect roce_blocked", "drops UDP 4791"},
		{"large packets", "rxe0", "udp dport 4791 meta length gt 1500", greeted + " connect", "failed proof path_mtu", "MTU"},
		{"iWARP", "siw0", "", greeted + " connect proof", "", "over iWARP"},
		{"RDMA port", "siw0", "tcp dport 18517", greeted, "failed connect iwarp_blocked", "blocks TCP 18517"},
	} {
		if !slices.Contains(testbed.Devices(t), c.device) {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			if host == 1 && c.drop != "" {
				testbed.Shell(t, `nft "add table inet doctor; add chain inet doctor in { type filter hook input priority 0; }; `+
					`add rule inet doctor in `+c.drop+` drop"`)
				defer testbed.Shell(t, "nft delete table inet doctor")
			}
			testbed.Meet(t, "ready")
			defer testbed.Meet(t, "done")
			if host == 1 {
				return
			}
			status, complaints := 0, []string(nil)
			if c.complaint != "" {
				status, complaints = 1, []string{c.complaint}
			}
			address := map[string]string{"rxe0": "192.0.2.1:18516", "siw0": "198.51.100.1:18516"}[c.device]
			report := runDoctorCommand(t, nil, status, "--device "+c.device+" "+address)
			requireProblems(t, report, complaints...)
			require.Equal(t, c.passed, passedChecks(report))
			require.Contains(t, report.String(), c.says)
		})
	}
}

func TestTwoHostsDoctorProvesEachRail(t *testing.T) {
	links, host := testbed.TwoRails(t), testbed.Host(t)
	if host == 1 {
		_, stdout, _ := startCommand(t, "pingpong --listen :18520")
		require.True(t, stdout.Scan())
		narrow := links[0].DropLarge()
		testbed.Shell(t, narrow.Cause)
		defer testbed.Shell(t, narrow.Mend)
	}
	testbed.Meet(t, "ready")
	defer testbed.Meet(t, "done")
	if host == 1 {
		return
	}
	report := runDoctorCommand(t, nil, 0, "--device rxe0,rxe1 192.0.2.1:18520")
	require.Equal(t, "rxe0:1", requireProblems(t, report, "warning rails path_mtu").Subject)
	require.Contains(t, report.String(), "rxe1:1: the rail to the peer's rxe1:1 runs at ")
}

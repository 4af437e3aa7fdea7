//go:build compat

package compat_test

import (
	"fmt"
	"os/exec"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/compat/status"
	"github.com/verbline/verbline/internal/testbed"
)

func TestInteropOnRDMA(t *testing.T) {
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachPairing(t, func(t *testing.T, p pairing) {
			flags := "-mode rdma -device " + link.Device
			both := p.connect(t, link.Addr(1).String(), flags, flags)
			both.roundOnRDMA(t, link.Device)
			both.close(t)
		})
	})
}

// Both devices are on offer. Release 1 knows nothing of rails, so the one that TCP reached wins.
func TestInteropWithSeveralPorts(t *testing.T) {
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachPairing(t, func(t *testing.T, p pairing) {
			both := p.connect(t, link.Addr(1).String(), "-mode rdma", "-mode rdma")
			both.roundOnRDMA(t, link.Device)
			both.close(t)
		})
	})
}

// Release 1 has no shared memory, and ignores both the variable and the proposal.
func TestInteropWithSharedMemorySwitchedOn(t *testing.T) {
	t.Setenv("VERBLINE_SHARED_MEMORY", "1")
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachPairing(t, func(t *testing.T, p pairing) {
			flags := "-mode auto -device " + link.Device
			both := p.connect(t, link.Addr(1).String(), flags, flags)
			both.roundsUntil(t, "every connection is on RDMA", func(c status.Conn) bool { return c.RDMA })
			both.roundOnRDMA(t, link.Device)
			both.close(t)
		})
	})
}

// The handshake differs with the end that declines RDMA.
func TestInteropOnTCP(t *testing.T) {
	for _, modes := range []struct{ dialler, listener string }{{"tcp", "tcp"}, {"auto", "tcp"}, {"tcp", "auto"}} {
		t.Run(modes.dialler+" to "+modes.listener, func(t *testing.T) {
			eachPairing(t, func(t *testing.T, p pairing) {
				both := p.connect(t, "127.0.0.1", "-mode "+modes.dialler, "-mode "+modes.listener)
				both.roundOnTCP(t)
				both.close(t)
			})
		})
	}
}

func TestInteropThroughADeletedDevice(t *testing.T) {
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachRelease(t, func(t *testing.T, release build) {
			failOverAndReturn(t, release, link, func(int) testbed.Fault { return link.Remove() })
		})
	})
}

// Nothing announces dropped packets, so the peers must find the fault by probing each
// other. Within one guest only siw passes the firewboth.
func TestInteropThroughDroppedPackets(t *testing.T) {
	link, _ := testbed.LinkOf("siw0")
	eachRelease(t, func(t *testing.T, release build) { failOverAndReturn(t, release, link, link.Drop) })
}

// nextRDMAPort gives each listener a port that no earlier connection lingers on.
var nextRDMAPort = 7700

// failOverAndReturn takes both pairings to TCP and back under traffic, and then closes them on RDMA.
func failOverAndReturn(t *testing.T, release build, link testbed.GuestLink, faultAt func(rdmaPort int) testbed.Fault) {
	for _, p := range pairings(release) {
		t.Run(p.String(), func(t *testing.T) {
			nextRDMAPort++
			flags := "-device " + link.Device
			both := p.connect(t, link.Addr(1).String(), flags, fmt.Sprint(flags, " -rdma-port ", nextRDMAPort))
			both.roundOnRDMA(t, link.Device)

			mend := inflict(t, faultAt(nextRDMAPort))
			both.roundsUntil(t, "every connection is on TCP", func(c status.Conn) bool { return !c.RDMA && c.Failovers > 0 })
			both.roundOnTCP(t)

			mend()
			both.roundsUntil(t, "every connection is back on RDMA", func(c status.Conn) bool { return c.RDMA })
			both.roundOnRDMA(t, link.Device)
			both.close(t)
		})
	}
}

// inflict causes a fault in the background, so that it strikes during a round. It
// lasts until mend is called or the test ends.
func inflict(t *testing.T, fault testbed.Fault) (mend func()) {
	testbed.Guest(t)
	cause := exec.Command("sh", "-ec", fault.Cause)
	cause.Stderr = t.Output()
	require.NoError(t, cause.Start())
	mend = sync.OnceFunc(func() {
		require.NoError(t, cause.Wait(), fault.Cause)
		testbed.Shell(t, fault.Mend)
	})
	t.Cleanup(mend)
	return mend
}

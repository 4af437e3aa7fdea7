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
			all := p.connect(t, link.Addr(1).String(), flags, flags)
			all.roundOnRDMA(t, link.Device)
			all.roundOnRDMA(t, link.Device)
			all.close(t)
		})
	})
}

// The handshake differs with the end that declines RDMA.
func TestInteropOnTCP(t *testing.T) {
	for _, modes := range []struct{ dialler, listener string }{{"tcp", "tcp"}, {"auto", "tcp"}, {"tcp", "auto"}} {
		t.Run(modes.dialler+" to "+modes.listener, func(t *testing.T) {
			eachPairing(t, func(t *testing.T, p pairing) {
				all := p.connect(t, "127.0.0.1", "-mode "+modes.dialler, "-mode "+modes.listener)
				all.roundOnTCP(t)
				all.roundOnTCP(t)
				all.close(t)
			})
		})
	}
}

func TestInteropThroughADeletedDevice(t *testing.T) {
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachRelease(t, func(t *testing.T, release build) {
			eachFailover(t, release, link, func(int) testbed.Fault { return link.Remove() })
		})
	})
}

// Nothing announces dropped packets, so the peers must find the fault by probing each
// other. Within one guest only siw passes the firewall.
func TestInteropThroughDroppedPackets(t *testing.T) {
	link, _ := testbed.LinkOf("siw0")
	eachRelease(t, func(t *testing.T, release build) { eachFailover(t, release, link, link.Drop) })
}

// nextRDMAPort gives each listener a port that no earlier connection lingers on.
var nextRDMAPort = 7700

// eachFailover takes both pairings to TCP and back under traffic, and then closes them on RDMA.
func eachFailover(t *testing.T, release build, link testbed.GuestLink, faultAt func(rdmaPort int) testbed.Fault) {
	for _, p := range pairings(release) {
		t.Run(p.String(), func(t *testing.T) {
			nextRDMAPort++
			flags := "-device " + link.Device
			all := p.connect(t, link.Addr(1).String(), flags, fmt.Sprint(flags, " -rdma-port ", nextRDMAPort))
			all.roundOnRDMA(t, link.Device)

			mend := inflict(t, faultAt(nextRDMAPort))
			all.roundsUntil(t, "all is on TCP", func(c status.Conn) bool { return !c.RDMA && c.Failovers > 0 })
			all.roundOnTCP(t)

			mend()
			all.roundsUntil(t, "all is back on RDMA", func(c status.Conn) bool { return c.RDMA })
			all.roundOnRDMA(t, link.Device)
			all.close(t)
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

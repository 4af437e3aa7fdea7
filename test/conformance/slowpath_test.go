package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

// Soft-iWARP completes a request once TCP has it, and may have lent TCP its pages.
// Packets that are held up show whether those are written to again too soon.
func TestGuestDelayedPacketsKeepTheirBytes(t *testing.T) {
	testbed.Shell(t, "tc qdisc add dev lo root netem delay 10ms")
	t.Cleanup(func() { testbed.Shell(t, "tc qdisc del dev lo root") })
	testbed.EachDevice(t, func(t *testing.T, device string) {
		a, b := rig.OnDevice(t, device, rig.Strict).Pair()
		for _, size := range []int{16 * KiB, 128 * KiB} {
			require.NoError(t, rig.Exchange(a, b, MiB, size), "in writes of %d", size)
		}
	})
}

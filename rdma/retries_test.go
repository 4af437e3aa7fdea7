package rdma

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rnr"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

func TestRetriesLastForThePathTimeout(t *testing.T) {
	for d := 100 * time.Millisecond; d < 12*time.Hour; d += d / 17 {
		timeout, count := retriesFor(d)
		interval := ackUnit << timeout
		require.LessOrEqual(t, count, uint8(6), "seven is for ever on soft-RoCE")
		require.GreaterOrEqual(t, time.Duration(count+1)*interval, d)
		require.Less(t, time.Duration(count)*interval, d, "the probe must not come before the last resend")
		require.GreaterOrEqual(t, time.Duration(count)*interval, d/4*3)
	}
	for d, want := range map[time.Duration][2]uint8{
		-1: {15, 6}, 0: {15, 6}, 1: {1, 0}, 939 * time.Millisecond: {15, 6}, 30 * time.Second: {20, 6}, math.MaxInt64: {31, 6},
	} {
		timeout, count := retriesFor(d)
		assert.Equal(t, want, [2]uint8{timeout, count}, "%v", d)
	}
}

func TestInfiniBandKeepsThePathRecordsTimeout(t *testing.T) {
	onQIB(t, func(r *rig) {
		r.connect()
		for _, attr := range append(r.clientSim.QPs(), r.serverSim.QPs()...) {
			assert.EqualValues(r, 17, attr.Timeout)
		}
	})
}

func TestOutsideTestsAMissingReceiveIsRetriedBriefly(t *testing.T) {
	require.True(t, rnr.NoRetries.Swap(false), "tests run without retries")
	defer rnr.NoRetries.Store(true)
	simulate(t, simdev.MLX5(), simdev.MLX5(), func(r *rig) {
		r.connect()
		r.connectByHand()
		for _, attr := range append(r.clientSim.QPs(), r.serverSim.QPs()...) {
			assert.Equal(r, [2]uint8{6, 12}, [2]uint8{attr.RNRRetry, attr.MinRNRTimer})
		}
	})
	simulate(t, simdev.IRDMA(), simdev.IRDMA(), func(r *rig) {
		r.connect()
		assert.Zero(r, r.clientSim.QPs()[0].RNRRetry, "iWARP has no such setting")
	})
}

func TestStopTakesEffectOnACutPath(t *testing.T) {
	eachProfile(t, func(r *rig) {
		client, _ := r.connect()
		r.fabric.Cut()
		client.Stop()
		assert.True(r, client.Stopped())
		assert.Equal(r, verbs.StateError, r.clientSim.QPs()[0].State)
	})
}

func TestPortsNameTheVersionOfRoCEThatConnectionsUse(t *testing.T) {
	simulate(t, simdev.MLX5(), simdev.MLX5(), func(r *rig) {
		ports, err := r.client.Ports(Selector{})
		require.NoError(r, err)
		client, _ := r.connect()
		assert.Equal(r, "RoCE v2", client.Port().Protocol)
		assert.Equal(r, "RoCE v2", ports[0].Protocol)
	})
}

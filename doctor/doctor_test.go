package doctor

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

func TestEnvironmentCountsAsItDoesForATransport(t *testing.T) {
	t.Setenv("VERBLINE_MODE", "TCP")
	t.Setenv("VERBLINE_DEVICE", "absent0:2")
	var e exam
	require.True(t, e.settings())
	assert.Equal(t, "warning settings disabled", complaints(e.findings))
	assert.Equal(t, "absent0:2", portName(e.selector))
	assert.False(t, Run(t.Context(), conn.Config{}, "").OK)

	t.Setenv("VERBLINE_MODE", "fast")
	report := Run(t.Context(), conn.Config{}, "")
	assert.False(t, report.OK)
	assert.Equal(t, "failed settings bad_setting", complaints(report.Findings))
}

type corrupting struct{ net.Conn }

func (c corrupting) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	p[0] ^= 1
	return n, err
}

func TestLoopbackNoticesAChangedBit(t *testing.T) {
	a, b := net.Pipe()
	defer a.Close()
	require.NoError(t, sendAndCompare(a, b, 4096))
	require.ErrorContains(t, sendAndCompare(a, corrupting{b}, 4096), "changed")
}

func TestReportPrintsSharedRemediesOnce(t *testing.T) {
	d := diagnosis{"why", []Remedy{shell("one", "two"), docker("three")}}
	var e exam
	e.pass(checkDevices, "", "fine")
	e.fail(checkPorts, "a:1", d, "bad")
	e.fail(checkPorts, "b:1", d, "worse")
	assert.Equal(t, `ok       devices      fine
failed   ports        a:1: bad [why]
failed   ports        b:1: worse [why]
           shell:       one
                        two
           docker:      three

RDMA does not work. Start with the first failure.
`, Report{Findings: e.findings}.String())
}

func TestDeviceRunFollowsItsConfigAndItsContext(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		report := Run(t.Context(), conn.Config{Device: device}, "")
		assert.True(t, report.OK, "%s", report)

		report = Run(t.Context(), conn.Config{Device: device, MaxPinned: 4096}, "")
		assert.False(t, report.OK)
		assert.Contains(t, complaints(report.Findings), "failed loopback budget", "%s", report)

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		report = Run(ctx, conn.Config{Device: device}, "")
		assert.False(t, report.OK)
		assert.Contains(t, complaints(report.Findings), "failed loopback interrupted", "%s", report)
	})
}

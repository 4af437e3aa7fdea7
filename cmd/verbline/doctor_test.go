package main

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/doctor"
	"github.com/verbline/verbline/internal/testbed"
)

// runDoctorCommand runs the doctor, and requires that its status, its verdict and its
// findings agree.
func runDoctorCommand(t *testing.T, c confinement, status int, args string) (report doctor.Report) {
	t.Helper()
	stdout, _ := c.run(t, status, "doctor --json "+args)
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	t.Logf("verbline doctor %s\n%s", args, report)
	require.Equal(t, status == 0, report.OK)
	require.Equal(t, !report.OK, slices.ContainsFunc(report.Findings, func(f doctor.Finding) bool { return f.Status == doctor.Failed }))
	return report
}

// requireProblems requires exactly these warnings and failures, each given as
// "status check cause", however many subjects share it. It returns the first.
func requireProblems(t *testing.T, report doctor.Report, want ...string) (first doctor.Finding) {
	t.Helper()
	var got []string
	for _, f := range report.Findings {
		if f.Status == doctor.Warning || f.Status == doctor.Failed {
			require.NotEmpty(t, f.Remedies)
			got = append(got, string(f.Status)+" "+f.Check+" "+f.Cause)
			if len(got) == 1 {
				first = f
			}
		}
	}
	require.Equal(t, want, slices.Compact(got))
	return first
}

func passedChecks(report doctor.Report) string {
	var checks []string
	for _, f := range report.Findings {
		if f.Status == doctor.Passed {
			checks = append(checks, f.Check)
		}
	}
	return strings.Join(slices.Compact(checks), " ")
}

const localChecks = "libraries devices permissions providers ports addresses mtu memory loopback sharing"

func TestDoctorFailsWithoutItsDevice(t *testing.T) {
	stdout, stderr := runCommand(t, 1, "doctor --device absent0")
	require.Regexp(t, `(?m)^failed +(libraries|devices) .*\]\n +shell: +\S`, stdout)
	require.Contains(t, stdout, "RDMA does not work")
	require.Regexp(t, `^verbline doctor: the check (libraries|devices) failed: \w+\n$`, stderr)
}

func TestDoctorKeepsItsJSONFields(t *testing.T) {
	t.Setenv("VERBLINE_TRAFFIC_CLASS", "256")
	stdout, _ := runCommand(t, 1, "doctor --json")
	require.Regexp(t, `^\{"ok":false,"findings":\[\{"check":"settings","status":"failed","cause":"bad_setting",`+
		`"summary":".*VERBLINE_TRAFFIC_CLASS.*","remedies":\[\{"where":"shell","text":".+"\}\]\}\]\}\n$`, stdout)
}

func TestDoctorRefusesMistakes(t *testing.T) {
	for args, want := range map[string]string{
		"node1": "HOST:PORT", "127.0.0.1:1 127.0.0.1:2": "one address", "--device rxe0:0": "is not a device", "--mode tcp": "not defined",
	} {
		stdout, stderr := runCommand(t, 2, "doctor "+args)
		require.Empty(t, stdout)
		require.Contains(t, stderr, want)
	}
}

func TestDeviceDoctorFindsAHealthyHostAndPeer(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		_, address := startListener(t, "--device "+device)
		report := runDoctorCommand(t, nil, 0, "--device "+device+" "+address)
		require.Equal(t, localChecks+" tcp hello peer_rdma route connect proof", passedChecks(report))
		require.Regexp(t, `loopback +`+device+`:\d+: checked data .*: [1-9]\d* KiB eagerly`, report.String())
		require.Contains(t, report.String(), "through "+device+":")
	})
}

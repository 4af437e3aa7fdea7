//go:build compat

package compat_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/doctor"
	"github.com/verbline/verbline/internal/testbed"
)

// serve starts the build's benchmark listener, and returns its address.
func (b build) serve(t *testing.T, host, flags string) string {
	listener := b.start(t, "verbline pingpong --listen "+host+":0 "+flags)
	return strings.TrimPrefix(listener.readLine(t), "listening on ")
}

// measure runs a checked benchmark, and requires that the transport and device carried all of it.
func (b build) measure(t *testing.T, args, transport, device string) {
	t.Helper()
	output := b.run(t, 0, "verbline "+args+" -c -i 2 -x 1 --json --mode "+transport)
	require.NotEmpty(t, output, args)
	for line := range strings.Lines(output) {
		var row bench.Row
		require.NoError(t, json.Unmarshal([]byte(line), &row), args)
		require.True(t, row.Checked, args)
		require.Equal(t, []string{transport, device}, []string{row.Transport, row.Device}, args)
	}
}

// benchmarkRuns lists the arguments for each of the build's benchmarks, on each API that works over TCP.
func (b build) benchmarkRuns(t *testing.T) (runs []string) {
	for _, command := range b.commands(t) {
		help := b.run(t, 0, "verbline "+command+" --help")
		// A third rank makes the clients of a collective dial each other too.
		var ranks string
		if strings.Contains(help, "--ranks ") {
			ranks = " --ranks 3 --ranks-per-process 2"
		}
		for _, apis := range submatches(`--api .*\[(.*)\]`, help) {
			for api := range strings.FieldsSeq(apis) {
				if api != string(bench.Verbs) {
					runs = append(runs, command+" --api "+api+ranks)
				}
			}
		}
	}
	require.NotEmpty(t, runs)
	return runs
}

func TestControlProtocolRunsEveryBenchmark(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		runs := release.benchmarkRuns(t)
		for _, p := range pairings(release) {
			t.Run(p.String(), func(t *testing.T) {
				address := p.listener.serve(t, "127.0.0.1", "--mode tcp")
				for _, args := range runs {
					p.dialler.measure(t, args+" -m 8:8 "+address, "tcp", "")
				}
			})
		}
	})
}

// A release's listener either runs each of today's benchmarks, or is named as the reason why not.
func TestOlderListenerRefusesNewBenchmarksClearly(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		address := release.serve(t, "127.0.0.1", "--mode tcp")
		for _, args := range []string{"get-bw", "put-bw", "get-bw --scattered"} {
			line := args + " -m 8:8 " + address
			if slices.Contains(release.commands(t), strings.Fields(args)[0]) {
				today.measure(t, line, "tcp", "")
				continue
			}
			cmd := today.command(t, "verbline "+line+" --mode tcp")
			output, err := cmd.CombinedOutput()
			require.Equal(t, 1, cmd.ProcessState.ExitCode(), "%s: %v", args, err)
			require.Regexp(t, "the listener at "+address+": .* an older release", string(output))
		}
		today.measure(t, "get -m 8:8 "+address, "tcp", "")
	})
}

// The raw-verbs baseline has control messages and traffic of its own, which need a device.
func TestInteropOfBenchmarks(t *testing.T) {
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachPairing(t, func(t *testing.T, p pairing) {
			device := " --device " + link.Device
			address := p.listener.serve(t, link.Addr(1).String(), "--mode rdma"+device)
			for _, args := range []string{"pingpong --api verbs -m 64:64", "bw --api verbs -W 2 -m 128k:128k", "put --api buffers -m 8k:8k"} {
				p.dialler.measure(t, args+" "+address+device, "rdma", link.Device)
			}
		})
	})
}

// Each build's doctor examines the other's listener, and today's must pass every check that the release's does.
func TestInteropOfTheDoctor(t *testing.T) {
	eachLink(t, func(t *testing.T, link testbed.GuestLink) {
		eachRelease(t, func(t *testing.T, release build) {
			other := map[build]build{release: today, today: release}
			assertKept(t, release, func(b build) []string {
				address := other[b].serve(t, link.Addr(1).String(), "--device "+link.Device)
				output := b.run(t, 0, fmt.Sprintf("verbline doctor --json --device %s %s", link.Device, address))
				var report doctor.Report
				require.NoError(t, json.Unmarshal([]byte(output), &report))
				facts := jsonFields(t, output)
				for _, finding := range report.Findings {
					facts = append(facts, finding.Check+" "+string(finding.Status))
				}
				return facts
			})
		})
	})
}

package main

import (
	"fmt"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/internal/testbed"
)

// requireSweep runs a checked pingpong from 1 B to 4 MiB.
func requireSweep(t *testing.T, device, flags string) {
	rows := runForRows(t, "pingpong --mode rdma -c -i 2 -x 1 --device "+device+" "+flags)
	require.Len(t, rows, 23)
	for i, row := range rows {
		require.Equal(t, 1<<i, row.Size)
		require.Equal(t, []string{"rdma", device}, []string{row.Transport, row.Device})
		require.True(t, row.Checked)
		require.Zero(t, row.TCPBytes)
		requireCarried(t, row, row.Size > 48<<10)
	}
}

// requireCarried checks by which protocol all of a pingpong's payload went.
func requireCarried(t *testing.T, row bench.Row, byRendezvous bool) {
	const barrierBytes = 4 // Each of two barriers sends a byte each way.
	eager, rendezvous := int64(2*row.Iterations*row.Size), int64(0)
	if byRendezvous {
		eager, rendezvous = rendezvous, eager
	}
	require.Equal(t, rendezvous, row.RendezvousBytes, "%+v", row)
	require.GreaterOrEqual(t, row.EagerBytes, eager, "%+v", row)
	require.LessOrEqual(t, row.EagerBytes, eager+barrierBytes, "%+v", row)
}

func TestDevicePingpongAtEverySize(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) { requireSweep(t, device, "") })
}

func TestDeviceEagerLimitMovesTheSwitchToRendezvous(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		rows := runForRows(t, "pingpong --mode rdma -c -i 2 -x 1 -m 1k:2k --eager-limit 1k --device "+device)
		requireCarried(t, rows[0], false)
		requireCarried(t, rows[1], true)
	})
}

func TestDeviceComparisonDrawsThreeCurves(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		path := filepath.Join(t.TempDir(), "chart.svg")
		stdout, _ := runCommand(t, 0, "bw --compare -c -m 4 -i 2 -x 1 -W 4 --device "+device, "--svg", path)
		require.Regexp(t, `# Transport: RDMA, device `+device+`, port \d+, GID \S+, (RoCE v\d|iWARP|InfiniBand), MTU [1-9]\d+\n`, stdout)
		require.Contains(t, stdout, "# Transport: TCP")
		require.Contains(t, stdout, "# Transport: RDMA by raw verbs, device "+device)
		require.Regexp(t, `RDMA / Raw verbs\n(\d( +[\d.]+){5}\n){3}$`, stdout)
		require.Len(t, readChart(t, path), 3)
	})
}

func TestDeviceOnOneSideOnlyGivesTCPAndTheReason(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		_, address := startListener(t, "--device absent0")
		line := "pingpong -c -m 1 -i 2 --device " + device + " " + address
		row := runForRows(t, line+" --mode auto")[0]
		require.Equal(t, "tcp", row.Transport)
		require.Contains(t, row.Fallback, "absent0")
		_, stderr := runCommand(t, 1, line)
		require.Contains(t, stderr, "absent0")
	})
}

// Host 1 listens and host 2 runs the clients, on each device's own link.
func TestTwoHostsRunTheBenchmarks(t *testing.T) {
	const patience = 2 * testbed.Patience
	host := testbed.Host(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		address := map[string]string{"rxe0": "192.0.2.1:18515", "siw0": "198.51.100.1:18515"}[device]
		if host == 1 {
			listener, stdout, stderr := startCommand(t, fmt.Sprintf("pingpong --listen %s --device %s --shared-memory", address, device))
			defer time.AfterFunc(patience, func() { _ = listener.Process.Kill() }).Stop()
			for _, want := range []string{listening, "served pingpong", "served bw", "served alltoall", "served alltoall"} {
				if !stdout.Scan() {
					require.FailNow(t, "the listener never said "+want, "%v\n%s", listener.Wait(), stderr)
				}
				require.Contains(t, stdout.Text(), want)
			}
			return
		}
		require.Eventually(t, func() bool {
			c, err := net.DialTimeout("tcp", address, time.Second)
			return err == nil && c.Close() == nil
		}, patience, 100*time.Millisecond, "host 1 never listened")
		requireSweep(t, device, address)
		for _, line := range []string{"bw --api verbs -W 4", "alltoall -n 3 --ranks-per-process 2"} {
			rows := runForRows(t, fmt.Sprintf("%s -c -i 2 -x 1 -m 32k:128k --device %s %s", line, device, address))
			require.Len(t, rows, 3)
			require.Equal(t, "rdma", rows[2].Transport)
		}

		mixed := runForRows(t, fmt.Sprintf("alltoall -n 3 --ranks-per-process 2 --shared-memory -c -i 2 -x 1 -m 32k:32k --device %s %s", device, address))[0]
		require.Equal(t, "rdma+shm", mixed.Transport)
		require.GreaterOrEqual(t, mixed.SharedMemoryBytes, int64(2*2*32<<10))
		require.GreaterOrEqual(t, mixed.EagerBytes+mixed.RendezvousBytes, int64(2*4*32<<10))
		require.Contains(t, mixed.SharedMemoryFallback, "another host")
	})
}

package main

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"encoding/json"
	"encoding/xml"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/rdma"
)

// asCommandEnv makes the test binary behave as the command.
const asCommandEnv = "VERBLINE_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommandEnv) != "" {
		main()
	}
	os.Exit(m.Run())
}

// commandFor returns the command with the given line, split at spaces, and then args.
func commandFor(t *testing.T, line string, args ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), self, append(strings.Fields(line), args...)...)
	// The race detector would sleep for a second as each process exits.
	cmd.Env = append(os.Environ(), asCommandEnv+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

// runCommand runs the command, and requires that it ends with the given status.
func runCommand(t *testing.T, status int, line string, args ...string) (stdout, stderr string) {
	t.Helper()
	var out, errs bytes.Buffer
	cmd := commandFor(t, line, args...)
	cmd.Stdout, cmd.Stderr = &out, &errs
	err := cmd.Run()
	require.Equal(t, status, cmd.ProcessState.ExitCode(), "verbline %s: %v\n%s%s", line, err, &out, &errs)
	return out.String(), errs.String()
}

func runForRows(t *testing.T, line string) []bench.Row {
	t.Helper()
	stdout, _ := runCommand(t, 0, line, "--json")
	return parseRows(t, stdout)
}

func parseRows(t *testing.T, stdout string) (rows []bench.Row) {
	for object := range strings.Lines(stdout) {
		var row bench.Row
		require.NoError(t, json.Unmarshal([]byte(object), &row), object)
		rows = append(rows, row)
	}
	return rows
}

// startCommand leaves the command running until the test ends.
func startCommand(t *testing.T, line string) (cmd *exec.Cmd, stdout *bufio.Scanner, stderr *bytes.Buffer) {
	cmd, stderr = commandFor(t, line), new(bytes.Buffer)
	cmd.Stderr = stderr
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return cmd, bufio.NewScanner(pipe), stderr
}

func startListener(t *testing.T, flags string) (cmd *exec.Cmd, address string) {
	cmd, stdout, _ := startCommand(t, "pingpong --listen 127.0.0.1:0 "+flags)
	require.True(t, stdout.Scan())
	return cmd, strings.TrimPrefix(stdout.Text(), "listening on ")
}

// withoutRDMA returns flags under which this host has no device, and the reason.
func withoutRDMA(t *testing.T) (flags, reason string) {
	err := rdma.System().Usable(rdma.Selector{})
	if err == nil {
		flags, err = " --device absent0", rdma.System().Usable(rdma.Selector{Device: "absent0"})
	}
	require.Error(t, err)
	return flags, err.Error()
}

func TestWithoutADevicePingpongRunsOnTCPAndSaysWhy(t *testing.T) {
	flags, reason := withoutRDMA(t)
	stdout, stderr := runCommand(t, 0, "pingpong -c -i 2 -x 0"+flags)
	require.Empty(t, stderr)
	lines := strings.Split(strings.TrimSpace(stdout), "\n")
	require.Len(t, lines, 4+23)
	require.Contains(t, lines[1], "# Transport: TCP (")
	require.Contains(t, lines[1], reason)
	require.Regexp(t, `^# Size +Latency \(us\) +Median \(us\) +p99 \(us\)$`, lines[3])
	require.Regexp(t, `^1( +\d+\.\d\d){3}$`, lines[4])
	require.Regexp(t, `^4194304( +\d+\.\d\d){3}$`, lines[26])
}

func TestWithoutADeviceInsistingOnRDMAFailsWithTheReason(t *testing.T) {
	flags, reason := withoutRDMA(t)
	_, address := startListener(t, "")
	for _, line := range []string{
		"pingpong --mode rdma", "alltoall -n 4 --mode rdma", "bw --compare", "bw --api verbs",
		"pingpong " + address, // A peer's address insists by default.
	} {
		stdout, stderr := runCommand(t, 1, line+flags)
		require.Empty(t, stdout, line)
		require.Contains(t, stderr, reason, line)
	}
}

func TestListenerTakesItsSettingsFromEachClient(t *testing.T) {
	_, address := startListener(t, "-m 1")
	rows := runForRows(t, "bw "+address+" --mode tcp -m 1k:4KiB -W 5 -i 3")
	require.Len(t, rows, 3)
	require.Equal(t, []int{4096, 5, 3}, []int{rows[2].Size, rows[2].Window, rows[2].Iterations})
	require.Len(t, runForRows(t, "alltoall --mode tcp -n 3 --ranks-per-process 2 -m 2 -i 1 -c "+address), 2)
}

func TestRanksRunAsLocalProcesses(t *testing.T) {
	rows := runForRows(t, "alltoall --mode tcp -n 8 --ranks-per-process 3 -m 64:64 -i 2 -x 1 -c")
	require.Len(t, rows, 1)
	require.Equal(t, 8, rows[0].Ranks)
}

func TestTableOfAOneSidedBenchmarkNamesItsAPIAndCounters(t *testing.T) {
	stdout, _ := runCommand(t, 0, "put --mode tcp --api buffers -c -m 8:8 -i 2 --counters")
	require.Contains(t, stdout, "# API: buffers\n")
	require.Regexp(t, `Rendezvous +Direct +One-sided +Bytes copied +Credit stalls +Allocations\n8( +[\d.]+){11}\n$`, stdout)
}

func TestOutputOfBatchesSaysHowThePiecesLie(t *testing.T) {
	for _, name := range []string{"get-bw", "put-bw"} {
		line := name + " --mode tcp -c -m 8:8 -i 2 -W 5"
		stdout, _ := runCommand(t, 0, line)
		require.Regexp(t, `# Window: 5, connections: 1\n# Pieces: in order\n.*\n# Size +Bandwidth \(MB/s\).*\n8( +[\d.]+){3}\n$`, stdout)
		stdout, _ = runCommand(t, 0, line, "--scattered")
		require.Contains(t, stdout, "# Pieces: scattered\n")
		require.True(t, runForRows(t, line+" --scattered")[0].Scattered)
	}
}

func TestKilledListenerEndsTheClient(t *testing.T) {
	listener, address := startListener(t, "")
	client, stdout, stderr := startCommand(t, "pingpong --mode tcp --json "+address)
	require.True(t, stdout.Scan(), "a row comes while the run goes on")
	require.NoError(t, listener.Process.Kill())
	require.Error(t, client.Wait())
	require.Contains(t, stderr.String(), "the listener at "+address)

	_ = listener.Wait()
	_, complaint := runCommand(t, 1, "pingpong --mode tcp "+address)
	require.Contains(t, complaint, "refused")
}

func TestChildEndsWithItsParent(t *testing.T) {
	child := commandFor(t, "pingpong --listen 127.0.0.1:0")
	child.Env = append(child.Env, childEnv+"=1")
	stdout, err := child.Output() // Its input is at an end, as a dead parent leaves it.
	require.NoError(t, err)
	require.Contains(t, string(stdout), listening)
}

func TestJSONAndCSVKeepTheirFields(t *testing.T) {
	common := "benchmark api transport size iterations window connections ranks checked failover eager_transfers eager_bytes " +
		"rendezvous_transfers rendezvous_bytes direct_transfers direct_bytes one_sided_transfers one_sided_bytes " +
		"tcp_transfers tcp_bytes bytes_copied credit_stalls allocations "
	for name, fields := range map[string]string{
		"pingpong": "latency_us median_us p99_us",
		"get-bw":   "mb_per_s median_mb_per_s p99_mb_per_s messages_per_s",
		"bw":       "mb_per_s median_mb_per_s p99_mb_per_s messages_per_s",
	} {
		line := name + " --mode tcp -m 8:8 -i 3"
		stdout, _ := runCommand(t, 0, line, "--json")
		var object map[string]json.RawMessage
		require.NoError(t, json.Unmarshal([]byte(stdout), &object))
		require.Equal(t, `"tcp"`, string(object["transport"]))

		stdout, _ = runCommand(t, 0, line, "--csv")
		records, err := csv.NewReader(strings.NewReader(stdout)).ReadAll()
		require.NoError(t, err)
		require.Len(t, records, 2)
		require.Equal(t, []string{name, string(parse(t, name).plan.API), "tcp", "8", "3"}, records[1][:5])
		for _, field := range strings.Fields(common + fields) {
			require.Contains(t, object, field)
			require.Contains(t, records[0], field)
		}
	}
}

// readChart returns the points of each curve in an SVG file.
func readChart(t *testing.T, path string) (curves [][]string) {
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	var chart struct {
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"g>polyline"`
	}
	require.NoError(t, xml.Unmarshal(data, &chart))
	require.NotContains(t, string(data), "NaN")
	for _, line := range chart.Lines {
		curves = append(curves, strings.Fields(line.Points))
	}
	return curves
}

func TestChartHasAPointForEachSize(t *testing.T) {
	for sizes, points := range map[string]int{"64:64": 1, "16": 5} {
		path := filepath.Join(t.TempDir(), "chart.svg")
		runCommand(t, 0, "bw --mode tcp -i 2 -m "+sizes, "--svg", path)
		curves := readChart(t, path)
		require.Len(t, curves, 1)
		require.Len(t, curves[0], points)
	}
}

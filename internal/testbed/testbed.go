// Package testbed is what verbline's tests share: the machine that they may use,
// checked data, and child processes. docs/testing.md has the conventions.
package testbed

import (
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Patience bounds waits that only a defect makes long.
const Patience = 90 * time.Second

// Devices returns the real devices to test on, and skips the test if it was
// given none.
func Devices(tb testing.TB) []string {
	names := os.Getenv("VERBLINE_TEST_DEVICES")
	if names == "" {
		tb.Skip("VERBLINE_TEST_DEVICES names no device")
	}
	return strings.Split(names, ",")
}

// EachDevice runs test as a subtest for each of [Devices].
func EachDevice(t *testing.T, test func(t *testing.T, device string)) {
	for _, device := range Devices(t) {
		t.Run(device, func(t *testing.T) { test(t, device) })
	}
}

// Guest skips a test that changes the machine, unless that is a guest.
func Guest(tb testing.TB) {
	if os.Getenv("VERBLINE_TEST_GUEST") != "1" {
		tb.Skip("this changes the machine, so it runs only in a guest")
	}
}

// Host returns which of two guests this is, 1 or 2, and skips the test elsewhere.
func Host(tb testing.TB) int {
	host := os.Getenv("VERBLINE_TEST_HOST")
	if host != "1" && host != "2" {
		tb.Skip("this runs only between two guests")
	}
	return int(host[0] - '0')
}

// Shell runs a script in a guest, and returns what it printed.
func Shell(tb testing.TB, script string) string {
	tb.Helper()
	Guest(tb)
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(tb, err, "%s: %s", script, out)
	return string(out)
}

// TCPPair returns both ends of a kernel connection on loopback, for the caller to close.
func TCPPair(tb testing.TB) (dialled, accepted net.Conn) {
	tb.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	defer l.Close()
	dialled, err = net.Dial("tcp", l.Addr().String())
	require.NoError(tb, err)
	accepted, err = l.Accept()
	require.NoError(tb, err)
	return dialled, accepted
}

// Eventually waits for a condition that no event announces.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for began := time.Now(); !holds(); time.Sleep(2 * time.Millisecond) {
		require.Less(tb, time.Since(began), Patience, "waiting until %s", what)
	}
}

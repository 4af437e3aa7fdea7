//go:build linux && cgo

package verbs

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// libibverbs loads its providers once. With one descriptor it can list their folder,
// and can read none of the files in it.
func TestDeviceIsFoundAfterDescriptorsRanOutInMidScan(t *testing.T) {
	const childEnv = "VERBLINE_TEST_SHORT_SCAN"
	want := os.Getenv("VERBLINE_TEST_DEVICES")
	if want == "" {
		t.Skip("VERBLINE_TEST_DEVICES names no device")
	}
	if os.Getenv(childEnv) == "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), childEnv+"=1")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}

	driver, err := System()
	require.NoError(t, err)
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: 64}))
	var held []int
	for fd, err := openInert(); err == nil; fd, err = openInert() {
		held = append(held, fd)
	}
	require.NoError(t, syscall.Close(held[0]))
	list, free, err := scanDevices()
	require.NoError(t, err)
	require.Empty(t, list)
	free()
	for _, fd := range held[1:] {
		require.NoError(t, syscall.Close(fd))
	}

	names, err := driver.Devices()
	require.NoError(t, err)
	require.Subset(t, names, strings.Split(want, ","))
}

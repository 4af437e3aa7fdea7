//go:build linux && cgo

package verbs

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestMissingLibibverbsIsALoadError(t *testing.T) {
	for library, detail := range map[string]string{
		"libverbline-absent.so.1": "libverbline-absent.so.1",
		"libm.so.6":               "ibv_get_device_list",
	} {
		driver, err := newSystem(library, "librdmacm.so.1").load()
		assert.Nil(t, driver)
		var loadErr *LoadError
		require.ErrorAs(t, err, &loadErr)
		assert.Equal(t, library, loadErr.Library)
		assert.Contains(t, loadErr.Detail, detail)
	}
}

func TestMissingLibrdmacmFailsOnlyOpenCM(t *testing.T) {
	driver, err := newSystem("libibverbs.so.1", "libverbline-absent.so.1").load()
	require.NoError(t, err)
	_, err = driver.Devices()
	require.NoError(t, err)

	_, err = driver.OpenCM()
	var loadErr *LoadError
	require.ErrorAs(t, err, &loadErr)
	assert.Equal(t, "libverbline-absent.so.1", loadErr.Library)
}

func TestUnknownDeviceIsENODEV(t *testing.T) {
	driver, err := System()
	require.NoError(t, err)
	_, err = driver.Open("absent0")
	assert.Equal(t, syscall.ENODEV, err)
}

func TestEveryWayOfFailingGivesAPositiveErrno(t *testing.T) {
	assert.NoError(t, check(0, syscall.ENOENT))
	assert.Equal(t, syscall.EINVAL, check(22, syscall.ENOENT))
	assert.Equal(t, syscall.EINVAL, check(-22, nil))
	assert.Equal(t, syscall.ENOENT, check(-1, syscall.ENOENT))
	assert.Equal(t, ErrNoErrno, check(-1, nil))
	assert.Equal(t, ErrNoErrno, failure(nil))
}

// libibverbs warns once, in a process that is not root's and may lock 32 KiB or less.
func TestScanningPrintsNothing(t *testing.T) {
	const childEnv = "VERBLINE_TEST_QUIET"
	if os.Getenv(childEnv) == "" {
		child := exec.Command(os.Args[0], "-test.run=^TestScanningPrintsNothing$")
		child.Env = append(os.Environ(), childEnv+"=1", "IBV_SHOW_WARNINGS=1")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		assert.Empty(t, string(output))
		return
	}

	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{}))
	if os.Geteuid() == 0 {
		require.NoError(t, syscall.Seteuid(65534))
	}
	driver, err := System()
	require.NoError(t, err)
	_, err = driver.Devices()
	require.NoError(t, err)
	syscall.Exit(0) // before the testing package prints
}

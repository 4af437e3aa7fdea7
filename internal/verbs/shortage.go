//go:build linux && cgo

package verbs

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// The dynamic loader, libibverbs and librdmacm all take a file that they cannot open
// for one that is not there, and some remember that for good. So this package makes
// sure of descriptors before it lets them look, and checks again when they fail.

// workingDescriptors is the most that the libraries open at once to scan for devices,
// or to open one.
const workingDescriptors = 4

// shortage returns the errno that keeps n more descriptors from being opened, or nil.
func shortage(n int) error {
	for range n {
		fd, err := openInert()
		if IsShortage(err) {
			return err
		}
		if err == nil {
			defer discard(fd)
		}
	}
	return nil
}

// openInert returns a descriptor on which every read and write fails.
func openInert() (int, error) { return unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0) }

// discard closes a descriptor that has nothing to lose.
func discard(fd int) { _ = unix.Close(fd) }

// blameShortage returns err, unless a shortage is the likelier cause of it.
func blameShortage(err error) error {
	if err == nil || IsShortage(err) {
		return err
	}
	return cmp.Or(shortage(workingDescriptors), err)
}

const (
	deviceDir    = "/dev/infiniband"
	devicePrefix = "uverbs"

	// guessedDevices is how many numbers are tried when the folder cannot be read. The
	// kernel gives each device the lowest that is free.
	guessedDevices = 1024
)

// countDeviceFiles counts the files through which libibverbs could reach a device. It
// needs no descriptor.
func countDeviceFiles() (n int) {
	if _, err := os.Stat(deviceDir); errors.Is(err, fs.ErrNotExist) {
		return 0
	}
	entries, err := os.ReadDir(deviceDir)
	if err == nil {
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), devicePrefix) {
				n++
			}
		}
		return n
	}
	for i := range guessedDevices {
		if err := unix.Access(deviceDir+"/"+devicePrefix+strconv.Itoa(i), unix.F_OK); err == nil || IsShortage(err) {
			n++
		}
	}
	return n
}

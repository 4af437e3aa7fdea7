//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"os"
	"slices"
	"sync"
	"time"
)

// watchRemovals makes librdmacm let go of devices that are being removed.
//
// librdmacm keeps a device open for the life of the process, and with some drivers
// the removal waits until it is closed. Only a process that has an id on the device
// gets an event, so any other must check the device list now and then.
var watchRemovals = sync.OnceFunc(func() { lookForRemovals(deviceFiles()) })

func lookForRemovals(known []string) {
	time.AfterFunc(time.Second, func() {
		now := deviceFiles()
		if slices.ContainsFunc(known, func(name string) bool { return !slices.Contains(now, name) }) {
			C.vl_rescan()
		}
		lookForRemovals(now)
	})
}

func deviceFiles() (names []string) {
	entries, _ := os.ReadDir("/sys/class/infiniband_verbs") // Without it there are none.
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

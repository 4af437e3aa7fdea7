//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// watchRemovals makes librdmacm let go of devices that are being removed.
//
// librdmacm keeps a device open for the life of the process, and with some drivers
// the removal waits until it is closed. Only a process that has an id on the device
// gets an event, so any other must check the device list now and then.
var watchRemovals = sync.OnceFunc(func() {
	known, _ := kernelDevices() // After a shortage, the next look fills the list.
	lookForRemovals(known)
})

// rescanOwed is set while a shortage has put off a rescan.
var rescanOwed atomic.Bool

func lookForRemovals(known []string) {
	time.AfterFunc(time.Second, func() {
		now, err := kernelDevices()
		if IsShortage(err) {
			now = known
		}
		if rescanOwed.Load() || slices.ContainsFunc(known, func(name string) bool { return !slices.Contains(now, name) }) {
			rescan()
		}
		lookForRemovals(now)
	})
}

// rescan makes librdmacm look at the device list again. It then opens every device,
// with two descriptors each, and may write off for good one that it cannot open.
func rescan() {
	scanning.Lock()
	defer scanning.Unlock()
	short := shortage(workingDescriptors+2*countDeviceFiles()) != nil
	rescanOwed.Store(short)
	if !short {
		C.vl_rescan()
	}
}

// kernelDevices fails if the kernel has no RDMA support, and then there are none.
func kernelDevices() (names []string, err error) {
	entries, err := os.ReadDir("/sys/class/infiniband_verbs")
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

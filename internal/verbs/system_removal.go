//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// librdmacm opens a context of its own on each device that an id uses, and keeps it for
// the life of the process. With some drivers, removing the device waits until that is
// closed. rdma_get_devices would close it, but would open every other device for good.
// So the context's descriptors are closed here, and librdmacm frees the rest when it next
// looks at the device list.

// removalCheckEvery is how often to look for removals. Only a process that has an id
// on the device gets an event.
const removalCheckEvery = time.Second

// A cmContext is one of librdmacm's contexts.
type cmContext struct {
	context  *C.struct_ibv_context // It is valid only while commands is open on node.
	commands int
	node     uint64 // This is the number of the device file.
	entry    uint64 // This is the inode of node in sysfs, which a later device does not share.
	calls    int    // This many calls may be using its descriptors.
}

var cmContexts = struct {
	sync.Mutex
	byDescriptor map[int]*cmContext
	watching     bool
	released     bool // librdmacm may still list a device whose context was released.
}{byDescriptor: map[int]*cmContext{}}

// useContext records a context that an id holds, and keeps its descriptors open until done.
func useContext(context *C.struct_ibv_context) (done func()) {
	cmContexts.Lock()
	defer cmContexts.Unlock()
	fd := int(context.cmd_fd)
	c := cmContexts.byDescriptor[fd]
	if c == nil || c.context != context {
		c = &cmContext{context: context, commands: fd, node: deviceNode(fd)}
		if c.node == 0 {
			return func() {}
		}
		c.entry, _ = sysfsEntry(c.node)
		cmContexts.byDescriptor[fd] = c
	}
	if !cmContexts.watching {
		cmContexts.watching = true
		time.AfterFunc(removalCheckEvery, watchRemovals)
	}
	c.calls++
	return func() {
		cmContexts.Lock()
		defer cmContexts.Unlock()
		c.calls--
	}
}

// deviceNode returns the number of the character device that fd is open on, or 0.
func deviceNode(fd int) uint64 {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFCHR {
		return 0
	}
	return uint64(stat.Rdev) //nolint:unconvert // It is narrower on some systems.
}

func watchRemovals() {
	releaseRemoved()
	time.AfterFunc(removalCheckEvery, watchRemovals)
}

// releaseRemoved makes librdmacm let go of the devices that are being removed.
func releaseRemoved() {
	cmContexts.Lock()
	defer cmContexts.Unlock()
	for fd, c := range cmContexts.byDescriptor {
		entry, gone := sysfsEntry(c.node)
		switch {
		case c.calls > 0:
		case gone:
			c.release()
			cmContexts.released = true
			delete(cmContexts.byDescriptor, fd)
		case entry != 0 && entry != c.entry: // The removal did not wait, and another device has the number.
			delete(cmContexts.byDescriptor, fd)
		}
	}
}

// sysfsEntry returns the inode that stands for a character device, or 0 if that is not known.
func sysfsEntry(node uint64) (inode uint64, gone bool) {
	const nodes = "/sys/dev/char"
	var stat unix.Stat_t
	err := unix.Lstat(fmt.Sprintf("%s/%d:%d", nodes, unix.Major(node), unix.Minor(node)), &stat)
	return stat.Ino, errors.Is(err, syscall.ENOENT) && unix.Access(nodes+"/1:3", unix.F_OK) == nil // A sandbox may hide them all.
}

func (c *cmContext) release() {
	mayCloseContexts.Lock()
	defer mayCloseContexts.Unlock()
	if deviceNode(c.commands) != c.node {
		return // librdmacm has closed and freed it.
	}
	events := int(c.context.async_fd)
	c.context.cmd_fd, c.context.async_fd = -1, -1
	discard(events)
	discard(c.commands)
}

// mayCloseContexts is shared by the calls in which librdmacm may look at the device
// list, and so close a removed device's context. None of them waits for the network.
var mayCloseContexts sync.RWMutex

// cgroupCleared is when every device last opened for whyNoContext. In a container that is
// given only some of the host's devices, it is asked again and again.
var cgroupCleared atomic.Pointer[time.Time]

const cgroupClearedFor = 5 * time.Second

// whyNoContext is called when the kernel has put an id on a device, and librdmacm has
// failed to open that. It returns EAGAIN if an rdma cgroup is the cause, and else nil.
func whyNoContext() error {
	if last := cgroupCleared.Load(); last != nil && time.Since(*last) < cgroupClearedFor {
		return nil
	}
	list, free, err := deviceList()
	if err != nil {
		return nil //nolint:nilerr // The cause stays unknown.
	}
	defer free()
	for _, dev := range list {
		if errors.Is(tryOpen(dev), syscall.EAGAIN) {
			return syscall.EAGAIN
		}
	}
	now := time.Now()
	cgroupCleared.Store(&now)
	rescanIfReleased()
	return nil
}

// tryOpen takes from dev what librdmacm does, and gives it back.
func tryOpen(dev *C.struct_ibv_device) error {
	defer setUpLane.enter(deviceName(dev)).leave()
	context, errno := C.ibv_open_device(dev)
	if context == nil {
		return failure(errno)
	}
	defer C.ibv_close_device(context)
	pd, errno := C.ibv_alloc_pd(context)
	if pd == nil {
		return failure(errno)
	}
	C.ibv_dealloc_pd(pd)
	return nil
}

// rescanIfReleased is the last resort on a kernel that names devices to librdmacm only
// by GUID, so that one that has come back is mistaken for its released self.
func rescanIfReleased() {
	cmContexts.Lock()
	defer cmContexts.Unlock()
	scanning.Lock()
	defer scanning.Unlock()
	// librdmacm may write off for good a device that it cannot open.
	if cmContexts.released && shortage(workingDescriptors+2*countDeviceFiles()) == nil {
		cmContexts.released = false
		C.vl_rescan()
	}
}

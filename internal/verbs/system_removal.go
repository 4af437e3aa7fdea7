//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// librdmacm opens a context of its own on each device that an id uses, and keeps it for
// the life of the process. With some drivers, removing the device waits until that is
// closed. rdma_get_devices would close it, but would open every other device for good.
// So the context's descriptors are replaced by inert ones, which librdmacm closes when
// it next looks at the device list.

// removalCheckEvery is how often to look for removals. Only a process that has an id
// on the device gets an event.
const removalCheckEvery = time.Second

// A cmContext is the descriptors of one of librdmacm's contexts.
type cmContext struct {
	commands, events int
	node             uint64 // This is the number of the device file.
}

var cmContexts = struct {
	sync.Mutex
	byName   map[string]cmContext
	watching bool
	released bool // librdmacm may still list a device whose context was released.
}{byName: map[string]cmContext{}}

// noteContext records a context that an id holds.
func noteContext(context *C.struct_ibv_context) {
	name := deviceName(context.device)
	noted := cmContext{commands: int(context.cmd_fd), events: int(context.async_fd)}
	noted.node = deviceNode(noted.commands)
	if noted.node == 0 {
		return
	}
	cmContexts.Lock()
	defer cmContexts.Unlock()
	cmContexts.byName[name] = noted
	if !cmContexts.watching {
		cmContexts.watching = true
		time.AfterFunc(removalCheckEvery, watchRemovals)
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
	for name, context := range cmContexts.byName {
		if context.removed() && context.release() == nil {
			delete(cmContexts.byName, name)
			cmContexts.released = true
		}
	}
}

func (c cmContext) removed() bool {
	const nodes = "/sys/dev/char"
	_, err := os.Lstat(fmt.Sprintf("%s/%d:%d", nodes, unix.Major(c.node), unix.Minor(c.node)))
	return errors.Is(err, fs.ErrNotExist) && unix.Access(nodes+"/1:3", unix.F_OK) == nil // A sandbox may hide them all.
}

func (c cmContext) release() error {
	inert, err := openInert()
	if err != nil {
		return err
	}
	defer discard(inert)
	mayCloseContexts.Lock()
	defer mayCloseContexts.Unlock()
	if deviceNode(c.commands) != c.node {
		return nil // librdmacm has closed it, and the numbers may be another's.
	}
	return errors.Join(unix.Dup3(inert, c.events, unix.O_CLOEXEC), unix.Dup3(inert, c.commands, unix.O_CLOEXEC))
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

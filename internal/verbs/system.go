//go:build linux && cgo

package verbs

/*
#cgo LDFLAGS: -ldl -lpthread
#include "shim.h"
*/
import "C"

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"unsafe"
)

// System returns the host's RDMA stack, loading libibverbs if that is not yet done.
// Without it, System fails with a [*LoadError]. Without librdmacm only
// [Driver.OpenCM] does. A shortage gives its errno, or [ErrNoDeviceFile].
// A static program gets [ErrStatic].
func System() (Driver, error) { return theSystem.load() }

var theSystem = newSystem("libibverbs.so.1", "librdmacm.so.1")

var isStatic = sync.OnceValue(func() bool { return bool(C.vl_is_static()) })

type system struct{ verbs, cm library }

func newSystem(verbsLibrary, cmLibrary string) *system {
	return &system{verbs: library{name: verbsLibrary, open: openVerbs}, cm: library{name: cmLibrary, open: openRDMACM}}
}

func (s *system) load() (Driver, error) {
	// A static program can dlopen, but the library then gets a second C library, whose
	// errno, heap and threads are not the program's.
	if isStatic() {
		return nil, ErrStatic
	}
	err := s.verbs.load()
	switch {
	case err == nil:
		return s, nil
	case IsShortage(err) && countDeviceFiles() == 0:
		return nil, ErrNoDeviceFile
	}
	return nil, err
}

func (*system) Devices() ([]string, error) {
	list, free, err := deviceList()
	if err != nil {
		return nil, err
	}
	defer free()
	var names []string
	for _, dev := range list {
		names = append(names, deviceName(dev))
	}
	return names, nil
}

func (*system) LacksInfiniBand(name string) bool {
	defer hostLane.enter("").leave()
	files, _ := filepath.Glob("/sys/class/infiniband/" + name + "/ports/*/link_layer")
	return len(files) > 0 && !slices.ContainsFunc(files, func(file string) bool {
		layer, err := os.ReadFile(file)
		return err != nil || strings.HasPrefix(string(layer), "InfiniBand")
	})
}

func (*system) Open(name string) (Device, error) {
	list, free, err := deviceList()
	if err != nil {
		return nil, err
	}
	defer free()
	for _, dev := range list {
		if deviceName(dev) == name {
			defer setUpLane.enter(name).leave()
			d, err := openDevice(dev)
			if opened, ok := d.(*device); ok && err == nil {
				C.vl_guard_doorbell(opened.context)
			}
			return d, blameShortage(err)
		}
	}
	return nil, syscall.ENODEV
}

func (s *system) OpenCM() (CM, error) {
	if err := s.cm.load(); err != nil {
		return nil, err
	}
	return openCM()
}

func (*system) Addresses() ([]AddressGroup, error) { return addresses.read() }

func (*system) Route(iface int, src, dst netip.Addr) Route {
	defer hostLane.enter("").leave()
	return findRoute(iface, src, dst)
}

func (*system) Ports() []PortSummary {
	defer hostLane.enter("").leave()
	return readPorts(os.DirFS("/sys/class/infiniband"))
}

func (*system) Memory() Memory { return processMemory() }

var (
	// scanning is held for each scan. scan.c runs one at a time anyway, but those who
	// wait there hold a thread.
	scanning sync.Mutex

	providersLoaded bool // loadProviders has run to its end. scanning guards it.
)

// deviceList scans for devices. Those not opened are valid until free is called. A
// list that a shortage may have cut short is an error.
func deviceList() (list []*C.struct_ibv_device, free func(), err error) {
	scanning.Lock()
	defer scanning.Unlock()
	files := countDeviceFiles()
	if err := shortage(workingDescriptors); err != nil {
		if files == 0 {
			return nil, func() {}, nil
		}
		return nil, nil, err
	}
	list, free, err = scanDevices()
	if err != nil || len(list) >= files {
		return list, free, err
	}

	// Either a device has no provider, or the descriptors ran out in mid-scan.
	free()
	if !providersLoaded {
		if err := loadProviders(); err != nil {
			return nil, nil, err
		}
		providersLoaded = true
	}
	list, free, err = scanDevices()
	if err == nil && len(list) < files {
		err = shortage(workingDescriptors)
		if err != nil {
			free()
		}
	}
	return list, free, err
}

func scanDevices() (list []*C.struct_ibv_device, free func(), err error) {
	var n C.int
	first, errno := C.vl_get_device_list(&n)
	switch {
	case first != nil:
		return unsafe.Slice(first, n), func() { C.ibv_free_device_list(first) }, nil
	case errors.Is(errno, syscall.ENOSYS): // The kernel has no RDMA support.
		return nil, func() {}, nil
	default:
		return nil, nil, blameShortage(failure(errno))
	}
}

func deviceName(dev *C.struct_ibv_device) string {
	return C.GoString(&dev.name[0])
}

// failure is the error of a call that returned NULL or -1. cgo clears errno
// before a call whose errno is asked for, so it is never stale.
func failure(errno error) error {
	if errno == nil {
		return ErrNoErrno
	}
	return errno
}

// check is the error of a library call that returns int. A failure may be the
// number, the number negated, or -1 with the number in errno.
func check(result C.int, errno error) error {
	if result == -1 {
		return failure(errno)
	}
	return shimError(max(result, -result))
}

// shimError is the error of a vl_ function.
func shimError(code C.int) error {
	switch code {
	case 0:
		return nil
	case C.VL_NO_ERRNO:
		return ErrNoErrno
	default:
		return syscall.Errno(code)
	}
}

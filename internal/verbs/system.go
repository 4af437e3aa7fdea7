//go:build linux && cgo

package verbs

/*
#cgo LDFLAGS: -ldl -lpthread
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"net/netip"
	"sync"
	"syscall"
	"unsafe"
)

// System returns the host's RDMA stack, loading its libraries on the first call.
// Without libibverbs it fails with a [*LoadError]. Without librdmacm only
// [Driver.OpenCM] does.
func System() (Driver, error) {
	return loadOnce()
}

var loadOnce = sync.OnceValues(func() (Driver, error) {
	return load("libibverbs.so.1", "librdmacm.so.1")
})

type system struct {
	cmErr error // It says why librdmacm did not load.
}

func load(verbsLibrary, cmLibrary string) (Driver, error) {
	verbsName, cmName := C.CString(verbsLibrary), C.CString(cmLibrary)
	defer C.free(unsafe.Pointer(verbsName))
	defer C.free(unsafe.Pointer(cmName))

	var detail [512]C.char
	if !C.vl_load_verbs(verbsName, &detail[0], C.size_t(len(detail))) {
		return nil, &LoadError{Library: verbsLibrary, Detail: C.GoString(&detail[0])}
	}
	s := &system{}
	if !C.vl_load_cm(cmName, &detail[0], C.size_t(len(detail))) {
		s.cmErr = &LoadError{Library: cmLibrary, Detail: C.GoString(&detail[0])}
	}
	return s, nil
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

func (*system) Open(name string) (Device, error) {
	list, free, err := deviceList()
	if err != nil {
		return nil, err
	}
	defer free()
	for _, dev := range list {
		if deviceName(dev) == name {
			return openDevice(dev)
		}
	}
	return nil, syscall.ENODEV
}

func (s *system) OpenCM() (CM, error) {
	if s.cmErr != nil {
		return nil, s.cmErr
	}
	defer watchRemovals()
	return openCM()
}

func (*system) Addresses() ([]netip.Addr, error) { return hostAddresses() }
func (*system) Memory() Memory                   { return processMemory() }

// deviceList scans for devices. Those not opened are valid until free is called.
func deviceList() (list []*C.struct_ibv_device, free func(), err error) {
	var n C.int
	first, errno := C.vl_get_device_list(&n)
	switch {
	case first != nil:
		return unsafe.Slice(first, n), func() { C.ibv_free_device_list(first) }, nil
	case errors.Is(errno, syscall.ENOSYS): // The kernel has no RDMA support.
		return nil, func() {}, nil
	default:
		return nil, nil, failure(errno)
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

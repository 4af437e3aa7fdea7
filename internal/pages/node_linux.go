package pages

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// With these flags, get_mempolicy returns the node of the page at an address.
const nodeOfAddress = 1 | 2

// Node returns the NUMA node of mem's first page, or -1 if the kernel does not say.
func Node(mem []byte) int {
	var node int32
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY,
		uintptr(unsafe.Pointer(&node)), 0, 0, uintptr(unsafe.Pointer(unsafe.SliceData(mem))), nodeOfAddress, 0)
	if errno != 0 {
		return -1
	}
	return int(node)
}

package rdma

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapMemory returns zeroed pages that Go's runtime will neither move nor give
// back to the kernel.
//
// A large mapping asks for huge pages, which are quicker to pin and take fewer of the
// card's translations. It is never rounded up to them, so it pins no more than it would
// without, and a tail that is too short for one stays in small pages.
func mapMemory(n int) ([]byte, error) {
	if n <= 0 {
		return nil, unix.EINVAL
	}
	align := pageSize
	if n >= hugePage {
		align = hugePage
	}
	mem, err := mapAligned(uintptr(n), uintptr(align))
	if err != nil {
		return nil, err
	}
	// Before Linux 5.9, a write after a fork moved the parent off its pinned page.
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil && err != unix.EINVAL {
		unmapMemory(mem)
		return nil, err
	}
	if n >= hugePage {
		_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // Small pages do as well, if more slowly.
	}
	return mem, nil
}

// mapAligned maps more than n bytes, and unmaps what lies outside the aligned part.
func mapAligned(n, align uintptr) ([]byte, error) {
	page := uintptr(os.Getpagesize())
	size, spare := (n+page-1)/page*page, align-page
	base, err := unix.MmapPtr(-1, 0, nil, size+spare, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	head := -uintptr(base) % align
	start := unsafe.Add(base, head)
	// A spare part that stays mapped is never touched, and costs only addresses.
	if head > 0 {
		_ = unix.MunmapPtr(base, head)
	}
	if head < spare {
		_ = unix.MunmapPtr(unsafe.Add(start, size), spare-head)
	}
	return unsafe.Slice((*byte)(start), n), nil
}

// unmapMemory undoes mapMemory. Call it once.
func unmapMemory(mem []byte) {
	_ = unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mem)), uintptr(len(mem)))
}

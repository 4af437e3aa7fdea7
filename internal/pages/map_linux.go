package pages

import (
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Map returns n bytes of new, zeroed pages.
//
// A large mapping asks for huge pages, which are quicker to pin and take fewer of the
// card's translations. It is never rounded up to them, so it pins no more than it would
// without, and a tail that is too short for one stays in small pages.
func Map(n int) ([]byte, error) {
	if n < Huge {
		return mapSmall(n)
	}
	mem, err := mapAligned(n, Huge)
	if err == nil {
		_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // Small pages do as well, if more slowly.
	}
	return mem, err
}

func mapSmall(n int) ([]byte, error) { return mapAligned(n, Size) }

// mapAligned maps more than n bytes, and unmaps what lies outside the aligned part.
func mapAligned(n, align int) ([]byte, error) {
	if n <= 0 {
		return nil, unix.EINVAL
	}
	page := uintptr(os.Getpagesize())
	size, spare := (uintptr(n)+page-1)/page*page, uintptr(align)-page
	base, err := unix.MmapPtr(-1, 0, nil, size+spare, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	head := -uintptr(base) % uintptr(align)
	start := unsafe.Add(base, head)
	// A spare part that stays mapped is never touched, and costs only addresses.
	if head > 0 {
		_ = unix.MunmapPtr(base, head)
	}
	if head < spare {
		_ = unix.MunmapPtr(unsafe.Add(start, size), spare-head)
	}

	// Before Linux 5.9, a write after a fork moved the parent off its pinned page.
	mem := unsafe.Slice((*byte)(start), n)
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil && err != unix.EINVAL {
		Unmap(mem)
		return nil, err
	}
	return mem, nil
}

// Unmap undoes [Map]. Call it once.
func Unmap(mem []byte) {
	_ = unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(mem)), uintptr(len(mem)))
}

// discard leaves whole pages mapped, and reading as zeros. Locked ones stay resident.
func discard(mem []byte) {
	if unix.Madvise(mem, unix.MADV_DONTNEED) != nil {
		clear(mem)
	}
}

// maxMappings returns how many the kernel allows a process.
func maxMappings() int {
	const usual = 65530
	text, _ := os.ReadFile("/proc/sys/vm/max_map_count")
	if n, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
		return n
	}
	return usual
}

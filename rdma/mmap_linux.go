package rdma

import "golang.org/x/sys/unix"

// mapMemory returns zeroed pages that Go's runtime will neither move nor give
// back to the kernel.
func mapMemory(n int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	// Before Linux 5.9, a write after a fork moved the parent off its pinned page.
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil && err != unix.EINVAL {
		unmapMemory(mem)
		return nil, err
	}
	return mem, nil
}

func unmapMemory(mem []byte) {
	_ = unix.Munmap(mem) // It fails only for a slice that Mmap did not return.
}

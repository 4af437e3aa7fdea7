package shm

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// seals keep a segment's size fixed and its pages in place. Without the third, its maker
// could punch holes in it, and its reader could write.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SEAL

// A segment is a mapping of a memory file. The zero value is none.
type segment struct {
	bytes   []byte
	account *account // It is nil for a segment of the peer's.
}

// makeSegment returns a segment to write to, and a descriptor for the peer, which the caller must close.
func makeSegment(a *account) (s segment, fd int, err error) {
	if err := a.take(); err != nil {
		return segment{}, -1, err
	}
	const name, flags = "verbline", unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err = unix.MemfdCreate(name, flags|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // Linux has that flag from 6.3, and may insist on it.
		fd, err = unix.MemfdCreate(name, flags)
	}
	if err != nil {
		a.refund()
		return segment{}, -1, systemError("memfd_create", err)
	}
	bytes, err := fillAndSeal(fd, a.size)
	if err != nil {
		a.refund()
		closeFile(fd)
		return segment{}, -1, err
	}
	return segment{bytes, a}, fd, nil
}

// fillAndSeal allocates every page now, so that a shortage is an error and not a SIGBUS.
func fillAndSeal(fd int, size int64) ([]byte, error) {
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(fd, 0, 0, size)
	}
	if err != nil {
		return nil, systemError("fallocate", err)
	}
	bytes, err := unix.Mmap(fd, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil, systemError("mmap", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil {
		_ = unix.Munmap(bytes) // It fails only for what is not a mapping.
		return nil, systemError("seal a memory file, which needs Linux 5.1", err)
	}
	return bytes, nil
}

// mapSegment maps the peer's file for reading, if no access to it can ever fault.
func mapSegment(fd, size int) (segment, error) {
	// The seals come first, since asking anything else of a file on FUSE could block.
	if has, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0); err != nil || has&seals != seals {
		return segment{}, errors.New("a file that is not sealed memory")
	}
	var system unix.Statfs_t
	if err := unix.Fstatfs(fd, &system); err != nil {
		return segment{}, systemError("fstatfs", err)
	}
	var file unix.Stat_t
	if err := unix.Fstat(fd, &file); err != nil {
		return segment{}, systemError("fstat", err)
	}
	switch {
	case system.Type != unix.TMPFS_MAGIC:
		return segment{}, errors.New("a file of huge pages")
	case file.Size != int64(size):
		return segment{}, fmt.Errorf("a ring of %d bytes, and not %d", file.Size, size)
	case file.Blocks*512 < file.Size: // This process would be charged for the pages that it touched.
		return segment{}, errors.New("a ring with holes")
	}
	bytes, err := unix.Mmap(fd, 0, size, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return segment{}, systemError("mmap", err)
	}
	return segment{bytes: bytes}, nil
}

// free unmaps s, if it is a segment. Nothing may touch its bytes afterwards.
func (s *segment) free() {
	if s.bytes != nil {
		_ = unix.Munmap(s.bytes) // It fails only for what is not a mapping.
	}
	if s.account != nil {
		s.account.refund()
	}
	*s = segment{}
}

// closeFile closes fd unless it is negative. No descriptor here has writes that could be lost.
func closeFile(fd int) {
	if fd >= 0 {
		_ = unix.Close(fd)
	}
}

// systemError says whether a call's failure will pass.
func systemError(call string, err error) error {
	for _, shortage := range []error{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOSPC, unix.ENOBUFS, unix.EAGAIN, unix.ETOOMANYREFS} {
		if errors.Is(err, shortage) {
			return fmt.Errorf("%w: %s: %w", ErrShortage, call, err)
		}
	}
	return fmt.Errorf("%w: %s: %w; a seccomp filter or a security policy may forbid it", ErrUnavailable, call, err)
}

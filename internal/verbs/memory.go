//go:build linux && cgo

package verbs

import (
	"cmp"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// lastMemory is the last reading that no shortage spoilt.
var lastMemory atomic.Pointer[Memory]

func processMemory() Memory {
	defer hostLane.enter("").leave()
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // If a sandbox hides the limit, a failed pin will show it.
	root := &watchedFS{FS: os.DirFS("/")}
	m := readMemory(root, limit.Cur)
	if !root.short {
		lastMemory.Store(&m)
		return m
	}
	guess := *cmp.Or(lastMemory.Load(), &m)
	guess.Stale = true
	return guess
}

// A watchedFS notes whether a shortage kept a file from being opened.
type watchedFS struct {
	fs.FS
	short bool
}

func (w *watchedFS) Open(name string) (fs.File, error) {
	file, err := w.FS.Open(name)
	w.short = w.short || IsShortage(err)
	return file, err
}

func (w *watchedFS) ReadLink(name string) (string, error)   { return fs.ReadLink(w.FS, name) }
func (w *watchedFS) Lstat(name string) (fs.FileInfo, error) { return fs.Lstat(w.FS, name) }

// readMemory completes the soft RLIMIT_MEMLOCK from /proc and the cgroup file
// systems. A file that cannot be read imposes no limit.
func readMemory(root fs.FS, memlock uint64) Memory {
	status := readText(root, "proc/self/status")
	pinnedKiB, _ := strconv.ParseInt(field(status, "VmPin:"), 10, 64)
	m := Memory{
		LockLimit: int64(min(memlock, Unlimited)),
		Cgroup:    cgroupLimit(root),
		Pinned:    pinnedKiB << 10,
	}
	capabilities, _ := strconv.ParseUint(field(status, "CapEff:"), 16, 64)
	if capabilities&(1<<unix.CAP_IPC_LOCK) != 0 && inFirstUserNamespace(root) {
		m.LockLimit = Unlimited
	}
	return m
}

func inFirstUserNamespace(root fs.FS) bool {
	const first = "user:[4026531837]" // The kernel fixes its inode number.
	link, err := fs.ReadLink(root, "proc/self/ns/user")
	return link == first || os.IsNotExist(err) // A kernel without the link has no other namespaces.
}

// cgroupLimit is the tightest memory limit of the process's cgroup and of those
// above it, in either version.
func cgroupLimit(root fs.FS) int64 {
	var v1, v2 string
	for line := range strings.Lines(readText(root, "proc/self/cgroup")) {
		_, rest, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		if controllers == "" {
			v2 = group
		} else if hasMemory(controllers) {
			v1 = group
		}
	}

	limit := int64(Unlimited)
	for line := range strings.Lines(readText(root, "proc/self/mountinfo")) {
		// ID PARENT DEVICE ROOT MOUNTPOINT ... - TYPE SOURCE OPTIONS
		before, after, _ := strings.Cut(line, " - ")
		mount, super := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(super) < 3 {
			continue
		}
		switch {
		case super[0] == "cgroup2":
			for _, dir := range cgroupDirs(mount[3], mount[4], v2) {
				limit = min(limit, parseLimit(readText(root, path.Join(dir, "memory.max"))))
			}
		case super[0] == "cgroup" && hasMemory(super[2]):
			for _, dir := range cgroupDirs(mount[3], mount[4], v1) {
				// The inherited limit covers ancestors that a container cannot see.
				own := readText(root, path.Join(dir, "memory.limit_in_bytes"))
				inherited := field(readText(root, path.Join(dir, "memory.stat")), "hierarchical_memory_limit ")
				limit = min(limit, parseLimit(own), parseLimit(inherited))
			}
		}
	}
	return limit
}

var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// cgroupDirs lists the directories of group and of its ancestors in a mount of
// the subtree at mountRoot. It is empty if group lies outside that.
func cgroupDirs(mountRoot, mountPoint, group string) []string {
	below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(mountEscapes.Replace(mountRoot), "/")+"/")
	names := strings.FieldsFunc(below, func(r rune) bool { return r == '/' })
	if group == "" || !ok || slices.Contains(names, "..") {
		return nil
	}
	dirs := []string{path.Join(".", mountEscapes.Replace(mountPoint))}
	for i, name := range names {
		dirs = append(dirs, path.Join(dirs[i], name))
	}
	return dirs
}

func hasMemory(list string) bool {
	return slices.Contains(strings.Split(list, ","), "memory")
}

// parseLimit reads a number of bytes. For no limit, version 2 writes "max" and
// version 1 the largest whole number of pages.
func parseLimit(text string) int64 {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || n >= 1<<62 {
		return Unlimited
	}
	return n
}

// field is the first word after key, on the line that starts with it.
func field(text, key string) string {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			return word
		}
	}
	return ""
}

func readText(root fs.FS, name string) string {
	data, _ := fs.ReadFile(root, name)
	return string(data)
}

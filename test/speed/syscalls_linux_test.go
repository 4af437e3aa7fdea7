package speed

import (
	"encoding/binary"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testbed"
)

// systemCalls counts those that the whole guest makes during a call. Counting makes each
// of them dearer, so the call should not be timed as well.
func systemCalls(tb testing.TB, during func()) (n uint64) {
	id := testbed.Shell(tb, `cd /sys/kernel; [ -d tracing/events ] || mount -t tracefs none tracing
		cat tracing/events/raw_syscalls/sys_enter/id`)
	event, err := strconv.ParseUint(strings.TrimSpace(id), 10, 64)
	require.NoError(tb, err)
	attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})), Config: event}
	counters := make([]*os.File, runtime.NumCPU())
	for cpu := range counters {
		fd, err := unix.PerfEventOpen(&attr, -1, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC)
		require.NoError(tb, err)
		counters[cpu] = os.NewFile(uintptr(fd), "counter")
	}
	during()
	for _, counter := range counters {
		var count uint64
		require.NoError(tb, binary.Read(counter, binary.NativeEndian, &count))
		require.NoError(tb, counter.Close())
		n += count
	}
	return n
}

package spin

import "golang.org/x/sys/unix"

// yieldProcessor lets the kernel run any other thread that is ready.
func yieldProcessor() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }

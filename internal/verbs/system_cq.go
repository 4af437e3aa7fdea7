//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

// qlogicVendor made qedr. Some qib cards have its number too, and lose a little time by it.
const qlogicVendor = 0x1077

type completionQueue struct {
	device string
	cq     *C.struct_ibv_cq
	vector int
	waiter C.struct_vl_waiter
	file   *os.File // It owns the completion channel's descriptor.
	raw    syscall.RawConn
	users  atomic.Int32 // It counts the queue pairs that complete here.

	// Wait passes these to and from its callback, which is bound once so that
	// waiting does not allocate.
	callback func(uintptr) bool
	out      []Completion
	result   C.int

	state       atomic.Uint32 // It is waitIdle, waitRunning or waitEnding.
	mu          sync.Mutex    // It orders changes to the file's deadline.
	interrupted bool
}

// These are the states of Wait. Interrupt works by setting a deadline, and the
// netpoller forgets one that is lifted before the goroutine runs. So a Resume that
// finds waitEnding leaves the deadline for Wait to lift.
const (
	waitIdle = iota
	waitRunning
	waitEnding
)

func (d *device) NewCQ(depth int, tag uint64) (CQ, error) {
	defer setUpLane.enter(d.name).leave()
	channel, errno := C.ibv_create_comp_channel(d.context)
	if channel == nil {
		return nil, failure(errno)
	}
	file, raw, err := adopt(int(channel.fd), "completion channel")
	if err != nil {
		_ = destroyChannel(channel)
		return nil, err
	}
	vector := d.vectors.next()
	cq, err := createCQ(d.context, depth, tag, channel, vector)
	if err != nil && vector != 0 {
		// mlx5 sets a vector up at its first use, and the host may have no interrupt to spare.
		vector = 0
		cq, err = createCQ(d.context, depth, tag, channel, vector)
	}
	if err != nil {
		_ = file.Close()
		_ = destroyChannel(channel)
		return nil, err
	}
	q := &completionQueue{device: d.name, cq: cq, vector: vector, file: file, raw: raw}
	q.waiter.cq = C.uintptr_t(uintptr(unsafe.Pointer(cq)))
	q.waiter.rearms = C.bool(d.rearms)
	q.callback = q.pollOrArm
	return q, nil
}

func createCQ(context *C.struct_ibv_context, depth int, tag uint64, channel *C.struct_ibv_comp_channel, vector int) (*C.struct_ibv_cq, error) {
	if depth > math.MaxInt32 {
		return nil, syscall.EINVAL
	}
	cq, errno := C.ibv_create_cq(context, C.int(depth), C.uintptr_t(tag), channel, C.int(vector))
	if cq == nil {
		return nil, failure(errno)
	}
	return cq, nil
}

func destroyCQ(cq *C.struct_ibv_cq) error {
	result, errno := C.ibv_destroy_cq(cq)
	return check(result, errno)
}

// destroyChannel frees a channel whose descriptor Go has closed. Sharing the one
// descriptor, and not a duplicate, halves what a connection's CQ holds.
func destroyChannel(channel *C.struct_ibv_comp_channel) error {
	channel.fd = -1
	result, errno := C.ibv_destroy_comp_channel(channel)
	return check(result, errno)
}

func (q *completionQueue) Close() error {
	if q.cq == nil {
		return ErrClosed
	}
	// The kernel would refuse too, but only after siw's provider had unmapped the ring.
	if q.users.Load() > 0 {
		return syscall.EBUSY
	}
	defer teardownLane.enter(q.device).leave()
	C.ibv_ack_cq_events(q.cq, q.waiter.unacked)
	q.waiter.unacked = 0
	channel := q.cq.channel
	err := destroyCQ(q.cq)
	// The descriptor is closed even after a failure, or it would hold a removed device.
	q.cq = nil
	_ = q.file.Close()
	if channelErr := destroyChannel(channel); err == nil {
		err = channelErr
	}
	return err
}

func (q *completionQueue) Poll(out []Completion) (int, error) {
	if q.cq == nil {
		return 0, ErrClosed
	}
	if q.waiter.rearms {
		return count(C.vl_poll_and_disarm(&q.waiter, completions(out), C.size_t(len(out))))
	}
	return count(C.vl_poll(q.waiter.cq, completions(out), C.size_t(len(out))))
}

func (q *completionQueue) Wait(out []Completion) (int, error) {
	if len(out) == 0 {
		return 0, syscall.EINVAL
	}
	q.out = out
	q.state.Store(waitRunning)
	// Read forgets earlier wake-ups before its first callback, so arming must
	// happen inside it.
	err := q.raw.Read(q.callback)
	was := q.state.Swap(waitIdle)
	if was == waitEnding {
		q.finishResume()
	}
	q.out = nil
	if err == nil {
		return count(q.result)
	}

	n, pollErr := q.Poll(out)
	if n == 0 && pollErr == nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		return 0, errDescriptor
	}
	return n, pollErr
}

func (q *completionQueue) pollOrArm(uintptr) bool {
	q.result = C.vl_poll_or_arm(&q.waiter, completions(q.out), C.size_t(len(q.out)))
	return q.result != 0
}

func (q *completionQueue) Interrupt() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.interrupted = true
	q.state.CompareAndSwap(waitRunning, waitEnding)
	_ = q.file.SetReadDeadline(time.Unix(1, 0)) // It fails only after Close.
}

func (q *completionQueue) Resume() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.interrupted = false
	if q.state.Load() != waitEnding {
		_ = q.file.SetReadDeadline(time.Time{})
	}
}

func (q *completionQueue) finishResume() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.interrupted {
		_ = q.file.SetReadDeadline(time.Time{})
	}
}

func completions(out []Completion) *C.struct_vl_completion {
	return (*C.struct_vl_completion)(unsafe.Pointer(unsafe.SliceData(out)))
}

func count(result C.int) (int, error) {
	if result < 0 {
		return 0, shimError(-result)
	}
	return int(result), nil
}

//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

const (
	// scanFreshFor is how long new ids rely on the last scan. A device that appears
	// should be found by one (see scan.c) before librdmacm meets it by itself.
	scanFreshFor = 100 * time.Millisecond

	// reviveEvery is how often an idle channel looks for a change of credentials. What
	// a peer or a device does between the change and its discovery can be lost.
	reviveEvery = time.Second

	// renewWithin is how long a renewal waits for the calls that are under way.
	renewWithin = 2 * time.Second

	// maxRenewals bounds the renewals for one call. A program changes its groups, its
	// group and its user in turn, and each change can overtake one.
	maxRenewals = 8
)

// An eventChannel is an rdma_cm file and its ids. When the process changes its
// credentials, it opens another file and moves the ids there.
type eventChannel struct {
	calls   sync.RWMutex // Calls share it. It is held alone to change file.
	retired []*cmFile    // These may still hold ids, as a renewal was cut short.
	file    *cmFile      // It is nil once the channel is closed.
	timer   *time.Timer  // It runs Revive.

	reviving sync.Mutex // It keeps a crowd of offers from holding a thread each.

	mu      sync.Mutex
	ids     map[*C.struct_rdma_cm_id]idState
	backlog []CMEvent // These were read during a renewal.
	lastTag uint64

	// guidless is set if some device's node GUID is 0, as a virtual function's
	// may be. librdmacm leaves an id on such a device without a context.
	guidless atomic.Bool
	scanned  atomic.Pointer[time.Time]
}

type idState uint8

const (
	idOpen      idState = iota
	idAbandoned         // Its owner closed it while the file was stale.
)

func openCM() (CM, error) {
	file, err := openCMFile()
	if err != nil {
		return nil, err
	}
	c := &eventChannel{file: file, ids: map[*C.struct_rdma_cm_id]idState{}}
	c.checkGUIDs()
	c.calls.Lock()
	defer c.calls.Unlock()
	c.timer = time.AfterFunc(reviveEvery, func() {
		if !errors.Is(c.Revive(), ErrClosed) {
			c.timer.Reset(reviveEvery)
		}
	})
	return c, nil
}

func (c *eventChannel) checkGUIDs() {
	now := time.Now()
	c.scanned.Store(&now)
	list, free, err := deviceList()
	if err != nil {
		c.guidless.Store(true) // Binding before resolving is safe on any device.
		return
	}
	defer free()
	c.guidless.Store(slices.ContainsFunc(list, func(dev *C.struct_ibv_device) bool {
		return C.ibv_get_device_guid(dev) == 0
	}))
}

func (c *eventChannel) Rescan() {
	releaseRemoved()
	c.checkGUIDs()
}

func (c *eventChannel) Revive() error {
	c.reviving.Lock()
	defer c.reviving.Unlock()
	return c.do(func(f *cmFile) error { return f.call(&cmCall{op: C.VL_CHECK_ACCESS}) })
}

func (c *eventChannel) Close() error {
	c.calls.Lock()
	file, retired := c.file, c.retired
	c.file, c.retired = nil, nil
	c.calls.Unlock()
	if file == nil {
		return ErrClosed
	}
	c.timer.Stop()
	defer cmLane.enter("").leave()
	file.close()
	for _, file := range retired {
		file.close()
	}
	return nil
}

func (c *eventChannel) current() *cmFile {
	c.calls.RLock()
	defer c.calls.RUnlock()
	return c.file
}

// do calls use with the file, and again with a new one if that is stale.
func (c *eventChannel) do(use func(*cmFile) error) error {
	for range maxRenewals {
		c.calls.RLock()
		file, err := c.file, ErrClosed
		if file != nil {
			err = use(file)
		}
		c.calls.RUnlock()
		if !errors.Is(err, errStale) {
			return err
		}
		if err := c.renew(file); err != nil {
			return err
		}
	}
	return syscall.EACCES
}

// renew replaces the stale file, unless another caller has.
func (c *eventChannel) renew(stale *cmFile) error {
	// A call can be stuck, as in ibacm, and Lock would then hold up all others behind it.
	for began := time.Now(); !c.calls.TryLock(); time.Sleep(time.Millisecond) {
		if c.current() != stale {
			return nil
		}
		if time.Since(began) > renewWithin {
			return syscall.EACCES
		}
	}
	spent, err := c.replace(stale)
	c.calls.Unlock()
	for _, file := range spent {
		file.close() // It waits for NextEvent, which may have been waiting for the lock.
	}
	return err
}

// replace returns the files that are no longer needed. The caller holds c.calls alone.
func (c *eventChannel) replace(stale *cmFile) (spent []*cmFile, err error) {
	if c.file != stale {
		return nil, nil
	}
	for range maxRenewals {
		file, err := openCrewedCMFile()
		if err != nil {
			return nil, err
		}
		c.file.events.interrupt()
		c.retired, c.file = append(c.retired, c.file), file
		if !errors.Is(c.moveIDs(), errStale) {
			spent, c.retired = c.retired, nil
			return spent, nil
		}
	}
	return nil, syscall.EACCES
}

// moveIDs brings every id to c.file, and returns the error that ended its reading of
// events: EAGAIN if all went well. The caller holds c.calls alone.
func (c *eventChannel) moveIDs() error {
	c.mu.Lock()
	ids := maps.Clone(c.ids)
	c.mu.Unlock()
	for id, state := range ids {
		err := c.file.call(&cmCall{op: C.VL_MIGRATE_ID, id: id})
		if err == nil && state == idAbandoned {
			err = c.destroy(c.file, id)
		}
		if errors.Is(err, errStale) {
			return err
		}
		if err != nil { // The kernel moves any id but one whose device has gone.
			c.forget(id)
			c.keep(CMEvent{Type: CMDeviceRemoval, Tag: uint64(id.context)})
		}
	}
	// A request that is waiting moves with its listener, but its id stays in the old
	// file. So it must be read, which discards it, before that file is closed.
	for {
		event, err := c.read(c.file)
		if err != nil {
			return err
		}
		c.keep(event)
	}
}

func (c *eventChannel) keep(event CMEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.backlog = append(c.backlog, event)
}

func (c *eventChannel) kept() (event CMEvent, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.backlog) == 0 {
		return CMEvent{}, false
	}
	event, c.backlog = c.backlog[0], c.backlog[1:]
	return event, true
}

func (c *eventChannel) NewID() (CMID, error) {
	if time.Since(*c.scanned.Load()) > scanFreshFor {
		c.checkGUIDs()
	}
	defer cmLane.enter("").leave()
	var id CMID
	err := c.do(func(f *cmFile) error {
		call := cmCall{op: C.VL_CREATE_ID}
		err := f.call(&call)
		if err == nil {
			id = c.adopt(call.id)
		}
		return err
	})
	return id, err
}

// adopt names an id that can have no events yet: it is new, or not yet accepted.
func (c *eventChannel) adopt(id *C.struct_rdma_cm_id) *cmID {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastTag++
	id.context, c.ids[id] = C.uintptr_t(c.lastTag), idOpen
	return &cmID{id: id, tag: c.lastTag, channel: c}
}

// holds reports whether id is in the channel's file. If not, a renewal left it behind.
func (c *eventChannel) holds(id *C.struct_rdma_cm_id) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, ok := c.ids[id]
	return ok
}

func (c *eventChannel) forget(id *C.struct_rdma_cm_id) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.ids, id)
}

// destroy forgets id first, since its address may be another's as soon as it is freed.
func (c *eventChannel) destroy(f *cmFile, id *C.struct_rdma_cm_id) error {
	c.forget(id)
	err := f.call(&cmCall{op: C.VL_DESTROY_ID, id: id})
	if errors.Is(err, errStale) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ids[id] = idAbandoned
	}
	return err
}

func (c *eventChannel) NextEvent() (event CMEvent, err error) {
	for file := c.current(); file != nil; file = c.current() {
		err = file.events.next(func() (err error) {
			c.calls.RLock()
			defer c.calls.RUnlock()
			if c.file != file {
				return ErrClosed
			}
			var ok bool
			event, ok = c.kept()
			if !ok {
				event, err = c.read(file)
			}
			return err
		})
		switch {
		case errors.Is(err, errStale):
			if c.renew(file) != nil {
				time.Sleep(reviveEvery) // An error would end connections that still work.
			}
		case err == nil || c.current() == file:
			return event, err // An error from a file that has been replaced means nothing.
		}
	}
	return CMEvent{}, ErrClosed
}

// read takes an event from f, or fails with EAGAIN.
func (c *eventChannel) read(f *cmFile) (CMEvent, error) {
	var e C.struct_vl_cm_event
	if err := f.call(&cmCall{op: C.VL_NEXT_EVENT, data: unsafe.Pointer(&e)}); err != nil {
		return CMEvent{}, err
	}
	event := CMEvent{
		Type:   CMEventType(e._type),
		Status: int(e.status),
		Tag:    uint64(e.tag),
		Param: ConnParam{
			QPNum:      uint32(e.param.qp_num),
			ReadsIn:    uint8(e.param.responder_resources),
			ReadsOut:   uint8(e.param.initiator_depth),
			RetryCount: uint8(e.param.retry_count),
			RNRRetry:   uint8(e.param.rnr_retry_count),
		},
	}
	if n := e.param.private_data_len; n > 0 {
		event.Param.PrivateData = C.GoBytes(unsafe.Pointer(&e.data), C.int(n))
	}
	if e.new_id != nil {
		id := c.adopt(e.new_id)
		id.engaged = true
		event.NewID = id
	}
	if event.Type == CMAddrError {
		event.Status = addrErrorStatus(event.Status)
	}
	return event, nil
}

// addrErrorStatus corrects the status of a CMAddrError. librdmacm opens a device when an
// address first resolves to it, and if that fails gives -1 in place of the reason.
func addrErrorStatus(status int) int {
	cause := shortage(workingDescriptors)
	if cause == nil && status == -1 {
		cause = whyNoContext()
	}
	var errno syscall.Errno
	if errors.As(cause, &errno) {
		return -int(errno)
	}
	return status
}

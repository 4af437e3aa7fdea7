//go:build linux && cgo

package verbs

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

type eventChannel struct {
	channel *C.struct_rdma_event_channel
	events  *eventSource
	lastTag atomic.Uintptr

	// guidless is set if some device's node GUID is 0, as a virtual function's
	// may be. librdmacm leaves an id on such a device without a context.
	guidless atomic.Bool
	scanned  atomic.Pointer[time.Time]
}

// scanFreshFor is how long new ids rely on the last scan. A device that appears
// should be found by one (see scan.c) before librdmacm meets it by itself.
const scanFreshFor = 100 * time.Millisecond

func openCM() (CM, error) {
	channel, err := createEventChannel()
	if err != nil {
		return nil, err
	}
	events, err := newEventSource(int(channel.fd), "rdma_cm events")
	if err != nil {
		C.rdma_destroy_event_channel(channel)
		return nil, err
	}
	c := &eventChannel{channel: channel, events: events}
	c.checkGUIDs()
	return c, nil
}

// createEventChannel also initialises librdmacm, the first time.
func createEventChannel() (*C.struct_rdma_event_channel, error) {
	scanning.Lock()
	defer scanning.Unlock()
	if err := shortage(workingDescriptors); err != nil {
		return nil, err
	}
	channel, errno := C.vl_create_event_channel()
	if channel == nil {
		return nil, blameShortage(failure(errno))
	}
	return channel, nil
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
	rescan()
	c.checkGUIDs()
}

func (c *eventChannel) Close() error {
	if !c.events.close() {
		return ErrClosed
	}
	defer cmLane.enter("").leave()
	C.rdma_destroy_event_channel(c.channel)
	return nil
}

func (c *eventChannel) NewID() (CMID, error) {
	if time.Since(*c.scanned.Load()) > scanFreshFor {
		c.checkGUIDs()
	}
	defer cmLane.enter("").leave()
	var id *C.struct_rdma_cm_id
	result, errno := C.rdma_create_id(c.channel, &id, 0, C.RDMA_PS_TCP)
	if err := check(result, errno); err != nil {
		return nil, err
	}
	return c.tag(id), nil
}

// tag names an id that can have no events yet: it is new, or not yet accepted.
func (c *eventChannel) tag(id *C.struct_rdma_cm_id) *cmID {
	id.context = C.uintptr_t(c.lastTag.Add(1))
	return &cmID{id: id, tag: uint64(id.context), channel: c}
}

func (c *eventChannel) NextEvent() (CMEvent, error) {
	var e C.struct_vl_cm_event
	err := c.events.next(func() error {
		return shimError(C.vl_next_cm_event(c.channel, &e))
	})
	if err != nil {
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
		id := c.tag(e.new_id)
		id.engaged = true
		event.NewID = id
	}
	// librdmacm opens a device when an address first resolves to it, and hides why that failed.
	var errno syscall.Errno
	if event.Type == CMAddrError && errors.As(shortage(workingDescriptors), &errno) {
		event.Status = -int(errno)
	}
	return event, nil
}

type cmID struct {
	id      *C.struct_rdma_cm_id
	tag     uint64
	channel *eventChannel
	engaged bool // A request has been sent or received, so there is a peer that can withdraw.
	remote  netip.AddrPort
}

// enter takes a place in l, for the id's device.
func (c *cmID) enter(l *lane) pass {
	device, _ := c.Device()
	return l.enter(device)
}

func (c *cmID) Tag() uint64 { return c.tag }

// hasDevice reports whether the id has a context. Without one, some calls of
// librdmacm would dereference NULL.
func (c *cmID) hasDevice() bool { return c.id.verbs != nil }

func (c *cmID) Device() (string, uint8) {
	if !c.hasDevice() {
		return "", 0
	}
	return deviceName(c.id.verbs.device), uint8(c.id.port_num)
}

func (c *cmID) LocalAddr() netip.AddrPort {
	return (*sockaddr)(unsafe.Pointer(&c.id.route.addr.src_storage)).addrPort()
}

func (c *cmID) SetTOS(tos uint8) error {
	defer c.enter(cmLane).leave()
	result, errno := C.rdma_set_option(c.id, C.RDMA_OPTION_ID, C.RDMA_OPTION_ID_TOS, unsafe.Pointer(&tos), 1)
	return check(result, errno)
}

func (c *cmID) Bind(addr netip.AddrPort) error {
	sa, err := newSockaddr(addr)
	if err != nil {
		return err
	}
	defer c.enter(cmLane).leave()
	result, errno := C.rdma_bind_addr(c.id, sockaddrToC(sa))
	err = check(result, errno)
	if errors.Is(err, syscall.ENODEV) {
		return blameShortage(err) // librdmacm may have failed to open the device.
	}
	return err
}

func (c *cmID) Listen(backlog int) error {
	defer c.enter(cmLane).leave()
	result, errno := C.rdma_listen(c.id, C.int(backlog))
	return check(result, errno)
}

func (c *cmID) ResolveAddr(src netip.Addr, dst netip.AddrPort, timeout time.Duration) error {
	to, err := newSockaddr(dst)
	if err != nil {
		return err
	}
	var from *sockaddr
	switch {
	case c.channel.guidless.Load() && !c.hasDevice():
		err = c.bindToDevice(src, dst)
	case src.IsValid():
		from, err = newSockaddr(netip.AddrPortFrom(src, 0))
	}
	if err != nil {
		return err
	}
	c.remote = dst
	defer c.enter(cmLane).leave()
	result, errno := C.rdma_resolve_addr(c.id, sockaddrToC(from), sockaddrToC(to), milliseconds(timeout))
	return check(result, errno)
}

// bindToDevice settles the device before resolution does. Older librdmacm
// crashes on fetching the event of an id that resolved to no context.
func (c *cmID) bindToDevice(src netip.Addr, dst netip.AddrPort) (err error) {
	if !src.IsValid() || src.IsUnspecified() {
		place := hostLane.enter("")
		src, err = routeSource(dst)
		place.leave()
		if err != nil {
			return err
		}
	}
	if err := c.Bind(netip.AddrPortFrom(src, 0)); err != nil {
		return err
	}
	if !c.hasDevice() {
		return syscall.ENODEV
	}
	return nil
}

func (c *cmID) ResolveRoute(timeout time.Duration) error {
	defer c.enter(cmLane).leave()
	if !c.hasDevice() {
		return syscall.ENODEV
	}
	result, errno := C.rdma_resolve_route(c.id, milliseconds(timeout))
	return check(result, errno)
}

func (c *cmID) QPAttr(state QPState) (QPAttr, QPMask, error) {
	defer c.enter(cmLane).leave()
	attr, mask, err := c.initQPAttr(state)
	return attr, mask, c.blamePeer(err)
}

// blamePeer returns ECONNRESET if err came of the peer's withdrawal, and otherwise err.
// The kernel then gives EINVAL, as it does for a bad argument. But the attributes for
// INIT take no argument, and are there for as long as the connection is.
func (c *cmID) blamePeer(err error) error {
	if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ENOTCONN) || errors.Is(err, syscall.ECONNABORTED) {
		return syscall.ECONNRESET
	}
	if c.engaged && errors.Is(err, syscall.EINVAL) {
		if _, _, err := c.initQPAttr(StateInit); errors.Is(err, syscall.EINVAL) {
			return syscall.ECONNRESET
		}
	}
	return err
}

func (c *cmID) initQPAttr(state QPState) (QPAttr, QPMask, error) {
	attr := C.struct_ibv_qp_attr{qp_state: C.uint32_t(state)}
	var mask C.int
	result, errno := C.rdma_init_qp_attr(c.id, &attr, &mask)
	if err := check(result, errno); err != nil {
		return QPAttr{}, 0, err
	}
	// The mask may also name an alternate path, which a QPAttr does not carry.
	return qpAttrFromC(&attr), QPMask(mask) & maskAll, nil
}

func (c *cmID) Connect(ctx context.Context, p ConnParam) error {
	err := c.withParam(p, func(param *C.struct_rdma_conn_param) error {
		connect := func() error {
			result, errno := C.rdma_connect(c.id, param)
			return check(result, errno)
		}
		if c.connectBlocks() {
			return c.connectSiw(ctx, connect)
		}
		defer c.enter(cmLane).leave()
		return connect()
	})
	c.engaged = err == nil
	return err
}

func (c *cmID) Accept(p ConnParam) error {
	defer c.enter(cmLane).leave()
	return c.withParam(p, func(param *C.struct_rdma_conn_param) error {
		result, errno := C.rdma_accept(c.id, param)
		return c.blamePeer(check(result, errno))
	})
}

func (c *cmID) withParam(p ConnParam, call func(*C.struct_rdma_conn_param) error) error {
	if !c.hasDevice() {
		return syscall.ENODEV
	}
	if len(p.PrivateData) > math.MaxUint8 {
		return syscall.EINVAL
	}
	param := C.struct_rdma_conn_param{
		qp_num:              C.uint32_t(p.QPNum),
		responder_resources: C.uint8_t(p.ReadsIn),
		initiator_depth:     C.uint8_t(p.ReadsOut),
		retry_count:         C.uint8_t(p.RetryCount),
		rnr_retry_count:     C.uint8_t(p.RNRRetry),
		flow_control:        1,
	}
	if len(p.PrivateData) > 0 {
		param.private_data = C.CBytes(p.PrivateData)
		defer C.free(param.private_data)
		param.private_data_len = C.uint8_t(len(p.PrivateData))
	}
	return call(&param)
}

func (c *cmID) Reject() error {
	defer c.enter(cmLane).leave()
	result, errno := C.rdma_reject(c.id, nil, 0)
	return check(result, errno)
}

func (c *cmID) Establish() error {
	defer c.enter(cmLane).leave()
	result, errno := C.rdma_establish(c.id)
	return c.blamePeer(check(result, errno))
}

func (c *cmID) BlocksUntilAnswered() bool { return c.iwarp() }

func (c *cmID) iwarp() bool {
	return c.hasDevice() && c.id.verbs.device.transport_type == C.IBV_TRANSPORT_IWARP
}

func (c *cmID) Disconnect() error {
	defer c.enter(hangUpLane).leave()
	if !c.hasDevice() {
		return syscall.ENODEV
	}
	result, errno := C.rdma_disconnect(c.id)
	return check(result, errno)
}

func (c *cmID) Close() error {
	return destroy(&c.id, func(id *C.struct_rdma_cm_id) error {
		defer c.enter(hangUpLane).leave()
		result, errno := C.rdma_destroy_id(id)
		return check(result, errno)
	})
}

func sockaddrToC(sa *sockaddr) *C.struct_sockaddr {
	return (*C.struct_sockaddr)(unsafe.Pointer(sa))
}

// milliseconds is at least 1, since the kernel refuses a timeout of 0.
func milliseconds(d time.Duration) C.int {
	return C.int(min(max(d.Milliseconds(), 1), math.MaxInt32))
}

//go:build linux && cgo

package verbs

// #include <stdlib.h>
// #include "shim.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/netip"
	"syscall"
	"time"
	"unsafe"
)

type cmID struct {
	id      *C.struct_rdma_cm_id
	tag     uint64
	channel *eventChannel
	engaged bool // A request has been sent or received, so there is a peer that can withdraw.
	remote  netip.AddrPort
	port    *heldPort // On iWARP a listener has one, and so has a dialler until it has connected.
}

// enter takes a place in l, for the id's device.
func (c *cmID) enter(l *lane) pass {
	device, _ := c.Device()
	return l.enter(device)
}

// call makes a call about the id. The caller has a place in a lane.
func (c *cmID) call(call *cmCall) error {
	return c.channel.do(func(f *cmFile) error { return c.callOn(f, call) })
}

func (c *cmID) callOn(f *cmFile, call *cmCall) error {
	if !c.channel.holds(c.id) {
		return syscall.ENODEV
	}
	call.id = c.id
	return f.call(call)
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
	return c.call(&cmCall{op: C.VL_SET_TOS, number: C.int(tos)})
}

func (c *cmID) Bind(addr netip.AddrPort) error {
	sa, err := newSockaddr(addr)
	if err != nil {
		return err
	}
	defer c.enter(cmLane).leave()
	err = c.call(&cmCall{op: C.VL_BIND, data: unsafe.Pointer(sa)})
	if errors.Is(err, syscall.ENODEV) {
		err = blameShortage(err) // librdmacm may have failed to open the device.
	}
	if err != nil && !IsShortage(err) && c.LocalAddr().IsValid() { // The kernel has done its part.
		return cmp.Or(whyNoContext(), err)
	}
	return err
}

func (c *cmID) Listen(backlog int) error {
	defer c.enter(cmLane).leave()
	if c.iwarp() && c.port == nil {
		port, err := holdPort(c.LocalAddr())
		if err != nil {
			return err
		}
		c.port = port
	}
	err := c.call(&cmCall{op: C.VL_LISTEN, number: C.int(backlog)})
	if err == nil && c.port != nil {
		return c.port.exclude()
	}
	return err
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
	return c.call(&cmCall{op: C.VL_RESOLVE_ADDR, source: unsafe.Pointer(from), data: unsafe.Pointer(to), number: milliseconds(timeout)})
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
	defer c.enter(routeLane).leave()
	if !c.hasDevice() {
		return syscall.ENODEV
	}
	if c.iwarp() && c.port == nil {
		var err error
		// After any other failure, such as a lack of descriptors, the port is most likely free.
		if c.port, err = holdPort(c.LocalAddr()); errors.Is(err, syscall.EADDRINUSE) {
			return err
		}
	}
	return c.call(&cmCall{op: C.VL_RESOLVE_ROUTE, number: milliseconds(timeout)})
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
	call := cmCall{op: C.VL_QP_ATTR, data: unsafe.Pointer(&attr)}
	if err := c.call(&call); err != nil {
		return QPAttr{}, 0, err
	}
	// The mask may also name an alternate path, which a QPAttr does not carry.
	return qpAttrFromC(&attr), QPMask(call.number) & maskAll, nil
}

func (c *cmID) Connect(ctx context.Context, p ConnParam) error {
	err := c.withParam(p, func(param *C.struct_rdma_conn_param) error {
		connect := &cmCall{op: C.VL_CONNECT, data: unsafe.Pointer(param)}
		if c.connectBlocks() {
			return c.connectSiw(ctx, connect)
		}
		defer c.enter(cmLane).leave()
		return c.call(connect)
	})
	c.engaged = err == nil
	c.releasePort() // A descriptor for each connection would be too dear.
	return err
}

func (c *cmID) releasePort() {
	if c.port != nil {
		c.port.close()
		c.port = nil
	}
}

func (c *cmID) Accept(p ConnParam) error {
	defer c.enter(cmLane).leave()
	return c.withParam(p, func(param *C.struct_rdma_conn_param) error {
		return c.blamePeer(c.call(&cmCall{op: C.VL_ACCEPT, data: unsafe.Pointer(param)}))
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
	return c.call(&cmCall{op: C.VL_REJECT})
}

func (c *cmID) Establish() error {
	defer c.enter(cmLane).leave()
	return c.blamePeer(c.call(&cmCall{op: C.VL_ESTABLISH}))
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
	return c.call(&cmCall{op: C.VL_DISCONNECT})
}

func (c *cmID) Close() error {
	return destroy(&c.id, func(id *C.struct_rdma_cm_id) error {
		defer c.enter(hangUpLane).leave()
		defer c.releasePort()
		if c.hasDevice() {
			defer useContext(id.verbs)()
		}
		// A stale file leaves the id abandoned, and the renewal then destroys it.
		tried := false
		_ = c.channel.do(func(f *cmFile) (err error) {
			if !tried && c.channel.holds(id) {
				tried, err = true, c.channel.destroy(f, id)
			}
			return err
		})
		return nil
	})
}

// milliseconds is at least 1, since the kernel refuses a timeout of 0.
func milliseconds(d time.Duration) C.int {
	return C.int(min(max(d.Milliseconds(), 1), math.MaxInt32))
}

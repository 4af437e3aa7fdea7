//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"syscall"
	"unsafe"
)

type device struct {
	name     string
	context  *C.struct_ibv_context
	pd       *C.struct_ibv_pd
	events   *eventSource
	siwGuard *C.struct_ibv_cq
	vectors  *vectors
	rearms   bool // Its provider arms a completion queue again at each poll.
}

func openDevice(dev *C.struct_ibv_device) (Device, error) {
	context, errno := C.ibv_open_device(dev)
	if context == nil {
		return nil, failure(errno)
	}
	d := &device{name: deviceName(dev), context: context}
	if err := d.init(); err != nil {
		_ = d.release()
		return nil, err
	}
	return d, nil
}

func (d *device) init() error {
	pd, errno := C.ibv_alloc_pd(d.context)
	if pd == nil {
		return failure(errno)
	}
	d.pd = pd
	attr, err := d.query()
	if err != nil {
		return err
	}
	d.vectors, d.rearms = newVectors(int(d.context.num_comp_vectors)), attr.vendor_id == qlogicVendor
	if attr.vendor_id == siwVendor {
		d.siwGuard, err = newSiwGuard(d.context)
		if err != nil {
			return err
		}
	}
	d.events, err = newEventSource(int(d.context.async_fd), "verbs events")
	return err
}

// Close lets go of the device even if it reports an error, as it may after
// removal.
func (d *device) Close() error {
	if !d.events.close() {
		return ErrClosed
	}
	defer teardownLane.enter(d.name).leave()
	return d.release()
}

func (d *device) release() error {
	var guardErr, pdErr error
	if d.siwGuard != nil {
		guardErr = destroyCQ(d.siwGuard)
	}
	if d.pd != nil {
		result, errno := C.ibv_dealloc_pd(d.pd)
		pdErr = check(result, errno)
	}
	result, errno := C.ibv_close_device(d.context)
	return cmp.Or(guardErr, pdErr, check(result, errno))
}

func (d *device) NextEvent() (Event, error) {
	var event C.struct_vl_async_event
	err := d.events.next(func() error {
		return shimError(C.vl_next_async_event(d.context, &event))
	})
	return Event{Type: EventType(event._type), Tag: uint64(event.tag)}, err
}

func (d *device) query() (*C.struct_ibv_device_attr, error) {
	var attr C.struct_ibv_device_attr
	result, errno := C.ibv_query_device(d.context, &attr)
	return &attr, check(result, errno)
}

func (d *device) iwarp() bool {
	return d.context.device.transport_type == C.IBV_TRANSPORT_IWARP
}

// rxeVendor is what soft-RoCE reports. Old kernels report 0.
const rxeVendor = 0xffffff

func (d *device) Attr() (DeviceAttr, error) {
	defer setUpLane.enter(d.name).leave()
	a, err := d.query()
	if err != nil {
		return DeviceAttr{}, err
	}
	const type2 = C.IBV_DEVICE_MEM_WINDOW_TYPE_2A | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B
	// Soft-RoCE checks only the bounds of a window's region. No query gives the limit on a
	// bind, so every card is taken to have that of mlx5.
	softRoCE, maxBind := a.vendor_id == rxeVendor || a.vendor_id == 0, int64(2<<30)
	if softRoCE {
		maxBind = Unlimited
	}
	return DeviceAttr{
		MaxRegion:        int64(min(cmp.Or(uint64(a.max_mr_size), Unlimited), Unlimited)),
		MaxBind:          maxBind,
		WindowsUnbounded: softRoCE,
		IWARP:            d.iwarp(),
		Ports:            uint8(a.phys_port_cnt),
		MaxQPWR:          int(a.max_qp_wr),
		MaxCQE:           int(a.max_cqe),
		MaxReadsIn:       int(a.max_qp_rd_atom),
		MaxReadsOut:      int(a.max_qp_init_rd_atom),
		Type2Windows:     a.device_cap_flags&type2 != 0,
	}, nil
}

func (d *device) Port(num uint8) (PortAttr, error) {
	defer setUpLane.enter(d.name).leave()
	return d.queryPort(num)
}

func (d *device) queryPort(num uint8) (PortAttr, error) {
	// The spare room is for a provider that writes today's longer structure.
	var buf struct {
		attr C.struct_ibv_port_attr
		_    [64]byte
	}
	a := &buf.attr
	result, errno := C.ibv_query_port(d.context, C.uint8_t(num), (*C.struct__compat_ibv_port_attr)(unsafe.Pointer(a)))
	if err := check(result, errno); err != nil {
		return PortAttr{}, err
	}
	return PortAttr{
		State:       PortState(a.state),
		Ethernet:    a.link_layer == C.IBV_LINK_LAYER_ETHERNET,
		GRHRequired: a.flags&C.IBV_QPF_GRH_REQUIRED != 0,
		LID:         uint16(a.lid),
		MTU:         mtuBytes(a.active_mtu),
		MaxMessage:  int64(a.max_msg_sz),
		GIDs:        int(a.gid_tbl_len),
		PKeys:       int(a.pkey_tbl_len),
	}, nil
}

func (d *device) GID(port uint8, index int) (GIDEntry, error) {
	defer setUpLane.enter(d.name).leave()
	if C.vl_symbols._ibv_query_gid_ex == nil {
		return d.sysfsGID(port, index)
	}
	var entry C.struct_ibv_gid_entry
	result, errno := C._ibv_query_gid_ex(d.context, C.uint32_t(port), C.uint32_t(index), &entry, 0, C.sizeof_struct_ibv_gid_entry)
	if err := check(result, errno); err != nil {
		return GIDEntry{}, err
	}
	return GIDEntry{GID: entry.gid, Type: GIDType(entry.gid_type)}, nil
}

// sysfsGID is GID for a libibverbs that cannot tell an entry's type.
func (d *device) sysfsGID(port uint8, index int) (GIDEntry, error) {
	var gid C.union_ibv_gid
	result, errno := C.ibv_query_gid(d.context, C.uint8_t(port), C.int(index), &gid)
	if err := check(result, errno); err != nil {
		return GIDEntry{}, err
	}
	if gid == (C.union_ibv_gid{}) {
		return GIDEntry{}, syscall.ENODATA
	}
	attr, err := d.queryPort(port)
	if err != nil {
		return GIDEntry{}, err
	}
	if !attr.Ethernet || d.iwarp() {
		return GIDEntry{GID: gid, Type: GIDInfiniBand}, nil
	}
	dir := C.GoString(&d.context.device.ibdev_path[0])
	text, err := os.ReadFile(fmt.Sprintf("%s/ports/%d/gid_attrs/types/%d", dir, port, index))
	switch {
	case strings.HasPrefix(string(text), "RoCE v2"):
		return GIDEntry{GID: gid, Type: GIDRoCEv2}, nil
	case err == nil, os.IsNotExist(err): // A kernel without the file has only RoCE v1.
		return GIDEntry{GID: gid, Type: GIDRoCEv1}, nil
	case IsShortage(err):
		return GIDEntry{}, bareErrno(err)
	default:
		return GIDEntry{}, syscall.EINVAL
	}
}

func (d *device) PKey(port uint8, index int) (uint16, error) {
	defer setUpLane.enter(d.name).leave()
	var key C.uint16_t
	result, errno := C.ibv_query_pkey(d.context, C.uint8_t(port), C.int(index), &key)
	if err := check(result, errno); err != nil {
		return 0, err
	}
	return binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, uint16(key))), nil
}

type region struct {
	mr         *C.struct_ibv_mr
	lkey, rkey uint32
	device     string
	size       int
}

func (d *device) Register(mem []byte, access Access) (Region, error) {
	defer laneToPin(len(mem)).enter(d.name).leave()
	addr := uintptr(unsafe.Pointer(unsafe.SliceData(mem)))
	mr, errno := C.ibv_reg_mr(d.pd, C.uintptr_t(addr), C.size_t(len(mem)), C.int(access))
	if mr == nil {
		return nil, failure(errno)
	}
	return &region{mr: mr, lkey: uint32(mr.lkey), rkey: uint32(mr.rkey), device: d.name, size: len(mem)}, nil
}

func (r *region) LKey() uint32 { return r.lkey }
func (r *region) RKey() uint32 { return r.rkey }

func (r *region) Close() error {
	defer laneToPin(r.size).enter(r.device).leave()
	return destroy(&r.mr, func(mr *C.struct_ibv_mr) error {
		result, errno := C.ibv_dereg_mr(mr)
		return check(result, errno)
	})
}

type window struct {
	mw     *C.struct_ibv_mw
	device string
}

func (d *device) NewWindow() (Window, error) {
	defer memoryLane.enter(d.name).leave()
	mw, errno := C.vl_alloc_mw(d.context, d.pd)
	if mw == nil {
		return nil, failure(errno)
	}
	return &window{mw: mw, device: d.name}, nil
}

func (w *window) Close() error {
	defer memoryLane.enter(w.device).leave()
	return destroy(&w.mw, func(mw *C.struct_ibv_mw) error {
		return shimError(C.vl_dealloc_mw(mw))
	})
}

// destroy frees *handle and forgets it, so that a second Close is an error and
// not a double free. A library keeps what it fails to destroy, and so does this.
func destroy[T any](handle **T, free func(*T) error) error {
	if *handle == nil {
		return ErrClosed
	}
	err := free(*handle)
	if err == nil {
		*handle = nil
	}
	return err
}

//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"
)

type queuePair struct {
	qp   *C.struct_ibv_qp
	cq   *completionQueue
	num  uint32
	caps QPCaps
}

func (d *device) NewQP(cq CQ, caps QPCaps, tag uint64) (QP, error) {
	defer setUpLane.enter(d.name).leave()
	q, ok := cq.(*completionQueue)
	if !ok || q.cq == nil {
		return nil, syscall.EINVAL
	}
	init := C.struct_ibv_qp_init_attr{
		qp_context: C.uintptr_t(tag),
		send_cq:    q.cq,
		recv_cq:    q.cq,
		qp_type:    C.IBV_QPT_RC,
		cap: C.struct_ibv_qp_cap{
			max_send_wr:     C.uint32_t(caps.SendDepth),
			max_recv_wr:     C.uint32_t(caps.RecvDepth),
			max_send_sge:    1,
			max_recv_sge:    1,
			max_inline_data: C.uint32_t(caps.Inline),
		},
	}
	qp, errno := C.ibv_create_qp(d.pd, &init)
	if qp == nil {
		return nil, failure(errno)
	}
	q.users.Add(1)
	return &queuePair{qp: qp, cq: q, num: uint32(qp.qp_num), caps: QPCaps{
		SendDepth: int(init.cap.max_send_wr),
		RecvDepth: int(init.cap.max_recv_wr),
		Inline:    int(init.cap.max_inline_data),
	}}, nil
}

func (q *queuePair) Num() uint32  { return q.num }
func (q *queuePair) Caps() QPCaps { return q.caps }

func (q *queuePair) Post(recvs []Recv, sends []Send, inline []byte) error {
	if q.qp == nil {
		return ErrClosed
	}
	return shimError(C.vl_post(C.uintptr_t(uintptr(unsafe.Pointer(q.qp))),
		(*C.struct_vl_recv)(unsafe.Pointer(unsafe.SliceData(recvs))), C.size_t(len(recvs)),
		(*C.struct_vl_send)(unsafe.Pointer(unsafe.SliceData(sends))), C.size_t(len(sends)),
		(*C.uint8_t)(unsafe.SliceData(inline)), C.size_t(len(inline))))
}

func (q *queuePair) Bind(id uint64, w Window, r Region, mem []byte, access Access) (uint32, error) {
	win, _ := w.(*window)
	reg, _ := r.(*region)
	if win == nil || win.mw == nil || reg == nil || reg.mr == nil {
		return 0, syscall.EINVAL
	}
	addr := C.uint64_t(uintptr(unsafe.Pointer(unsafe.SliceData(mem))))
	if err := shimError(C.vl_bind_mw(q.qp, C.uint64_t(id), win.mw, reg.mr, addr, C.uint64_t(len(mem)), C.uint(access))); err != nil {
		return 0, err
	}
	return uint32(win.mw.rkey), nil
}

func (q *queuePair) Modify(attr *QPAttr, mask QPMask) error {
	defer setUpLane.enter(q.cq.device).leave()
	a := qpAttrToC(attr)
	if mask&MaskMTU != 0 && a.path_mtu == 0 {
		return syscall.EINVAL
	}
	result, errno := C.ibv_modify_qp(q.qp, &a, C.int(mask))
	return check(result, errno)
}

func (q *queuePair) Query() (QPAttr, error) {
	defer setUpLane.enter(q.cq.device).leave()
	var (
		a    C.struct_ibv_qp_attr
		init C.struct_ibv_qp_init_attr
	)
	result, errno := C.ibv_query_qp(q.qp, &a, C.int(maskAll), &init)
	if err := check(result, errno); err != nil {
		return QPAttr{}, err
	}
	return qpAttrFromC(&a), nil
}

func (q *queuePair) Close() error {
	if q.qp == nil {
		return ErrClosed
	}
	defer teardownLane.enter(q.cq.device).leave()
	result, errno := C.ibv_destroy_qp(q.qp)
	err := check(result, errno)
	// Any other failure means a removed device, and must not keep the CQ open.
	if !errors.Is(err, syscall.EBUSY) {
		q.qp = nil
		q.cq.users.Add(-1)
	}
	return err
}

// maskAll selects every field of a QPAttr.
const maskAll = MaskState | MaskAccess | MaskPKeyIndex | MaskPort | MaskPath | MaskMTU |
	MaskTimeout | MaskRetryCount | MaskRNRRetry | MaskRecvPSN | MaskMaxReadsOut |
	MaskMinRNRTimer | MaskSendPSN | MaskMaxReadsIn | MaskDestQP

func qpAttrToC(a *QPAttr) C.struct_ibv_qp_attr {
	c := C.struct_ibv_qp_attr{
		qp_state:           C.uint32_t(a.State),
		qp_access_flags:    C.uint32_t(a.Access),
		port_num:           C.uint8_t(a.Port),
		pkey_index:         C.uint16_t(a.PKeyIndex),
		path_mtu:           mtuCode(a.MTU),
		dest_qp_num:        C.uint32_t(a.DestQP),
		rq_psn:             C.uint32_t(a.RecvPSN),
		sq_psn:             C.uint32_t(a.SendPSN),
		max_dest_rd_atomic: C.uint8_t(a.MaxReadsIn),
		max_rd_atomic:      C.uint8_t(a.MaxReadsOut),
		min_rnr_timer:      C.uint8_t(a.MinRNRTimer),
		timeout:            C.uint8_t(a.Timeout),
		retry_cnt:          C.uint8_t(a.RetryCount),
		rnr_retry:          C.uint8_t(a.RNRRetry),
		ah_attr: C.struct_ibv_ah_attr{
			dlid:          C.uint16_t(a.Path.DLID),
			sl:            C.uint8_t(a.Path.ServiceLevel),
			src_path_bits: C.uint8_t(a.Path.SrcPathBits),
			static_rate:   C.uint8_t(a.Path.StaticRate),
			port_num:      C.uint8_t(a.Path.Port),
			grh: C.struct_ibv_global_route{
				dgid:          a.Path.DGID,
				flow_label:    C.uint32_t(a.Path.FlowLabel),
				sgid_index:    C.uint8_t(a.Path.SGIDIndex),
				hop_limit:     C.uint8_t(a.Path.HopLimit),
				traffic_class: C.uint8_t(a.Path.TrafficClass),
			},
		},
	}
	if a.Path.Global {
		c.ah_attr.is_global = 1
	}
	return c
}

func qpAttrFromC(c *C.struct_ibv_qp_attr) QPAttr {
	return QPAttr{
		State:       QPState(c.qp_state),
		Access:      Access(c.qp_access_flags),
		Port:        uint8(c.port_num),
		PKeyIndex:   uint16(c.pkey_index),
		MTU:         mtuBytes(c.path_mtu),
		DestQP:      uint32(c.dest_qp_num),
		RecvPSN:     uint32(c.rq_psn),
		SendPSN:     uint32(c.sq_psn),
		MaxReadsIn:  uint8(c.max_dest_rd_atomic),
		MaxReadsOut: uint8(c.max_rd_atomic),
		MinRNRTimer: uint8(c.min_rnr_timer),
		Timeout:     uint8(c.timeout),
		RetryCount:  uint8(c.retry_cnt),
		RNRRetry:    uint8(c.rnr_retry),
		Path: Path{
			DLID:         uint16(c.ah_attr.dlid),
			ServiceLevel: uint8(c.ah_attr.sl),
			SrcPathBits:  uint8(c.ah_attr.src_path_bits),
			StaticRate:   uint8(c.ah_attr.static_rate),
			Port:         uint8(c.ah_attr.port_num),
			Global:       c.ah_attr.is_global != 0,
			DGID:         c.ah_attr.grh.dgid,
			FlowLabel:    uint32(c.ah_attr.grh.flow_label),
			SGIDIndex:    uint8(c.ah_attr.grh.sgid_index),
			HopLimit:     uint8(c.ah_attr.grh.hop_limit),
			TrafficClass: uint8(c.ah_attr.grh.traffic_class),
		},
	}
}

// lastOmniPathMTU is the code for 10240 bytes. It and the one for 8192 follow IBV_MTU_4096.
const lastOmniPathMTU = 7

// mtuBytes is the size that an ibv_mtu stands for, or 0. Omni-Path's larger ones count as
// 4096, the most that verbs can ask for.
func mtuBytes(code C.uint32_t) int {
	if code < C.IBV_MTU_256 || code > lastOmniPathMTU {
		return 0
	}
	return 256 << (min(code, C.IBV_MTU_4096) - C.IBV_MTU_256)
}

// mtuCode is the ibv_mtu of exactly that size, or 0.
func mtuCode(bytes int) C.uint32_t {
	for code := C.uint32_t(C.IBV_MTU_256); code <= C.IBV_MTU_4096; code++ {
		if mtuBytes(code) == bytes {
			return code
		}
	}
	return 0
}

package verbs

import (
	"context"
	"net/netip"
	"time"
)

// A CM is an rdma_cm event channel. Its ids must be closed before it is, and
// only NextEvent and Revive may overlap Close.
type CM interface {
	// NewID makes an id in the TCP port space.
	NewID() (CMID, error)

	// NextEvent parks until there is an event, and returns it already
	// acknowledged. It may report on an id that has since been closed.
	NextEvent() (CMEvent, error)

	// Rescan makes librdmacm let go of the devices that have been removed.
	Rescan()

	// Revive makes sure that the channel can take requests, which it cannot between a
	// change of the process's credentials and its next call. It may overlap Close.
	Revive() error

	Close() error
}

// A CMID is an rdma_cm id. It never owns a queue pair: the caller moves its own
// through INIT, RTR and RTS with what QPAttr returns, and so can adjust the MTU.
// Close may overlap only the channel's NextEvent.
//
// Once the peer has withdrawn from the set-up, QPAttr, Accept and Establish fail with
// ECONNRESET, even before the event that says so has been read.
type CMID interface {
	// Tag is the id's name in events. A channel never uses one twice.
	Tag() uint64

	// Device is the device and port the id is bound to, or "" if none.
	Device() (name string, port uint8)
	LocalAddr() netip.AddrPort

	// SetTOS sets the traffic class of the route that is resolved next, or of
	// the connections that a listener accepts.
	SetTOS(tos uint8) error

	Bind(addr netip.AddrPort) error

	// Listen fails with EADDRINUSE on iWARP if a TCP socket has the port.
	Listen(backlog int) error

	// ResolveAddr starts finding the device for dst. src may be the zero Addr.
	ResolveAddr(src netip.Addr, dst netip.AddrPort, timeout time.Duration) error

	// ResolveRoute starts finding the path. It can block for longer than timeout.
	// It fails with EADDRINUSE on iWARP if a TCP socket has the id's local port.
	ResolveRoute(timeout time.Duration) error

	// QPAttr is rdma_init_qp_attr. The mask may be empty, as for RTS on iWARP.
	QPAttr(state QPState) (QPAttr, QPMask, error)

	// Connect sends the request. If it has to wait, as on soft-iWARP, it gives up when
	// ctx ends, and returns ctx.Err().
	Connect(ctx context.Context, p ConnParam) error

	Accept(ConnParam) error
	Reject() error

	// Establish answers CMConnectResponse, once the queue pair is in RTS. iWARP
	// sends no such event and goes straight to CMEstablished.
	Establish() error

	// BlocksUntilAnswered reports whether, after Connect or Accept, Disconnect and Close
	// block until the event that answers it. So does closing the queue pair. Linux has
	// no way to withdraw from a set-up on iWARP.
	BlocksUntilAnswered() bool

	Disconnect() error
	Close() error
}

// ConnParam is an rdma_conn_param.
type ConnParam struct {
	QPNum       uint32
	PrivateData []byte // It may arrive padded with zeros.
	ReadsIn     uint8  // This is responder_resources.
	ReadsOut    uint8  // This is initiator_depth.
	RetryCount  uint8
	RNRRetry    uint8
}

// A CMEvent is an rdma_cm_event.
type CMEvent struct {
	Type   CMEventType
	Status int    // Status is a negated errno, or a transport's reject code.
	Tag    uint64 // Tag is the id's or, for CMConnectRequest, the listener's.
	NewID  CMID   // NewID comes with CMConnectRequest, and the receiver must close it.
	Param  ConnParam
}

// CMEventType is an rdma_cm_event_type.
type CMEventType uint32

// Connection manager events.
const (
	CMAddrResolved    CMEventType = 0
	CMAddrError       CMEventType = 1
	CMRouteResolved   CMEventType = 2
	CMRouteError      CMEventType = 3
	CMConnectRequest  CMEventType = 4
	CMConnectResponse CMEventType = 5
	CMConnectError    CMEventType = 6
	CMUnreachable     CMEventType = 7
	CMRejected        CMEventType = 8
	CMEstablished     CMEventType = 9
	CMDisconnected    CMEventType = 10
	CMDeviceRemoval   CMEventType = 11
	CMAddrChange      CMEventType = 14
	CMTimewaitExit    CMEventType = 15
)

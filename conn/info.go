package conn

import (
	"cmp"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/verbline/verbline/internal/handshake"
)

// Info says what carries a connection at one moment.
type Info struct {
	// RDMA reports whether the connection is on RDMA. The fields from Device to Rails
	// are set only while it is. After Close, by either end, it says what was last so.
	RDMA bool

	Device   string     // Device is the local device's name, such as "mlx5_0".
	Port     int        // Port is the number of the device's port, from 1.
	GID      netip.Addr // GID is the local RDMA address.
	Protocol string     // Protocol is "RoCE v2", "RoCE v1", "iWARP" or "InfiniBand".
	MTU      int        // MTU is the path's MTU, in bytes.

	// RailInfo gives Info the field Rails. It is set in the Info of every connection, and
	// nil in the zero Info.
	*RailInfo

	// Fallback says why the connection is on TCP, whether it fell back or failed
	// over. Under [RequireRDMA] it says why the link was lost, and nothing carries the
	// connection. It is a [*FallbackError].
	Fallback error

	// SharedMemory reports whether the connection is on shared memory. The fields above
	// are then empty. Such a connection never changes its link.
	SharedMemory bool

	// SharedMemoryFallback says why it is not, if [Config.SharedMemory] is set. It is a
	// [*FallbackError], whose Reason is ReasonNoRoute for a peer on another host, and
	// ReasonNoDevice where the system lacks or forbids what is needed.
	SharedMemoryFallback error
}

// RailInfo is the part of [Info] that is a list. Equal lists share one RailInfo, so that
// Infos can be compared with == and used as keys. It must not be changed.
type RailInfo struct {
	// Rails names the local ports that the connection uses, such as "mlx5_0:1". The first
	// carries its frames, and is the one that Info's other fields describe.
	Rails []string
}

// railInfos holds one for each list that has been seen. A host has few.
var railInfos sync.Map

func railInfo(rails ...string) *RailInfo {
	shared, _ := railInfos.LoadOrStore(strings.Join(rails, " "), &RailInfo{slices.Clip(rails)})
	return shared.(*RailInfo)
}

var noRails = railInfo()

// InfoOf describes c, or reports false if c is not from this package. It sees
// through wrappers with a NetConn method, such as [crypto/tls.Conn].
func InfoOf(c net.Conn) (Info, bool) {
	if own, ok := unwrapAs[connection](c); ok {
		return own.info(), true
	}
	return Info{}, false
}

// A connection is any kind of net.Conn that this package makes.
type connection interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	CloseWrite() error
	info() Info
	stats() ConnStats
	isClosed() bool
	mayUseTCP() bool
	writeBuffers(net.Buffers) (int64, error)

	// abort makes a connection end in a reset, unless it has ended already.
	abort()
}

// unwrapAs finds a T in c, or in what c wraps.
func unwrapAs[T net.Conn](c net.Conn) (T, bool) {
	for {
		found, ok := c.(T)
		wrapper, wraps := c.(interface{ NetConn() net.Conn })
		if ok || !wraps {
			return found, ok
		}
		c = wrapper.NetConn()
	}
}

// WriteBuffers writes the buffers to c as one write, without first joining them.
// It leaves buffers as it was. c may be any connection.
func WriteBuffers(c net.Conn, buffers net.Buffers) (int64, error) {
	if own, ok := c.(connection); ok {
		return own.writeBuffers(buffers)
	}
	if c == nil {
		return 0, errNilConn
	}
	return writeAll(c, buffers)
}

func writeAll(c net.Conn, buffers net.Buffers) (int64, error) {
	rest := append(net.Buffers(nil), buffers...)
	return rest.WriteTo(c)
}

// A Reason is a kind of cause for not using RDMA. Later versions may add to them.
type Reason string

// The reasons. Their values suit the labels of metrics.
const (
	ReasonDisabled     Reason = "disabled"     // The mode is TCPOnly.
	ReasonNoLibrary    Reason = "no_library"   // The host lacks libibverbs or librdmacm, or the build has no cgo.
	ReasonNoDevice     Reason = "no_device"    // There is no device, or none with reliable connections.
	ReasonPortDown     Reason = "port_down"    // No port is active.
	ReasonNoRoute      Reason = "no_route"     // No RDMA address leads to the peer.
	ReasonMemory       Reason = "memory"       // The budget or the locked-memory limit is used up.
	ReasonDevice       Reason = "device"       // The device refused a step, or was removed.
	ReasonPath         Reason = "path"         // The path does not carry packets, or has stopped doing so.
	ReasonProxy        Reason = "proxy"        // A proxy or NAT lies between the two ends.
	ReasonPlainPeer    Reason = "plain_peer"   // The peer does not speak verbline, or chose not to.
	ReasonIncompatible Reason = "incompatible" // The peer asked for something that this end cannot do.
	ReasonOverload     Reason = "overload"     // There was no time to set RDMA up: an end was busy or paused, or the deadline was near.
	ReasonLazy         Reason = "lazy"         // An end has LazyRDMA, and the connection is not busy yet.
)

// A FallbackError says why a connection is not on RDMA. It is in [Info] for one
// that is on TCP, and is the cause of the failure under [RequireRDMA].
//
// A cause that this end found unwraps to the errors of package rdma.
type FallbackError struct {
	Reason Reason // Reason is the kind of cause.
	Peer   bool   // Peer is set if the other end found the cause. Err then holds only its text.
	Err    error  // Err is the cause itself.
}

// Error returns the text of the cause.
func (e *FallbackError) Error() string {
	switch {
	case e == nil:
		return "<nil>"
	case e.Err == nil:
		return "not on RDMA: " + cmp.Or(string(e.Reason), "no reason given")
	}
	return e.Err.Error()
}

// Unwrap returns the cause.
func (e *FallbackError) Unwrap() error {
	if e == nil {
		return nil
	}
	return e.Err
}

func fallback(cause error) *FallbackError {
	r := handshake.Classify(cause)
	return &FallbackError{Reason: Reason(r.Code), Peer: r.Peer, Err: r.Err}
}

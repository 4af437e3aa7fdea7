package verbs

import (
	"errors"
	"math"
	"net/netip"
	"syscall"
)

var (
	// ErrNoErrno stands for a call that failed and left errno unset.
	ErrNoErrno = errors.New("the provider gave no error number")

	// ErrClosed ends a NextEvent call whose source was closed.
	ErrClosed = errors.New("event source closed")

	// ErrNoDeviceFile says that the libraries could not be loaded just now, and would
	// find no device if they were.
	ErrNoDeviceFile = errors.New("/dev/infiniband has no device")
)

// IsShortage reports whether err is a lack of descriptors or memory, which says
// nothing about the host's devices and may pass.
func IsShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM)
}

// A Driver is one host's RDMA stack.
type Driver interface {
	// Devices lists device names afresh. Having none is not an error.
	Devices() ([]string, error)

	// LacksInfiniBand reports whether the device is known to have no InfiniBand
	// port. It does not open the device.
	LacksInfiniBand(name string) bool

	// Open opens a context and a protection domain that are the caller's own.
	Open(name string) (Device, error)

	// OpenCM opens an rdma_cm event channel.
	OpenCM() (CM, error)

	// Addresses lists the IP addresses of the host's running interfaces. The caller must
	// not change the result.
	Addresses() ([]AddressGroup, error)

	// Route says how dst is reached from src through src's interface. It sends nothing.
	Route(iface int, src, dst netip.Addr) Route

	// Ports lists the ports of all devices, as far as that can be done without opening one.
	Ports() []PortSummary

	// Memory reports the process's limits as they are now.
	Memory() Memory
}

// An AddressGroup is the addresses of one family on one interface.
type AddressGroup struct {
	Interface int // Interface is the interface's index.
	Addrs     []netip.Addr
}

// Unlimited stands for a limit that does not apply.
const Unlimited = math.MaxInt64

// Memory holds what bounds pinning, in bytes.
type Memory struct {
	LockLimit int64 // LockLimit is the soft RLIMIT_MEMLOCK, or Unlimited where a capability lifts it.
	Cgroup    int64 // Cgroup is the tightest memory limit of the process's cgroups.
	Pinned    int64 // Pinned is what the process has pinned, through any library.

	Stale bool // Stale is set if a shortage kept the figures from being read, so that they are old ones or guesses.
}

// A Device is an open device context with one protection domain. Its methods
// are safe for concurrent use, but only NextEvent may overlap Close.
type Device interface {
	Attr() (DeviceAttr, error)
	Port(num uint8) (PortAttr, error)

	// GID fails for a hole in the table and for another namespace's entry.
	GID(port uint8, index int) (GIDEntry, error)
	PKey(port uint8, index int) (uint16, error)

	// Register pins mem, which must lie outside Go's heap.
	Register(mem []byte, access Access) (Region, error)

	// NewWindow allocates a type 2 memory window.
	NewWindow() (Window, error)

	// NewCQ makes a completion queue with a channel of its own. Asynchronous
	// events about it carry tag.
	NewCQ(depth int, tag uint64) (CQ, error)

	// NewQP makes an RC queue pair whose two queues complete on cq, with one
	// scatter entry a request. Asynchronous events about it carry tag.
	NewQP(cq CQ, caps QPCaps, tag uint64) (QP, error)

	// NextEvent parks until there is an asynchronous event, and returns it
	// already acknowledged.
	NextEvent() (Event, error)

	Close() error
}

// DeviceAttr is the part of ibv_device_attr that verbline uses.
type DeviceAttr struct {
	IWARP        bool
	Ports        uint8
	MaxQPWR      int
	MaxCQE       int
	MaxReadsIn   int   // This is max_qp_rd_atom.
	MaxReadsOut  int   // This is max_qp_init_rd_atom.
	MaxRegion    int64 // This is max_mr_size.
	Type2Windows bool
	MaxBind      int64 // A memory window spans at most this many bytes.

	// WindowsUnbounded means that a memory window's key opens all of its region.
	WindowsUnbounded bool
}

// MaxQuickBytes is the most that can be registered or deregistered without holding anybody
// up. It is the size of a pool's largest slab, which must not queue behind larger calls.
const MaxQuickBytes = 2 << 20

// PortAttr is the part of ibv_port_attr that verbline uses.
type PortAttr struct {
	State       PortState
	Ethernet    bool
	GRHRequired bool
	LID         uint16
	MTU         int // MTU is the active MTU, in bytes.
	MaxMessage  int64
	GIDs        int // GIDs is the length of the GID table.
	PKeys       int // PKeys is the length of the partition table.
}

// PortState is an ibv_port_state.
type PortState uint32

// Port states.
const (
	PortDown   PortState = 1
	PortInit   PortState = 2
	PortArmed  PortState = 3
	PortActive PortState = 4
)

// A GIDEntry is one row of a port's GID table.
type GIDEntry struct {
	GID  [16]byte
	Type GIDType
}

// GIDType is an ibv_gid_type.
type GIDType uint32

// GID types.
const (
	GIDInfiniBand GIDType = 0
	GIDRoCEv1     GIDType = 1
	GIDRoCEv2     GIDType = 2
)

// Access is a set of ibv_access_flags.
type Access uint32

// Access rights.
const (
	LocalWrite  Access = 1 << 0
	RemoteWrite Access = 1 << 1
	RemoteRead  Access = 1 << 2
	WindowBind  Access = 1 << 4

	// RelaxedOrdering lets the device's writes reach memory in any order. A completion
	// still comes after all that went before it.
	RelaxedOrdering Access = 1 << 20
)

// A Region is registered memory, addressed by its virtual addresses.
type Region interface {
	LKey() uint32
	RKey() uint32
	Close() error
}

// A Window is a type 2 memory window. Once bound, it must be closed before its
// region and its queue pair are.
type Window interface {
	Close() error
}

// An Event is an asynchronous event of a device.
type Event struct {
	Type EventType
	Tag  uint64 // Tag is that of the queue pair or completion queue, and 0 for other events.
}

// EventType is an ibv_event_type.
type EventType uint32

// The asynchronous events that verbline acts on.
const (
	EventCQError         EventType = 0
	EventQPFatal         EventType = 1
	EventQPRequestError  EventType = 2
	EventQPAccessError   EventType = 3
	EventCommEstablished EventType = 4
	EventDeviceFatal     EventType = 8
	EventPortActive      EventType = 9
	EventPortError       EventType = 10
	EventLIDChange       EventType = 11
	EventPKeyChange      EventType = 12
	EventGIDChange       EventType = 18
)

// ChangesPort reports whether the event means that a port's state or addresses have changed.
func (t EventType) ChangesPort() bool {
	return t >= EventPortActive && t <= EventPKeyChange || t == EventGIDChange
}

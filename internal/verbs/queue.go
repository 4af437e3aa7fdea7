package verbs

// A CQ is a completion queue. One goroutine at a time calls Poll and Wait;
// Interrupt and Resume may overlap them, and Close may overlap nothing.
type CQ interface {
	// Poll takes up to len(out) completions without waiting.
	Poll(out []Completion) (int, error)

	// Wait is Poll, but on an empty queue it arms, polls again and parks the
	// goroutine. It returns 0 only when interrupted.
	Wait(out []Completion) (int, error)

	// Interrupt ends the current Wait, and every later one until Resume.
	Interrupt()
	Resume()

	Close() error
}

// A Completion reports on one work request. When Status is not 0, Len means
// nothing.
type Completion struct {
	ID     uint64
	Status Status
	Vendor uint32
	Len    uint32 // Len is the size of a received message.
	_      uint32
}

// Status is an ibv_wc_status.
type Status uint32

// The completion statuses of RC queue pairs.
const (
	Success              Status = 0
	LocalLengthError     Status = 1
	LocalOperationError  Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	WindowBindError      Status = 6
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
	FatalError           Status = 19
	ResponseTimeout      Status = 20
	GeneralError         Status = 21
)

// A QP is an RC queue pair. One goroutine at a time calls Post and Bind, which
// may overlap calls on the CQ and Modify. Close may overlap nothing.
type QP interface {
	Num() uint32

	// Caps returns the sizes that the provider reports, which may be less than was asked.
	Caps() QPCaps

	Modify(attr *QPAttr, mask QPMask) error
	Query() (QPAttr, error)

	// Post posts recvs and then sends, in one crossing into C, without
	// allocating. A send marked Inline takes its bytes from inline, at offset
	// Addr. After an error any prefix of the requests may be live.
	Post(recvs []Recv, sends []Send, inline []byte) error

	// Bind posts an unsignalled request, numbered id, that binds w over mem, which lies in
	// r, for this queue pair's peer. It returns the memory window's new key.
	Bind(id uint64, w Window, r Region, mem []byte, access Access) (rkey uint32, err error)

	Close() error
}

// QPCaps are the sizes of a queue pair.
type QPCaps struct {
	SendDepth int
	RecvDepth int
	Inline    int
}

// A Recv is a receive request with one scatter entry.
type Recv struct {
	ID   uint64
	Addr uint64
	Len  uint32
	LKey uint32
}

// A Send is a send-queue request with one scatter entry, or none if Len is 0.
type Send struct {
	ID         uint64
	Addr       uint64
	RemoteAddr uint64
	Len        uint32
	LKey       uint32
	RKey       uint32
	Op         Opcode
	Flags      SendFlags
}

// Opcode is an ibv_wr_opcode.
type Opcode uint16

// The portable operations.
const (
	OpWrite Opcode = 0
	OpSend  Opcode = 2
	OpRead  Opcode = 4
)

// SendFlags is a set of ibv_send_flags.
type SendFlags uint16

// Send flags.
const (
	Signalled SendFlags = 1 << 1
	Inline    SendFlags = 1 << 3
)

// QPAttr is the part of ibv_qp_attr that an RC queue pair with one path uses.
type QPAttr struct {
	State       QPState
	Access      Access
	Port        uint8
	PKeyIndex   uint16
	Path        Path
	MTU         int // MTU is in bytes.
	DestQP      uint32
	RecvPSN     uint32
	SendPSN     uint32
	MaxReadsIn  uint8 // This is max_dest_rd_atomic.
	MaxReadsOut uint8 // This is max_rd_atomic.
	MinRNRTimer uint8
	Timeout     uint8
	RetryCount  uint8
	RNRRetry    uint8
}

// A Path is an ibv_ah_attr.
type Path struct {
	DLID         uint16
	ServiceLevel uint8
	SrcPathBits  uint8
	StaticRate   uint8
	Port         uint8
	Global       bool // The fields below apply only if Global is set.
	DGID         [16]byte
	FlowLabel    uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
}

// QPState is an ibv_qp_state.
type QPState uint32

// Queue pair states.
const (
	StateReset QPState = 0
	StateInit  QPState = 1
	StateRTR   QPState = 2
	StateRTS   QPState = 3
	StateError QPState = 6
)

// QPMask is a set of ibv_qp_attr_mask.
type QPMask uint32

// The fields of a [QPAttr].
const (
	MaskState       QPMask = 1 << 0
	MaskAccess      QPMask = 1 << 3
	MaskPKeyIndex   QPMask = 1 << 4
	MaskPort        QPMask = 1 << 5
	MaskPath        QPMask = 1 << 7
	MaskMTU         QPMask = 1 << 8
	MaskTimeout     QPMask = 1 << 9
	MaskRetryCount  QPMask = 1 << 10
	MaskRNRRetry    QPMask = 1 << 11
	MaskRecvPSN     QPMask = 1 << 12
	MaskMaxReadsOut QPMask = 1 << 13
	MaskMinRNRTimer QPMask = 1 << 15
	MaskSendPSN     QPMask = 1 << 16
	MaskMaxReadsIn  QPMask = 1 << 17
	MaskDestQP      QPMask = 1 << 20
)

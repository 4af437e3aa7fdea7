package simdev

import (
	"math"
	"syscall"
)

// A Profile describes a kind of device. Start from one of [Profiles] and change
// what the test is about.
type Profile struct {
	Name string // Devices are called Name_0, Name_1 and so on.

	// With neither IWARP nor InfiniBand, the device speaks RoCE.
	IWARP       bool
	InfiniBand  bool
	NoIPoIB     bool     // The device has no IP address.
	IPv6Only    bool     // The device has no IPv4 address.
	GRHRequired bool     // The InfiniBand port needs a global route.
	NoRC        bool     // NewQP fails with EOPNOTSUPP.
	Windows     bool     // The device has type 2 memory windows.
	Network     int      // Devices reach only those with the same number.
	Subnet      int      // Those of one network that differ in this have a router between them.
	PKeys       []uint16 // This is the partition table. Nil means only the default key.

	// Rate is in bits a second. The port reports it, and sends at it unless a [Link] has a
	// rate. Zero is unknown, and unlimited.
	Rate     int64
	NUMANode int // A negative node is unknown.

	MTU         int
	LowersMTU   bool // A path MTU above the port's is silently lowered.
	MaxMessage  int64
	MaxQPWR     int
	MaxCQE      int
	MaxReadsIn  int
	MaxReadsOut int
	MaxKeys     int // It bounds regions and memory windows together.
	MaxRegion   int64
	MaxBind     int64 // A longer Bind fails with EOPNOTSUPP.

	// These are the sizes that the device really allows, if less than it reports.
	GrantedQPWR int
	GrantedCQE  int

	Inline       int
	ClampsInline bool // A request above Inline is lowered, not refused.
	FixedInline  bool // The device reports Inline, whatever was asked.
	SharedBudget bool // Inline data takes room from the send queue's depth.

	Rings Rings

	// These are the ways in which a device lacks what it claims or is expected to have.
	ClaimsWindows  bool // It reports windows even without Windows, and NewWindow then fails.
	RefusesBinds   bool // It allocates windows, and Bind fails with EINVAL.
	IgnoresBounds  bool // A window opens all of its region, as on soft-RoCE.
	IgnoresInline  bool // An inline request is taken for one with a bad key.
	RefusesRelaxed bool // Register fails with EINVAL for relaxed ordering, as under an old libibverbs.
	NoLoopback     bool // What a queue pair sends to itself is lost.

	CQErrno   syscall.Errno // It says that a completion queue could not be pinned or made.
	QPErrno   syscall.Errno // It says that a queue pair could not be pinned or made.
	CapsErrno syscall.Errno // It says that too much inline data or depth was asked for.
	PostErrno syscall.Errno // It says that a request did not fit its queue.

	Leftovers       Leftovers
	RefusesWhenDead bool // Posting to a queue pair in the error state fails, and is not flushed.
	RemovalFlushes  bool // Removal moves queue pairs to the error state.
	RemovalIsFatal  bool // Removal raises EventDeviceFatal, and even teardown gives EIO.
}

// Leftovers says what becomes of a destroyed queue pair's completions.
type Leftovers int

// The ways in which providers treat leftover completions.
const (
	Scrubbed Leftovers = iota // They are removed.
	Kept                      // They can still be polled.
	Dangling                  // They point at freed memory, so polling one is a violation.
)

// Profiles returns one of each kind of device.
func Profiles() []Profile {
	return []Profile{MLX5(), QedrRoCE(), QedrIWARP(), QIB(), IRDMA(), CXGB4(), BnxtRE(), MANA(), HFI1(), EFA()}
}

// generic holds plausible values for whatever a device's own profile leaves out.
func generic(name string) Profile {
	return Profile{
		Name: name, MTU: 4096, MaxMessage: 1 << 30,
		MaxQPWR: 1 << 15, MaxCQE: 1<<22 - 1, MaxKeys: 1 << 22,
		MaxRegion: math.MaxInt64, MaxBind: 2 << 30,
		MaxReadsIn: 16, MaxReadsOut: 16,
		CQErrno: syscall.ENOMEM, QPErrno: syscall.ENOMEM,
		CapsErrno: syscall.EINVAL, PostErrno: syscall.ENOMEM,
	}
}

// MLX5 is a ConnectX card speaking RoCE.
func MLX5() Profile {
	p := generic("mlx5")
	p.Inline, p.Rings, p.SharedBudget = 828, mlx5Rings(), true
	p.Windows = true
	p.RemovalFlushes, p.RemovalIsFatal = true, true
	return p
}

// QedrRoCE is a QLogic FastLinQ card speaking RoCE.
func QedrRoCE() Profile {
	p := generic("qedr_roce")
	p.Inline, p.FixedInline = 256, true
	p.LowersMTU = true
	p.MaxCQE, p.MaxReadsIn, p.MaxReadsOut = 1<<23-1, 32, 32
	p.Rings = qedrRings()
	p.CQErrno, p.QPErrno = syscall.EINVAL, syscall.EFAULT
	p.Leftovers = Dangling
	return p
}

// QedrIWARP is the same card speaking iWARP.
func QedrIWARP() Profile {
	p := QedrRoCE()
	p.Name, p.IWARP, p.Inline = "qedr_iwarp", true, 128
	p.RemovalFlushes = true
	return p
}

// QIB is a QLogic InfiniBand card, whose verbs run in the kernel.
func QIB() Profile {
	p := generic("qib")
	p.InfiniBand, p.MTU = true, 2048
	p.ClampsInline = true
	p.MaxQPWR, p.MaxCQE, p.MaxKeys = 1<<14-1, 0x2ffff, 1<<16
	p.Leftovers = Kept
	return p
}

// IRDMA is an Intel X722, which speaks iWARP.
func IRDMA() Profile {
	p := generic("irdma")
	p.IWARP, p.MTU, p.Inline = true, 1024, 48
	p.MaxQPWR, p.MaxCQE = 4063, 1<<20-1
	p.MaxReadsIn, p.MaxReadsOut = 63, 127
	p.Rings = irdmaRings()
	p.RemovalFlushes = true
	return p
}

// CXGB4 is a Chelsio card, which speaks iWARP. The kernel allocates its rings.
func CXGB4() Profile {
	p := generic("cxgb4")
	p.IWARP, p.Inline, p.FixedInline = true, 280, true
	p.MaxQPWR, p.MaxCQE = 8191, 1<<16-2
	p.MaxReadsIn, p.MaxReadsOut = 32, 32
	p.Leftovers, p.RefusesWhenDead = Kept, true
	p.RemovalFlushes, p.RemovalIsFatal = true, true
	return p
}

// BnxtRE is a Broadcom NetXtreme-E card. Its driver reports memory windows, and its
// provider has none.
func BnxtRE() Profile {
	p := generic("bnxt_re")
	p.Inline, p.Rings, p.ClaimsWindows = 96, bnxtRings(), true
	p.MaxReadsIn, p.MaxReadsOut = 126, 126
	p.CQErrno = syscall.EINVAL
	p.RemovalFlushes = true
	return p
}

// MANA is Azure's adapter. It grants whatever inline size is asked for, and never
// looks at the flag.
func MANA() Profile {
	p := generic("mana")
	p.Inline, p.IgnoresInline, p.Rings = 1<<30, true, manaRings()
	return p
}

// HFI1 is an Omni-Path card. Like qib it is built on rdmavt, so its verbs and its
// rings are in the kernel, and it has no inline data.
func HFI1() Profile {
	p := QIB()
	p.Name, p.MTU = "hfi1", 4096
	return p
}

// EFA is Amazon's adapter, which is listed as a device but has no RC.
func EFA() Profile {
	p := generic("efa")
	p.NoRC, p.Inline = true, 32
	return p
}

// Under SharedBudget a send queue is made of blocks, and inline data follows a request's header.
const (
	blockBytes  = 64
	headerBytes = 36
)

func blocks(inline int) int { return (headerBytes + inline + blockBytes - 1) / blockBytes }

func (p *Profile) roce() bool { return !p.IWARP && !p.InfiniBand }

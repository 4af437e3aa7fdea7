package buffer

// A Run is bytes that are contiguous at both ends, so that one request moves them.
type Run struct {
	Local, Size int // Local is an offset in the chain's memory.
	Remote      Remote
}

// A Chain is runs that a device starts together, and that end as one transfer.
type Chain struct {
	Read  bool   // The bytes come from the peer, and otherwise go to it.
	Local []byte // The link keeps it only if there is a Lease.
	Lease Lease  // Without one, the bytes are copied through the link's own memory.
	Runs  []Run

	Body bool // The bytes are a message's, and otherwise a one-sided operation's.

	// Unordered lets the runs take effect before or after those of any other chain. It needs a Lease.
	Unordered bool
}

// A Lease is one operation's use of a buffer's registration with one link's device.
type Lease interface {
	// Release ends the use. Transfers that have started keep what they need.
	Release()
}

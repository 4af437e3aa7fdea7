package rma

import "github.com/verbline/verbline/internal/wire"

// A Flush is one call that waits for the operations that were started before it.
type Flush struct {
	in       *Initiator
	through  uint64
	reported uint64 // This many losses had been reported when it began.
	fenced   bool
}

// Flush begins a flush.
func (in *Initiator) Flush() Flush { return Flush{in: in, through: in.started, reported: in.reported} }

// Finished returns how many operations have finished.
func (in *Initiator) Finished() uint64 { return in.finished }

// Through returns how many operations must have finished for the flush to be done.
func (f *Flush) Through() uint64 { return f.through }

// Done reports whether the operations have taken effect, or failed. Writes that a
// stopped link left unconfirmed will have failed once it has ended.
func (f *Flush) Done() bool {
	in := f.in
	return in.finished >= f.through && (!in.unconfirmed || f.fenced && in.conn.device != nil)
}

// Fence returns an operation that the flush must submit before it can be done, or nil.
// Call [Flush.Fenced] when that has started.
func (f *Flush) Fence() *Request {
	if device := f.in.conn.device; f.fenced || device == nil || !device.NeedsFence() {
		return nil
	}
	return &fence
}

// A fence has a size so that it has a piece to issue.
var fence = Request{Verb: wire.Fence, Size: 1}

// Fenced makes the flush wait for its fence too.
func (f *Flush) Fenced() { f.fenced, f.through = true, f.in.started }

// Result returns the failure of any operation whose call had returned, unless a flush
// had reported it before this one began.
func (f *Flush) Result() error {
	in := f.in
	in.reported = in.losses
	if in.losses > f.reported {
		return in.lastLoss
	}
	return nil
}

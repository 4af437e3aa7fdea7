package rma

import (
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// A Flush is one call that waits for the operations that were started before it.
// It leaves out a Get and a batch, whose own calls wait.
type Flush struct {
	in        *Initiator
	through   uint64
	oldLosses uint64 // This many had been reported when it began.
	fenced    bool
}

// Flush begins a flush.
func (in *Initiator) Flush() Flush { return Flush{in: in, through: in.started, oldLosses: in.reported} }

// Finished returns the number up to which all that a flush waits for has finished.
func (in *Initiator) Finished() uint64 { return min(in.started, oldestNumber(&in.flushed)-1) }

// Through returns what [Initiator.Finished] must reach for the flush to be done.
func (f *Flush) Through() uint64 { return f.through }

// Done reports whether the operations have taken effect, or failed.
func (f *Flush) Done() bool {
	switch in := f.in; {
	case in.Finished() < f.through:
		return false
	case !in.unconfirmed:
		return true
	case in.conn.device == nil:
		return false // The link has stopped, and its end will report those writes as lost.
	}
	return f.fenced // Then the unconfirmed writes came after the fence, and are not its concern.
}

// Fence returns an operation that the flush must submit before it can be done, or nil.
// Call [Flush.Fenced] when that has finished.
func (f *Flush) Fence() *Request {
	if device := f.in.conn.device; f.fenced || f.in.Finished() < f.through || device == nil || !device.NeedsFence() {
		return nil
	}
	return &fence
}

var fence = Request{Verb: wire.Fence}

// Fenced records that the writes before the flush are known to have landed.
func (f *Flush) Fenced() { f.fenced = true }

// GiveUp records that the flush has been cut short. Nobody is waiting for its
// GetBuffers now, so a Get need not either.
func (f *Flush) GiveUp() {
	f.in.schedule.giveUp(f.through)
	f.in.conn.due.Mark(due.Transmit)
}

// Result returns the failure of any operation whose call had returned, unless a flush
// had reported it before this one began.
func (f *Flush) Result() error {
	in := f.in
	in.reported = in.losses
	if in.losses > f.oldLosses {
		return in.lastLoss
	}
	return nil
}

package conn

import (
	"context"
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/link/stripe"
	"github.com/verbline/verbline/internal/rma"
	"github.com/verbline/verbline/internal/wire"
)

// A Segment is one piece of a batch.
type Segment struct {
	Local  int // Local is the piece's offset in the local buffer.
	Remote int // Remote is its offset in the peer's window.
	Size   int // Size is its length in bytes, and may be 0.
}

// GetBatch copies each segment from the peer's window to local, and returns when all
// are there. Segments may come in any order, and where their destinations overlap the
// later one wins. A failover does not make it fail.
//
// The batch is checked before anything moves. A segment that reaches outside local or
// the window refuses all of it, with an error that gives the segment's index and matches
// [ErrOutOfBounds]. After any other error the destinations may be filled in part.
//
// GetBatch borrows local and segments for the call alone: once it has returned, even with
// an error, nothing touches either. So when ctx ends it first waits for the little that
// the device has under way, and gives up the RDMA link if that has stalled.
//
// Any number of goroutines may call it at once. Their batches take turns, with each
// other and with the connection's other operations.
func (c *MessageConn) GetBatch(ctx context.Context, h Handle, local Buffer, segments []Segment) error {
	return c.opError("get-batch", c.batch(ctx, wire.Get, h, local, segments))
}

// PutBatch copies each segment from local to the peer's window, and returns nil when all
// have landed there. It needs no [MessageConn.Flush], and its result concerns this batch
// alone. It checks, borrows and takes turns as [MessageConn.GetBatch] does.
//
// After a failover it writes again what it is not sure of, so bytes may land twice
// before it returns. If ctx or the connection ends once it has begun, the error matches
// [ErrUnknownOutcome]. What it had sent may then still land, though before any later
// operation on the connection.
func (c *MessageConn) PutBatch(ctx context.Context, h Handle, local Buffer, segments []Segment) error {
	return c.opError("put-batch", c.batch(ctx, wire.Put, h, local, segments))
}

func (c *MessageConn) batch(ctx context.Context, verb wire.Verb, h Handle, local Buffer, segments []Segment) error {
	if err := c.checkCall(ctx); err != nil {
		return err
	}
	return local.lendTo(verb == wire.Get, func(part buffer.Part) error {
		r := rma.Request{Verb: verb, Window: h.id, Part: part}
		if verb == wire.Get {
			r.Result = part.Bytes
		} else {
			r.Operand = part.Bytes
		}
		r.Batch(unsafe.Slice((*rma.Segment)(unsafe.SliceData(segments)), len(segments)))
		if c.s.stripes != nil && r.Size >= stripe.MinSize {
			r.AllowStripes()
		}
		_, err := c.s.engine.Messages.Do(ctx, &r)
		return err
	})
}

package rc

import (
	"time"

	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

// quietChunks is how many chunks a link may have and still ask for no completion of their
// WRITEs. It bounds what lies idle, and beyond it a wake-up is little beside the copying.
const quietChunks = 2

// A chunk is pinned memory that the outbox fills, and that WRITEs to the peer's staging read.
type chunk struct {
	home     *chunks
	loan     *rdma.Buffer
	inOutbox bool

	// These describe the last WRITE from it. The node is listed until that is known to have completed.
	request uint64
	end     uint64 // The stream had been sent this far with it.
	node    fifo.Node[*chunk]
}

// Bytes implements [stream.Pinned].
func (c *chunk) Bytes() []byte { return c.loan.Bytes() }

// Release implements [stream.Pinned].
func (c *chunk) Release() {
	c.inOutbox = false
	c.home.returnIfUnused(c)
}

// chunks are those that a link has borrowed. They follow the rule of [frames]: an acknowledgement
// lets one be filled again, and only a completion lets it go back to the pool.
type chunks struct {
	borrowed    int
	withRequest fifo.List[*chunk] // These are in the order of their requests.
	spare       []*chunk          // These have no memory.
}

// take returns nil if there is no chunk to be had.
func (cs *chunks) take(qp *rdma.QueuePair, acked uint64) *chunk {
	for n := cs.withRequest.Front(); n != nil && n.Value.end <= acked; n = n.Next() {
		if c := n.Value; !c.inOutbox {
			c.inOutbox = true
			return c
		}
	}
	loan, err := qp.Borrow(rdma.Chunk)
	if err != nil {
		return nil
	}
	if len(cs.spare) == 0 {
		c := &chunk{home: cs}
		c.node.Value, cs.spare = c, append(cs.spare, c)
	}
	c := takeLast(&cs.spare)
	c.loan, c.inOutbox = loan, true
	cs.borrowed++
	return c
}

// hold records that a request reads c, and takes the stream as far as end.
func (cs *chunks) hold(c *chunk, request, end uint64) {
	c.request, c.end = request, end
	cs.withRequest.Push(&c.node)
}

// retire takes in that the requests up to the given number have completed. It reports whether
// any of them read a chunk.
func (cs *chunks) retire(through uint64, idleFor time.Duration) (freed bool) {
	for n := cs.withRequest.Front(); n != nil && n.Value.request <= through; n = cs.withRequest.Front() {
		n.Remove()
		hooks.Used(n.Value.loan, idleFor)
		freed = true
		cs.returnIfUnused(n.Value)
	}
	return freed
}

func (cs *chunks) returnIfUnused(c *chunk) {
	if !c.inOutbox && !c.node.Listed() {
		c.loan.Release()
		c.loan, cs.spare = nil, append(cs.spare, c)
		cs.borrowed--
	}
}

// A chunkSource is a link as the stream's outbox sees it. A large write is copied straight
// into the pinned chunks that its WRITEs will read.
type chunkSource Link

func (l *chunkSource) WantsPinned() bool {
	return l.state == running && l.sender.Next() != rendezvous.Eager
}

func (l *chunkSource) TakePinned() stream.Pinned {
	if c := l.sends.frames.chunks.take(l.qp, l.conn.Stream.Out.Acked()); c != nil {
		return c
	}
	return nil
}

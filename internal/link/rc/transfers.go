package rc

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/rdma"
)

// A posted request cannot be withdrawn, and all that follows waits for it. So a link
// keeps only enough in flight for 100 Gb/s at a round trip of 150 µs.
const (
	maxTransfer = 256 << 10
	maxInFlight = 2 << 20
)

// A lease is the registration of an application's buffer, which it retains. Its
// operation holds a reference, and so does each transfer.
type lease struct {
	home *transfers
	part buffer.Part
	pin  *rdma.Pin
	refs int
}

// Release implements [buffer.Lease].
func (le *lease) Release() {
	le.refs--
	if le.refs == 0 {
		le.pin.Release()
		le.part.Release()
		le.pin, le.part = nil, buffer.Part{}
		le.home.spare = append(le.home.spare, le)
	}
}

// A transfer is the WRITEs or the READs of one chain. It uses the application's buffer,
// or else room in the bounce ring.
type transfer struct {
	last           uint64 // This is the number of its last request.
	requests, size int
	read           bool
	lease          *lease
	bounced        []byte
}

// transfers are a link's one-sided requests that are under way, oldest first.
type transfers struct {
	pending        fifo.Queue[transfer]
	requests, size int    // These are the sums over pending.
	newest         uint64 // No later request has completed.
	destinations   destinations
	bounce         bounceRing
	spare          []*lease
}

// pop takes the oldest transfer off the counts. Its bounced bytes last until the next Start.
func (ts *transfers) pop() transfer {
	t := ts.pending.Pop()
	ts.requests -= t.requests
	ts.size -= t.size
	ts.bounce.give(len(t.bounced))
	if t.read {
		ts.destinations.drop(t.requests)
	}
	if t.lease != nil {
		t.lease.Release()
	}
	return t
}

func (ts *transfers) release() {
	for ts.pending.Len() > 0 {
		ts.pop()
	}
	ts.bounce.close()
}

// NeedsFence implements [link.RemoteMemory].
func (l *Link) NeedsFence() bool { return l.sends.iwarp }

// Lease implements [link.RemoteMemory].
func (l *Link) Lease(part buffer.Part, size int, read bool) buffer.Lease {
	// A few bytes are copied sooner than pinned. On iWARP the destination of a READ
	// needs remote-write rights, which only the bounce ring has.
	if size <= rdma.FloorSize || read && l.sends.iwarp {
		return nil
	}
	pin := l.pin(part)
	if pin == nil {
		return nil
	}
	ts := &l.transfers
	var le *lease
	if last := len(ts.spare) - 1; last >= 0 {
		le, ts.spare = ts.spare[last], ts.spare[:last]
	} else {
		le = new(lease)
	}
	*le = lease{home: ts, part: part.Retain(), pin: pin, refs: 1}
	return le
}

// transferDepth is how many requests transfers may have. The rest are left for frames.
func (q *sendQueue) transferDepth() int { return min(q.depth*3/4, q.depth-2) }

// chainLength is half of that, so that one chain is on the wire while the next is made.
func (q *sendQueue) chainLength() int { return (q.transferDepth() + 1) / 2 }

// Room implements [link.RemoteMemory].
func (l *Link) Room(leased bool) (runs, bytes int, ok bool) {
	ts, q := &l.transfers, &l.sends
	runs = min(q.chainLength(), q.transferDepth()-ts.requests, q.free())
	switch {
	case l.state != running || runs <= 0 || ts.size >= maxInFlight:
		return 0, 0, true
	case leased:
		return runs, maxTransfer, true
	case !ts.bounce.open(l):
		return 0, 0, false
	}
	bytes = ts.bounce.room()
	return min(runs, bytes), bytes, true
}

// Start implements [link.RemoteMemory].
func (l *Link) Start(c *buffer.Chain) int {
	ts, q := &l.transfers, &l.sends
	runs, op := c.Runs, rdma.OpWrite
	if c.Read {
		runs, op = ts.destinations.add(c), rdma.OpRead
	}
	if len(runs) == 0 {
		return 0
	}
	t := ts.pending.Add()
	sends := q.chain(len(runs))
	size := 0
	if c.Lease != nil {
		t.lease = c.Lease.(*lease)
		t.lease.refs++
		pin := t.lease.pin
		for i := range runs {
			r := &runs[i]
			addr, lkey := pin.Locate(c.Local[r.Local:][:r.Size])
			sends[i] = rdma.Send{Op: op, Addr: addr, LKey: lkey, Len: uint32(r.Size), RemoteAddr: r.Remote.Addr, RKey: r.Remote.Key}
			size += r.Size
		}
	} else {
		t.bounced = ts.bounce.carry(c, runs, sends)
		size = len(t.bounced)
	}

	t.last, t.requests, t.size, t.read = q.addChain(sends), len(runs), size, c.Read
	ts.requests += len(runs)
	ts.size += size
	l.conn.Counters.OneSided.Transfers += int64(len(runs))
	l.conn.Counters.OneSided.Bytes += int64(size)
	// The last request of a post is signalled anyway. One before it frees room sooner.
	if q.unsignalled >= q.chainLength() || size >= maxBouncePiece {
		q.signal()
	}
	return size
}

// finishTransfers takes in a request's completion, and returns the number up to which
// all are complete. On soft-iWARP a SEND can complete before an earlier READ, so
// there only its own completion ends a READ.
func (l *Link) finishTransfers(id uint64) (through uint64) {
	ts := &l.transfers
	ts.newest = max(ts.newest, id)
	for ts.pending.Len() > 0 && ts.pending.Front().last <= ts.newest {
		if t := ts.pending.Front(); l.sends.iwarp && t.read && t.last != id {
			return t.last - uint64(t.requests)
		}
		t := ts.pop()
		l.counts.Transfers++
		if t.read {
			l.conn.TransferDone(t.bounced)
		} else {
			l.conn.TransferDone(nil)
		}
	}
	return ts.newest
}

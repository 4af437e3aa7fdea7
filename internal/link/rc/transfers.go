package rc

import (
	"errors"
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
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

	// Most buffers lie under one key, which then need not be looked up for each request.
	lkey   uint32
	oneKey bool
}

// carry fills a request for each of the runs of c, and returns their size. The first
// has the given number.
func (le *lease) carry(c *buffer.Chain, runs []buffer.Run, sends []rdma.Send, id uint64) (size int) {
	size = fillRequests(sends, runs, uint64(uintptr(unsafe.Pointer(unsafe.SliceData(c.Local)))), id, le.lkey, c.Read)
	if !le.oneKey {
		for i, r := range runs {
			_, sends[i].LKey = le.pin.Locate(c.Local[r.Local:][:r.Size])
		}
	}
	return size
}

// fillRequests is the loop of carry. By itself it has a register for each of its values.
//
//go:noinline
func fillRequests(sends []rdma.Send, runs []buffer.Run, base, id uint64, lkey uint32, read bool) (size int) {
	op := rdma.OpWrite
	if read {
		op = rdma.OpRead
	}
	sends = sends[:len(runs)]
	for i := range runs {
		r, s := &runs[i], &sends[i]
		s.ID, s.Addr, s.RemoteAddr = id, base+uint64(r.Local), r.Remote.Addr
		s.Len, s.LKey, s.RKey, s.Op, s.Flags = uint32(r.Size), lkey, r.Remote.Key, op, 0
		size += r.Size
		id++
	}
	return size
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
	requests, size int           // These are the sums over pending.
	newest         uint64        // No later request has completed.
	destinations   *destinations // It is made for the first READ.
	bounce         bounceRing
	spare          []*lease
}

// pop takes the oldest transfer off the counts. It returns the bytes that a READ has
// bounced, which last until the next Start.
func (ts *transfers) pop() (fetched []byte) {
	t := ts.pending.Front()
	ts.requests -= t.requests
	ts.size -= t.size
	if t.read {
		ts.destinations.drop(t.requests)
		fetched = t.bounced
	}
	if t.lease != nil {
		t.lease.Release()
	} else {
		ts.bounce.give(t.size)
	}
	ts.pending.Drop()
	return fetched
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
func (l *Link) Lease(part buffer.Part, size int, read bool) (_ buffer.Lease, ready bool) {
	// A few bytes are copied sooner than pinned. On iWARP the destination of a READ
	// needs remote-write rights, which only the bounce ring has.
	if size <= rdma.FloorSize || read && l.sends.iwarp {
		return nil, true
	}
	pin, err := l.pin(part)
	if err != nil {
		return nil, !errors.Is(err, card.ErrNotYet)
	}
	ts := &l.transfers
	var le *lease
	if last := len(ts.spare) - 1; last >= 0 {
		le, ts.spare = ts.spare[last], ts.spare[:last]
	} else {
		le = new(lease)
	}
	_, firstKey := pin.Locate(part.Bytes[:1])
	_, lastKey := pin.Locate(part.Bytes[len(part.Bytes)-1:])
	*le = lease{home: ts, part: part.Retain(), pin: pin, refs: 1, lkey: firstKey, oneKey: firstKey == lastKey}
	return le, true
}

// Room implements [link.RemoteMemory].
func (l *Link) Room(leased bool) (runs, bytes int, ok bool) {
	ts, q := &l.transfers, &l.sends
	runs = q.transferDepth - ts.requests
	if ts.requests > 0 {
		// The first half of a long chain gives its room back by itself.
		t := ts.pending.Front()
		if done := t.requests - int(t.last-q.retired); done >= q.halfDepth {
			runs += done
		}
	}
	runs = min(runs, q.free())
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
	runs := c.Runs
	if c.Read {
		if ts.destinations == nil {
			ts.destinations = newDestinations()
		}
		runs = ts.destinations.add(c)
	}
	if len(runs) == 0 {
		return 0
	}
	t := ts.pending.Add()
	sends := q.chain(len(runs))
	var size int
	if c.Lease != nil {
		t.lease = c.Lease.(*lease)
		t.lease.refs++
		size = t.lease.carry(c, runs, sends, q.posted+1)
	} else {
		t.bounced = ts.bounce.carry(c, runs, sends, q.posted+1)
		size = len(t.bounced)
	}

	t.last, t.requests, t.size, t.read = q.addChain(sends), len(runs), size, c.Read
	ts.requests += len(runs)
	ts.size += size
	traffic := &l.conn.Counters.OneSided
	if c.Body {
		traffic = &l.conn.Counters.Direct
	}
	traffic.Transfers += int64(len(runs))
	traffic.Bytes += int64(size)
	// The last request of a post is signalled anyway. One before it frees room sooner.
	if q.unsignalled >= q.halfDepth || size >= maxBouncePiece {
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
		l.counts.Transfers++
		l.conn.TransferDone(ts.pop())
	}
	return ts.newest
}

package stripe

import (
	"bytes"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/internal/link"
)

// maxUnreported bounds how far the other rails run ahead of one that has stalled.
const maxUnreported = 1024

// A lease is the first rail's lease, and what a further rail needs to take one of its own.
// Its operation holds a reference, and so does each transfer that may have to be repeated.
type lease struct {
	home  *transfers
	first buffer.Lease
	part  buffer.Part // The first rail's lease retains it.
	refs  int
}

// Release implements [buffer.Lease].
func (le *lease) Release() {
	le.refs--
	if le.refs == 0 {
		le.first.Release()
		le.first, le.part = nil, buffer.Part{}
		le.home.spareLeases = append(le.home.spareLeases, le)
	}
}

// A transfer is a chain that the link has taken, or a piece of a body.
type transfer struct {
	shares  int    // This many of the members' transfers have yet to end.
	fetched []byte // This is a copy of the bytes of a READ that was bounced, and ended out of turn.

	// For a transfer on a further rail, these are what the first would need to repeat it.
	chain buffer.Chain
	runs  []buffer.Run // The chain's lie in this.

	// A piece of a body has the stream's bytes up to end.
	start, end uint64
	alone      bool // No other piece was under way.
}

// transfers are the chains that the link has taken.
type transfers struct {
	unreported fifo.Queue[*transfer]
	reported   uint64
	orphans    fifo.Queue[*transfer] // The rail of these has been lost.

	chain       buffer.Chain // This is kept so that giving it to a rail does not allocate.
	spare       []*transfer
	spareLeases []*lease
}

func takeSpare[T any](spare *[]*T) *T {
	last := len(*spare) - 1
	if last < 0 {
		return new(T)
	}
	v := (*spare)[last]
	*spare = (*spare)[:last]
	return v
}

func (ts *transfers) recycle(t *transfer) {
	t.dropChain()
	*t = transfer{runs: t.runs[:0]}
	ts.spare = append(ts.spare, t)
}

func (t *transfer) dropChain() {
	if t.chain.Lease != nil {
		t.chain.Lease.Release()
	}
	t.chain = buffer.Chain{}
}

func (ts *transfers) release() {
	for ts.unreported.Len() > 0 {
		ts.unreported.Pop().dropChain()
	}
}

// Lease implements [link.RemoteMemory].
func (l *Link) Lease(part buffer.Part, size int, read bool) (_ buffer.Lease, ready bool) {
	first, ready := l.Rail.Lease(part, size, read)
	if first == nil {
		return nil, ready
	}
	le := takeSpare(&l.transfers.spareLeases)
	*le = lease{home: &l.transfers, first: first, part: part, refs: 1}
	return le, true
}

// Room implements [link.RemoteMemory]. It does not know which rail the chain will take, so
// Start may take less.
func (l *Link) Room(leased bool) (runs, bytes int, ok bool) {
	if l.transfers.unreported.Len() >= maxUnreported {
		return 0, 0, true
	}
	runs, bytes, ok = l.Rail.Room(leased)
	for _, r := range l.further {
		if leased && r.state == ready {
			moreRuns, moreBytes, _ := r.Room(true)
			runs, bytes = max(runs, moreRuns), max(bytes, moreBytes)
		}
	}
	return runs, bytes, ok
}

// Start implements [link.RemoteMemory].
func (l *Link) Start(c *buffer.Chain) (n int) {
	l.repeatOrphans()
	if l.bodies.turn {
		l.placeNext()
	}
	ts := &l.transfers
	t := takeSpare(&ts.spare)
	if c.Unordered && len(l.further) > 0 {
		n = l.spread(c, t)
	} else {
		n = l.startInOrder(c, t)
	}
	if n == 0 {
		ts.recycle(t)
		return 0
	}
	ts.unreported.Push(t)
	l.bodies.turn = true
	if c.Unordered {
		l.countTraffic(c.Local[c.Runs[0].Local:], n)
	}
	return n
}

// startInOrder gives the first rail as many of c's runs as it has room for.
func (l *Link) startInOrder(c *buffer.Chain, t *transfer) int {
	runs, room, _ := l.Rail.Room(c.Lease != nil)
	if runs == 0 {
		return 0
	}
	whole := *c
	if c.Lease != nil {
		c.Lease = c.Lease.(*lease).first
	}
	if len(l.further) > 0 {
		own := &l.transfers.chain
		own.Runs, _ = fit(own.Runs[:0], c.Runs, runs, room)
		c.Runs = own.Runs
	}
	c.Runs = c.Runs[:min(len(c.Runs), runs)] // Orphans may have taken some of the room.
	n := l.Rail.Start(c)
	*c = whole
	if n > 0 {
		t.shares++
		l.first.push(share{transfer: t, size: n})
	}
	return n
}

// startOnFirst starts up to most bytes of c, which has a lease, as part of t.
func (l *Link) startOnFirst(c *buffer.Chain, most int, t *transfer) int {
	runs, room, _ := l.Rail.Room(true)
	if runs == 0 {
		return 0
	}
	own := &l.transfers.chain
	own.Runs, _ = fit(own.Runs[:0], c.Runs, runs, min(room, most))
	n := startLike(l.Rail, own, c, c.Lease.(*lease).first)
	switch {
	case n == 0:
	case t.alone && n == c.Runs[0].Size:
		// The frame that tells of these bytes can follow them at once, on the same rail. After
		// that nobody may poll for a while, so their end says nothing of the rail's speed.
		l.first.push(share{size: n})
	default:
		t.shares++
		l.first.push(share{transfer: t, size: n, gauged: true})
	}
	return n
}

// start is startOnFirst for a further rail, which has an alias for the first run.
func (r *rail) start(c *buffer.Chain, most int, t *transfer) int {
	runs, room, _ := r.Room(true)
	if runs == 0 {
		return 0
	}
	le := c.Lease.(*lease)
	local, _ := r.Lease(le.part, max(len(le.part.Bytes), MinSize), c.Read)
	if local == nil {
		r.cannotPin = true
		r.link.conn.Due.Mark(due.Tick)
		return 0
	}
	defer local.Release()

	own := &r.link.transfers.chain
	t.runs, _ = fit(t.runs[:0], c.Runs, runs, min(room, most))
	own.Runs = r.aliases.translate(own.Runs[:0], t.runs)
	n := startLike(r.Rail, own, c, local)
	if n == 0 {
		return 0
	}
	le.refs++
	t.shares, t.chain, t.alone = 1, *c, false
	t.chain.Runs, _ = fit(t.runs[:0], t.runs, len(t.runs), n)
	r.push(share{transfer: t, size: n, gauged: true})
	r.started(n)
	return n
}

// startLike starts the runs of own, which are some of c's, under a lease of that rail's.
func startLike(on link.Rail, own, c *buffer.Chain, lease buffer.Lease) int {
	own.Read, own.Body, own.Local, own.Lease = c.Read, c.Body, c.Local, lease
	n := on.Start(own)
	own.Local, own.Lease = nil, nil
	return n
}

// repeatOrphans gives the first rail what lost ones had under way, as far as it has room.
func (l *Link) repeatOrphans() {
	for orphans := &l.transfers.orphans; orphans.Len() > 0; {
		t := *orphans.Front()
		n := l.startOnFirst(&t.chain, maxPiece, t)
		if n == 0 {
			return
		}
		t.chain.Runs = skip(t.chain.Runs, n)
		if len(t.chain.Runs) == 0 {
			orphans.Pop()
			t.shares-- // This was the lost rail's.
			t.dropChain()
		}
	}
}

// endOldest takes in the end of a member's oldest transfer, and reports those whose turn has come.
func (l *Link) endOldest(m *member, fetched []byte) {
	t, ts := m.pop(), &l.transfers
	if t == nil {
		return
	}
	t.shares--
	if t.shares == 0 {
		t.dropChain()
	}
	if len(fetched) > 0 {
		t.fetched = fetched
		if *ts.unreported.Front() != t {
			t.fetched = bytes.Clone(fetched)
		}
	}
	for ts.unreported.Len() > 0 && (*ts.unreported.Front()).shares == 0 {
		oldest := ts.unreported.Pop()
		ts.reported++
		l.conn.TransferDone(oldest.fetched)
		ts.recycle(oldest)
	}
}

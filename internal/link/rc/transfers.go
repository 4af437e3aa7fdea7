package rc

import (
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/fifo"
	"github.com/verbline/verbline/rdma"
)

// A transfer is the WRITE or the READ for one piece of a Put or a Get. It uses the
// application's buffer, which it retains, or else room in the bounce ring.
type transfer struct {
	request uint64
	read    bool
	part    buffer.Part
	pin     *rdma.Pin
	bounced []byte
}

func (t *transfer) release() {
	if t.pin != nil {
		t.pin.Release()
		t.part.Release()
	}
}

// transfers are a link's one-sided requests that are under way, oldest first.
type transfers struct {
	pending fifo.Queue[transfer]
	newest  uint64 // No later request has completed.
	bounce  bounceRing
}

func (ts *transfers) release() {
	for ts.pending.Len() > 0 {
		t := ts.pending.Pop()
		t.release()
	}
	ts.bounce.close()
}

// NeedsFence implements [link.RemoteMemory].
func (l *Link) NeedsFence() bool { return l.sends.iwarp }

// Put implements [link.RemoteMemory].
func (l *Link) Put(to buffer.Remote, p []byte, part buffer.Part) (n int, ok bool) {
	return l.startTransfer(rdma.Send{Op: rdma.OpWrite}, to, p, part)
}

// Get implements [link.RemoteMemory].
func (l *Link) Get(from buffer.Remote, p []byte, part buffer.Part) (n int, ok bool) {
	return l.startTransfer(rdma.Send{Op: rdma.OpRead}, from, p, part)
}

func (l *Link) startTransfer(send rdma.Send, remote buffer.Remote, local []byte, part buffer.Part) (n int, ok bool) {
	ts := &l.transfers
	// Half the send queue is left for frames.
	if l.state != running || !l.sends.ready() || ts.pending.Len() >= l.sends.depth/2 {
		return 0, true
	}

	// Short pieces are copied sooner than pinned. On iWARP the destination of a READ
	// needs remote-write rights, which only the bounce ring has.
	t := transfer{read: send.Op == rdma.OpRead}
	n = min(len(local), maxWrite)
	if part.Valid() && n > rdma.FloorSize && (!t.read || !l.sends.iwarp) {
		t.pin = l.pin(part)
	}
	switch {
	case t.pin != nil:
		t.part = part.Retain()
		send.Addr, send.LKey = t.pin.Locate(local)
	case !ts.bounce.open(l):
		return 0, false
	default:
		t.bounced, send.Addr, send.LKey = ts.bounce.take(n)
		n = len(t.bounced)
		if n == 0 {
			return 0, true
		}
		if !t.read {
			copy(t.bounced, local)
		}
	}

	send.Len = uint32(n)
	t.request = l.sends.oneSided(send, remote, request{})
	ts.pending.Push(t)
	l.conn.Counters.OneSided.Add(n)
	if l.sends.batchFull() {
		l.post()
	}
	return n, true
}

// finishTransfers takes in a request's completion, and returns the number up to which
// all are complete. On soft-iWARP a SEND can complete before an earlier READ, so
// there only its own completion ends a READ.
func (l *Link) finishTransfers(id uint64) (through uint64) {
	ts := &l.transfers
	ts.newest = max(ts.newest, id)
	for ts.pending.Len() > 0 && ts.pending.Front().request <= ts.newest {
		if t := ts.pending.Front(); l.sends.iwarp && t.read && t.request != id {
			return t.request - 1
		}
		t := ts.pending.Pop()
		t.release()
		ts.bounce.give(len(t.bounced))
		l.counts.Transfers++
		if t.read {
			l.conn.TransferDone(t.bounced)
		} else {
			l.conn.TransferDone(nil)
		}
	}
	return ts.newest
}

package bench

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/spin"
	"github.com/verbline/verbline/rdma"
)

// A rawVerbs is a queue pair driven as ibv_rc_pingpong and ib_write_bw drive theirs.
// The two ends take turns, and a turn ends with its only SEND, so one posted
// receive is always enough.
type rawVerbs struct {
	link     *link // This stream to the same peer carries the control messages.
	qp       *rdma.QueuePair
	out, in  *rdma.Buffer
	target   *rdma.Target
	remote   verbsOffer
	spin     time.Duration
	poller   spin.Poller
	caps     rdma.Caps
	recv     [1]rdma.Recv
	batch    []rdma.Send
	done     [16]rdma.Completion
	arrivals int

	// Send-queue requests are numbered from 1. A receive's ID is 0.
	queued, signalled, completed uint64

	mu      sync.Mutex
	failure error // It says why the queue pair was interrupted.
	closed  bool
}

func baseline(r *rank) (step, error) {
	b, err := connectRawVerbs(r)
	if err != nil {
		return nil, err
	}
	reply := func(size int) int { return size }
	if r.benchmark.Bandwidth {
		reply = func(int) int { return 0 }
	}
	if r.id == 0 {
		return func(size int) error {
			if err := b.receive(size); err != nil {
				return err
			}
			return b.send(reply(size))
		}, nil
	}
	return func(size int) error {
		if err := b.send(size); err != nil {
			return err
		}
		return b.receive(reply(size))
	}, nil
}

// usesWrite reports whether messages of this size go by RDMA WRITE.
func (b *rawVerbs) usesWrite(size int) bool {
	return size > rdma.ChunkSize || size > 0 && b.link.rank.benchmark.Bandwidth
}

// send takes a turn of Plan.Window messages. Every chunk of them comes from
// the same buffer, which the peer's last turn showed to be free.
func (b *rawVerbs) send(size int) error {
	plan := &b.link.rank.plan
	if plan.Check {
		fill(b.out.Bytes()[:min(size, rdma.ChunkSize)], b.link.sent.next())
	}
	if b.usesWrite(size) {
		for range plan.Window {
			for at := 0; at < size; at += rdma.ChunkSize {
				write := rdma.Send{Op: rdma.OpWrite, RKey: b.remote.Key, RemoteAddr: b.remote.Addr + uint64(at%b.remote.Size)}
				if err := b.queue(write, min(size-at, rdma.ChunkSize)); err != nil {
					return err
				}
			}
		}
		size = 0
	}
	if err := b.queue(rdma.Send{Op: rdma.OpSend}, size); err != nil {
		return err
	}
	return b.post(b.recv[:])
}

// receive waits for the end of the peer's turn.
func (b *rawVerbs) receive(size int) error {
	for b.arrivals == 0 {
		if err := b.poll(); err != nil {
			return err
		}
	}
	b.arrivals--
	if b.link.rank.plan.Check {
		got, word := b.in.Bytes(), b.link.received.next()
		if b.usesWrite(size) {
			got = b.target.Bytes()
		}
		for at, end := 0, min(size, len(got)); at < end; at += rdma.ChunkSize {
			b.link.check(got[at:min(end, at+rdma.ChunkSize)], word)
		}
	}
	return nil
}

// queue adds a request for size bytes to the batch, once the send queue has room.
func (b *rawVerbs) queue(s rdma.Send, size int) error {
	depth := uint64(b.caps.SendDepth)
	for b.queued-b.completed >= depth {
		if err := b.post(nil); err != nil {
			return err
		}
		if err := b.poll(); err != nil {
			return err
		}
	}
	b.queued++
	s.ID, s.Len = b.queued, uint32(size)
	if size > 0 && size <= b.caps.Inline {
		s.Flags = rdma.Inline
	} else {
		s.Addr, s.LKey = b.out.Addr(), b.out.LKey()
	}
	if b.queued-b.signalled >= depth/2 {
		s.Flags |= rdma.Signalled
		b.signalled = b.queued
	}
	b.batch = append(b.batch, s)
	return nil
}

func (b *rawVerbs) post(recvs []rdma.Recv) error {
	batch := b.batch
	b.batch = b.batch[:0]
	if len(batch) == 0 {
		return nil
	}
	return b.link.outcome(b.qp.Post(recvs, batch, b.out.Bytes()))
}

// poll waits for at least one completion.
func (b *rawVerbs) poll() (err error) {
	n := 0
	if b.spin > 0 {
		b.poller.Until(time.Now(), b.spin, func() bool {
			n, err = b.qp.Poll(b.done[:])
			return n > 0 || err != nil || b.link.rank.ctx.Err() != nil
		})
	}
	if n == 0 && err == nil {
		n, err = b.qp.Wait(b.done[:])
	}
	if n == 0 && err == nil {
		b.mu.Lock()
		err = cmp.Or(b.failure, context.Canceled)
		b.mu.Unlock()
	}
	for _, c := range b.done[:n] {
		switch {
		case c.Status != 0:
			return b.link.explain(b.qp.Explain(c))
		case c.ID == 0:
			b.arrivals++
		default:
			b.completed = c.ID
		}
	}
	return b.link.outcome(err)
}

func (b *rawVerbs) interrupt(cause error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.closed && b.failure == nil {
		b.failure = cause
		b.qp.Interrupt()
	}
}

func (b *rawVerbs) close() {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	b.qp.Stop()
	if b.target != nil {
		b.target.Close()
	}
	b.qp.Close()
	for _, buffer := range []*rdma.Buffer{b.out, b.in} {
		if buffer != nil {
			buffer.Release()
		}
	}
}

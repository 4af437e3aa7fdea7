package rdma

import (
	"context"
	"fmt"
	"sync"
)

// proofSize is two packets at the largest MTU. A path that passes only small
// packets must fail here, and not under load.
const proofSize = 8 << 10

// A proofBuffer is one device's source and sink for proofs. Their content means
// nothing, so all share it, and a crowd of dials pins no more than one.
type proofBuffer struct {
	mu     sync.Mutex
	buffer *Buffer
	users  int
}

// ExpectProof posts the receive that [QueuePair.Prove] needs. It must be the queue
// pair's first receive.
func (q *QueuePair) ExpectProof() error {
	if q.isZero() {
		return zeroError(q)
	}
	p := &q.dev.proof
	p.mu.Lock()
	if p.users == 0 {
		var err error
		p.buffer, err = q.dev.pools[proof].borrow()
		if err != nil {
			p.mu.Unlock()
			return err
		}
	}
	p.users++
	q.proof = p.buffer
	p.mu.Unlock()
	return q.Post([]Recv{{Addr: q.proof.addr, Len: proofSize, LKey: q.proof.lkey}}, nil, nil)
}

func (q *QueuePair) releaseProof() {
	if q.proof == nil {
		return
	}
	p := &q.dev.proof
	p.mu.Lock()
	defer p.mu.Unlock()
	p.users--
	if p.users == 0 {
		p.buffer.Release()
	}
	q.proof = nil
}

// Prove sends a message of several packets each way over a connected queue pair,
// because reaching RTS shows nothing about the path. Set first on the side that
// dialled: iWARP needs that side to send first.
func (q *QueuePair) Prove(ctx context.Context, first bool) error {
	if err := checkCall(ctx, q); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	q.OnFailure(cancel)
	defer q.OnFailure(nil)
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		q.Interrupt()
		close(interrupted)
	})
	defer func() {
		if !stop() {
			<-interrupted
			q.Resume()
		}
	}()

	const sendID = 1
	send := []Send{{ID: sendID, Op: OpSend, Flags: Signalled, Addr: q.proof.addr, Len: proofSize, LKey: q.proof.lkey}}
	done := make([]Completion, 1)
	for step := range 2 {
		if first == (step == 0) {
			if err := q.Post(nil, send, nil); err != nil {
				return err
			}
		}
		n, err := q.Wait(done)
		switch {
		case err != nil:
			return err
		case n == 0:
			return q.fitProofHint(contextError(ctx, "prove the path", q.dev.name))
		case done[0].Status != 0:
			return q.Explain(done[0])
		case done[0].ID != sendID && done[0].Len != proofSize:
			return opError("prove the path", q.dev.name, fmt.Errorf("%d bytes arrived of %d", done[0].Len, proofSize))
		}
	}
	q.releaseProof()
	return nil
}

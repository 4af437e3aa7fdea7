package rdma

import (
	"fmt"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/verbs"
)

// A QueuePair is one end of a reliable connection, with a completion queue of
// its own. It starts out able to take receives, and can send once connected.
//
// One goroutine at a time may post, and one at a time may poll or wait. Close
// may overlap no other call.
type QueuePair struct {
	queues
	dev          *device
	id           *cmID // It is nil when the queue pair is connected by hand.
	port         Port
	portAttr     verbs.PortAttr
	ringBytes    int64   // The budget was charged this much for the device's rings.
	tag          uint64  // The device's events about this queue pair carry it.
	proof        *Buffer // It is held from ExpectProof until the proof is over.
	trafficClass uint8
	pathTimeout  time.Duration
	peerParam    verbs.ConnParam // It comes from the request that Accept answers.
	byHand       *byHandState
	stopped      bool

	mu        sync.Mutex
	failure   error
	onFailure func(error)

	busyUntil <-chan struct{} // Until it is closed, calls that end the id would block.
}

// newQueuePair makes a queue pair, in RESET, on an active port.
func (h *Host) newQueuePair(deviceName string, portNum uint8) (_ *QueuePair, err error) {
	dev, err := h.acquire(deviceName)
	if err != nil {
		return nil, err
	}
	q := &QueuePair{dev: dev}
	dev.queuePairs.Add(1)
	defer func() {
		if err != nil {
			q.Close()
		}
	}()

	q.port, q.portAttr, err = dev.activePort(portNum)
	if err != nil {
		return nil, err
	}
	h.survey.load.add(q.port, 1)
	sizes, ringBytes, probeErr := dev.probeQueues()
	// If both fail, a spent budget is the better explanation.
	if err := h.budget.charge(ringBytes); err != nil {
		return nil, err
	}
	q.ringBytes = ringBytes
	if probeErr != nil {
		return nil, probeErr
	}
	q.tag, err = dev.watch(q.fail)
	if err != nil {
		return nil, err
	}
	q.queues, _, err = dev.makeQueues(sizes, q.tag)
	if err != nil {
		return nil, err
	}
	return q, nil
}

// Port describes the queue pair's port and, once it is connected, its path.
func (q *QueuePair) Port() Port { return notNil(q).port }

// Caps returns the queue pair's sizes.
func (q *QueuePair) Caps() Caps { return notNil(q).caps }

// Host returns the Host that the queue pair belongs to.
func (q *QueuePair) Host() *Host { return made(q).dev.host }

// Borrow takes a buffer from the device's pool. A refused loan is [ErrNoLoan],
// and a refused floor a [*MemoryError].
func (q *QueuePair) Borrow(class Class) (*Buffer, error) {
	if q.isZero() {
		return nil, zeroError(q)
	}
	if class > Chunk {
		return nil, fmt.Errorf("rdma: %d is not a class of buffer", class)
	}
	return q.dev.pools[class].borrow()
}

// Post posts recvs and then sends, in one call into C. A send marked Inline is
// copied from inline, at offset Addr. After an error the queue pair must be closed.
func (q *QueuePair) Post(recvs []Recv, sends []Send, inline []byte) error {
	if q.isZero() {
		return zeroError(q)
	}
	if err := q.qp.Post(recvs, sends, inline); err != nil {
		return opError("post", q.dev.name, err)
	}
	return nil
}

// Poll takes completions without waiting.
func (q *QueuePair) Poll(out []Completion) (int, error) {
	if q.isZero() {
		return 0, zeroError(q)
	}
	n, err := q.cq.Poll(out)
	return n, opError("poll", q.dev.name, err)
}

// Wait takes completions, and parks the goroutine while there are none. It
// returns 0 when interrupted.
func (q *QueuePair) Wait(out []Completion) (int, error) {
	if q.isZero() {
		return 0, zeroError(q)
	}
	n, err := q.cq.Wait(out)
	if err != nil {
		err = opError("wait for a completion", q.dev.name, err)
	}
	return n, err
}

// Interrupt ends the current Wait, and every later one until Resume.
func (q *QueuePair) Interrupt() { made(q).cq.Interrupt() }

// Resume undoes Interrupt.
func (q *QueuePair) Resume() { made(q).cq.Resume() }

// Explain returns the error for a completion whose status is not 0.
func (q *QueuePair) Explain(c Completion) error {
	if q.isZero() {
		return zeroError(q)
	}
	q.suspectInline(c)
	q.mu.Lock()
	defer q.mu.Unlock()
	if c.Status == verbs.Flushed && q.failure != nil {
		return q.failure
	}
	return &CompletionError{Device: q.dev.name, Status: int(c.Status), Vendor: int(c.Vendor), protocol: q.port.Protocol}
}

// OnFailure sets the function to call for a failure that might produce no
// completion: a fatal event, a disconnection or a removed device. It is called at
// most once, on another goroutine, even if the failure came earlier, and must
// not block for long.
func (q *QueuePair) OnFailure(f func(error)) {
	notNil(q)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.onFailure = f
	if q.failure != nil && f != nil {
		go f(q.failure)
	}
}

func (q *QueuePair) fail(err error) {
	q.mu.Lock()
	first, notify := q.failure == nil, q.onFailure
	if first {
		q.failure = err
	}
	q.mu.Unlock()
	if first && notify != nil {
		notify(err)
	}
}

// Stop ends the connection, so that the device touches no more memory for it.
// Completions that are already queued can still be polled. The device may refuse;
// see [QueuePair.Stopped].
func (q *QueuePair) Stop() {
	made(q)
	// This comes first, because cxgb4 refuses it during a graceful close, which on a cut
	// path lasts for a minute.
	if q.qp.Modify(&verbs.QPAttr{State: verbs.StateError}, verbs.MaskState) == nil {
		q.stopped = true
	}
	if q.id != nil && q.stuck() == nil {
		_ = q.id.raw.Disconnect() // It fails on a connection that is already down.
	}
}

// Stopped reports whether Stop has taken effect. If it has not, the device may go on
// using the memory of posted requests until Close.
func (q *QueuePair) Stopped() bool { return notNil(q).stopped }

// Close destroys the queue pair. Buffers that were posted to it may then be
// released. Call it once.
func (q *QueuePair) Close() {
	made(q)
	q.OnFailure(nil)
	q.dev.unwatch(q.tag)
	if q.stuck() == nil {
		q.destroy()
		return
	}
	q.Stop()
	q.releaseProof()
	go func() {
		for done := q.stuck(); done != nil; done = q.stuck() {
			<-done
		}
		q.destroy()
	}()
}

func (q *QueuePair) destroy() {
	if q.qp != nil {
		q.closeQueues()
	}
	if q.id != nil {
		q.id.close()
	}
	q.releaseProof()
	q.dev.host.budget.refund(q.ringBytes)
	if q.port.Num != 0 {
		q.dev.host.survey.load.add(q.port, -1)
	}
	q.dev.queuePairs.Add(-1)
	q.dev.release()
}

func (q *QueuePair) modify(attr *verbs.QPAttr, mask verbs.QPMask) error {
	if err := q.qp.Modify(attr, mask); err != nil {
		return &OpError{Op: "move the queue pair to " + stateNames[attr.State], Device: q.dev.name, Err: err,
			Hint: hint.RefusedMove(q.port.Protocol) + "; " + doctorHint}
	}
	return nil
}

// fitHint gives a step's error the advice for the queue pair's protocol.
func (q *QueuePair) fitHint(err error) error { return withPathHint(err, pathHintFor(q.port.Protocol)) }

// fitProofHint is fitHint for the proof, which has the first large packets.
func (q *QueuePair) fitProofHint(err error) error {
	if q.id == nil || q.port.Protocol == hint.InfiniBand {
		return q.fitHint(err)
	}
	return withPathHint(err, "small packets have passed, so a hop's MTU may be too small; or "+pathHintFor(q.port.Protocol))
}

var stateNames = map[verbs.QPState]string{verbs.StateInit: "INIT", verbs.StateRTR: "RTR", verbs.StateRTS: "RTS"}

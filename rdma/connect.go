package rdma

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

const (
	// requestGrace is how long rdma_connect may run on after its context has ended,
	// before it counts as stuck.
	requestGrace = 100 * time.Millisecond

	// maxReads is the most RDMA READs in flight each way.
	maxReads = 16

	remoteAccess = verbs.RemoteWrite | verbs.RemoteRead
)

// Options apply to the queue pairs of a dial or a listener.
type Options struct {
	Selector     Selector // Selector limits the ports that may be used.
	TrafficClass uint8    // TrafficClass marks the packets. Zero keeps the path's own.
}

// queuePairFor makes a queue pair, in INIT, that owns id. If it fails, id is closed.
func (h *Host) queuePairFor(id *cmID, opts Options) (*QueuePair, error) {
	device, port := id.raw.Device()
	q, err := h.newQueuePair(device, port)
	if err != nil {
		id.close()
		return nil, err
	}
	q.id, q.trafficClass = id, opts.TrafficClass
	err = id.attach(device, q.fail)
	if err == nil {
		err = q.advance(verbs.StateInit)
	}
	if err != nil {
		q.Close()
		return nil, err
	}
	return q, nil
}

// Connect connects to the listener that [Host.Resolve] found, whose port has the
// given MTU. data reaches it with the request: at most 56 bytes.
func (q *QueuePair) Connect(ctx context.Context, data []byte, peerMTU int) error {
	if err := checkCall(ctx, q); err != nil {
		return err
	}
	return q.fitHint(q.connect(ctx, data, peerMTU))
}

func (q *QueuePair) connect(ctx context.Context, data []byte, peerMTU int) error {
	q.limitMTU(peerMTU)
	param := q.connParam(maxReads, maxReads)
	param.PrivateData = data
	if err := q.request(ctx, param); err != nil {
		return err
	}
	event, err := q.id.await(ctx, "connect", nil, verbs.CMConnectResponse, verbs.CMEstablished)
	if err != nil || event.Type == verbs.CMEstablished {
		return err // On iWARP the kernel has moved the queue pair.
	}
	if err := q.advance(verbs.StateRTR, verbs.StateRTS); err != nil {
		return err
	}
	return stepError("establish", q.dev.name, q.id.raw.Establish())
}

// request calls rdma_connect. Soft-iWARP makes a whole TCP connection inside that
// call, which the driver interrupts only once the peer's port has proved silent. So on
// iWARP the call runs on its own goroutine, which request may abandon.
func (q *QueuePair) request(ctx context.Context, param verbs.ConnParam) error {
	if !q.dev.attr.IWARP {
		return q.requestError(ctx, q.id.raw.Connect(ctx, param))
	}
	var err error
	done := make(chan struct{})
	q.setBusyUntil(done)
	param.PrivateData = bytes.Clone(param.PrivateData)
	go func() {
		defer close(done)
		err = q.id.raw.Connect(ctx, param)
		if err == nil {
			q.expectAnswer()
		}
	}()

	select {
	case <-done:
	case <-ctx.Done():
		select {
		case <-done:
		case <-time.After(requestGrace):
			return contextError(ctx, "connect", q.dev.name)
		}
	}
	return q.requestError(ctx, err)
}

// requestError explains what rdma_connect has returned.
func (q *QueuePair) requestError(ctx context.Context, err error) error {
	switch {
	case err != nil && errors.Is(err, ctx.Err()):
		return contextError(ctx, "connect", q.dev.name)
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET):
		return &OpError{Op: "connect", Device: q.dev.name, Err: fmt.Errorf("%w: %w", ErrRejected, err), Hint: pathHint}
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		return &OpError{Op: "connect", Device: q.dev.name, Err: fmt.Errorf("%w: %w", ErrUnreachable, err), Hint: pathHint}
	}
	return opError("connect", q.dev.name, err)
}

func (q *QueuePair) setBusyUntil(done <-chan struct{}) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.busyUntil = done
}

// expectAnswer notes that a request, or its acceptance, has been sent.
func (q *QueuePair) expectAnswer() {
	if q.id.raw.BlocksUntilAnswered() {
		q.setBusyUntil(q.id.answered)
	}
}

// stuck returns nil if the id can be disconnected and closed without blocking. If it
// cannot, the channel is closed when that may have changed.
func (q *QueuePair) stuck() <-chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	select {
	case <-q.busyUntil:
		return nil
	default:
		return q.busyUntil
	}
}

// Accept accepts the request that the queue pair was made for, from a port with
// the given MTU, and waits until the connection is up.
func (q *QueuePair) Accept(ctx context.Context, peerMTU int) error {
	if err := checkCall(ctx, q); err != nil {
		return err
	}
	q.limitMTU(peerMTU)
	if err := q.advance(verbs.StateRTR, verbs.StateRTS); err != nil {
		return err
	}
	param := q.connParam(q.peerParam.ReadsIn, q.peerParam.ReadsOut)
	err := q.id.raw.Accept(param)
	if err == nil {
		q.expectAnswer()
	}
	_, err = q.id.await(ctx, "accept", err, verbs.CMEstablished)
	return q.fitHint(err)
}

// limitMTU settles on an MTU that both ports have. rdma_cm would take the
// dialler's, and large messages would then fail.
func (q *QueuePair) limitMTU(peerMTU int) {
	for q.port.MTU > max(peerMTU, 256) {
		q.port.MTU /= 2
	}
}

// connParam keeps both read depths at 1 or more, as iWARP may itself READ to
// set up.
func (q *QueuePair) connParam(in, out uint8) verbs.ConnParam {
	return verbs.ConnParam{
		QPNum: q.qp.Num(), RetryCount: retryCount,
		ReadsIn:  clampReads(in, q.dev.attr.MaxReadsIn),
		ReadsOut: clampReads(out, q.dev.attr.MaxReadsOut),
	}
}

func clampReads(n uint8, most int) uint8 { return uint8(min(max(int(n), 1), most, maxReads)) }

// advance moves the queue pair through states, by the path that rdma_cm found.
func (q *QueuePair) advance(states ...verbs.QPState) error {
	for _, state := range states {
		attr, mask, err := q.id.raw.QPAttr(state)
		if err != nil {
			return stepError("get the attributes for "+stateNames[state], q.dev.name, err)
		}
		if mask == 0 {
			continue
		}
		attr.State = state
		if err := q.move(&attr, mask); err != nil {
			return err
		}
	}
	return nil
}

// move applies verbline's own settings to attr, and attr to the queue pair.
func (q *QueuePair) move(attr *verbs.QPAttr, mask verbs.QPMask) error {
	attr.Access |= remoteAccess // Keys decide what a peer can reach.
	q.setRetries(attr)
	attr.MaxReadsIn = clampReads(attr.MaxReadsIn, q.dev.attr.MaxReadsIn)
	attr.MaxReadsOut = clampReads(attr.MaxReadsOut, q.dev.attr.MaxReadsOut)
	if mask&verbs.MaskMTU != 0 {
		q.limitMTU(attr.MTU)
		attr.MTU = q.port.MTU
	}
	if mask&verbs.MaskPath != 0 {
		if q.trafficClass != 0 {
			attr.Path.TrafficClass = q.trafficClass
		}
		q.dev.describe(&q.port, q.portAttr, int(attr.Path.SGIDIndex))
	}
	return q.modify(attr, mask)
}

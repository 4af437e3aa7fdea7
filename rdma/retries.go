package rdma

import (
	"time"

	"github.com/verbline/verbline/internal/rnr"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	// A device waits for ackUnit × 2^n before it resends, where n is the queue pair's time-out.
	ackUnit       = 4096 * time.Nanosecond
	maxAckTimeout = 31

	// ackTimeout is the default. With retryCount, a dead path fails a send in about a second.
	ackTimeout = 15

	// retryCount is the most that is asked for, since seven would mean for ever on soft-RoCE.
	retryCount = 6

	// Credits rule out a missing receive, but a device may be slow to see one that was
	// posted. rnrTimer stands for 0.64 ms, where rdma_cm would ask the peer to wait 655 ms.
	rnrRetries = 6
	rnrTimer   = 12
)

// SetPathTimeout sets about how long the device resends to a peer that does not answer,
// before it fails the request. Without it, or with zero, that is about a second. Call it
// before Connect, Accept or Join.
//
// On InfiniBand the subnet manager's time-out for the path is the least. It has no effect on
// iWARP, where the device's TCP decides.
func (q *QueuePair) SetPathTimeout(d time.Duration) {
	made(q)
	q.pathTimeout = d
}

// retriesFor returns the time-out and the retry count that last for at least d. It
// takes the shortest time-out that will do, because a lost packet costs that long.
func retriesFor(d time.Duration) (timeout, count uint8) {
	if d <= 0 {
		return ackTimeout, retryCount
	}
	timeout = 1 // Zero would switch the timer off.
	for timeout < maxAckTimeout && (retryCount+1)*(ackUnit<<timeout) < d {
		timeout++
	}
	return timeout, uint8(min((d-1)/(ackUnit<<timeout), retryCount))
}

// setRetries fills in attr's timers and counts. A time-out that it holds already is the path's.
func (q *QueuePair) setRetries(attr *verbs.QPAttr) {
	timeout, count := retriesFor(q.pathTimeout)
	if !q.portAttr.Ethernet {
		// On RoCE the path's value is a constant of the kernel's, and says nothing of the network.
		timeout = max(timeout, attr.Timeout)
	}
	attr.Timeout, attr.RetryCount = timeout, count
	attr.MinRNRTimer, attr.RNRRetry = rnrTimer, rnrRetries
	if rnr.NoRetries.Load() {
		attr.RNRRetry = 0
	}
}

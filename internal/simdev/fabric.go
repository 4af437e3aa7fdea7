package simdev

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// maxViolations bounds the list when a misuse repeats in a loop.
const maxViolations = 1000

// A Fabric joins hosts. It and they are safe for concurrent use.
type Fabric struct {
	mu sync.Mutex // It guards everything that can be reached from the fabric.

	adapters   []*adapter // An adapter's index is its LID minus one.
	byAddr     map[netip.Addr]*adapter
	hosts      int
	serial     uint32 // It numbers queue pairs and ids.
	violations []string

	link      Link
	paced     bool // Some link has latency, jitter or a limited rate.
	retryTime time.Duration
	origin    time.Time
	jitter    *rand.Rand

	path    pathState
	control []message
	stalled []*qp // These wait for an answer, and are retried when the fabric changes.

	requests       int
	breakAt        int
	breakDelivered bool
	stray          *Stray // It is waiting for a WRITE.
}

type pathState uint8

const (
	pathOpen pathState = iota
	pathCut
	pathMuted
)

// NewFabric returns a fabric with no hosts and a zero [Link].
func NewFabric() *Fabric {
	return &Fabric{
		byAddr: make(map[netip.Addr]*adapter),
		jitter: rand.New(rand.NewPCG(1, 1)), //nolint:gosec // Runs must be repeatable.
	}
}

// Violations lists every misuse seen so far. Injected faults, unreachable peers,
// refused sizes and remote access errors are not misuse.
func (f *Fabric) Violations() []string {
	f.mu.Lock()
	defer f.unlock()
	return slices.Clone(f.violations)
}

func (f *Fabric) violate(who fmt.Stringer, what string) {
	if len(f.violations) < maxViolations {
		f.violations = append(f.violations, who.String()+": "+what)
	}
}

// Cut makes the path drop everything, even between a host and itself. Senders
// get RetryExceeded after the retry time, and connection requests no answer.
func (f *Fabric) Cut() { f.setPath(pathCut) }

// Mute is [Fabric.Cut] without the errors: senders wait for ever.
func (f *Fabric) Mute() { f.setPath(pathMuted) }

// Repair ends a cut or a silence, and delivers whatever is still waiting: after a
// cut, when it is next resent.
func (f *Fabric) Repair() { f.setPath(pathOpen) }

func (f *Fabric) setPath(state pathState) {
	f.mu.Lock()
	defer f.unlock()
	f.path = state
	f.retryStalled()
}

// SetRetryTime sets how long a request goes unanswered before it fails with
// RetryExceeded, and has it delivered as soon as the path mends. With zero, as at first,
// a queue pair resends by its own time-out and retry count, or on iWARP as TCP does.
func (f *Fabric) SetRetryTime(d time.Duration) {
	f.mu.Lock()
	defer f.unlock()
	f.retryTime = d
}

// BreakAfter makes the n-th send-queue request from now, counting from 1, fail
// with RetryExceeded, which ends its queue pair. If n is even the request is
// delivered first, as when only its acknowledgement is lost. Zero cancels.
func (f *Fabric) BreakAfter(n int) { f.BreakRequest(n, n%2 == 0) }

// BreakRequest is [Fabric.BreakAfter] with the choice left to the caller.
func (f *Fabric) BreakRequest(n int, delivered bool) {
	f.mu.Lock()
	defer f.unlock()
	f.breakAt, f.breakDelivered = f.requests+n, delivered
}

// Requests counts the sends, writes, reads and binds posted so far.
func (f *Fabric) Requests() int {
	f.mu.Lock()
	defer f.unlock()
	return f.requests
}

func (f *Fabric) retryStalled() {
	stalled := f.stalled
	f.stalled = nil
	for _, q := range stalled {
		q.stalled = false
		q.pump()
	}
}

func (f *Fabric) nextSerial() uint32 {
	f.serial++
	return f.serial
}

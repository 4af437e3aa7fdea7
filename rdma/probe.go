package rdma

import (
	"errors"
	"fmt"
	"math/bits"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

// minDepth is the least depth of either queue that a queue pair can have.
const minDepth = 4

// Sixteen slots of 16 KiB keep 100 Gb/s busy at a 10 µs round trip; 8 KiB fill half.
// More would cost ring memory on every idle connection. A rendezvous takes two
// sends for each receive.
const (
	recvDepth = 16
	sendDepth = 2 * recvDepth
)

// inlineSizes are tried in turn, since no query gives the limit.
var inlineSizes = []int{128, 96, 80, 48, 32, 0}

const (
	// reprobeAfter spaces out the probes of a device that refused some or all sizes, or
	// whose rings could not be measured. The cause may have been a passing one.
	reprobeAfter = 5 * time.Second

	// probeFor is how long a probe that met no trouble is believed.
	probeFor = 10 * time.Minute
)

// A queueProbe holds what a trial queue pair showed about a device.
type queueProbe struct {
	turn      turn
	sizes     verbs.QPCaps // The device accepts a request for these. They are zero until a probe succeeds.
	ringBytes int64        // One queue pair's rings cost this much locked memory.
	err       error
	expires   time.Time
}

func newQueueProbe() *queueProbe { return &queueProbe{turn: newTurn()} }

// queues is a queue pair with its own completion queue.
type queues struct {
	cq   verbs.CQ
	qp   verbs.QP
	caps verbs.QPCaps
}

func (q queues) closeQueues() {
	// These fail only on a removed device, where nothing is left to do.
	_ = q.qp.Close()
	_ = q.cq.Close()
}

// checkRC fails for a device that can never carry a connection. Other trouble is
// left for the dial that meets it, which can tell the peer.
func (d *device) checkRC() error {
	if _, _, err := d.probeQueues(); errors.Is(err, ErrNoRC) {
		return err
	}
	return nil
}

// probeQueues finds the sizes to ask for, and what the rings cost, by making a queue
// pair and destroying it. It remembers the answer for a while.
func (d *device) probeQueues() (sizes verbs.QPCaps, ringBytes int64, err error) {
	probe := d.probe
	probe.turn.take()
	defer probe.turn.give()
	if time.Now().After(probe.expires) {
		d.reprobe()
	}
	return probe.sizes, probe.ringBytes, probe.err
}

func (d *device) reprobe() {
	most := min(d.attr.MaxQPWR, d.attr.MaxCQE/2)
	want := verbs.QPCaps{SendDepth: min(sendDepth, most), RecvDepth: min(recvDepth, most), Inline: inlineSizes[0]}
	var sizes verbs.QPCaps
	var err error
	ringBytes, measured := d.host.budget.measure(func() (undo func()) {
		var q queues
		q, sizes, err = d.makeQueues(want, 0)
		if err != nil {
			return func() {}
		}
		return q.closeQueues
	})

	probe := d.probe
	probe.expires = time.Now().Add(reprobeAfter)
	switch sound := err == nil && measured; {
	case sound && sizes.SendDepth >= want.SendDepth, errors.Is(err, ErrNoRC):
		probe.expires = time.Now().Add(probeFor)
	case !sound && probe.sizes.SendDepth > 0:
		return // What an earlier probe found is the better guess.
	case lacksDescriptors(err):
		probe.expires = time.Time{} // The device was not asked.
	}
	probe.sizes, probe.ringBytes, probe.err = sizes, ringBytes, err
}

// makeQueues asks for want, then for less inline data, then for shorter queues.
// It also returns the request that the device accepted.
func (d *device) makeQueues(want verbs.QPCaps, tag uint64) (queues, verbs.QPCaps, error) {
	for {
		want.SendDepth, want.RecvDepth = max(want.SendDepth, minDepth), max(want.RecvDepth, minDepth)
		q, asked, err := d.tryDepth(want, tag)
		if err == nil || errors.Is(err, ErrNoRC) || want.SendDepth == minDepth {
			return q, asked, err
		}
		want.SendDepth, want.RecvDepth = want.SendDepth/2, want.RecvDepth/2
	}
}

func (d *device) tryDepth(want verbs.QPCaps, tag uint64) (queues, verbs.QPCaps, error) {
	// After an error every request completes, signalled or not, so each needs an entry.
	// Devices round a ring up to a power of two and keep one entry back, so asking
	// for one less than that power costs nothing more.
	entries := want.SendDepth + want.RecvDepth
	entries = max(entries, min(1<<bits.Len(uint(entries-1))-1, d.attr.MaxCQE))
	cq, err := d.raw.NewCQ(entries, tag)
	if err != nil {
		return queues{}, verbs.QPCaps{}, d.queueError(fmt.Sprintf("create a completion queue of %d entries", entries), err)
	}
	ask := want
	for _, ask.Inline = range inlineSizes {
		if ask.Inline > want.Inline {
			continue
		}
		var qp verbs.QP
		qp, err = d.raw.NewQP(cq, ask, tag)
		if errors.Is(err, syscall.EOPNOTSUPP) {
			break
		}
		if err != nil {
			continue
		}
		got := qp.Caps()
		// A send queue that was rounded up needs fewer signalled requests, and so fewer wake-ups.
		got.SendDepth, got.RecvDepth = min(got.SendDepth, entries-ask.RecvDepth), min(got.RecvDepth, ask.RecvDepth)
		got.Inline = min(got.Inline, inlineSizes[0])
		if min(got.SendDepth, got.RecvDepth) >= minDepth {
			return queues{cq: cq, qp: qp, caps: got}, ask, nil
		}
		_ = qp.Close()
		err = fmt.Errorf("the device gave only %d and %d", got.SendDepth, got.RecvDepth)
	}
	_ = cq.Close()
	op := fmt.Sprintf("create a queue pair of %d sends and %d receives", want.SendDepth, want.RecvDepth)
	if errors.Is(err, syscall.EOPNOTSUPP) {
		return queues{}, verbs.QPCaps{}, &OpError{Op: op, Device: d.name, Err: fmt.Errorf("%w: %w", ErrNoRC, err),
			Hint: "verbline needs InfiniBand, RoCE or iWARP; AWS EFA is none of these"}
	}
	return queues{}, verbs.QPCaps{}, d.queueError(op, err)
}

// queueError names the likeliest cause, since devices report a ring that they
// could not pin with all sorts of errnos.
func (d *device) queueError(op string, err error) error {
	hint := hintFor(err, "see the kernel's log, and "+doctorHint)
	if lock := d.host.budget.lockAdvice(); lock != "" && !lacksDescriptors(err) && !errors.Is(err, syscall.EAGAIN) {
		hint = "queues may count as locked memory: " + lock
	}
	return &OpError{Op: op, Device: d.name, Err: err, Hint: hint}
}

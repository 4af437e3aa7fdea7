package rdma

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

// minDepth is the least depth of either queue that a queue pair can have.
const minDepth = 4

// Sixteen slots of 16 KiB keep 100 Gb/s busy at a 10 µs round trip. A rendezvous takes two
// sends for each receive. Deeper queues would cost ring memory on every idle connection, but
// a queue pair uses what its rings have to spare.
const (
	recvDepth = 16
	sendDepth = 2 * recvDepth
)

// Where a full queue pair costs more locked memory, these are asked for instead. On
// mlx5 that makes 21 requests of 384 bytes, which just fit a ring of 8 KiB, and each
// has room for 188 bytes inline.
const (
	leanSendDepth = 21
	leanInline    = 128
)

// inlineSizes are tried in turn, since no query gives the limit. A device may grant more.
var inlineSizes = []int{256, 128, 101, 96, 80, 48, 32, 0}

const (
	// reprobeAfter spaces out the probes of a device that refused some or all sizes, or
	// whose rings could not be measured. The cause may have been a passing one.
	reprobeAfter = 5 * time.Second

	// probeFor is how long a probe that met no trouble is believed.
	probeFor = 10 * time.Minute
)

// A queueShape is a request that a device accepts, and what comes of it.
type queueShape struct {
	asked, granted verbs.QPCaps
	ringBytes      int64 // One queue pair's rings cost this much locked memory.
}

// A queueProbe holds what trial queue pairs showed about a device.
type queueProbe struct {
	faults       faults
	inlineProved atomic.Bool

	turn          turn       // It guards the rest.
	shape         queueShape // It is zero until a probe succeeds.
	err           error
	expires       time.Time
	windowsProved bool
	trialsDue     time.Time // Trials that settled nothing are repeated then.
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
	if _, err := d.shape(); errors.Is(err, ErrNoRC) {
		return err
	}
	return nil
}

// probeQueues returns the sizes to ask for and what the rings cost, once the device's
// features have been tried.
func (d *device) probeQueues() (sizes verbs.QPCaps, ringBytes int64, err error) {
	probe := d.probe
	probe.turn.take()
	defer probe.turn.give()
	d.refreshProbe()
	if probe.err == nil {
		d.host.budget.expectRings(probe.shape.ringBytes)
		d.tryFeatures()
	}
	return probe.shape.asked, probe.shape.ringBytes, probe.err
}

// shape is probeQueues without the trials, for a device that may never be used.
func (d *device) shape() (queueShape, error) {
	d.probe.turn.take()
	defer d.probe.turn.give()
	d.refreshProbe()
	return d.probe.shape, d.probe.err
}

// refreshProbe makes queue pairs and destroys them, unless the last answer is fresh.
func (d *device) refreshProbe() {
	probe := d.probe
	if !time.Now().After(probe.expires) {
		return
	}
	most := min(d.attr.MaxQPWR, d.attr.MaxCQE/2)
	want := verbs.QPCaps{SendDepth: min(sendDepth, most), RecvDepth: min(recvDepth, most), Inline: inlineSizes[0]}
	shape, measured, err := d.measureShape(want)
	sound, whole := err == nil && measured, shape.asked.SendDepth >= want.SendDepth
	if sound && shape.ringBytes > 0 {
		shape = d.cheapest(shape)
	}

	probe.expires = time.Now().Add(reprobeAfter)
	switch {
	case sound && whole, errors.Is(err, ErrNoRC):
		probe.expires = time.Now().Add(probeFor)
	case !sound && probe.shape.asked.SendDepth > 0:
		return // What an earlier probe found is the better guess.
	case lacksDescriptors(err):
		probe.expires = time.Time{} // The device was not asked.
	}
	probe.shape, probe.err = shape, err
}

func (d *device) measureShape(want verbs.QPCaps) (shape queueShape, measured bool, err error) {
	shape.ringBytes, measured = d.host.budget.measure(func() (undo func()) {
		var q queues
		q, shape.asked, err = d.makeQueues(want, 0)
		if err != nil {
			return func() {}
		}
		shape.granted = q.caps
		return q.closeQueues
	})
	return shape, measured, err
}

// cheapest returns the lean shape if that costs less than full. It measures both beside
// another queue, since mlx5's first queue also pins a page of doorbells that the rest share.
func (d *device) cheapest(full queueShape) queueShape {
	other, err := d.raw.NewCQ(1, 0)
	if err != nil {
		return full
	}
	defer other.Close()

	best, lean := full, full.asked
	lean.SendDepth, lean.Inline = min(lean.SendDepth, leanSendDepth), min(lean.Inline, leanInline)
	for _, want := range []verbs.QPCaps{full.asked, lean} {
		shape, measured, err := d.measureShape(want)
		if err == nil && measured && shape.asked == want && shape.ringBytes > 0 && shape.ringBytes < best.ringBytes {
			best = shape
		}
	}
	return best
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
	// For the same reason, a receive ring has room for nearly twice as many.
	ask, receives := want, min(2*want.RecvDepth-1, entries-want.SendDepth, max(d.attr.MaxQPWR, want.RecvDepth))
	for _, ask.Inline = range inlineSizes {
		if ask.Inline > want.Inline {
			continue
		}
		var qp verbs.QP
		qp, err = d.raw.NewQP(cq, verbs.QPCaps{SendDepth: ask.SendDepth, RecvDepth: receives, Inline: ask.Inline}, tag)
		if errors.Is(err, syscall.EOPNOTSUPP) {
			break
		}
		if err != nil {
			continue
		}
		got := qp.Caps()
		// A send queue that was rounded up needs fewer signalled requests, and so fewer wake-ups.
		got.SendDepth = min(got.SendDepth, entries-ask.RecvDepth)
		got.RecvDepth = min(got.RecvDepth, receives, entries-got.SendDepth)
		got.Inline = d.usableInline(got.Inline)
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

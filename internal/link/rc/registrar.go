package rc

import (
	"slices"
	"unsafe"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/rdma"
)

const (
	// keysIdleTicks is a minute. A message's key is kept for so long while nobody is short
	// of memory, since on a card each costs a command to the firmware.
	keysIdleTicks = 240

	// A result waits this many slow ticks for its call, which may have given up.
	resultTicks = 2
)

// A registrar registers the application's memory for one link. It has a long registration
// made in the background, so that the connection's deadlines and Close need not wait.
type registrar struct {
	qp   *rdma.QueuePair
	conn *link.Conn

	keys     buffer.Keys
	keptKeys bool // Some may have been kept for the next message.

	jobs   []*job
	closed bool
}

// A purpose is what a registration is for. A call that comes again has the same.
type purpose struct {
	memory *rdma.Memory

	// These are zero for this side's own requests.
	start *byte
	size  int
	grant card.Grant
}

// A job is a long registration, and then its result.
type job struct {
	purpose
	part buffer.Part // It is retained, so that the memory stays mapped.

	done   bool
	ticks  int
	pin    *rdma.Pin
	target *rdma.Target
	err    error
}

func (r *registrar) init(qp *rdma.QueuePair, conn *link.Conn) {
	r.qp, r.conn, r.keys.Open = qp, conn, r.open
}

func (r *registrar) pin(part buffer.Part) (*rdma.Pin, error) {
	memory, ok := part.Mapping().(*rdma.Memory)
	if !ok {
		return nil, card.ErrGoMemory
	}
	want := purpose{memory: memory}
	if j := r.collect(want); j != nil {
		return j.result().pin, j.result().err
	}
	attempt := hooks.Pin(r.qp, memory, r.conn.Further)
	if finish := attempt.Finish; finish != nil {
		r.start(want, part, func(j *job) { j.pin, j.err = finish() })
		return nil, card.ErrNotYet
	}
	return attempt.Value, attempt.Err
}

// open is the link's [buffer.Opener].
func (r *registrar) open(part buffer.Part, g card.Grant) (buffer.Target, error) {
	g.ShareKey = r.conn.ShareKeys && !g.ForMessage
	want := purpose{part.Mapping().(*rdma.Memory), unsafe.SliceData(part.Bytes), len(part.Bytes), g}
	if j := r.collect(want); j != nil {
		return asTarget(j.result().target, j.result().err)
	}
	attempt := hooks.Grant(r.qp, want.memory, part.Bytes, g)
	if finish := attempt.Finish; finish != nil {
		r.start(want, part, func(j *job) { j.target, j.err = finish() })
		return nil, card.ErrNotYet
	}
	return asTarget(attempt.Value, attempt.Err)
}

func asTarget(target *rdma.Target, err error) (buffer.Target, error) {
	if err != nil {
		return nil, err
	}
	return target, nil
}

// start runs register without the lock, and then has every call that may want it look again.
func (r *registrar) start(want purpose, part buffer.Part, register func(*job)) {
	j := &job{purpose: want, part: part.Retain()}
	r.jobs = append(r.jobs, j)
	r.conn.Background(func() { register(j) }, func() {
		j.done = true
		if r.closed {
			j.discard()
		}
		r.conn.Due.Mark(due.Transmit | due.WakeReader | due.WakeWriter | due.Tick)
	})
}

// collect returns the job for want, or nil. One that is done is now the caller's.
func (r *registrar) collect(want purpose) *job {
	for i, j := range r.jobs {
		if j.purpose != want {
			continue
		}
		if j.done {
			r.jobs = slices.Delete(r.jobs, i, i+1)
			j.part.Release() // The caller has a reference too.
		}
		return j
	}
	return nil
}

var underWay = job{err: card.ErrNotYet}

// result hides the fields of a job whose goroutine may still be writing them.
func (j *job) result() *job {
	if !j.done {
		return &underWay
	}
	return j
}

func (j *job) discard() {
	if j.pin != nil {
		j.pin.Release()
	}
	if j.target != nil {
		j.target.Close()
	}
	j.part.Release()
}

// discardDone discards the results that unwanted accepts.
func (r *registrar) discardDone(unwanted func(*job) bool) {
	r.jobs = slices.DeleteFunc(r.jobs, func(j *job) bool {
		gone := j.done && unwanted(j)
		if gone {
			j.discard()
		}
		return gone
	})
}

func (r *registrar) needsTicks() bool { return len(r.jobs) > 0 || r.keptKeys && r.keys.NeedsTicks() }

// review is called every slow tick.
func (r *registrar) review(pressed bool) {
	r.discardDone(func(j *job) bool {
		j.ticks++
		return j.ticks > resultTicks
	})
	if r.keptKeys && pressed {
		r.keys.Tick(1)
	} else if r.keptKeys {
		r.keys.Tick(keysIdleTicks)
	}
}

// close discards the results, now and as they come.
func (r *registrar) close() {
	r.closed = true
	r.discardDone(func(*job) bool { return true })
}

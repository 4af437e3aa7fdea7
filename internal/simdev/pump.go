package simdev

import (
	"math"
	"time"

	"github.com/verbline/verbline/internal/verbs"
)

const never instant = math.MaxInt64

// pump moves the send queue as far as the clock and the path allow.
func (q *qp) pump() {
	var now instant
	if q.f.paced || q.timer != nil {
		now = q.f.now()
	}
	for q.resend.at <= now && (q.completeOldest(now) || q.deliverNext(now)) {
		q.resend = resend{}
	}
	if q.sends.Len() > 0 {
		q.schedule(now)
	}
}

// next returns the request to deliver next. Nothing follows a failed one.
func (q *qp) next() *request {
	if q.delivered == q.sends.Len() || q.delivered > 0 && q.sends.At(q.delivered-1).status != verbs.Success {
		return nil
	}
	return q.sends.At(q.delivered)
}

func (q *qp) deliverNext(now instant) bool {
	r := q.next()
	if r == nil || r.due > now {
		return false
	}
	status, answered := q.run(r)
	if !answered || q.dead() { // Running r can fail q itself, which flushes r.
		return false
	}
	r.status = status
	if r.losesAnswer {
		r.status = verbs.RetryExceeded
	}
	if f := q.f; f.paced && r.onWire {
		r.due = now + q.peer.d.a.timing().Latency
		if r.Op == verbs.OpRead {
			r.due = f.arrival(q.peer.d.a, r.Len, now)
		}
	}
	q.delivered++
	return true
}

// completeOldest completes the oldest delivered request if its answer has arrived, and
// reports whether it did.
func (q *qp) completeOldest(now instant) bool {
	if q.delivered == 0 {
		return false
	}
	r := q.sends.Front()
	if r.due > now || r.onWire && q.path() != pathOpen {
		return false
	}
	q.delivered--
	status := r.status
	if q.d.a.IWARP && r.onWire && status != verbs.Success && status != verbs.RetryExceeded {
		// iWARP has no negative acknowledgement: the peer just hangs up.
		q.abort(verbs.EventQPFatal)
		return false
	}
	q.retire(status)
	if status != verbs.Success {
		q.fail()
	}
	return true
}

// retire takes the oldest request off the send queue.
func (q *qp) retire(status verbs.Status) {
	r := q.sends.Pop()
	r.region.release()
	if status != verbs.Success || r.Flags&verbs.Signalled != 0 {
		q.cq.add(entry{id: r.ID, qp: q, seq: r.seq, status: status})
	}
}

// schedule arranges the next pump of a queue that could not be emptied.
func (q *qp) schedule(now instant) {
	wake, stuck := never, false
	note := func(r *request) {
		if r.due > now {
			wake = min(wake, r.due)
		} else {
			stuck = true
		}
	}
	if q.delivered > 0 {
		note(q.sends.Front())
	}
	if r := q.next(); r != nil {
		note(r)
	}

	f := q.f
	now = f.now()
	if stuck && !q.stalled {
		q.stalled = true
		f.stalled = append(f.stalled, q)
	}
	switch {
	case !stuck || q.path() == pathMuted || q.attr.Timeout == 0 && !q.d.a.IWARP:
		q.resend = resend{}
	case q.resend.giveUpAt == 0:
		q.resend = resend{since: now, giveUpAt: now + q.retryTime()}
	case q.resend.giveUpAt <= now:
		q.retire(verbs.RetryExceeded)
		q.fail()
		return
	}
	if q.resend.giveUpAt != 0 {
		wake = min(wake, q.planResend(now))
	}
	switch {
	case wake == never:
	case q.timer == nil:
		q.timer = time.AfterFunc(wake-now, q.tick)
	default:
		q.timer.Reset(wake - now)
	}
}

func (q *qp) tick() {
	q.f.mu.Lock()
	defer q.f.unlock()
	q.pump()
}

// stopTimer cancels the retry time-out of a queue that has been emptied.
func (q *qp) stopTimer() {
	q.resend = resend{}
	if q.timer != nil {
		q.timer.Stop()
	}
}

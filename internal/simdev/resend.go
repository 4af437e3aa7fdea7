package simdev

import "time"

const (
	// ackUnit × 2^n is what a queue pair's time-out of n stands for.
	ackUnit = 4096 * time.Nanosecond

	// iWARP resends as Linux's TCP does, ever more rarely.
	tcpFirstResend = 200 * time.Millisecond
	tcpGivesUp     = 15 * time.Minute
)

// A resend is the state of a request that has had no answer. It is zero if there is none.
type resend struct {
	since    instant
	at       instant // Nothing is sent before then, even if the path has mended.
	giveUpAt instant
}

// retryTime returns how long a request goes unanswered before it fails.
func (q *qp) retryTime() time.Duration {
	switch {
	case q.f.retryTime != 0:
		return q.f.retryTime
	case q.d.a.IWARP:
		return tcpGivesUp
	}
	return time.Duration(q.attr.RetryCount+1) * (ackUnit << q.attr.Timeout)
}

// planResend returns when the request is next sent, or else when it fails.
func (q *qp) planResend(now instant) instant {
	r := &q.resend
	if q.f.retryTime != 0 {
		return r.giveUpAt
	}
	if r.at <= now {
		r.at = now + ackUnit<<q.attr.Timeout
		if q.d.a.IWARP {
			r.at = now + (now - r.since) + tcpFirstResend
		}
		if r.at >= r.giveUpAt {
			r.at = never
		}
	}
	return min(r.at, r.giveUpAt)
}

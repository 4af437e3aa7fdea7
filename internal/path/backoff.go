package path

import "time"

// A connection that has failed over tries its link again after FirstRetry, and then
// ever more rarely, until LastRetry lies between its attempts.
const (
	FirstRetry = time.Second
	LastRetry  = 20 * time.Second
)

// A BackOff paces the dialler's attempts to leave the socket. It also slows down for
// a path that keeps breaking soon after it is proven. The zero value is ready to use.
type BackOff struct {
	wait time.Duration
	at   time.Time
}

// Next returns how long to wait before an attempt. jitter, from 0 to 1, takes up to
// a quarter off that, because a switch that reboots breaks a whole fleet's paths at once.
func (b *BackOff) Next(now time.Time, jitter float64) time.Duration {
	if now.Sub(b.at) > 3*LastRetry {
		b.wait = 0
	}
	b.wait, b.at = min(max(2*b.wait, FirstRetry), LastRetry), now
	return b.wait - time.Duration(jitter*float64(b.wait/4))
}

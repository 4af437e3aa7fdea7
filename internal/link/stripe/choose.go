package stripe

import (
	"time"

	"github.com/verbline/verbline/internal/buffer"
)

const (
	// A piece is long enough to amortise its request, and shorter on a slow rail.
	minPiece = 64 << 10
	maxPiece = 256 << 10

	// A rail whose speed is not known yet goes last once it has trialBytes under way.
	trialBytes = 2 * maxPiece
	lastResort = 1 << 40
)

// A choice is the rail that a piece should take.
type choice struct {
	further *rail // It is nil for the first.
	size    int
	finish  float64 // This is when the piece would end, in bytes of the fastest rail.
}

// choose returns the rail that would end a piece under key soonest. That may have no room
// yet, and is still better than a slow one that has.
func (l *Link) choose(key uint32) choice {
	now, fastest := time.Now(), 0.0
	l.first.gauge.expire(now)
	for _, r := range l.further {
		r.gauge.expire(now)
		if r.state == ready {
			fastest = max(fastest, r.gauge.speed())
		}
	}
	fastest = max(fastest, l.first.gauge.speed())

	best, ask := l.first.bid(fastest), l.keyUse[key] >= worthAlias
	for _, r := range l.further {
		if r.state != ready || r.cannotPin || !r.hasAlias(key, ask) {
			continue
		}
		if bid := r.bid(fastest); bid.finish < best.finish {
			best, best.further = bid, r
		}
	}
	return best
}

func (m *member) bid(fastest float64) choice {
	weight := m.gauge.weight(fastest)
	c := choice{size: max(int(maxPiece*weight)/minPiece, 1) * minPiece}
	c.finish = float64(m.outstanding+c.size) / weight
	if m.gauge.bytes == 0 && m.gauge.underWay > 0 && m.outstanding >= trialBytes {
		c.finish += lastResort
	}
	return c
}

// spread starts the first bytes of c, which is unordered, on the best rail as t. It returns
// how many, which is 0 if that rail has no room.
func (l *Link) spread(c *buffer.Chain, t *transfer) int {
	for key := c.Runs[0].Remote.Key; ; {
		best := l.choose(key)
		if best.further == nil {
			n := l.startOnFirst(c, best.size, t)
			l.keyUse.add(key, n)
			return n
		}
		n := best.further.start(c, best.size, t)
		if !best.further.cannotPin {
			return n
		}
	}
}

// fit appends to runs the first of from, as far as they fit in the given room, and returns their size.
func fit(runs, from []buffer.Run, mostRuns, mostBytes int) (_ []buffer.Run, size int) {
	for _, run := range from[:min(len(from), mostRuns)] {
		if size == mostBytes {
			break
		}
		run.Size = min(run.Size, mostBytes-size)
		runs, size = append(runs, run), size+run.Size
	}
	return runs, size
}

// skip returns what is left of runs after n bytes. It may change them.
func skip(runs []buffer.Run, n int) []buffer.Run {
	for len(runs) > 0 && n >= runs[0].Size {
		runs, n = runs[1:], n-runs[0].Size
	}
	if n > 0 {
		runs[0] = buffer.Run{Local: runs[0].Local + n, Size: runs[0].Size - n, Remote: runs[0].Remote.Plus(n)}
	}
	return runs
}

package stripe

import "time"

const (
	// gaugeSpan is about how many of a rail's latest bytes its speed is judged by.
	gaugeSpan = 16 << 20

	// A rail is credited with this many bytes at the best speed, so that its first few
	// pieces cannot condemn it.
	benefitOfDoubt = 512 << 10

	// retryAfter is how long a rail is passed over for being slow before it gets another chance.
	retryAfter = time.Second
)

// A gauge measures how fast a rail is while it has work. A port's rate would not show a
// slow hop, or other traffic.
type gauge struct {
	bytes    int
	busy     time.Duration
	underWay int
	last     time.Time // The latest piece ended then, or the rail ceased to be idle.
}

func (g *gauge) begin(now time.Time) {
	if g.underWay == 0 {
		g.last = now
	}
	g.underWay++
}

func (g *gauge) end(now time.Time, size int) {
	g.underWay--
	g.bytes, g.busy, g.last = g.bytes+size, g.busy+now.Sub(g.last), now
	if g.bytes > gaugeSpan {
		g.bytes, g.busy = g.bytes/2, g.busy/2
	}
}

// expire forgets what was measured long ago.
func (g *gauge) expire(now time.Time) {
	if g.underWay == 0 && now.Sub(g.last) > retryAfter {
		g.bytes, g.busy = 0, 0
	}
}

// speed is in bytes a nanosecond, and 0 if unknown.
func (g *gauge) speed() float64 { return float64(g.bytes) / float64(max(g.busy, 1)) }

// weight returns the rail's speed as a share of the best's, up to 1. Where rails share a
// bottleneck, each is as fast as it is loaded, and their loads would drift apart. So the
// share is rounded up: hardly at all for a quarter, and all the way from 0.6.
func (g *gauge) weight(best float64) float64 {
	share := float64(g.bytes+benefitOfDoubt) / (float64(g.busy)*best + benefitOfDoubt)
	return min(share+2*share*share*share, 1)
}

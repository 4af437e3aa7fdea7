package rc

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
)

// The simulated device places READs in order, so only this shows that none could overtake.
func TestReadWaitsExactlyWhenItOverlapsOneUnderWay(t *testing.T) {
	local, r := make([]byte, 1<<18), rand.New(rand.NewPCG(1, 2))
	d := newDestinations()
	var underWay []buffer.Run
	waits := 0
	for range 20_000 {
		c := buffer.Chain{Read: true, Local: local, Lease: new(lease)}
		most := 1 << r.IntN(15)
		for range 1 + r.IntN(12) {
			size := 1 + r.IntN(most)
			c.Runs = append(c.Runs, buffer.Run{Local: r.IntN(min(64*most, len(local)-size)), Size: size})
		}
		before := len(underWay)
		for _, run := range c.Runs {
			if slices.ContainsFunc(underWay, func(o buffer.Run) bool { return run.Local < o.Local+o.Size && o.Local < run.Local+run.Size }) {
				waits++
				break
			}
			underWay = append(underWay, run)
		}
		require.Len(t, d.add(&c), len(underWay)-before)

		done := max(r.IntN(len(underWay)+1), len(underWay)-maxRequests)
		d.drop(done)
		underWay = underWay[done:]
	}
	require.Greater(t, waits, 1000)
}

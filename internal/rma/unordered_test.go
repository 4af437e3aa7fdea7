package rma

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestApartAgreesWithComparingEveryPair(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	found := map[bool]int{}
	for range 20000 {
		grain, span, longest := []int{1, 3, 4096}[r.IntN(3)], []int{40, 400, 40000}[r.IntN(3)], []int{3, 150}[r.IntN(2)]
		ss := make(segments, r.IntN(8))
		for i := range ss {
			ss[i] = Segment{Local: grain * r.IntN(span), Remote: grain * r.IntN(span), Size: grain * r.IntN(longest)}
		}
		read, want := r.IntN(2) == 0, true
		for i, a := range ss {
			for _, b := range ss[:i] {
				from, other := a.destination(read), b.destination(read)
				want = want && max(from, other) >= min(from+a.Size, other+b.Size)
			}
		}
		require.Equal(t, want, ss.apart(read), "%v, read %t", ss, read)
		found[want]++
	}
	require.Greater(t, min(found[true], found[false]), 2000)
}

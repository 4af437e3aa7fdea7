package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestListsKeepOrderWhileNodesMoveAndLeave(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var lists [2]List[int]
	var want [2][]int
	nodes := make([]Node[int], 6)
	for range 1000 {
		i, to := random.IntN(len(nodes)), random.IntN(len(lists)+1)
		for l := range want {
			want[l] = slices.DeleteFunc(want[l], func(value int) bool { return value == i })
		}
		nodes[i].Value = i
		if to == len(lists) {
			nodes[i].Remove()
		} else {
			lists[to].Push(&nodes[i])
			want[to] = append(want[to], i)
		}
		for l := range lists {
			var got []int
			for n := lists[l].Front(); n != nil; n = n.Next() {
				got = append(got, n.Value)
			}
			require.True(t, slices.Equal(want[l], got), "got %v, want %v", got, want[l])
		}
	}
}

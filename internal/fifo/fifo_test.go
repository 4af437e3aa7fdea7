package fifo

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOrderSurvivesWrappingAndGrowth(t *testing.T) {
	var q Queue[int]
	pushed, popped := 0, 0
	for range 100 {
		for range 3 {
			pushed++
			q.Push(pushed)
			require.Equal(t, pushed, *q.Back())
		}
		for range 2 {
			popped++
			require.Equal(t, popped, q.Pop())
		}
		require.Equal(t, pushed-popped, q.Len())
		require.Equal(t, popped+1, *q.Front())
	}
}

func TestAddGivesAZeroElementInAUsedPlace(t *testing.T) {
	var q Queue[int]
	for range 5 {
		place := q.Add()
		require.Zero(t, *place)
		*place = 1
		q.Pop()
	}
}

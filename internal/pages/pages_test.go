package pages

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func withSlabs(n int) *allocator { return &allocator{maxSlabs: func() int { return n }} }

func TestBlocksAreZeroedAndShareNoPage(t *testing.T) {
	a, r := withSlabs(1000), rand.New(rand.NewPCG(1, 1))
	sizes := []int{1, Size, Size + 1, 5 * Size, Huge - 1, Huge, Huge + 1}
	filled := func(b Block, with byte) bool { return bytes.Count(b.Bytes, []byte{with}) == len(b.Bytes) }
	var live []Block
	for step := range 300 {
		if i := r.IntN(40); i < len(live) {
			require.True(t, filled(live[i], live[i].Bytes[0]), "another block has written to it")
			a.free(live[i])
			live = slices.Delete(live, i, i+1)
			continue
		}
		n := sizes[r.IntN(len(sizes))]
		b, err := a.alloc(n)
		require.NoError(t, err)
		require.Equal(t, n, cap(b.Bytes))
		require.Zero(t, uintptr(unsafe.Pointer(&b.Bytes[0]))%uintptr(Size))
		require.True(t, filled(b, 0))
		copy(b.Bytes, bytes.Repeat([]byte{byte(step%255 + 1)}, n))
		live = append(live, b)
	}
	for _, b := range live {
		a.free(b)
	}
	assert.Zero(t, a.slabs)
	assert.Empty(t, a.classes)
}

func TestAllocFailsAtItsShareOfMappings(t *testing.T) {
	a := withSlabs(2)
	first, err := a.alloc(Huge)
	require.NoError(t, err)
	second, err := a.alloc(Huge)
	require.NoError(t, err)
	_, err = a.alloc(Huge)
	require.ErrorContains(t, err, "vm.max_map_count")

	a.free(first)
	third, err := a.alloc(1)
	require.NoError(t, err)
	a.free(second)
	a.free(third)
}

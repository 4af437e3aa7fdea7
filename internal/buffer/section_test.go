package buffer

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func isAlone(p Part) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return p.Wait(ctx) == nil
}

func TestSectionWaitsOnlyForWhatWasCutFromIt(t *testing.T) {
	whole, err := NewPool(nil).ForMessage(100, nil)
	require.NoError(t, err)
	left, right := whole.Cut(0, 50).Section(), whole.Cut(50, 100).Section()
	inner := left.Cut(0, 10).Section()
	lent := inner.Cut(0, 5).Retain()
	assert.Equal(t, []bool{false, false, true, false}, []bool{isAlone(whole), isAlone(left), isAlone(right), isAlone(inner)})

	inner.Release()
	assert.False(t, isAlone(left), "a slice outlasts its section")
	lent.Release()
	assert.True(t, isAlone(left))
	left.Release()
	assert.False(t, isAlone(whole))
	right.Release()
	assert.True(t, isAlone(whole))

	left.Retain() // A key that was made for it is used again.
	assert.False(t, isAlone(whole))
	left.Release()
	assert.True(t, isAlone(whole))
}

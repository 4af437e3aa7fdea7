//go:build linux && cgo

package verbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOmniPathMTUsCountAs4096(t *testing.T) {
	assert.Equal(t, []int{0, 256, 4096, 4096, 4096, 0},
		[]int{mtuBytes(0), mtuBytes(1), mtuBytes(5), mtuBytes(6), mtuBytes(7), mtuBytes(8)})
	assert.EqualValues(t, 5, mtuCode(4096))
}

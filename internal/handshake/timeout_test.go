package handshake

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/wire"
)

func TestBothSidesSettleOnOnePathTimeout(t *testing.T) {
	for _, c := range []struct {
		a, b Settings
		want time.Duration
	}{
		{Settings{}, Settings{}, quickPathTimeout},
		{Settings{Strict: true}, Settings{}, 30 * time.Second},
		{Settings{PathTimeout: time.Minute}, Settings{}, time.Minute},
		{Settings{PathTimeout: 2 * time.Second}, Settings{Strict: true}, 2 * time.Second},
		{Settings{PathTimeout: time.Minute}, Settings{PathTimeout: 5 * time.Second}, 5 * time.Second},
		{Settings{PathTimeout: 1}, Settings{Strict: true}, minPathTimeout},
		{Settings{PathTimeout: math.MaxInt64}, Settings{}, maxPathTimeout},
	} {
		a, b := &Side{Settings: c.a}, &Side{Settings: c.b}
		assert.Equal(t, c.want, a.PathTimeoutWith(b.terms(false)))
		assert.Equal(t, c.want, b.PathTimeoutWith(a.terms(false)))
	}
}

func TestPeersPathTimeoutIsKeptWithinBounds(t *testing.T) {
	for stated, want := range map[int64]time.Duration{
		math.MinInt64: quickPathTimeout, -1: quickPathTimeout, 1: minPathTimeout, math.MaxInt64: maxPathTimeout,
	} {
		assert.Equal(t, want, new(Side).PathTimeoutWith(wire.Terms{PathTimeout: stated}))
	}
}

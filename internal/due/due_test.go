package due

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWorkStaysDueUntilItIsTaken(t *testing.T) {
	var s Set
	s.Mark(WakeReader | Tick)
	s.Mark(Tick | StreamEnded)
	assert.True(t, s.Has(Tick|WakeWriter), "one of them is enough")
	assert.False(t, s.Has(WakeWriter))

	assert.Equal(t, Tick, s.Take(Tick|WakeWriter))
	assert.Zero(t, s.Take(Tick), "work that was marked twice is done once")
	assert.Equal(t, WakeReader|StreamEnded, s.Take(^Work(0)))
	assert.Zero(t, s)
}

package rc

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

func TestInlineFramesAreAsLongAsTheDeviceAndTheSmallestSlotAllow(t *testing.T) {
	generous := simdev.CXGB4()
	generous.Inline = 2 * frameSize
	for frame, profile := range map[int]simdev.Profile{188: simdev.MLX5(), 280: simdev.CXGB4(), frameSize: generous} {
		t.Run(fmt.Sprint(frame), func(t *testing.T) {
			simulate(t, profile, func(t *testing.T, a, b *end) {
				longest := pattern(frame - wire.HeaderSize)
				assert.False(t, a.SendAtOnce(pattern(len(longest)+1)))
				require.True(t, a.SendAtOnce(longest))
				b.poll()
				b.wantRead(longest)
			})
		})
	}
}

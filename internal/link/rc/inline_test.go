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
				require.True(t, a.SendAtOnce(longest))
				assert.Zero(t, a.sends.frames.small.Len())
				b.poll()
				b.wantRead(longest)

				a.SendAtOnce(pattern(len(longest) + 1))
				assert.Equal(t, min(frameSize-frame, 1), a.sends.frames.small.Len(), "a longer one needs pinned memory, or a larger slot")
			})
		})
	}
}

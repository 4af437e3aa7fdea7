//go:build !race

package sharing

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
)

// The race detector makes pools drop what they are given.
func TestAMessageAllocatesNothing(t *testing.T) {
	r := rig.Sharing(t, conn.Config{})
	client, server := r.Pair()
	from, to := rig.NewMessageRig(r, false).Pair()
	for _, size := range []int{64, 40 * KiB} {
		p := make([]byte, size)
		var errs [4]error
		assert.Zero(t, testing.AllocsPerRun(500, func() {
			_, errs[0] = client.Write(p)
			_, errs[1] = io.ReadFull(server, p)
			errs[2] = from.Send(t.Context(), p)
			_, errs[3] = to.ReceiveInto(t.Context(), p)
		}), "%d bytes", size)
		assert.Equal(t, [4]error{}, errs)
	}
}

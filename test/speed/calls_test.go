package speed

import (
	"io"
	"maps"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// calls counts a host's calls to its device, by kind.
type calls map[string]int

// plus leaves out the kinds that come to 0.
func (c calls) plus(times int, other calls) calls {
	sum := maps.Clone(c)
	for kind, n := range other {
		sum[kind] += times * n
	}
	maps.DeleteFunc(sum, func(_ string, n int) bool { return n == 0 })
	return sum
}

// callsOf returns the calls that each end makes for a connection that is not its first.
func callsOf(b *rig.Bubble, exchange func() error) (client, server calls) {
	counts := func() (client, server calls) {
		require.NoError(b, exchange())
		synctest.Wait()
		return b.Client.Sim.Counts(), b.Server.Sim.Counts()
	}
	clientBefore, serverBefore := counts()
	client, server = counts()
	client, server = client.plus(-1, clientBefore), server.plus(-1, serverBefore)
	for _, c := range []calls{client, server} {
		// Timing decides whether completions are taken together, and by which call.
		delete(c, "Poll")
		delete(c, "Wait")
	}
	return client, server
}

func TestShortConnectionMakesFewMoreCallsThanBareRDMACM(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		client, server := callsOf(b, func() error {
			dialled, accepted := b.Connect(b.Client)
			served := rig.Start(func() error {
				_ = echo(accepted, 64) // It ends with the client's Close.
				return accepted.Close()
			})
			buffer := make([]byte, 64)
			return rig.InTurn(
				func() error { _, err := dialled.Write(buffer); return err },
				func() error { _, err := io.ReadFull(dialled, buffer); return err },
				dialled.Close, served)
		})
		bareClient, bareServer := callsOf(b, cmConnections(b, b.Client.Sim, b.Server.Sim, b.Client.Device))
		b.Logf("dialler:  %v\n    bare: %v\nlistener: %v\n    bare: %v", client, bareClient, server, bareServer)

		more := calls{
			"Port":       1, // No event tells of a change of MTU.
			"GID":        1, // Info shows the one that the route chose.
			"Post":       2, // They are the proof's.
			"Modify ERR": 1, // What has arrived is drained before the queue pair goes.
		}
		assert.Equal(b, more, client.plus(-1, bareClient))
		assert.Equal(b, more.plus(1, calls{"Disconnect": 1}), server.plus(-1, bareServer))
	})
}

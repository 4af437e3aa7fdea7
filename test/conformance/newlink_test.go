package conformance

import (
	"errors"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// A memoryRig connects two hosts that have no device, by a [memoryLink] for each connection.
type memoryRig struct {
	*rig.Rig
	features wire.Features

	mu    sync.Mutex
	links []*memoryLink // Each connection has its client's, and then its server's.
}

// newMemoryRig checks, when the test ends, that the engine took each link through the
// calls that package link describes.
func newMemoryRig(t *testing.T, cfg conn.Config) *memoryRig {
	r := new(memoryRig)
	t.Cleanup(func() { // This runs after both Transports have closed.
		for _, l := range r.links {
			assert.Equal(t, []string{"Stop", "Disconnect", "Drain", "Close", "Release"}, l.teardown)
		}
	})
	r.Rig = rig.SimulateHosts(t, nil, nil, cfg, cfg).SkipHandshake(r.outcomes)
	return r
}

func (r *memoryRig) outcomes(messages bool) (client, server handshake.Outcome) {
	a, b := newMemoryLinks()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.links = append(r.links, a, b)
	terms := wire.Terms{Version: wire.Version, Features: r.features, Window: handshake.ByteWindow(messages), MaxMessage: 64 * MiB}
	return handshake.Outcome{Link: a, Peer: terms, Features: r.features}, handshake.Outcome{Link: b, Peer: terms, Features: r.features}
}

// inMemory is the medium of a link that the engine has never heard of. The engine is
// free to use TCP, so the test fails unless every byte that arrived came by the link.
func inMemory(t *testing.T, cfg conn.Config) *rig.Rig {
	var r *memoryRig
	t.Cleanup(func() { // This runs after both Transports have closed.
		var delivered int64
		for _, l := range r.links {
			delivered += l.delivered
		}
		client, server := r.Client.Stats().Total, r.Server.Stats().Total
		assert.NotEmpty(t, r.links)
		assert.Equal(t, client.BytesReceived+server.BytesReceived, delivered)
		assert.Zero(t, client.TCP.Bytes+server.TCP.Bytes, "payload on the socket")
		assert.Zero(t, client.Failovers+server.Failovers, "failovers")
	})
	r = newMemoryRig(t, cfg)
	r.features = wire.QueuedOffers
	return r.Rig
}

var errUnplugged = errors.New("the link in memory was unplugged")

func TestNewLinkFailsOverWithNothingLost(t *testing.T) {
	for name, c := range map[string]struct {
		reported error
		text     string
	}{
		"with an error": {errUnplugged, errUnplugged.Error()},
		"in silence":    {nil, "gone silent"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newMemoryRig(t, conn.Config{})
			client, server := r.Pair()
			const before, lost, after = 300 * KiB, 10 * KiB, MiB
			require.NoError(t, rig.Exchange(client, server, before, 20*KiB))

			// The link takes these bytes and drops them, so they can only arrive by being sent again.
			r.links[0].breakWith(nil)
			r.links[1].breakWith(nil)
			ends := []net.Conn{client, server}
			for _, end := range ends {
				require.NoError(t, testbed.Send(end, 7, lost, lost))
				require.EqualValues(t, before+lost, rig.StatsOf(t, end).Eager.Bytes)
			}
			r.links[0].breakWith(c.reported)

			require.NoError(t, errors.Join(testbed.Expect(client, 7, lost), testbed.Expect(server, 7, lost)))
			require.NoError(t, rig.Exchange(client, server, after, 20*KiB))
			for _, end := range ends {
				assert.ErrorContains(t, rig.FallbackOf(t, end), c.text)
				stats := rig.StatsOf(t, end)
				assert.EqualValues(t, 1, stats.Failovers)
				assert.EqualValues(t, lost+after, stats.TCP.Bytes)
				assert.EqualValues(t, before+lost+after, stats.BytesReceived)
			}
		})
	}
}

func TestNewLinkIsToldTheAgreedFeatures(t *testing.T) {
	r := newMemoryRig(t, conn.Config{})
	messages := rig.NewMessageRig(r.Rig, false)
	for _, agreed := range []wire.Features{0, 1<<63 | 0b101} {
		r.features = agreed
		stream, _ := r.Pair()
		message, _ := messages.Pair()
		assert.Equal(t, "memory", rig.InfoOf(t, stream).Device)
		assert.Equal(t, "memory", message.Info().Device)
		for _, l := range r.links[len(r.links)-4:] {
			assert.Equal(t, agreed, l.conn.Features)
		}
	}
}

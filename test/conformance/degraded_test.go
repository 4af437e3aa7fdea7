package conformance

import (
	"errors"
	"log/slog"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// useEveryRoute sends short frames, a stream's large write, a body in place and a Put.
func useEveryRoute(b *rig.Bubble) (stream, messages conn.ConnStats) {
	from, to := b.Connect(b.Client)
	require.NoError(b, errors.Join(rig.Exchange(from, to, 640, 64), rig.OneWay(from, to, MiB)))

	r := b.Messages()
	client, server := r.Pair()
	source, sink := r.Kept(r.Client, 1, MiB), r.Kept(r.Server, 2, MiB)
	_, h := r.Expose(server, MiB, conn.MayPut)
	require.NoError(b, errors.Join(
		r.Transfer(client, server, source, sink), client.PutBuffer(r.Ctx, h, 0, rig.Whole(source)), client.Flush(r.Ctx)))
	return rig.StatsOf(b, from), client.Stats()
}

func loggingTo(log *rig.LockedBuffer) conn.Config {
	return conn.Config{Mode: conn.RequireRDMA, Logger: slog.New(slog.NewTextHandler(log, nil))}
}

func TestAFalseClaimCostsNoRouteAndIsCountedAndLoggedOnce(t *testing.T) {
	for feature, profile := range map[string]simdev.Profile{"windows": simdev.BnxtRE(), "inline": simdev.MANA(), "": simdev.MLX5()} {
		t.Run(profile.Name, func(t *testing.T) {
			var log rig.LockedBuffer
			rig.InBubble(t, profile, loggingTo(&log), func(b *rig.Bubble) {
				stream, messages := useEveryRoute(b)
				assert.EqualValues(b, MiB, stream.Rendezvous.Bytes)
				assert.EqualValues(b, MiB, messages.Direct.Bytes)
				assert.EqualValues(b, MiB, messages.OneSided.Bytes)
				time.Sleep(time.Second)

				if feature == "" {
					assert.Empty(b, b.Server.Stats().Degraded)
					assert.Empty(b, log.Lines())
					return
				}
				assert.Equal(b, map[string]int64{feature: 2}, b.Server.Stats().Degraded, "once for each link")
				require.Len(b, log.Lines(), 2, "once for each end")
				assert.Contains(b, log.Lines()[0], "feature="+feature)
				assert.Contains(b, log.Lines()[0], profile.Name+"_0")
			})
		})
	}
}

func TestRefusedStagingAndKeysAreCountedAndLoggedOnce(t *testing.T) {
	var log rig.LockedBuffer
	rig.InBubble(t, simdev.MLX5(), loggingTo(&log), func(b *rig.Bubble) {
		b.Server.Sim.Fail("NewWindow", syscall.ENOMEM, -1)
		stream, messages := useEveryRoute(b)
		assert.Zero(b, stream.Rendezvous.Bytes+messages.Direct.Bytes+messages.OneSided.Bytes)
		time.Sleep(time.Second)

		degraded, text := b.Server.Stats().Degraded, strings.Join(log.Lines(), "\n")
		assert.Len(b, degraded, 3)
		for feature, least := range map[string]int64{"staging": 2, "keys": 1, "window_keys": 1} {
			assert.GreaterOrEqual(b, degraded[feature], least, feature)
			assert.Equal(b, 1, strings.Count(text, "feature="+feature), text)
		}
		assert.Contains(b, text, "allocate a memory window")
	})
}

// No queue pair can be connected to itself on iWARP, so the first link pays for the lesson.
func TestUntriedInlineSendsThatFailAreNotRepeated(t *testing.T) {
	profile := rig.Altered(simdev.IRDMA(), func(p *simdev.Profile) { p.IgnoresInline = true })
	rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		for range 10 {
			require.NoError(b, rig.Exchange(client, server, 80, 8))
			time.Sleep(10 * time.Second)
		}
		rig.RequireRDMA(b, client, server)
		assert.LessOrEqual(b, rig.StatsOf(b, client).Failovers, int64(2), "at most once for each end")
		assert.Positive(b, b.Client.Stats().Degraded["inline"])
	})
}

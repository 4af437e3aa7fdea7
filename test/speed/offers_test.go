package speed

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

// An offerLoad is goroutines that call SendBuffer, and others that receive.
type offerLoad struct {
	size, senders, receivers int
	chosen                   bool    // Each receiver brings a buffer of its own.
	least                    float64 // It must fill this much of the link.
}

func (l offerLoad) String() string {
	return fmt.Sprintf("%d KiB, %d senders, %d receivers, chosen %t", l.size/KiB, l.senders, l.receivers, l.chosen)
}

// TestOffersFillALongLink is a benchmark in virtual time, like TestSimulatedLinkIsKeptFull,
// beside a peer that takes one offer at a time. Run it with -v for the figures.
func TestOffersFillALongLink(t *testing.T) {
	for _, load := range []offerLoad{
		{size: MiB, senders: 1, receivers: 1, least: 0.9},
		{size: 256 * KiB, senders: 1, receivers: 1, least: 0.9},
		{size: 256 * KiB, senders: 16, receivers: 1, least: 0.9},
		// Receives choose one at a time, so each of these bodies still waits for a round trip.
		{size: MiB, senders: 1, receivers: 1, chosen: true, least: 0.4},
		{size: MiB, senders: 4, receivers: 4, chosen: true, least: 0.4},
	} {
		t.Run(load.String(), func(t *testing.T) {
			single, queued := load.share(t, wire.QueuedOffers), load.share(t, 0)
			t.Logf("%.1f%% of the link, and %.1f%% with one offer at a time", 100*queued, 100*single)
			assert.GreaterOrEqual(t, queued, load.least)
			assert.GreaterOrEqual(t, queued, 0.99*single)
		})
	}
}

// share returns how much of 100 Gb/s the load fills, at a round trip of 100 µs.
func (l offerLoad) share(t *testing.T, lacking wire.Features) (share float64) {
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		b.Server.Lack(lacking)
		r := b.Messages()
		client, server := r.Pair()
		source, sinks := r.Kept(r.Client, 1, l.size), make(chan conn.Buffer, l.receivers)
		for range l.receivers {
			sinks <- r.Kept(r.Server, 0, l.size)
		}
		send := func(int) error { return client.SendBuffer(r.Ctx, nil, rig.Whole(source)) }
		receive := func(int) error {
			sink := <-sinks
			defer func() { sinks <- sink }()
			var choose func([]byte, int) conn.Buffer
			if l.chosen {
				choose = func([]byte, int) conn.Buffer { return rig.Whole(sink) }
			}
			body, err := server.ReceiveBuffer(r.Ctx, choose)
			return errors.Join(err, body.Release())
		}
		move := func(bytes int) {
			require.NoError(b, rig.All(
				func() error { return rig.InParallel(bytes/l.size, l.senders, send) },
				func() error { return rig.InParallel(bytes/l.size, l.receivers, receive) },
			))
		}

		link := simdev.Link{Latency: 50 * time.Microsecond, BitsPerSecond: 100e9}
		b.Fabric.SetLink(link)
		move(8 * MiB)
		const bytes = 64 * MiB
		began := time.Now()
		move(bytes)
		share = 8 * bytes / time.Since(began).Seconds() / float64(link.BitsPerSecond)
		assert.Zero(b, client.Stats().BytesCopied+server.Stats().BytesCopied)
	})
	return share
}

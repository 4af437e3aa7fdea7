package hostile

import (
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

func offerOf(size uint64) wire.Item {
	return wire.Item{Tag: wire.Begin, Mode: wire.Queued, Args: [wire.MaxArgs]uint64{size}}
}

func settling(offer uint64, mode uint8) wire.Item {
	return wire.Item{Tag: wire.Settle, Mode: mode, Args: [wire.MaxArgs]uint64{offer}}
}

func bodyOf(n int) wire.Item { return wire.Item{Tag: wire.Body, Mode: wire.OfOffer, Payload: n} }

// sendItems sends the heads and arguments of items, in a frame each.
func (r *rogue) sendItems(items ...wire.Item) {
	for _, it := range items {
		encoded := it.Append(nil)
		if r.send(wire.OpData, encoded) != nil {
			return
		}
		r.next(len(encoded))
	}
}

// admitToMessages returns a rogue that has queued offers, and the server's end of it.
func admitToMessages(b *rig.Bubble) (r *rogue, victim *conn.MessageConn) {
	own, accepted := testbed.Sockets(0)
	served := rig.Start(func() (err error) { victim, err = b.Server.MessageServer(b.Context(), accepted); return err })
	terms := wire.Terms{Version: wire.Version, Features: wire.QueuedOffers, Window: MiB, MaxMessage: 64 * MiB}
	r = newRogueOfKind(b, wire.KindMessages, terms, rdma.NewHost(b.Fabric.NewHost(b.Profile)), "", own).join()
	require.NoError(b, served())
	require.True(b, victim.Info().RDMA)
	return r, victim
}

func TestRoguesOffersEndOnlyItsConnection(t *testing.T) {
	end := wire.Item{Tag: wire.End}
	for text, items := range map[string][]wire.Item{
		"offer of 0 bytes":             {offerOf(0)},
		"over the limit":               {offerOf(64*MiB + 1)},
		"with 64 open":                 slices.Repeat([]wire.Item{offerOf(64 * MiB)}, wire.MaxOffers+1),
		"offer 2, which is not open":   {offerOf(9), settling(2, wire.Withdrawn)},
		"offer 1, which is not open":   {offerOf(9), settling(1, wire.Withdrawn), settling(1, wire.Withdrawn)},
		"mode 0, which was not asked":  {offerOf(9), settling(1, wire.Asked)},
		"mode 2, which was not asked":  {offerOf(9), settling(1, wire.Forced)},
		"mode 4, which was not asked":  {offerOf(9), settling(1, wire.Dropped)},
		"mode 5, which was not asked":  {offerOf(9), settling(1, 5)},
		"with room for 524288":         {offerOf(512 * KiB), settling(1, wire.Pushed)},
		"body in the middle of":        {offerOf(9), offerOf(9), settling(1, wire.Pushed), settling(2, wire.Pushed)},
		"9 bytes of an offer's body":   {offerOf(9), bodyOf(9)},
		"10 bytes of an offer's body":  {offerOf(9), settling(1, wire.Pushed), bodyOf(10)},
		"a message after its last":     {end, {Tag: wire.Whole}},
		"end of its messages, out of ": {end, end},
	} {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			healthy := b.Messages()
			client, server := healthy.Pair()
			r, victim := admitToMessages(b)
			pinned := b.Server.Stats().Pinned
			r.sendItems(items...)

			rig.Within(b, victim.Done())
			assert.ErrorIs(b, victim.Err(), syscall.EPROTO, text)
			assert.ErrorContains(b, victim.Err(), text)
			assert.LessOrEqual(b, b.Server.Stats().Pinned, pinned, text)
			require.NoError(b, client.Send(healthy.Ctx, testbed.Bytes(1, 10)))
			require.NoError(b, healthy.Expect(server, 1, 10))
			require.NoError(b, server.Err())
		})
	}
}

// Once it has had an answer, a peer may make the library keep bodies that nobody asked for.
func TestRogueCanForceOnlySoMuch(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r, victim := admitToMessages(b)
		r.sendItems(offerOf(9), offerOf(1), offerOf(wire.MaxForced))
		discarded := rig.Start(func() error { return victim.Discard(b.Context()) })
		require.NoError(b, r.until(func() bool { return victim.Stats().Eager.Bytes > 0 }))
		r.sendItems(settling(1, wire.Dropped), settling(2, wire.Forced), bodyOf(1))
		require.NoError(b, r.send(wire.OpData, r.next(1), func(h *wire.Header) { h.Offset-- }))
		require.NoError(b, discarded())
		_, err := victim.ReceiveInto(b.Context(), make([]byte, 1))
		require.NoError(b, err)

		r.sendItems(settling(3, wire.Forced))
		rig.Within(b, victim.Done())
		assert.ErrorContains(b, victim.Err(), "a body of 8388608 bytes in mode 2")
		assert.ErrorIs(b, victim.Err(), syscall.EPROTO)
	})
}

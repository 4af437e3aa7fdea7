package rig

import (
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// Widen has the client put batches until both ends of its connection list so many rails.
func (r *MessageRig) Widen(client, server *conn.MessageConn, rails int) {
	r.Helper()
	const size = 1 << 20
	memory, err := r.Server.Alloc(size)
	require.NoError(r, err)
	source, err := r.Client.Alloc(size)
	require.NoError(r, err)
	w, h := r.Open(server, memory, conn.MayPut)
	for began := time.Now(); len(client.Info().Rails) != rails || len(server.Info().Rails) != rails; {
		require.Less(r, time.Since(began), max(testbed.Patience, time.Minute), "still %v and %v", client.Info().Rails, server.Info().Rails)
		require.NoError(r, client.PutBatch(r.Ctx, h, source, []conn.Segment{{Size: size}}))
		time.Sleep(min(max(time.Since(began)/4, 10*time.Millisecond), time.Second))
	}
	require.NoError(r, w.Revoke(r.Ctx))
	require.NoError(r, memory.Release())
	require.NoError(r, source.Release())
}

// SentByDevice returns what each of p's devices has sent, by its name.
func SentByDevice(p *conn.Transport) map[string]int64 {
	sent := map[string]int64{}
	for name, device := range p.Stats().Devices {
		sent[name] = device.BytesSent
	}
	return sent
}

// RailOfMessages is [Bubble.RailOf] for a message connection.
func (b *Bubble) RailOfMessages(c *conn.MessageConn) int {
	b.Helper()
	i := slices.Index(b.Server.Sim.DeviceNames(), c.Info().Device)
	require.GreaterOrEqual(b, i, 0, "no rail has %+v", c.Info())
	return i
}

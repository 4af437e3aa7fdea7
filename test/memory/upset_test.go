package memory

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

var (
	upsetSeeds = flag.Int("upset-seeds", 3, "how many runs of impatient calls to upset")
	upsetFrom  = flag.Int("upset-from", 0, "the seed of the first")
)

// An upset is a run of impatient calls on shared memory, whose registrations are slow.
type upset struct {
	*rig.MessageRig
	seed    uint64
	store   conn.Buffer
	callers sync.WaitGroup
	streams uint64
}

const upsetStore = 6 * MiB

// repeat makes a call again and again until the run ends, each time under a deadline that may cut it short.
func (u *upset) repeat(call func(context.Context, *rand.Rand)) {
	u.streams++
	r := rand.New(rand.NewPCG(u.seed, u.streams))
	u.callers.Go(func() {
		for u.Ctx.Err() == nil {
			ctx, cancel := context.WithTimeout(u.Ctx, 50*time.Microsecond<<r.IntN(14))
			call(ctx, r)
			cancel()
			time.Sleep(time.Duration(r.IntN(200)) * time.Millisecond)
		}
	})
}

func someSize(r *rand.Rand) int {
	return []int{100, 40 * KiB, 300 * KiB, 2*MiB + 1, 3 * MiB}[r.IntN(5)]
}

func (u *upset) alloc(p *rig.Party, n int, fill byte) conn.Buffer {
	b, err := p.Alloc(n)
	assert.NoError(u, err)
	copy(b.Bytes(), bytes.Repeat([]byte{fill}, n))
	return b
}

func allAre(p []byte, b byte) bool { return bytes.Count(p, []byte{b}) == len(p) }

func (u *upset) useWindows(client, server *conn.MessageConn) {
	u.repeat(func(ctx context.Context, r *rand.Rand) {
		n := someSize(r)
		from := r.IntN(3) * MiB
		part := u.store.Slice(from, from+n)
		w, err := server.Expose(ctx, part, rig.MayAll)
		if err != nil {
			assert.NoError(u, part.Release())
			return
		}
		local := u.alloc(u.Client, n, 1)
		err = client.GetBatch(ctx, w.Handle(), local, rig.Scattered(10, n/10))
		assert.True(u, err != nil || allAre(local.Bytes()[:n/10*10], 0), "a batch got wrong bytes")
		copy(local.Bytes(), bytes.Repeat([]byte{2}, n))
		_ = w.Revoke(ctx)
		time.Sleep(20 * time.Millisecond)
		assert.True(u, allAre(local.Bytes(), 2), "a batch wrote after its call")
		assert.NoError(u, local.Release())
	})
}

// useMessages sends bodies whose bytes all equal their header.
func (u *upset) useMessages(from, to *conn.MessageConn, sender, receiver *rig.Party) {
	for range 2 {
		u.repeat(func(ctx context.Context, r *rand.Rand) {
			fill := byte(r.IntN(256))
			if body := u.alloc(sender, someSize(r), fill); from.SendBuffer(ctx, []byte{fill}, body) != nil {
				assert.NoError(u, body.Release())
			}
		})
		u.repeat(func(ctx context.Context, r *rand.Rand) { u.receive(ctx, to, receiver, r.IntN(5)) })
	}
}

func (u *upset) receive(ctx context.Context, c *conn.MessageConn, p *rig.Party, way int) {
	var fill byte
	switch way {
	case 0:
		_ = c.Discard(ctx)
	case 1:
		body := make([]byte, 3*MiB)
		header, n, err := c.ReceiveWithHeader(ctx, nil, body)
		assert.True(u, err != nil || allAre(body[:n], header[0]), "a copied body is wrong")
	default:
		body, err := c.ReceiveBuffer(ctx, func(header []byte, size int) (b conn.Buffer) {
			if fill = header[0]; way == 2 {
				b = u.alloc(p, size, 0)
			}
			return b
		})
		if err == nil {
			assert.True(u, allAre(body.Bytes(), fill), "a body is wrong")
			assert.NoError(u, body.Release())
		}
	}
}

// Whatever ends while registrations are under way, the bytes are right and all is given back.
func TestUpsetsLeaveNothingPinned(t *testing.T) {
	profiles := []simdev.Profile{simdev.MLX5(), simdev.CXGB4(), unboundedWindows()}
	for seed := *upsetFrom; seed < *upsetFrom+*upsetSeeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(uint64(seed), 0))
			cfg := conn.Config{MaxPinned: int64(r.IntN(2)) * 56 * MiB, ShareKeys: r.IntN(2) == 0}
			rig.InBubble(t, profiles[seed%len(profiles)], cfg, func(b *rig.Bubble) { runUpset(b, r) })
		})
	}
}

func runUpset(b *rig.Bubble, r *rand.Rand) {
	u := &upset{MessageRig: b.Messages(), seed: r.Uint64()}
	u.store = u.alloc(u.Server, upsetStore, 0)
	var conns []*conn.MessageConn
	for range 2 {
		client, server := u.Pair()
		conns = append(conns, client, server)
	}
	b.Fabric.SetLink(simdev.Link{Latency: 10 * time.Microsecond, BitsPerSecond: 10e9, RegisterPerByte: 10, QuickBytes: 2 * MiB})
	var stop func()
	u.Ctx, stop = context.WithCancel(u.Ctx)
	for i := 0; i < len(conns); i += 2 {
		u.useWindows(conns[i], conns[i+1])
		u.useMessages(conns[i], conns[i+1], u.Client, u.Server)
	}
	u.repeat(func(ctx context.Context, _ *rand.Rand) { _ = u.Server.Pin(ctx, u.store) })

	for range 4 {
		time.Sleep(time.Duration(r.Int64N(int64(time.Second))))
		switch r.IntN(6) {
		case 0, 1:
			b.Fabric.BreakRequest(1+r.IntN(20), r.IntN(2) == 0)
		case 2:
			rig.RemoveServerDevice(b)
			time.Sleep(time.Second)
			assert.Zero(b, b.Server.Sim.Live().Pinned, "a removed device is kept open")
			b.Server.Sim.Restore(b.Server.Device)
		case 3:
			_ = conns[r.IntN(len(conns))].Close()
		}
	}
	if r.IntN(2) == 0 {
		_ = b.Server.Close()
	}
	for _, c := range conns {
		_ = c.Close() // Some of what was sent may not have been delivered.
	}
	stop()
	u.callers.Wait()
	require.NoError(b, errors.Join(u.store.Wait(b.Context()), u.store.Release()))
	time.Sleep(2 * time.Minute)
	for _, p := range []*rig.Process{b.Client, b.Server} {
		assert.Zero(b, p.Sim.Live().Pinned)
		assert.Zero(b, p.Stats().Pinned)
	}
}

package failover

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

// Hundreds of callers, whose contexts end at random, race with faults and Close.
// Any result of a call is fair here. The bubble fails if one never returns, and its
// rig if a buffer or anything on a device is left, or a device is misused.
func TestCrowdOfCallersLeavesNothingBehind(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			profile := []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE(), simdev.CXGB4()}[seed%3]
			cfg := []conn.Config{{}, {}, rig.Tight, rig.Strict}[seed%4]
			rig.InBubble(t, profile, cfg, func(b *rig.Bubble) { crowd(b, seed) })
		})
	}
}

func crowd(b *rig.Bubble, seed uint64) {
	r := b.Messages()
	client, server := r.Pair()
	b.Fabric.SetLink(simdev.Link{Latency: 50 * time.Microsecond, Jitter: 20 * time.Microsecond})
	_, h := r.Expose(server, 256<<10, rig.MayAll)
	var calls sync.WaitGroup
	spawn := func(i uint64, rounds int, call func(context.Context, *rand.Rand)) {
		calls.Go(func() {
			rng := rand.New(rand.NewPCG(seed, i))
			for range rounds {
				ctx, cancel := context.Background(), func() {}
				if rng.IntN(2) == 0 {
					ctx, cancel = context.WithTimeout(ctx, time.Duration(rng.IntN(40))*50*time.Microsecond)
				}
				call(ctx, rng)
				cancel()
				if rng.IntN(4) == 0 {
					time.Sleep(time.Until(time.Now().Add(600 * time.Millisecond).Truncate(500 * time.Millisecond)))
				}
			}
		})
	}
	size := func(rng *rand.Rand) int { return 1 + rng.IntN(1<<(6+rng.IntN(12))) }
	with := func(p *rig.Party, n int, f func(conn.Buffer)) {
		if buf, err := p.Alloc(n); err == nil {
			f(rig.Whole(buf))
			_ = buf.Release()
		}
	}
	pass := func(buf conn.Buffer, err error) {
		if err != nil {
			_ = buf.Release()
		}
	}
	for i := range uint64(400) {
		spawn(i, 6, func(ctx context.Context, rng *rand.Rand) {
			switch rng.IntN(12) {
			case 0, 1:
				_ = client.Put(ctx, h, 0, make([]byte, size(rng)))
			case 2:
				_ = client.Get(ctx, h, 0, make([]byte, size(rng)))
			case 3:
				with(r.Client, size(rng), func(buf conn.Buffer) { pass(buf, client.PutBuffer(ctx, h, 0, buf)) })
			case 4:
				with(r.Client, size(rng), func(buf conn.Buffer) { pass(buf, client.GetBuffer(ctx, h, 0, buf)) })
			case 5:
				_ = client.Flush(ctx)
			case 6:
				with(r.Client, size(rng), func(buf conn.Buffer) {
					w, err := client.Expose(ctx, buf, rig.MayAll)
					pass(buf, err)
					if err == nil {
						_ = w.Revoke(ctx)
					}
				})
			case 7:
				with(r.Client, size(rng), func(buf conn.Buffer) { pass(buf, client.SendBuffer(ctx, nil, buf)) })
			case 8:
				m := conn.Message{Body: [][]byte{make([]byte, size(rng))}}
				_, _ = client.SendBatch(ctx, m, m)
			default:
				_, _ = client.FetchAdd(ctx, h, 0, 1)
			}
		})
	}
	for i := range uint64(20) {
		spawn(1000+i, 40, func(ctx context.Context, rng *rand.Rand) {
			if rng.IntN(2) == 0 {
				_, _ = server.ReceiveInto(ctx, make([]byte, 128<<10))
			} else if buf, err := server.Receive(ctx); err == nil {
				_ = buf.Release()
			}
		})
	}
	rng := rand.New(rand.NewPCG(seed, 1<<40))
	step := func() {
		time.Sleep(time.Until(time.Now().Add(time.Duration(rng.IntN(3)) * 500 * time.Millisecond).Truncate(500 * time.Millisecond)))
		time.Sleep(time.Duration(rng.IntN(60)) * 50 * time.Microsecond)
	}
	for range 2 {
		step()
		sim := []*simdev.Host{b.Client.Sim, b.Server.Sim}[rng.IntN(2)]
		sim.Fail("Modify ERR", nil, rng.IntN(2))
		sim.Fail([]string{"Post", "Poll", "Wait", "Bind Window"}[rng.IntN(4)], nil, 1)
	}
	step()
	ends := []*conn.MessageConn{client, server}
	first := rng.IntN(2)
	calls.Go(func() { _ = ends[first].Close() })
	step()
	_ = ends[1-first].Close()
	calls.Wait()
	time.Sleep(40 * time.Second)
}

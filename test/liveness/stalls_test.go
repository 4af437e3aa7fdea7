package liveness

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// An exchange moves about n bytes between the two ends of a connection.
type exchange func(n int) error

func exchanges(r *rig.MessageRig, client, server *conn.MessageConn) []exchange {
	const window = 64 << 10
	_, handle := r.Expose(server, window, rig.MayAll)
	expect := func(c *conn.MessageConn, n int) func() error { return func() error { return r.Expect(c, n, n) } }
	send := func(from, to *conn.MessageConn) exchange {
		return func(n int) error {
			return rig.All(func() error { return from.Send(r.Ctx, testbed.Bytes(n, n)) }, expect(to, n))
		}
	}
	sendBuffer := func(owner *rig.Party, from, to *conn.MessageConn) exchange {
		return func(n int) error {
			body := r.Alloc(owner, n, n)
			return rig.All(func() error { return from.SendBuffer(r.Ctx, nil, body) }, expect(to, n))
		}
	}
	putAndGet := func(n int) error {
		p := make([]byte, min(n, window))
		return errors.Join(client.Put(r.Ctx, handle, 0, p), client.Flush(r.Ctx), client.Get(r.Ctx, handle, 0, p))
	}
	// A rally leaves the send queue with any number of unsignalled frames.
	rally := func(n int) (err error) {
		for range n % 64 {
			err = errors.Join(err, send(client, server)(n%3000), send(server, client)(n%3000))
		}
		return err
	}
	return []exchange{
		send(client, server), send(server, client), putAndGet, rally,
		sendBuffer(r.Client, client, server), sendBuffer(r.Server, server, client),
	}
}

// wantNoStall fails if an exchange takes so much virtual time that a timer must have rescued it.
func wantNoStall(r *rig.MessageRig, client, server *conn.MessageConn) {
	r.Fabric.SetLink(simdev.Link{Latency: 5 * time.Microsecond})
	random, all := rand.New(rand.NewPCG(1, 2)), exchanges(r, client, server)
	for round := range 60 {
		kind, n, began := random.IntN(len(all)), 1+random.IntN(1<<(8+random.IntN(11))), time.Now()
		require.NoError(r, all[kind](n))
		require.Less(r, time.Since(began), 50*time.Millisecond, "round %d, of kind %d and %d bytes", round, kind, n)
		if round%16 == 15 {
			time.Sleep(time.Duration(round) * 400 * time.Millisecond) // The later rests outlast the loans.
		}
	}
	require.Zero(r, client.Stats().Failovers)
}

func TestNoExchangeWaitsForASlowTick(t *testing.T) {
	shallow, shallowIWARP := simdev.QIB(), simdev.CXGB4()
	shallow.MaxQPWR, shallow.Windows = 4, true
	shallowIWARP.MaxQPWR, shallowIWARP.Inline = 8, 0
	for _, profile := range []simdev.Profile{simdev.MLX5(), shallow, shallowIWARP} {
		for _, maxPinned := range []int64{0, 400 << 10} {
			t.Run(fmt.Sprintf("%s/MaxPinned %d", profile.Name, maxPinned), func(t *testing.T) {
				rig.InBubble(t, profile, conn.Config{MaxPinned: maxPinned}, func(b *rig.Bubble) {
					r := b.Messages()
					client, server := r.Pair()
					wantNoStall(r, client, server)
				})
			})
		}
		t.Run(profile.Name+"/two rails", func(t *testing.T) {
			rig.VirtualTime.OnRails(t, rig.Devices(profile, profile), rig.Strict, func(b *rig.Bubble) {
				r := b.Messages()
				client, server := r.Pair()
				r.Widen(client, server, 2)
				wantNoStall(r, client, server)
			})
		})
	}
}

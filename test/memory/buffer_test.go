package memory

import (
	"context"
	"errors"
	"math"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestGoMemoryIsNeverPinned(t *testing.T) {
	if !rig.BuiltWithCgo() {
		t.Skip("this build has no cgo")
	}
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		const n = 8 * MiB // more than a connection borrows for copying
		source, sink := r.Client.Register(testbed.Bytes(1, n)), r.Server.Register(make([]byte, n))
		_, h := r.Open(server, sink, rig.MayAll)
		_, own := r.Expose(server, n, conn.MayPut)
		require.NoError(b, errors.Join(
			r.Transfer(client, server, source, sink), client.GetBuffer(r.Ctx, h, 0, rig.Whole(source)),
			client.PutBuffer(r.Ctx, own, 0, rig.Whole(source)), client.Flush(r.Ctx)))
		assert.Less(b, b.Client.Sim.Live().Pinned, int64(n))
		assert.Less(b, b.Server.Sim.Live().Pinned, int64(2*n))
		require.NoError(b, errors.Join(source.Release(), sink.Release()))
	})
}

func TestSecondReleaseIsCaughtAndAForgottenOneShows(t *testing.T) {
	p := rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	first, err := p.Alloc(10)
	require.NoError(t, err)
	forgotten, stale := first.Slice(2, 5), first
	assert.EqualValues(t, 2, p.Stats().Buffers)
	require.NoError(t, first.Release())
	assert.EqualValues(t, 1, p.Stats().Buffers)
	copy(forgotten.Bytes(), "abc")

	next, err := p.Alloc(10) // It may well get the first one's ticket.
	require.NoError(t, err)
	clear(next.Bytes())
	for _, b := range []conn.Buffer{stale, stale.Slice(0, 1), {}} {
		assert.ErrorIs(t, b.Release(), conn.ErrReleased)
		assert.ErrorIs(t, b.Wait(t.Context()), conn.ErrReleased)
		assert.Nil(t, b.Bytes())
	}
	assert.Equal(t, "abc", string(forgotten.Bytes()), "a slice keeps the memory")
	assert.Panics(t, func() { forgotten.Slice(0, 4) })
	require.NoError(t, next.Release())

	require.NoError(t, p.Close())
	assert.Equal(t, "abc", string(forgotten.Bytes()), "even past its Transport")
	assert.EqualValues(t, 1, p.Stats().Buffers)
	require.NoError(t, forgotten.Release())
	assert.Zero(t, p.Stats().Buffers)
}

func TestAllocZeroesMemoryThatItReuses(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		first, err := b.Client.Alloc(64 * KiB)
		require.NoError(b, err)
		start := &first.Bytes()[0]
		copy(first.Bytes(), testbed.Bytes(1, 64*KiB))
		require.NoError(b, first.Release())

		second, err := b.Client.Alloc(64 * KiB)
		require.NoError(b, err)
		require.Same(b, start, &second.Bytes()[0])
		assert.Equal(b, make([]byte, 64*KiB), second.Bytes())
		require.NoError(b, second.Release())
	})
}

func TestAllocRefusesImpossibleSizes(t *testing.T) {
	p := rig.NewParty(t, nil, conn.Config{Mode: conn.TCPOnly})
	for _, n := range []int{-1, math.MaxInt, math.MaxInt / 2, math.MaxInt/2 + 1} {
		_, err := p.Alloc(n)
		assert.Error(t, err, n)
	}
	assert.Zero(t, p.Stats().Buffers)
}

func TestAnnouncementAloneCommitsLittle(t *testing.T) {
	const n = 64 * MiB
	for _, inPlace := range []bool{true, false} {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			client, server := r.Pair()
			body, err := r.Client.Alloc(n)
			require.NoError(b, err)
			ctx, cancel := context.WithCancel(r.Ctx)
			heap := rig.LiveHeap()
			sent := rig.Start(func() error {
				if inPlace {
					return client.SendBuffer(ctx, nil, body)
				}
				return client.Send(ctx, body.Bytes())
			})
			time.Sleep(100 * time.Millisecond)
			assert.LessOrEqual(b, server.Stats().BytesReceived, int64(513*KiB), "the window, and its framing")
			assert.Less(b, rig.LiveHeap()-heap, int64(4*MiB))

			// Nor does a receiver pin or touch much while it waits for a body that does not come.
			b.Client.Pause(true)
			resident := testbed.UsageOf(b, os.Getpid()).Resident
			received := rig.Start(func() error { _, err := server.Receive(ctx); return err })
			time.Sleep(100 * time.Millisecond)
			assert.Less(b, b.Server.Sim.Live().Pinned, int64(4*MiB))
			assert.Less(b, testbed.UsageOf(b, os.Getpid()).Resident-resident, int64(n/2))

			cancel()
			require.ErrorIs(b, received(), context.Canceled)
			b.Client.Pause(false)
			require.ErrorIs(b, sent(), context.Canceled)
			require.NoError(b, body.Release())
		})
	}
}

func TestSteadyStateRegistersNothing(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			const n = 64 * KiB
			var rounds []func() error
			var clients []*conn.MessageConn
			for range 2 {
				client, server := r.Pair()
				clients = append(clients, client)
				source, sink := r.Kept(r.Client, 1, n), r.Kept(r.Server, 0, n)
				_, h := r.Expose(server, n, conn.MayGet|conn.MayPut)
				rounds = append(rounds, func() error {
					sent := rig.Start(func() error { return client.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, 2, n)) })
					return errors.Join(r.Expect(server, 2, n), sent(), r.Transfer(client, server, source, sink),
						client.PutBuffer(r.Ctx, h, 0, rig.Whole(source)), client.GetBuffer(r.Ctx, h, 0, rig.Whole(source)),
						client.Put(r.Ctx, h, 0, source.Bytes()), client.Flush(r.Ctx))
				})
			}
			registrations := func(times int) (count int) {
				for range times {
					require.NoError(b, rig.InTurn(rounds...))
					time.Sleep(200 * time.Millisecond) // The sweeps get their turns.
				}
				for _, p := range []*rig.Process{b.Client, b.Server} {
					count += p.Sim.Count("Register") + p.Sim.Count("Bind Window")
				}
				return count
			}
			assert.Equal(b, registrations(20), registrations(30), profile.Name)
			assert.EqualValues(b, 50*2*n, clients[0].Stats().Direct.Bytes)
		})
	}
}

// A peer keeps its key to a buffer between messages. Here the keys are the device's
// memory windows, and the other connection is on TCP, so that it needs none.
func TestKeyDiesBeforeItsMemoryServesAnother(t *testing.T) {
	const n = 64 * KiB
	type scene struct {
		*rig.MessageRig
		own, other *conn.MessageConn
		body       conn.Buffer
	}
	for name, serve := range map[string]func(s scene) error{
		"sent": func(s scene) error { return s.own.SendBuffer(s.Ctx, nil, s.body) },
		"exposed": func(s scene) error {
			_, err := s.own.Expose(s.Ctx, s.body, conn.MayGet)
			return err
		},
		"put": func(s scene) error {
			w, err := s.other.Expose(s.Ctx, s.Alloc(s.Client, 0, n), conn.MayPut)
			require.NoError(s, err)
			return s.own.PutBuffer(s.Ctx, w.Handle(), 0, s.body)
		},
		"received into": func(s scene) error {
			require.NoError(s, s.other.Send(s.Ctx, []byte("secret")))
			got, err := s.own.ReceiveBuffer(s.Ctx, func([]byte, int) conn.Buffer { return s.body })
			return errors.Join(err, got.Release())
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				r := b.Messages()
				client, server := r.Pair()
				onTCP := b.MessagesFrom(b.NewProcess(conn.Config{Mode: conn.TCPOnly}))
				other, own := onTCP.Pair()

				sink := r.Kept(r.Server, 0, n)
				require.NoError(b, r.Transfer(client, server, r.Kept(r.Client, 1, n), sink))
				require.Equal(b, 1, b.Server.Sim.Live().Windows)
				require.NoError(b, serve(scene{onTCP, own, other, sink.Slice(n/2, n)}))
				assert.Zero(b, b.Server.Sim.Live().Windows)
			})
		})
	}
}

func TestKeptKeyAndPinsGoWhenLongIdle(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		require.NoError(b, r.Transfer(client, server, r.Kept(r.Client, 1, MiB), r.Kept(r.Server, 0, MiB)))
		time.Sleep(50 * time.Second)
		require.Equal(b, 1, b.Server.Sim.Live().Windows)
		time.Sleep(15 * time.Second)
		assert.Zero(b, b.Server.Sim.Live().Windows)
		time.Sleep(65 * time.Second)
		assert.Less(b, b.Client.Sim.Live().Pinned+b.Server.Sim.Live().Pinned, int64(MiB))
	})
}

// A store fills memory that is larger than its budget, one part after another.
func TestKeptKeysMakeRoomForNewOnes(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{MaxPinned: 16 * MiB}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		const parts, n = 32, 256 * KiB // Twice what may be lent.
		source, store := r.Kept(r.Client, 1, n), r.Kept(r.Server, 0, parts*n)
		for i := range parts {
			part := store.Slice(i*n, (i+1)*n)
			require.NoError(b, errors.Join(r.Transfer(client, server, source, part), part.Release()))
			time.Sleep(100 * time.Millisecond)
		}
		assert.EqualValues(b, parts*n, client.Stats().Direct.Bytes)
	})
}

// A body in place is written ahead of the stream's window, and this one ends just
// short of its limit.
func TestOperationBehindABodyKeepsToTheWindow(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), rig.Strict, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		b.Fabric.SetLink(simdev.Link{Latency: 2 * time.Millisecond})
		const n = 4*MiB - 1000
		_, h := r.Expose(server, 512*KiB, conn.MayUpdate)
		source, values := r.Kept(r.Client, 1, n), make([]uint64, 512*KiB/8)
		for range 3 {
			// This earns the connection slots that are longer than what is left of the window.
			require.NoError(b, errors.Join(conn.Accumulate(r.Ctx, client, h, 0, conn.Sum, values), client.Flush(r.Ctx)))
			received := rig.Start(func() error { return r.Expect(server, 1, n) })
			require.NoError(b, errors.Join(client.SendBuffer(r.Ctx, nil, rig.Whole(source)),
				conn.Accumulate(r.Ctx, client, h, 0, conn.Sum, values[:KiB]), received(), client.Flush(r.Ctx)))
		}
	})
}

package memory

import (
	"context"
	"errors"
	"log/slog"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

func TestPinLastsUntilTheAllocationIsFreed(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		const n = 300 * MiB
		store, err := b.Server.Alloc(n)
		require.NoError(b, err)
		slice := store.Slice(0, 1)
		require.NoError(b, errors.Join(b.Server.Pin(b.Context(), slice), slice.Release()))
		registrations := b.Server.Stats().Registrations
		require.NoError(b, b.Server.Pin(b.Context(), store))
		time.Sleep(time.Hour)

		stats := b.Server.Stats()
		assert.Equal(b, registrations, stats.Registrations)
		assert.EqualValues(b, n, stats.Pinned)
		assert.EqualValues(b, n+256*MiB, stats.Budget)
		require.NoError(b, store.Release())
		assert.Zero(b, b.Server.Sim.Live().Pinned)
		assert.ErrorIs(b, b.Server.Pin(b.Context(), store), conn.ErrReleased)
	})
}

func TestPinRegistersWithEachDevice(t *testing.T) {
	for name, c := range map[string]struct {
		devices int
		cfg     conn.Config
		times   int64
	}{
		"two":       {2, conn.Config{}, 2},
		"one named": {2, conn.Config{Device: "mlx5_1"}, 1},
		"none":      {0, conn.Config{}, 0},
		"TCPOnly":   {1, conn.Config{Mode: conn.TCPOnly}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			p := rig.NewParty(t, rig.NewFabric(t).NewHost(rig.Devices(simdev.MLX5(), simdev.MLX5())[:c.devices]...), c.cfg)
			store, err := p.Alloc(64 * MiB)
			require.NoError(t, err)
			require.NoError(t, p.Pin(t.Context(), store))
			assert.Equal(t, c.times, p.Sim.Live().Pinned/(64*MiB))
			require.NoError(t, store.Release())
		})
	}
}

// The second device is the one that has no room, so the first must be undone.
func TestPinThatFailsSaysWhatToRaiseAndKeepsNothing(t *testing.T) {
	for remedy, c := range map[string]struct{ maxPinned, lockLimit int64 }{
		"MaxPinned sets the budget.*raise it to .* MiB":                   {maxPinned: 512 * MiB, lockLimit: 1 << 40},
		"the locked-memory limit is 512 MiB; .*ulimit -l.*, to .* MiB or": {lockLimit: 512 * MiB},
	} {
		sim := rig.NewFabric(t).NewHost(simdev.MLX5(), simdev.MLX5())
		sim.SetLockLimit(c.lockLimit)
		p := rig.NewParty(t, sim, conn.Config{MaxPinned: c.maxPinned})
		store, err := p.Alloc(300 * MiB)
		require.NoError(t, err)

		err = p.Pin(t.Context(), store)
		var refusal *rdma.MemoryError
		require.ErrorAs(t, err, &refusal)
		t.Log(err)
		assert.EqualValues(t, 300*MiB, refusal.Need)
		assert.Regexp(t, remedy, err.Error())
		assert.Less(t, sim.Live().Pinned, int64(MiB))
		assert.Positive(t, p.Stats().RefusedRegistrations)
		require.NoError(t, store.Release())
	}
}

func TestPinRefusesGoMemory(t *testing.T) {
	if !rig.BuiltWithCgo() {
		t.Skip("this build has no cgo")
	}
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		heap := b.Server.Register(make([]byte, MiB))
		assert.ErrorContains(b, b.Server.Pin(b.Context(), heap), "use Transport.Alloc")
		require.NoError(b, heap.Release())
	})
}

// slowly makes 200 MiB take about two seconds to register, and as long to deregister.
var slowly = simdev.Link{RegisterPerByte: 10, DeregisterPerByte: 10, QuickBytes: 2 * MiB}

func TestCancelledPinReturnsAtOnceAndIsUndone(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		store := untouched(r, r.Server, 200*MiB)
		b.Fabric.SetLink(slowly)
		began := time.Now()
		require.ErrorIs(b, b.Server.Pin(r.Briefly(), store), context.DeadlineExceeded)
		assert.Equal(b, 50*time.Millisecond, time.Since(began))
		time.Sleep(10 * time.Second)
		assert.Zero(b, b.Server.Sim.Live().Pinned)
	})
}

func TestPinnedMemoryLetsItsDeviceGoAndComeBack(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		store := untouched(r, r.Server, 512*MiB)
		require.NoError(b, b.Server.Pin(r.Ctx, store))
		client, server := r.Pair()
		w, h := r.Open(server, store, rig.MayAll)

		rig.RemoveServerDevice(b)
		time.Sleep(3 * time.Second)
		assert.False(b, w.OnDevice())
		assert.Zero(b, b.Server.Sim.Live().Pinned)

		b.Server.Sim.Restore(b.Server.Device)
		b.AwaitMessages(true, client, server)
		time.Sleep(time.Second)
		assert.True(b, w.OnDevice(), "it is still exempt from the budget")
		require.NoError(b, putAndGet(r.Ctx, client, h, 0))
	})
}

// These devices register a window's bytes by themselves, so nothing needs the rest at first.
func TestReturningDeviceRegistersWhatIsUsed(t *testing.T) {
	const n = 512 * MiB
	for _, profile := range []simdev.Profile{simdev.CXGB4(), unboundedWindows()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
			r := b.Messages()
			store := untouched(r, r.Server, 2*n)
			require.NoError(b, b.Server.Pin(r.Ctx, store))
			client, server := r.Pair()
			half, little := store.Slice(0, n), store.Slice(n, n+MiB)
			w, _ := r.Open(server, half, rig.MayAll)

			rig.RemoveServerDevice(b)
			time.Sleep(3 * time.Second)
			b.Server.Sim.Restore(b.Server.Device)
			b.AwaitMessages(true, client, server)
			time.Sleep(time.Second)
			assert.True(b, w.OnDevice(), "it is still exempt from the budget")
			assert.InDelta(b, n, b.Server.Sim.Live().Pinned, 16*MiB)

			require.NoError(b, errors.Join(w.Revoke(r.Ctx), r.Transfer(server, client, little, r.Kept(r.Client, 0, MiB))))
			time.Sleep(2 * time.Minute)
			assert.InDelta(b, 2*n, b.Server.Sim.Live().Pinned, 16*MiB, "a send has pinned it all again, for good")
			require.NoError(b, errors.Join(half.Release(), little.Release()))
		})
	}
}

// The limits are those that the guide's section on sizing gives.
func TestLockLimitMustCoverWindowsThatAreRegisteredApart(t *testing.T) {
	const n, windows, forConnections = 256 * MiB, 4, 342 * MiB
	for name, c := range map[string]struct {
		profile simdev.Profile
		times   int64
		enough  bool
	}{
		"memory windows":      {simdev.MLX5(), 1, true},
		"none":                {simdev.CXGB4(), 1, false},
		"none, and room":      {simdev.CXGB4(), 2, true},
		"no bounds":           {unboundedWindows(), 1, false},
		"no bounds, and room": {unboundedWindows(), 2, true},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, c.profile, conn.Config{}, func(b *rig.Bubble) {
				b.Server.Sim.SetLockLimit(c.times*windows*n + forConnections)
				time.Sleep(2 * time.Second) // The budget reads the limit again.
				r := b.Messages()
				store := untouched(r, r.Server, windows*n)
				require.NoError(b, b.Server.Pin(r.Ctx, store))
				for i := range windows {
					_, server := r.Pair()
					part := store.Slice(i*n, (i+1)*n)
					r.Open(server, part, conn.MayGet)
					require.NoError(b, part.Release())
				}
				assert.Equal(b, c.enough, b.Server.Stats().Total.LibraryWindows == 0)
			})
		})
	}
}

// In virtual time a wait for a mutex would never end, so this also finds any lock that is held.
func TestLongRegistrationDelaysNobody(t *testing.T) {
	const n = 200 * MiB
	type scene struct {
		*rig.MessageRig
		client, server *conn.MessageConn
		store          conn.Buffer
	}
	for name, register := range map[string]func(s scene) error{
		"Pin": func(s scene) error { return s.Server.Pin(s.Ctx, s.store) },
		"Expose": func(s scene) error {
			w, _ := s.Open(s.server, s.store, conn.MayGet)
			return w.Revoke(s.Ctx)
		},
		"GetBatch": func(s scene) error {
			w, err := s.client.Expose(s.Ctx, s.Alloc(s.Client, 1, 64*KiB), conn.MayGet)
			require.NoError(s, err)
			return s.server.GetBatch(s.Ctx, w.Handle(), s.store, []conn.Segment{{Size: 64 * KiB}})
		},
		"SendBuffer": func(s scene) error {
			part := s.store.Slice(0, MiB)
			return errors.Join(s.Transfer(s.server, s.client, part, s.Kept(s.Client, 0, MiB)), part.Release())
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{MaxPinned: 512 * MiB}, func(b *rig.Bubble) {
				r := b.Messages()
				s := scene{MessageRig: r}
				s.client, s.server = r.Pair()
				var err error
				s.store, err = b.Server.Alloc(n)
				require.NoError(b, err)
				b.Fabric.SetLink(slowly)
				othersWork := func() {
					time.Sleep(100 * time.Millisecond)
					began := time.Now()
					client, server := b.Connect(b.Client)
					require.NoError(b, errors.Join(rig.Exchange(client, server, MiB, MiB), server.Close(), client.Close()))
					_, err := s.server.ReceiveInto(r.Briefly(), nil)
					require.ErrorIs(b, err, context.DeadlineExceeded)
					assert.Less(b, time.Since(began), 500*time.Millisecond)
				}

				began := time.Now()
				registered := rig.Start(func() error { return register(s) })
				othersWork()
				require.NoError(b, registered())
				require.Greater(b, time.Since(began), 2*time.Second)

				require.NoError(b, s.store.Wait(r.Ctx))
				released := rig.Start(func() error { return errors.Join(s.store.Release(), sleep(5*time.Second)) })
				for range 10 {
					othersWork()
				}
				require.NoError(b, released())
				assert.Less(b, b.Server.Sim.Live().Pinned, int64(n))
			})
		})
	}
}

func sleep(d time.Duration) error {
	time.Sleep(d)
	return nil
}

func TestCloseDoesNotWaitForItsOwnLongRegistration(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{MaxPinned: 512 * MiB}, func(b *rig.Bubble) {
		r := b.Messages()
		_, server := r.Pair()
		store := untouched(r, r.Server, 200*MiB)
		b.Fabric.SetLink(slowly)
		began := time.Now()
		_, err := server.Expose(r.Briefly(), store, conn.MayGet)
		require.ErrorIs(b, err, context.DeadlineExceeded)
		require.NoError(b, server.Close())
		assert.Less(b, time.Since(began), 200*time.Millisecond)
		require.NoError(b, store.Wait(r.Ctx))
	})
}

// waitsForMemory has a window refused, and then makes room for it.
func waitsForMemory(r *rig.MessageRig, log *rig.LockedBuffer, n int) {
	client, server := r.Pair()
	first, _ := r.Open(server, untouched(r, r.Server, n), conn.MayGet)
	second, h := r.Open(server, untouched(r, r.Server, n), conn.MayGet|conn.MayPut)
	require.True(r, first.OnDevice())
	require.False(r, second.OnDevice())

	copied := server.Stats().BytesCopied
	require.NoError(r, client.Get(r.Ctx, h, 0, make([]byte, 8*KiB)))
	stats := r.Server.Stats()
	assert.EqualValues(r, 8*KiB, stats.Total.BytesCopied-copied)
	assert.EqualValues(r, 1, stats.Total.LibraryWindows)
	assert.EqualValues(r, 1, stats.Degraded["window_keys"])
	assert.Positive(r, stats.RefusedRegistrations)
	require.Len(r, log.Lines(), 1)
	assert.Regexp(r, "feature=window_keys.*cannot pin.*Transport.Pin", log.Lines()[0])

	require.NoError(r, first.Revoke(r.Ctx))
	testbed.Eventually(r, "the window is on the device", second.OnDevice)
	require.NoError(r, errors.Join(server.Send(r.Ctx), r.Expect(client, 0, 0))) // The key is ahead of this.
	require.NoError(r, putAndGet(r.Ctx, client, h, 0))
	assert.Zero(r, r.Server.Stats().Total.LibraryWindows)
}

func TestRefusedWindowShowsAndMovesToTheDevice(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		var log rig.LockedBuffer
		rig.InBubble(t, profile, conn.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))}, func(b *rig.Bubble) {
			waitsForMemory(b.Messages(), &log, 128*MiB)
		})
	}
}

func TestDeviceRefusedWindowShowsAndMovesToTheDevice(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		r := rig.NewMessageRig(rig.OnDevice(t, device, conn.Config{Mode: conn.RequireRDMA, MaxPinned: 48 * MiB}), true)
		waitsForMemory(r, &r.Server.Log, 8*MiB)
	})
}

func TestPinMovesARefusedWindowToTheDevice(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		store := untouched(r, r.Server, 512*MiB)
		w, h := r.Open(server, store, rig.MayAll)
		time.Sleep(time.Minute)
		require.False(b, w.OnDevice())
		assert.EqualValues(b, 1, b.Server.Stats().RefusedRegistrations, "trying again is not counted")

		require.NoError(b, b.Server.Pin(r.Ctx, store))
		time.Sleep(time.Second)
		require.True(b, w.OnDevice())
		require.NoError(b, putAndGet(r.Ctx, client, h, 0))
	})
}

func TestWindowsAndPinLeaveStreamsTheirMemory(t *testing.T) {
	frames := func(take func(*rig.MessageRig)) (n int64) {
		rig.InBubble(t, simdev.MLX5(), conn.Config{MaxPinned: 256 * MiB}, func(b *rig.Bubble) {
			take(b.Messages())
			client, server := b.Connect(b.Client)
			require.NoError(b, errors.Join(rig.OneWay(server, client, 2*MiB), rig.OneWay(client, server, 2*MiB)))
			for _, stats := range []conn.ConnStats{rig.StatsOf(b, client), rig.StatsOf(b, server)} {
				n += stats.Eager.Transfers + stats.Rendezvous.Transfers
			}
		})
		return n
	}
	alone := frames(func(*rig.MessageRig) {})
	assert.LessOrEqual(t, frames(func(r *rig.MessageRig) {
		_, server := r.Pair()
		for range 64 {
			r.Open(server, untouched(r, r.Server, 4*MiB), conn.MayGet)
		}
		require.Positive(r, server.Stats().LibraryWindows)
	}), alone*5/4)
	assert.LessOrEqual(t, frames(func(r *rig.MessageRig) {
		for r.Server.Pin(r.Ctx, untouched(r, r.Server, 4*MiB)) == nil {
		}
		require.Greater(r, r.Server.Stats().Pinned, int64(192*MiB))
	}), alone*5/4)
}

// receiveScattered fills 64 blocks of an arena in place, and then again after a pause.
func receiveScattered(r *rig.MessageRig, pause time.Duration) {
	const blocks, n = 64, 64 * KiB
	client, server := r.Pair()
	source, arena := r.Kept(r.Client, 1, n), untouched(r, r.Server, 2*blocks*n)
	pass := func() int64 {
		before := r.Server.Stats().Registrations
		for i := range blocks {
			block := arena.Slice(i*37%blocks*2*n, i*37%blocks*2*n+n)
			require.NoError(r, errors.Join(r.Transfer(client, server, source, block), block.Release()))
		}
		return r.Server.Stats().Registrations - before
	}
	require.Positive(r, pass())
	assert.Zero(r, pass())
	time.Sleep(pause)
	assert.Zero(r, pass())
	assert.EqualValues(r, 3*blocks*n, client.Stats().Direct.Bytes)
}

func TestScatteredBlocksAreRegisteredOnce(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4(), simdev.BnxtRE()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) { receiveScattered(b.Messages(), 30*time.Second) })
	}
}

func TestDeviceScatteredBlocksAreRegisteredOnce(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		receiveScattered(rig.NewMessageRig(rig.OnDevice(t, device, rig.Strict), true), 0)
	})
}

func TestPinThatTheKernelRefusesLeavesSlicesPinnable(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		_, server := r.Pair()
		store := untouched(r, r.Server, 512*MiB)
		b.Server.Sim.Fail("Register", syscall.ENOMEM, 1)
		require.ErrorIs(b, b.Server.Pin(r.Ctx, store), syscall.ENOMEM)

		part := store.Slice(0, MiB)
		w, _ := r.Open(server, part, conn.MayGet)
		assert.True(b, w.OnDevice())
		require.NoError(b, part.Release())
	})
}

func TestShortBodyInTheLibrarysBufferIsNoDegradation(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{EagerLimit: 4 * KiB}, func(b *rig.Bubble) {
		r := b.Messages()
		client, server := r.Pair()
		sent := rig.Start(func() error { return client.SendBuffer(r.Ctx, nil, r.Alloc(r.Client, 1, 16*KiB)) })
		require.NoError(b, errors.Join(r.Expect(server, 1, 16*KiB), sent()))
		assert.Empty(b, b.Server.Stats().Degraded)
	})
}

// Like rxe and siw, this device tells only its connections and listeners that it is being removed.
func TestRegistrationsAloneLetTheirDeviceGo(t *testing.T) {
	silent := rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.RemovalIsFatal = false })
	for name, register := range map[string]func(*rig.MessageRig, conn.Buffer){
		"pinned": func(r *rig.MessageRig, store conn.Buffer) { require.NoError(r, r.Client.Pin(r.Ctx, store)) },
		"idle": func(r *rig.MessageRig, store conn.Buffer) {
			client, server := r.Pair()
			leaveRegistered(r, client, store)
			require.NoError(r, errors.Join(client.Close(), server.Close()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, silent, conn.Config{}, func(b *rig.Bubble) {
				r := b.Messages()
				register(r, untouched(r, r.Client, 4*MiB))
				time.Sleep(10 * time.Second)
				require.GreaterOrEqual(b, b.Client.Sim.Live().Pinned, int64(4*MiB))

				rig.RemoveClientDevice(b)
				time.Sleep(2 * time.Second)
				assert.Zero(b, b.Client.Sim.Live())
			})
		})
	}
}

// Deleting a device blocks until every process has closed it, and here no connection notices.
func TestGuestPinnedMemoryAloneLetsItsDeviceGo(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		link, _ := testbed.LinkOf(device)
		p := rig.NewParty(t, nil, conn.Config{Device: device})
		store, err := p.Alloc(4 * MiB)
		require.NoError(t, err)
		require.NoError(t, p.Pin(t.Context(), store))
		require.GreaterOrEqual(t, p.Stats().Pinned, int64(4*MiB))

		testbed.Shell(t, link.Remove().Cause)
		defer testbed.Shell(t, link.Remove().Mend)
		testbed.Eventually(t, "nothing is pinned", func() bool { return p.Stats().Pinned == 0 })
		require.NoError(t, store.Release())
	})
}

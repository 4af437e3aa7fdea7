package rdma

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/card"

	"github.com/verbline/verbline/internal/pages"
)

func TestBuffersAreApartAndTakeFewRegistrations(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		for class, size := range map[Class]int{Floor: FloorSize, Slot: SlotSize, Chunk: ChunkSize} {
			for range 4 * mib / size {
				b := e.borrow(class)
				require.Equal(r, [2]int{size, size}, [2]int{len(b.Bytes()), cap(b.Bytes())})
				require.Equal(r, addressOf(b.Bytes()), b.Addr())
			}
		}
		slices.SortFunc(e.buffers, func(a, b *Buffer) int { return cmp.Compare(a.Addr(), b.Addr()) })
		for i, b := range e.buffers[1:] {
			require.LessOrEqual(r, e.buffers[i].Addr()+uint64(len(e.buffers[i].Bytes())), b.Addr())
		}
		assert.EqualValues(r, 12*mib, r.pinned())
		floors := 4 * mib / max(FloorSize, pages.Size) // A page each, so that none outlasts its connections.
		assert.InDelta(r, floors+15, r.clientSim.Live().Regions, 15)

		_, err := e.Borrow(proof)
		assert.ErrorContains(r, err, "not a class")
	})
}

func TestSecondReleaseDoesNotLendABufferTwice(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		b := e.borrow(Slot)
		b.Release()
		b.Release()
		assert.NotSame(r, e.borrow(Slot), e.borrow(Slot))
	})
}

func TestWarmPoolNeitherRegistersNorAllocates(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		e.borrow(Chunk).Release()
		assert.Zero(r, testing.AllocsPerRun(100, func() {
			b, _ := e.Borrow(Chunk)
			b.Release()
		}))
		for range 10 {
			time.Sleep(card.LoansIdleFor - tidyEvery)
			e.borrow(Chunk).Release()
		}
		assert.Equal(r, 1, r.clientSim.Count("Register"))
	})
}

func TestIdleSlabsAreUnpinned(t *testing.T) {
	for _, trim := range []func(*Host){(*Host).Trim, func(*Host) { time.Sleep(card.LoansIdleFor + 3*tidyEvery) }} {
		onQIB(t, func(r *rig) {
			e := r.mustLone()
			kept := e.borrow(Chunk)
			copy(kept.Bytes(), "kept")
			for range 100 {
				e.borrow(Chunk)
			}
			for _, b := range e.buffers[1:] {
				b.Release()
			}
			trim(r.client)
			assert.EqualValues(r, ChunkSize, r.clientSim.Live().Pinned)
			assert.Equal(r, "kept", string(kept.Bytes()[:4]))
		})
	}
}

func TestSlabsGoSoonAfterTheLastQueuePair(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		e.borrow(Chunk).Release()
		e.close()
		time.Sleep(3 * tidyEvery)
		assert.Zero(r, r.clientSim.Live().Pinned)
	})
}

func TestBufferOutlivesItsQueuePair(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		b, err := e.Borrow(Slot)
		require.NoError(r, err)
		e.close()
		r.client.Trim()
		assert.Equal(r, 1, r.clientSim.Live().Devices)
		b.Bytes()[0] = 1
		b.Release()
		r.client.Trim()
		assert.Zero(r, r.clientSim.Live())
	})
}

func TestBorrowersUnderPressureNeverShareOrExceed(t *testing.T) {
	onMLX5(t, func(r *rig) {
		const budget = 2 * mib
		r.client = r.client.WithBudget(budget)
		var borrowers sync.WaitGroup
		for n := range byte(8) {
			e, random := r.mustLone(), rand.New(rand.NewPCG(uint64(n), 0))
			mark := bytes.Repeat([]byte{n + 1}, 8)
			borrowers.Go(func() {
				for range 100 {
					for range random.IntN(20) {
						if b, err := e.tryBorrow(Class(random.IntN(3))); err == nil {
							copy(b.Bytes(), mark)
						}
					}
					if target, err := e.Expose(4*kib, 64*kib); err == nil {
						target.Close()
					}
					r.client.Trim()
					assert.LessOrEqual(r, r.clientSim.Live().Pinned, int64(budget))
					for _, b := range e.buffers {
						assert.Equal(r, mark, b.Bytes()[:len(mark)])
					}
					e.releaseAll()
				}
			})
		}
		borrowers.Wait()
		assert.True(r, r.client.Pressed())
	})
}

func TestProofsShareOneBuffer(t *testing.T) {
	onQIB(t, func(r *rig) {
		for range 20 {
			e, err := r.own(r.client.Resolve(r.ctx, r.serverAddr(), r.opts))
			require.NoError(r, err)
			require.NoError(r, e.ExpectProof())
		}
		assert.EqualValues(r, proofSize, r.pinned())

		r.connect()
		r.server.Trim()
		assert.Zero(r, r.serverSim.Live().Pinned, "a finished proof lets go of it")
	})
}

func TestTargetsShrinkAsTheBudgetFills(t *testing.T) {
	onQIB(t, func(r *rig) {
		r.client = r.client.WithBudget(16 * mib) // of which 4 MiB may be lent
		e := r.mustLone()
		var sizes []int
		for {
			target, err := e.Expose(200*kib, 8*mib)
			if err != nil {
				require.ErrorIs(r, err, ErrNoLoan)
				break
			}
			e.targets, sizes = append(e.targets, target), append(sizes, len(target.Bytes())/kib)
		}
		assert.Equal(r, []int{1024, 1024, 512, 512, 256, 256, 256, 256}, sizes)
	})
}

func TestTargetIsFreshMemory(t *testing.T) {
	onQIB(t, func(r *rig) {
		e := r.mustLone()
		for range 2 {
			target, err := e.Expose(ChunkSize, ChunkSize)
			require.NoError(r, err)
			assert.Equal(r, make([]byte, ChunkSize), target.Bytes())
			copy(target.Bytes(), "another peer's")
			target.Close()
			assert.Zero(r, r.clientSim.Live().Pinned)
		}
	})
}

func TestTargetWithoutItsWindowIsNotLent(t *testing.T) {
	onMLX5(t, func(r *rig) {
		e := r.mustLone()
		r.clientSim.Fail("NewWindow", nil, 1)
		_, err := e.Expose(ChunkSize, ChunkSize)
		assert.ErrorIs(r, err, syscall.ENOMEM)
		assert.Zero(r, r.clientSim.Live().Regions)
	})
}

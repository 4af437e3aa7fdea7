package buffer

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/rdma"
)

const large = 2 * maxSmall

// A rig is a pool and two peers' keys, in virtual time. Nothing may be left on its
// device when the test ends.
type rig struct {
	*testing.T
	*Pool
	sim  *simdev.Host
	qp   *rdma.QueuePair
	a, b Keys
}

func simulate(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		fabric := simdev.NewFabric()
		r := &rig{T: t, sim: fabric.NewHost(simdev.MLX5())}
		host := rdma.NewHost(r.sim)
		sites, err := host.Sites(rdma.Selector{}, true)
		require.NoError(t, err)
		r.qp, _, err = host.QueuePairAt(sites[0], sites[0].Site, rdma.Options{})
		require.NoError(t, err)
		r.Pool = NewPool(mapper{host})
		r.a.Open, r.b.Open = r.open, r.open

		test(r)
		time.Sleep(card.LoansIdleFor + 3*sweepEvery) // Without Close: a pool must let go by itself.
		assert.Zero(t, r.idleBlocks())
		r.qp.Stop()
		r.qp.Close()
		time.Sleep(time.Minute)
		assert.Zero(t, r.sim.Live())
		assert.Empty(t, fabric.Violations())
	})
}

// mapper and open do what a link does for the pool and for keys.
type mapper struct{ host *rdma.Host }

func (m mapper) Map(n int) (Mapping, error)                { return m.host.Map(n) }
func (m mapper) Adopt(bytes []byte, readOnly bool) Mapping { return m.host.Adopt(bytes, readOnly) }

func (r *rig) open(p Part, g card.Grant) (Target, error) {
	return r.qp.Grant(p.Mapping().(*rdma.Memory), p.Bytes, g.Read, g.Write)
}

// pin leaves p's mapping registered and idle.
func (r *rig) pin(p Part) {
	pin, err := r.qp.Pin(p.Mapping().(*rdma.Memory))
	require.NoError(r, err)
	pin.Release()
}

func (r *rig) get(n int, keys *Keys) Part {
	p, err := r.ForMessage(n, keys)
	require.NoError(r, err)
	require.Len(r, p.Bytes, n)
	return p
}

// receive leaves keys with an idle key to p, and reports whether that is new.
func (r *rig) receive(keys *Keys, p Part) bool {
	key, fresh, err := keys.ForMessage(p)
	require.NoError(r, err)
	key.Done()
	return fresh
}

func (r *rig) idleBlocks() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.idle)
}

func (r *rig) liveKeys() int { return r.sim.Live().Windows }

func TestRoundingWastesAFifthAtMost(t *testing.T) {
	assert.Equal(t, page, rounded(0, 0))
	assert.Equal(t, 1<<30+maxAllocStep, rounded(1<<30+1, maxAllocStep))
	for n := 1; n < 1<<30; n += n/7 + 1 {
		size := rounded(n, n)
		require.GreaterOrEqual(t, size, n)
		require.Zero(t, size%page)
		require.LessOrEqual(t, size-n, max(size/5, page))
		require.Equal(t, size, rounded(size, size))
	}
}

func TestBlockIsReusedOnlyAfterItsLastReference(t *testing.T) {
	simulate(t, func(r *rig) {
		first := r.get(large, nil)
		tail := first.Cut(10, 20).Retain()
		first.Release()
		second := r.get(large, nil)
		assert.NotSame(r, first.block, second.block)
		tail.Release()
		third := r.get(large-1, nil)
		assert.Same(r, first.block, third.block)
		second.Release()
		third.Release()
	})
}

func TestSmallMessagesTakeNoPageAndNoKey(t *testing.T) {
	simulate(t, func(r *rig) {
		for _, n := range []int{0, 1, minSmall, minSmall + 1, maxSmall} {
			p := r.get(n, &r.a)
			assert.Nil(r, p.Mapping())
			_, err := r.a.ForWindow(p, card.Grant{Read: true})
			assert.ErrorIs(r, err, card.ErrGoMemory)
			p.Release()
			assert.Zero(r, r.idleBlocks())
		}
	})
}

func TestIdleBlocksAreBounded(t *testing.T) {
	simulate(t, func(r *rig) {
		for _, c := range []struct{ size, count, kept int }{{large, maxIdleBlocks + 9, maxIdleBlocks}, {maxIdleBytes / 2, 3, 2}} {
			parts := make([]Part, c.count)
			for i := range parts {
				parts[i] = r.get(c.size, nil)
			}
			for _, p := range parts {
				p.Release()
			}
			assert.Equal(r, c.kept, r.idleBlocks())
			time.Sleep(card.LoansIdleFor + 3*sweepEvery)
		}
	})
}

func TestOnlyBlocksOfModestSizeOutlastARest(t *testing.T) {
	simulate(t, func(r *rig) {
		r.get(maxResting, nil).Release()
		r.get(maxResting+1, nil).Release()
		time.Sleep(3 * sweepEvery)
		assert.Equal(r, 1, r.idleBlocks())
		time.Sleep(card.LoansIdleFor - 4*sweepEvery)
		assert.Equal(r, 1, r.idleBlocks())
	})
}

func TestClosedPoolFreesBlocksAsTheyAreReleased(t *testing.T) {
	simulate(t, func(r *rig) {
		idle, held := r.get(large, nil), r.get(large, nil)
		r.pin(idle)
		r.pin(held)
		idle.Release()
		r.Close()
		assert.Equal(r, 1, r.sim.Live().Regions)
		held.Release()
		assert.Zero(r, r.sim.Live().Regions)
	})
}

func TestAdoptedMemoryIsLetGoAtItsLastRelease(t *testing.T) {
	simulate(t, func(r *rig) {
		mapping := r.get(large, nil)
		defer mapping.Release()
		p := r.Adopt(mapping.Bytes, false)
		r.pin(p)
		r.receive(&r.a, p)
		require.Equal(r, 1, r.sim.Live().Regions)
		p.Release()
		assert.Zero(r, r.sim.Live().Regions, "its owner may now unmap it")
		assert.Zero(r, r.idleBlocks())
	})
}

func TestWaitEndsWithTheLastOtherReference(t *testing.T) {
	simulate(t, func(r *rig) {
		p := r.get(large, nil)
		defer p.Release()
		for i := range time.Duration(3) {
			time.AfterFunc((i+1)*time.Second, p.Retain().Release)
		}
		ctx, cancel := context.WithTimeout(r.Context(), time.Second/2)
		defer cancel()
		began := time.Now()
		require.ErrorIs(r, p.Wait(ctx), context.DeadlineExceeded)

		var waiters sync.WaitGroup
		for range 2 {
			waiters.Go(func() {
				assert.NoError(r, p.Wait(r.Context()))
				assert.Equal(r, 3*time.Second, time.Since(began))
			})
		}
		waiters.Wait()
	})
}

func TestKeyIsKeptForTheSamePeerAndBytes(t *testing.T) {
	simulate(t, func(r *rig) {
		p := r.get(large, nil)
		defer p.Release()
		left, right := p.Cut(0, 100), p.Cut(100, 200)
		assert.True(r, r.receive(&r.a, left))
		assert.True(r, r.receive(&r.b, right), "its neighbour")
		assert.False(r, r.receive(&r.a, left))
		assert.False(r, r.receive(&r.b, right))

		assert.True(r, r.receive(&r.a, p.Cut(0, 99)), "a key opens no more than its message may fill")
		assert.Equal(r, 2, r.liveKeys())
		assert.True(r, r.receive(&r.b, p.Cut(98, 101)))
		assert.Equal(r, 1, r.liveKeys())
		assert.False(r, r.a.NeedsTicks())
		assert.True(r, r.b.NeedsTicks())
	})
}

func TestKeyDiesBeforeItsBlockIsHandedToAnother(t *testing.T) {
	simulate(t, func(r *rig) {
		keyed := map[*block]bool{}
		lieIdle := func(count int) {
			parts := make([]Part, count)
			for i := range parts {
				parts[i] = r.get(large, &r.a)
				r.receive(&r.a, parts[i])
				keyed[parts[i].block] = true
			}
			for _, p := range parts {
				p.Release()
			}
		}
		lieIdle(1)
		other := r.get(large, &r.b)
		defer other.Release()
		assert.False(r, keyed[other.block], "a peer's last block is left for it")

		lieIdle(5)
		require.Equal(r, 5, r.liveKeys())
		for i, keys := range []*Keys{&r.b, nil} {
			taken := r.get(large, keys)
			defer taken.Release()
			assert.True(r, keyed[taken.block])
			assert.Empty(r, taken.block.keys)
			assert.Equal(r, 4-i, r.liveKeys())
		}
	})
}

func TestKeyInUseOutlastsClaimsButNotItsLink(t *testing.T) {
	simulate(t, func(r *rig) {
		p := r.get(large, nil)
		window, err := r.a.ForWindow(p, card.Grant{Read: true})
		require.NoError(r, err)
		message, _, err := r.a.ForMessage(p)
		require.NoError(r, err)
		p.Claim(&r.b)
		r.a.Tick(0)
		assert.Equal(r, 2, r.liveKeys())

		r.a.RevokeAll()
		assert.Zero(r, r.liveKeys())
		window.Revoke() // again
		p.Release()
		window.Done()
		assert.Zero(r, r.idleBlocks(), "each use keeps the block")
		message.Done()
		assert.Equal(r, 1, r.idleBlocks())
	})
}

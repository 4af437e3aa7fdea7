package stripes

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

// lagging runs test with a first rail that is so far away that the others overtake it.
func lagging(t *testing.T, test func(*traffic)) {
	onEachKind(t, func(t *testing.T, port simdev.Profile) {
		striped(t, times(3, port), func(p *pair) {
			p.pace()
			tr := p.newTraffic(2 * MiB)
			p.warm(tr.all)
			p.rail(0).Delay(100*hop, 100)
			test(tr)
		})
	})
}

func TestTheLaterOfTwoSegmentsWins(t *testing.T) {
	lagging(t, func(tr *traffic) {
		tr.tangle([]conn.Segment{{Size: MiB}, {Local: MiB, Remote: 1, Size: 512 * KiB}})
		require.NoError(tr, tr.put())
		tr.tangle([]conn.Segment{{Size: MiB}, {Local: 1, Remote: MiB, Size: 512 * KiB}})
		require.NoError(tr, tr.get())
	})
}

func TestABatchFollowsAPutThatHadReturned(t *testing.T) {
	lagging(t, func(tr *traffic) {
		whole := []conn.Segment{{Size: MiB}}
		earlier := tr.Kept(tr.Client, 77, MiB)
		require.NoError(tr, tr.client.PutBuffer(tr.Ctx, tr.handle, 0, rig.Whole(earlier)))
		require.NoError(tr, tr.client.GetBatch(tr.Ctx, tr.handle, tr.local, whole))
		require.NoError(tr, rig.CheckBytes(tr.local.Bytes()[:MiB], 77, MiB))

		tr.refill(tr.local)
		require.NoError(tr, tr.client.PutBuffer(tr.Ctx, tr.handle, 0, rig.Whole(earlier)))
		require.NoError(tr, errors.Join(tr.client.PutBatch(tr.Ctx, tr.handle, tr.local, whole), tr.client.Flush(tr.Ctx)))
		require.NoError(tr, same(tr.remote.Bytes()[:MiB], tr.local.Bytes()[:MiB]))
	})
}

// Go's heap is copied through a ring, so the call need not wait for what it has posted.
func TestABatchFollowsOneThatWasCutShort(t *testing.T) {
	lagging(t, func(tr *traffic) {
		scraps := tr.Kept(tr.Client, 77, 4*KiB)
		ctx, cancel := context.WithTimeout(tr.Ctx, hop)
		defer cancel()
		require.ErrorIs(tr, tr.client.PutBatch(ctx, tr.handle, scraps, []conn.Segment{{Remote: 300 * KiB, Size: 4 * KiB}}), conn.ErrUnknownOutcome)
		tr.refill(tr.local)
		require.NoError(tr, tr.client.PutBatch(tr.Ctx, tr.handle, tr.local, []conn.Segment{{Remote: 300 * KiB, Size: MiB}}))
		time.Sleep(time.Second)
		require.NoError(tr, same(tr.remote.Bytes()[300*KiB:][:MiB], tr.local.Bytes()[:MiB]))
	})
}

// On iWARP a Put that has finished may not have landed, until a reply follows it on its rail.
func TestABatchFollowsAPutThatMayNotHaveLanded(t *testing.T) {
	striped(t, times(2, simdev.CXGB4()), func(p *pair) {
		tr := p.newTraffic(MiB)
		p.warm(tr.put)
		require.NoError(p, p.client.Put(p.Ctx, tr.handle, 0, []byte{1}))
		time.Sleep(time.Second)
		assert.Less(p, p.during(tr.put)[1], int64(KiB))
		assert.Greater(p, p.during(tr.put)[1], int64(256*KiB))
	})
}

func TestOnIWARPOnlyAConfirmationEndsAWrite(t *testing.T) {
	for _, move := range []func(*traffic) error{(*traffic).put, (*traffic).send} {
		striped(t, times(2, simdev.CXGB4()), func(p *pair) {
			tr := p.newTraffic(MiB)
			p.warm(func() error { return move(tr) })
			p.Server.Sim.RewriteSends(func(_ string, frame []byte) []byte {
				if isNote(frame) && wire.NoteKind(frame[wire.HeaderSize]) == wire.NoteConfirmed {
					frame[0], frame = byte(wire.OpUpdate), frame[:wire.HeaderSize]
				}
				return frame
			})
			assert.Greater(p, p.during(func() error { return move(tr) })[0], int64(MiB), "the first rail has repeated the other's share")
			assert.EqualValues(p, 1, p.lostRails())
		})
	}
}

func TestACancelledBatchLeavesItsBufferAlone(t *testing.T) {
	striped(t, times(3, simdev.MLX5()), func(p *pair) {
		p.pace()
		tr := p.newTraffic(8 * MiB)
		p.warm(tr.get)
		p.rail(1).Delay(100*hop, 100)
		ctx, cancel := context.WithTimeout(p.Ctx, 4*hop)
		defer cancel()
		require.ErrorIs(p, p.client.GetBatch(ctx, tr.handle, tr.local, tr.segments), context.DeadlineExceeded)
		clear(tr.local.Bytes())
		time.Sleep(time.Second)
		assert.Equal(p, 8*MiB, bytes.Count(tr.local.Bytes(), []byte{0}))
	})
}

// Every kind of traffic runs at once, each in memory of its own, and is checked as it ends.
func (p *pair) runMixed(seed uint64, rounds int) error {
	r := rand.New(rand.NewPCG(seed, 0))
	sizes := []int{50 * KiB, 64 * KiB, 64*KiB + 1, 300 * KiB, MiB + 13, 2*MiB + 512*KiB}
	repeat := func(step func(i int) error) func() error {
		return func() error { return rig.InParallel(rounds, 1, step) }
	}
	bodies := func(from, to *conn.MessageConn, sender *rig.Party) func() error {
		first := r.IntN(len(sizes))
		size := func(i int) int { return sizes[(first+i)%len(sizes)] }
		send := repeat(func(i int) error {
			return errors.Join(from.SendBuffer(p.Ctx, nil, p.Alloc(sender, i, size(i))), from.Send(p.Ctx, nil))
		})
		receive := repeat(func(i int) error { return errors.Join(p.Expect(to, i, size(i)), p.Expect(to, 0, 0)) })
		return func() error { return rig.All(send, receive) }
	}
	apart, tangled, single := p.newTraffic(MiB), p.newTraffic(MiB), p.newTraffic(64*KiB)
	tangled.tangle(rig.RandomSegments(r, 20, 100*KiB, MiB))
	return rig.All(
		bodies(p.client, p.server, p.Client), bodies(p.server, p.client, p.Server),
		repeat(func(int) error { return rig.InTurn(apart.put, apart.get) }),
		repeat(func(int) error { return rig.InTurn(tangled.put, tangled.get) }),
		repeat(func(int) error {
			single.refill(single.remote)
			got := make([]byte, 3*KiB)
			return errors.Join(p.client.Get(p.Ctx, single.handle, 0, got), same(got, single.remote.Bytes()[:len(got)]))
		}),
	)
}

func TestMixedTrafficOnUnlikeRails(t *testing.T) {
	onEachKindByTurns(t, 2, func(t *testing.T, port simdev.Profile, slow int) {
		striped(t, times(3, port), func(p *pair) {
			p.pace()
			p.rail(slow).Delay(7*hop, 10)
			sent := p.during(func() error { return p.runMixed(uint64(slow), longOr(8, 6)) })
			assert.Greater(p, sent[1]+sent[2], int64(MiB))
			p.wantRails(3)
		})
	})
}

func TestMixedTrafficWhilePolling(t *testing.T) {
	rig.WhilePolling(t, func(t *testing.T, clock *rig.Clock) {
		stripedUnder(t, clock, times(3, simdev.MLX5()), func(p *pair) {
			defer p.bubble.AtCompletion(150, p.rail(1).Remove)()
			require.NoError(p, p.runMixed(1, 8))
			assert.Zero(p, p.client.Stats().Failovers)
		})
	})
}

// A single batch and a stream of bodies each keep the rails full.
func TestBatchesAndBodiesTakeTurns(t *testing.T) {
	striped(t, times(2, simdev.MLX5()), func(p *pair) {
		p.pace()
		batch, body := p.newTraffic(16*MiB), p.newTraffic(16*MiB)
		p.warm(batch.put)
		p.warm(body.send)
		var ended [2]time.Duration
		began := time.Now()
		timed := func(i int, move func() error) func() error {
			return func() error {
				defer func() { ended[i] = time.Since(began) }()
				return move()
			}
		}
		require.NoError(p, rig.All(timed(0, batch.put), timed(1, body.send)))
		assert.InEpsilon(p, ended[0], ended[1], 0.25)
	})
}

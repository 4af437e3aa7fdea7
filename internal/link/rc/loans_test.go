package rc

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/rdma"
)

// borrowEverything leaves the peer with large slots and staging lent.
func (e *end) borrowEverything() {
	e.deliverAll(pattern(eagerLimit))
	e.deliverAll(pattern(2 * rdma.ChunkSize))
	require.Positive(e.t, e.peer.receives.largeSlots)
	require.NotNil(e.t, e.peer.loans.staging)
}

func TestIdleLoansAreRecalledAndCanBeHadAgain(t *testing.T) {
	onEachDevice(t, func(t *testing.T, a, b *end) {
		floor := b.pinned()
		assert.False(t, b.NeedsTicks())
		for range 2 {
			a.borrowEverything()
			b.slowTicks(maxIdleTicks)
			assert.NotNil(t, b.loans.staging)
			assert.True(t, b.NeedsTicks())

			b.slowTicks(1)
			assert.False(t, b.NeedsTicks())
			assert.Equal(t, floor, b.pinned())
		}
	})
}

func TestLoansInUseAreNotRecalled(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		a.borrowEverything()
		staging := b.loans.staging
		for range 2 * maxIdleTicks {
			a.deliverAll(pattern(rdma.ChunkSize))
			b.slowTicks(1)
		}
		assert.Same(t, staging, b.loans.staging)
	})
}

func TestPressedHostRecallsSooner(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		a.borrowEverything()
		b.press()
		b.slowTicks(1)
		assert.Nil(t, b.loans.staging, "even a busy link shares its staging")
		assert.Positive(t, b.receives.largeSlots)
		b.slowTicks(1)
		assert.False(t, b.NeedsTicks())
	})
}

func TestPeerThatKeepsALoanLosesItsLinkOnlyIfOthersNeedIt(t *testing.T) {
	for name, c := range map[string]struct {
		pressed, strict bool
		want            error
	}{
		"pressed":            {pressed: true, want: ErrLoanKept},
		"not pressed":        {},
		"pressed and strict": {pressed: true, strict: true},
	} {
		t.Run(name, func(t *testing.T) {
			onMLX5(t, func(t *testing.T, a, b *end) {
				a.borrowEverything()
				b.conn.Strict = c.strict
				if c.pressed {
					b.press()
				}
				ignoreFor := func(ticks int) {
					for range ticks {
						b.SlowTick()
						b.Transmit()
					}
				}
				ignoreFor(recallTicks)
				require.False(t, b.work.Has(due.LinkFailed))
				ignoreFor(recallTicks)
				assert.Equal(t, c.want != nil, b.work.Has(due.LinkFailed))
				isSymptomOnly, err := b.Failure()
				assert.False(t, isSymptomOnly)
				assert.Equal(t, c.want, err)
			})
		})
	}
}

func TestStuckWriterGivesItsChunksBackToAPressedHost(t *testing.T) {
	onMLX5(t, func(t *testing.T, a, b *end) {
		data := pattern(2 * rdma.ChunkSize)
		a.write(data)
		a.Transmit()
		assert.True(t, a.NeedsTicks())
		a.SlowTick()
		assert.True(t, a.stream.Out.HoldsPinned())

		a.press()
		a.takeDue()
		a.SlowTick()
		assert.False(t, a.stream.Out.HoldsPinned())
		assert.Equal(t, due.Transmit|due.WakeWriter, a.takeDue())
		a.settle()
		b.wantRead(data)
	})
}

func TestKeyForAMessageIsKeptForTheNextAndThenAgesOut(t *testing.T) {
	onMLX5(t, func(t *testing.T, _, b *end) {
		part := b.newPart([]byte("secret"))
		key := b.messageKey(part, 4)
		assert.Equal(t, "\x00\x00\x00\x00et", string(part.Bytes), "a peer could pass off what was there")
		key.Done()
		assert.True(t, retained(part), "the bind is in the send queue")
		b.deliverAll([]byte("key"))
		assert.False(t, retained(part))

		require.Same(t, key, b.messageKey(part, 4))
		key.Done()
		b.slowTicks(keysIdleTicks)
		assert.True(t, b.NeedsTicks())
		b.slowTicks(1)
		assert.False(t, b.NeedsTicks())
		assert.Zero(t, b.sim.Live().Windows)
	})
}

func TestBindsCannotFillTheSendQueue(t *testing.T) {
	onMLX5(t, func(t *testing.T, _, b *end) {
		part, binds := b.newPart(pattern(8)), 0
		for ; binds < maxRequests && b.CanOpen(); binds++ {
			defer b.windowKey(part).Done()
		}
		assert.Equal(t, b.sends.depth-4, binds)
		b.deliverAll([]byte("keys"))
		assert.True(t, b.CanOpen())
	})
}

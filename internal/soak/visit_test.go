package soak

import (
	"errors"
	"flag"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

var visits = flag.Int("visits", 12, "how many visits each test makes")

var visitLimits = Limits{Bytes: 1 << 20, Pause: time.Millisecond, Stall: testbed.Patience}

func newTestStore(r *rig.MessageRig) *Store {
	s, err := NewStore(r.Ctx, r.Server.Transport)
	require.NoError(r, err)
	r.Cleanup(func() { require.NoError(r, s.Close()) })
	return s
}

// visitInFours makes the visits four at a time, and calls started as each four begin.
func visitInFours(r *rig.MessageRig, started func(seed int)) {
	store := newTestStore(r)
	var whole, cancelled atomic.Int64
	for first := 0; first < *visits || cancelled.Load() == 0; first += 4 {
		require.Less(r, first, *visits+100, "no batch was ever cancelled")
		var ends []func() error
		for i := range 4 {
			client, server := r.Pair()
			seed := uint64(first + i)
			ends = append(ends,
				func() error { return store.Host(r.Ctx, server, seed, visitLimits) },
				func() error {
					tally, err := Visit(r.Ctx, r.Client.Transport, client, seed, visitLimits)
					whole.Add(tally.Whole)
					cancelled.Add(tally.Cancelled)
					return err
				})
		}
		started(first)
		require.NoError(r, rig.All(ends...))
	}
	require.Greater(r, whole.Load(), cancelled.Load())
}

func TestVisitsOnTCP(t *testing.T) {
	visitInFours(rig.NewMessageRig(rig.TCPOnly(t, conn.Config{}), false), func(int) {})
}

func TestVisitsThroughFailovers(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QedrIWARP()} {
		r := rig.NewMessageRig(rig.Simulate(t, profile, conn.Config{}), true)
		visitInFours(r, func(seed int) { r.Fabric.BreakAfter(50 + 37*seed%400) })
		total := r.Client.Stats().Total
		require.Positive(t, total.OneSided.Bytes)
		require.Positive(t, total.Direct.Bytes)
		require.Positive(t, total.Failovers)
	}
}

func TestLetterNoticesDamage(t *testing.T) {
	l := letter{seed: 5, header: 3, size: 100}
	header, body := testbed.Bytes(6, 3), testbed.Bytes(5, 100)
	require.NoError(t, l.check(header, body))
	require.ErrorContains(t, l.check(header, body[:99]), "wrong data")
	require.ErrorContains(t, l.check(body[:3], body), "wrong data in a header")
	body[99]++
	require.ErrorContains(t, l.check(header, body), "wrong data in a body, from offset 99")
}

func TestVisitNoticesDamage(t *testing.T) {
	r := rig.NewMessageRig(rig.TCPOnly(t, conn.Config{}), false)
	store := newTestStore(r)
	for at := 0; at < fixedSize; at += 100 {
		store.memory.Bytes()[at]++
	}
	client, server := r.Pair()
	hosted := rig.Start(func() error { return store.Host(r.Ctx, server, 1, visitLimits) })
	_, err := Visit(r.Ctx, r.Client.Transport, client, 1, visitLimits)
	require.ErrorContains(t, errors.Join(err, hosted()), "wrong data in a GetBatch")
}

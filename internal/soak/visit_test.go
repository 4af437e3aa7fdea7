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
// It returns how many batches were striped.
func visitInFours(r *rig.MessageRig, limits Limits, started func(seed int)) int64 {
	store := newTestStore(r)
	var whole, cancelled, striped atomic.Int64
	for first := 0; first < *visits || cancelled.Load() == 0; first += 4 {
		require.Less(r, first, *visits+100, "no batch was ever cancelled")
		var ends []func() error
		for i := range 4 {
			client, server := r.Pair()
			seed := uint64(first + i)
			ends = append(ends,
				func() error { return store.Host(r.Ctx, server, seed, limits) },
				func() error {
					tally, err := Visit(r.Ctx, r.Client.Transport, client, seed, limits)
					whole.Add(tally.Whole)
					cancelled.Add(tally.Cancelled)
					striped.Add(tally.Striped)
					return err
				})
		}
		started(first)
		require.NoError(r, rig.All(ends...))
	}
	require.Greater(r, whole.Load(), cancelled.Load())
	return striped.Load()
}

func TestVisitsOnTCP(t *testing.T) {
	visitInFours(rig.NewMessageRig(rig.TCPOnly(t, conn.Config{}), false), visitLimits, func(int) {})
}

func TestVisitsThroughFailovers(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QedrIWARP()} {
		r := rig.NewMessageRig(rig.Simulate(t, profile, conn.Config{}), true)
		visitInFours(r, visitLimits, func(seed int) { r.Fabric.BreakAfter(50 + 37*seed%400) })
		total := r.Client.Stats().Total
		require.Positive(t, total.OneSided.Bytes)
		require.Positive(t, total.Direct.Bytes)
		require.Positive(t, total.Failovers)
	}
}

func TestVisitsWhileRailsFail(t *testing.T) {
	limits := Limits{Bytes: 256 << 10, Pause: time.Millisecond, Stall: testbed.Patience, Bulk: 8}
	rig.OnRails(t, rig.Devices(rig.RoCE(100), rig.RoCE(100), rig.RoCE(100)), rig.Strict, func(b *rig.Bubble) {
		b.Fabric.SetLink(simdev.Link{Latency: 10 * time.Microsecond, BitsPerSecond: rig.Gbps})
		striped := visitInFours(b.Messages(), limits, func(seed int) { b.Fabric.BreakAfter(900 + 97*seed%1000) })
		var lost int64
		for _, device := range b.Client.Stats().Devices {
			lost += device.Failovers
		}
		t.Logf("%d striped batches, and %d rails lost", striped, lost)
		require.Positive(t, striped)
		require.Positive(t, lost)
		require.Zero(t, b.Client.Stats().Total.TCP)
	})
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

package hostile

import (
	"bytes"
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

const (
	rogueWindow = 7 // the number of the window that a rogue opens
	guardByte   = 0xEE
)

// guardedSegments lie between bytes that no batch may touch.
var guardedSegments = []conn.Segment{{Local: 8 * KiB, Remote: 0, Size: 3 * KiB}, {Local: 100, Remote: 4 * KiB, Size: 3 * KiB}}

// A rogueTarget is a rogue that has opened a window, on which its victim makes batches.
type rogueTarget struct {
	*rogue
	victim *conn.MessageConn
	handle conn.Handle
	local  conn.Buffer
	onTCP  bool
}

func (s *testServer) admitTarget(own, accepted net.Conn) *rogueTarget {
	r := new(rogueTarget)
	served := rig.Start(func() (err error) { r.victim, err = s.server.MessageServer(s.Context(), accepted); return err })
	terms := wire.Terms{Version: wire.Version, Window: MiB, MaxMessage: MiB}
	r.rogue = newRogueOfKind(s.T, wire.KindMessages, terms, s.rogueHost, s.device, own).join()
	require.NoError(s, served())
	require.True(s, r.victim.Info().RDMA)

	encoded := append(make([]byte, 0, 18), 1, byte(wire.MayRead|wire.MayWrite))
	require.NoError(s, r.handle.UnmarshalBinary(wire.AppendCount(wire.AppendCount(encoded, rogueWindow), 8*KiB)))
	var err error
	r.local, err = s.server.Alloc(12 * KiB)
	require.NoError(s, err)
	copy(r.local.Bytes(), bytes.Repeat([]byte{guardByte}, 12*KiB))
	r.tell(wire.Item{Tag: wire.Open, Mode: uint8(wire.MayRead | wire.MayWrite), Args: [wire.MaxArgs]uint64{rogueWindow, 8 * KiB}})
	return r
}

// item sends an item, whose payload is zeros. The victim may have hung up.
func (r *rogueTarget) item(it wire.Item) {
	p := append(it.Append(nil), make([]byte, it.Payload)...)
	if r.onTCP {
		_ = r.record(wire.Record{Type: wire.Data, Offset: uint64(r.stream.Offset), Limit: MiB}, p)
	} else {
		_ = r.send(wire.OpData, p)
	}
	r.next(len(p))
}

// tell sends an item, and returns once the victim has acted on it.
func (r *rogueTarget) tell(it wire.Item) {
	r.item(it)
	r.item(wire.Item{Tag: wire.Whole})
	_, err := r.victim.ReceiveInto(r.ctx, nil)
	require.NoError(r, err)
}

// startOverTCP starts a batch, and returns when its requests have begun to arrive.
func (r *rogueTarget) startOverTCP(ctx context.Context, batch rig.Batch) (wait func() error) {
	r.failOver()
	r.onTCP = true
	wait = rig.Start(func() error { return batch.Call(r.victim, ctx, r.handle, r.local, guardedSegments) })
	r.awaitRecord(wire.Data)
	go func() { _, _ = io.Copy(io.Discard, r.socket) }()
	return wait
}

// finish checks that no byte has changed, but for those of the first segments of a GetBatch.
func (r *rogueTarget) finish(batch rig.Batch, answered int) {
	r.hangUp()
	_ = r.victim.Close() // It may have failed.
	require.NoError(r, r.local.Wait(context.Background()))
	want := bytes.Repeat([]byte{guardByte}, 12*KiB)
	for _, s := range guardedSegments[:answered] {
		if !batch.Puts {
			clear(want[s.Local:][:s.Size])
		}
	}
	assert.True(r, bytes.Equal(want, r.local.Bytes()), "%s changed other bytes", batch.Name)
	require.NoError(r, r.local.Release())
}

// result is the true answer to one of guardedSegments, but for extra bytes.
func result(batch rig.Batch, extra int) wire.Item {
	if batch.Puts {
		return wire.Item{Tag: wire.Done, Payload: max(extra, -extra)}
	}
	return wire.Item{Tag: wire.Done, Payload: 3*KiB + extra}
}

// Each of these returns how many segments it has answered truly.
var targetOffences = map[string]func(*rogueTarget, rig.Batch) (answered int){
	"a long result": func(r *rogueTarget, batch rig.Batch) int {
		done := r.startOverTCP(r.ctx, batch)
		r.item(result(batch, 1))
		assert.ErrorIs(r, done(), syscall.EPROTO)
		return 0
	},
	"a short result": func(r *rogueTarget, batch rig.Batch) int {
		done := r.startOverTCP(r.ctx, batch)
		r.item(result(batch, 0))
		r.item(result(batch, -1))
		assert.ErrorIs(r, done(), syscall.EPROTO)
		return 1
	},
	"a window that goes in mid-batch": func(r *rogueTarget, batch rig.Batch) int {
		done := r.startOverTCP(r.ctx, batch)
		r.item(result(batch, 0))
		r.item(wire.Item{Tag: wire.Done, Mode: wire.WindowGone, Payload: 3 * KiB})
		assert.ErrorIs(r, done(), conn.ErrRevoked)
		return 1
	},
	"results held back until the batch is cancelled": func(r *rogueTarget, batch rig.Batch) int {
		ctx, cancel := context.WithCancel(r.ctx)
		done := r.startOverTCP(ctx, batch)
		cancel()
		assert.ErrorIs(r, done(), context.Canceled)
		r.item(result(batch, 0))
		r.tell(result(batch, 0))
		return 0
	},
	"a false key, and then silence": func(r *rogueTarget, batch rig.Batch) int {
		r.tell(wire.Item{Tag: wire.Key, Aux: 1, Args: [wire.MaxArgs]uint64{rogueWindow, 4096, 0x7654_3200}})
		ctx, cancel := context.WithCancel(r.ctx)
		done := rig.Start(func() error { return batch.Call(r.victim, ctx, r.handle, r.local, guardedSegments) })
		r.awaitRecord(wire.Switch)
		cancel()
		assert.ErrorIs(r, done(), context.Canceled)
		return 0
	},
}

func (s *testServer) sufferRogueTargets(sockets func() (own, accepted net.Conn)) {
	s.besideHealthyTraffic(func() {
		for name, commit := range targetOffences {
			for _, batch := range rig.Batches {
				s.Log(batch.Name, "meets", name)
				r := s.admitTarget(sockets())
				r.finish(batch, commit(r, batch))
			}
		}
	})
}

func TestRogueTargetReachesOnlyABatchsSegments(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.CXGB4()} {
		rig.InBubble(t, profile, conn.Config{}, func(b *rig.Bubble) {
			simulatedServer(b).sufferRogueTargets(func() (_, _ net.Conn) { return testbed.Sockets(time.Microsecond) })
		})
	}
}

func TestDeviceRogueTargetReachesOnlyABatchsSegments(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		deviceServer(t, device, conn.Config{}).sufferRogueTargets(func() (_, _ net.Conn) { return testbed.TCPPair(t) })
	})
}

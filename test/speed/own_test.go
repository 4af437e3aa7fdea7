package speed

import (
	"context"
	"fmt"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/wire"
)

// BenchmarkOwnWork sends and receives on the simulated device, in one goroutine, so that
// the message is always waiting. The library's own work is what a stream or a message costs
// beyond "device", which makes the same calls on a bare queue pair.
func BenchmarkOwnWork(b *testing.B) {
	for _, size := range []int{64, KiB, 16 * KiB} {
		b.Run(fmt.Sprint(size, "/device"), func(b *testing.B) { bareMessages(b, size) })
		b.Run(fmt.Sprint(size, "/stream"), func(b *testing.B) { ownStream(b, size) })
		b.Run(fmt.Sprint(size, "/messages"), func(b *testing.B) { ownMessages(b, size) })
	}
}

func neverSpinning(b *testing.B) *rig.Rig {
	return rig.Simulate(b, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, Spin: -1})
}

func ownStream(b *testing.B, size int) {
	from, to := neverSpinning(b).Pair()
	buffer := make([]byte, size)
	b.ReportAllocs()
	for b.Loop() {
		if _, err := from.Write(buffer); err != nil {
			b.Fatal(err)
		}
		for rest := buffer; len(rest) > 0; {
			n, err := to.Read(rest)
			if err != nil {
				b.Fatal(err)
			}
			rest = rest[n:]
		}
		from, to = to, from
	}
}

func ownMessages(b *testing.B, size int) {
	from, to := rig.NewMessageRig(neverSpinning(b), true).Pair()
	ctx, buffer := context.Background(), make([]byte, size)
	b.ReportAllocs()
	for b.Loop() {
		if err := from.Send(ctx, buffer); err != nil {
			b.Fatal(err)
		}
		if n, err := to.ReceiveInto(ctx, buffer); n != size {
			b.Fatal(n, err)
		}
		from, to = to, from
	}
}

type bareEnd struct {
	cq    verbs.CQ
	qp    verbs.QP
	path  verbs.Path
	recv  []verbs.Recv
	send  verbs.Send
	sends uint64
}

func newBareEnd(b *testing.B, host *simdev.Host, frame int) *bareEnd {
	dev, err := host.Open(host.DeviceNames()[0])
	require.NoError(b, err)
	slot := make([]byte, frame) // The simulated device can use the heap.
	region, err := dev.Register(slot, verbs.LocalWrite)
	require.NoError(b, err)
	gid, err := dev.GID(1, 1)
	require.NoError(b, err)

	e := &bareEnd{path: verbs.Path{Port: 1, Global: true, DGID: gid.GID, SGIDIndex: 1, HopLimit: 1}}
	e.recv = []verbs.Recv{{Addr: addressOf(slot), Len: uint32(len(slot)), LKey: region.LKey()}}
	e.cq, err = dev.NewCQ(63, 0)
	require.NoError(b, err)
	e.qp, err = dev.NewQP(e.cq, verbs.QPCaps{SendDepth: 32, RecvDepth: 16, Inline: 128}, 0)
	require.NoError(b, err)
	e.send = verbs.Send{ID: 1, Op: verbs.OpSend, Addr: addressOf(slot), Len: uint32(frame), LKey: region.LKey()}
	if frame <= e.qp.Caps().Inline {
		e.send.Addr, e.send.Flags = 0, verbs.Inline
	}
	return e
}

func (e *bareEnd) connect(b *testing.B, peer *bareEnd) {
	attr := verbs.QPAttr{Port: 1, Path: peer.path, MTU: 1024, DestQP: peer.qp.Num(), MaxReadsIn: 1, MaxReadsOut: 1, Timeout: 15, RetryCount: 6}
	for i, mask := range []verbs.QPMask{
		verbs.MaskPort | verbs.MaskPKeyIndex | verbs.MaskAccess,
		verbs.MaskPath | verbs.MaskMTU | verbs.MaskDestQP | verbs.MaskRecvPSN | verbs.MaskMaxReadsIn | verbs.MaskMinRNRTimer,
		verbs.MaskSendPSN | verbs.MaskMaxReadsOut | verbs.MaskTimeout | verbs.MaskRetryCount | verbs.MaskRNRRetry,
	} {
		attr.State = verbs.StateInit + verbs.QPState(i)
		require.NoError(b, e.qp.Modify(&attr, mask|verbs.MaskState))
	}
}

func bareMessages(b *testing.B, size int) {
	fabric, frame := rig.NewFabric(b), make([]byte, wire.HeaderSize+size)
	from, to := newBareEnd(b, fabric.NewHost(simdev.MLX5()), len(frame)), newBareEnd(b, fabric.NewHost(simdev.MLX5()), len(frame))
	from.connect(b, to)
	to.connect(b, from)
	require.NoError(b, to.qp.Post(to.recv, nil, nil))

	send, polled := make([]verbs.Send, 1), make([]verbs.Completion, 16)
	signalEvery := uint64(from.qp.Caps().SendDepth - 4) // as the engine does
	for b.Loop() {
		send[0] = from.send
		if from.sends++; from.sends%signalEvery == 0 {
			send[0].Flags |= verbs.Signalled
		}
		if err := from.qp.Post(from.recv, send, frame); err != nil {
			b.Fatal(err)
		}
		if n, err := to.cq.Wait(polled); n == 0 || polled[n-1].Status != 0 {
			b.Fatal(n, err)
		}
		from, to = to, from
	}
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

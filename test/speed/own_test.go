package speed

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

// BenchmarkOwnWork sends and receives 64 B on the simulated device, in one
// goroutine, so that the message is always waiting. The library's own work is the
// difference between the two: "device" makes the same calls on a bare queue pair.
func BenchmarkOwnWork(b *testing.B) {
	b.Run("device", bareMessages)
	b.Run("conn", func(b *testing.B) {
		cfg := rig.Strict
		cfg.Spin = -1
		from, to := rig.Simulate(b, simdev.MLX5(), cfg).Pair()
		buffer := make([]byte, 64)
		b.ReportAllocs()
		for b.Loop() {
			if _, err := from.Write(buffer); err != nil {
				b.Fatal(err)
			}
			if n, err := to.Read(buffer); n != len(buffer) {
				b.Fatal(n, err)
			}
			from, to = to, from
		}
	})
}

type bareEnd struct {
	cq    verbs.CQ
	qp    verbs.QP
	path  verbs.Path
	recv  []verbs.Recv
	sends uint64
}

func newBareEnd(b *testing.B, host *simdev.Host) *bareEnd {
	dev, err := host.Open(host.DeviceNames()[0])
	require.NoError(b, err)
	slot := make([]byte, 512) // The simulated device can use the heap.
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

func bareMessages(b *testing.B) {
	fabric := rig.NewFabric(b)
	from, to := newBareEnd(b, fabric.NewHost(simdev.MLX5())), newBareEnd(b, fabric.NewHost(simdev.MLX5()))
	from.connect(b, to)
	to.connect(b, from)
	require.NoError(b, to.qp.Post(to.recv, nil, nil))

	frame, send, polled := make([]byte, 80), make([]verbs.Send, 1), make([]verbs.Completion, 16)
	signalEvery := uint64(from.qp.Caps().SendDepth - 4) // as the engine does
	for b.Loop() {
		send[0] = verbs.Send{ID: 1, Op: verbs.OpSend, Flags: verbs.Inline, Len: uint32(len(frame))}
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

//go:build linux && cgo

package verbs

import (
	"bytes"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDeviceSendsArriveInlineRegisteredAndEmpty(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, server := r.connect(testCaps)
		const large = 20000
		payload := bytes.Repeat([]byte("verb"), large/4)
		copy(client.buf.bytes, payload)

		server.postRecv(server.buf.recv(1, 0, 64), server.buf.recv(2, 64, large), server.buf.recv(3, 0, 64))
		require.NoError(t, client.qp.Post([]Recv{client.buf.recv(4, 0, 64)}, []Send{
			{Op: OpSend, Addr: 2, Len: 6, Flags: Inline},
			{Op: OpSend, Addr: client.buf.addr, Len: large, LKey: client.buf.LKey()},
			{ID: 1 << 63, Op: OpSend, Flags: Signalled},
		}, []byte("..inline..")))

		assert.Equal(t, []Completion{{ID: 1, Len: 6}, {ID: 2, Len: large}, {ID: 3}}, server.wait(3))
		assert.Equal(t, "inline", string(server.buf.bytes[:6]))
		assert.Equal(t, payload, server.buf.bytes[64:64+large])
		assert.Equal(t, uint64(1<<63), client.succeed(1)[0].ID)

		server.send("reply", 0)
		assert.Equal(t, []Completion{{ID: 4, Len: 5}}, client.wait(1))
	})
}

func TestDeviceLongChainsKeepTheirOrder(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		const n = 150
		client, server := r.connect(QPCaps{SendDepth: n, RecvDepth: n, Inline: 16})
		var (
			recvs []Recv
			sends []Send
			data  []byte
			want  []Completion
		)
		for i := range uint64(n) {
			recvs = append(recvs, server.buf.recv(i, int(i), 1))
			sends = append(sends, Send{Op: OpSend, Addr: i, Len: 1, Flags: Inline | Signalled})
			data = append(data, byte(i))
			want = append(want, Completion{ID: i, Len: 1})
		}
		server.postRecv(recvs...)
		require.NoError(t, client.qp.Post(nil, sends, data))
		client.succeed(n)
		assert.Equal(t, want, server.wait(n))
		assert.Equal(t, data, server.buf.bytes[:n])
	})
}

func TestDeviceWriteAndRead(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		target := r.newBuffer(LocalWrite | RemoteWrite | RemoteRead)
		client, _ := r.connect(testCaps)
		copy(client.buf.bytes, "there and back")
		request := Send{
			Op: OpWrite, Flags: Signalled, Len: 14,
			Addr: client.buf.addr, LKey: client.buf.LKey(), RemoteAddr: target.addr + 7, RKey: target.RKey(),
		}
		read := request
		read.Op, read.Addr = OpRead, client.buf.addr+100
		require.NoError(t, client.qp.Post(nil, []Send{request, read}, nil))
		client.succeed(2)
		assert.Equal(t, "there and back", string(target.bytes[7:21]))
		assert.Equal(t, "there and back", string(client.buf.bytes[100:114]))
	})
}

func TestDeviceWindowGivesAccessUntilClosed(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		w, err := r.dev.NewWindow()
		if !r.attr.Type2Windows {
			require.ErrorIs(t, err, syscall.EOPNOTSUPP)
			return
		}
		require.NoError(t, err)
		target := r.newBuffer(LocalWrite | WindowBind)
		client, server := r.connect(testCaps)

		rkey, err := server.qp.Bind(9, w, target.Region, target.bytes, RemoteWrite)
		require.NoError(t, err)
		client.postRecv(client.buf.recv(1, 0, 64))
		server.send("bound", 0)
		client.succeed(1)

		write := []Send{{Op: OpWrite, Flags: Inline | Signalled, Len: 5, RemoteAddr: target.addr, RKey: rkey}}
		require.NoError(t, client.qp.Post(nil, write, []byte("first")))
		client.succeed(1)

		require.NoError(t, w.Close())
		require.NoError(t, client.qp.Post(nil, write, []byte("later")))
		assert.Equal(t, RemoteAccessError, client.wait(1)[0].Status)
		assert.Equal(t, "first", string(target.bytes[:5]))
	})
}

func TestDevicePostErrorsArePositiveErrnos(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, _ := r.connect(testCaps)
		for _, send := range []Send{{Addr: 1, Len: 4}, {Addr: 5}, {Addr: 1<<64 - 1, Len: 2}} {
			send.Op, send.Flags = OpSend, Inline
			assert.Equal(t, syscall.EINVAL, client.qp.Post(nil, []Send{send}, []byte("four")), "%+v", send)
		}

		// siw reports a full queue as -ENOMEM, and rxe as ENOMEM.
		recvs := make([]Recv, 4*client.qp.Caps().RecvDepth)
		for i := range recvs {
			recvs[i] = client.buf.recv(0, 0, 64)
		}
		assert.Equal(t, syscall.ENOMEM, client.qp.Post(recvs, nil, nil))
	})
}

func TestDeviceErrorStateFlushesReceives(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, _ := r.connect(testCaps)
		client.postRecv(client.buf.recv(7, 0, 64))
		require.NoError(t, client.qp.Modify(&QPAttr{State: StateError}, MaskState))
		c := client.wait(1)[0]
		assert.Equal(t, uint64(7), c.ID)
		assert.Equal(t, Flushed, c.Status)
	})
}

func TestDeviceQueryReportsTheConnection(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, server := r.connect(testCaps)
		// A dialler reaches INIT before rdma_cm grants remote access, so ask the other end.
		attr, err := server.qp.Query()
		require.NoError(t, err)
		assert.NotZero(t, attr.Access&RemoteWrite)
		if r.attr.IWARP {
			return // the rest belongs to its TCP connection
		}
		port, err := r.dev.Port(attr.Port)
		require.NoError(t, err)
		assert.Equal(t, StateRTS, attr.State)
		assert.Equal(t, client.qp.Num(), attr.DestQP)
		assert.Equal(t, port.MTU, attr.MTU)
		assert.Equal(t, uint8(6), attr.RetryCount)
		if port.Ethernet {
			assert.Equal(t, r.addr.As16(), attr.Path.DGID)
			assert.Equal(t, uint8(0x20), attr.Path.TrafficClass)
		}
	})
}

func TestQPAttrSurvivesConversion(t *testing.T) {
	attr := QPAttr{
		State: StateRTS, Access: RemoteRead, Port: 1, PKeyIndex: 2, MTU: 2048, DestQP: 5, RecvPSN: 6, SendPSN: 7,
		MaxReadsIn: 8, MaxReadsOut: 9, MinRNRTimer: 10, Timeout: 11, RetryCount: 12, RNRRetry: 13,
		Path: Path{
			DLID: 14, ServiceLevel: 15, SrcPathBits: 16, StaticRate: 17, Port: 18, Global: true,
			DGID: [16]byte{19, 15: 20}, FlowLabel: 21, SGIDIndex: 22, HopLimit: 23, TrafficClass: 24,
		},
	}
	c := qpAttrToC(&attr)
	assert.Equal(t, attr, qpAttrFromC(&c))
	assert.EqualValues(t, 4, c.path_mtu)
	assert.Zero(t, mtuCode(1500))
}

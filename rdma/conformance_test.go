package rdma

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

// What must hold on every device, simulated or real.
var conformance = []struct {
	name string
	test func(*rig)
}{
	{"sends of each class arrive", sendsArrive},
	{"every endpoint connects", everyEndpointConnects},
	{"the queues are as deep as Caps says", queuesFill},
	{"a write lands in its target", writeLands},
	{"a closed target's key is dead", closedKeyIsDead},
	{"a write past a target is refused", writePastTargetIsRefused},
	{"a pool's key opens nothing", poolKeyOpensNothing},
	{"a window refuses another queue pair", windowRefusesOthers},
	{"a target closes with its bind still posted", targetClosesUnderBind},
	{"connecting by hand", byHand},
	{"the traffic class is read back", trafficClassHolds},
	{"a rejected dial says so", rejectedDial},
	{"a dial to a closed listener is rejected", dialToClosedListener},
	{"the peer hears of Stop", peerHearsOfStop},
	{"a proof ends with its context", proofIsCancelled},
	{"many connect at once", manyConnect},
}

func TestEveryProfile(t *testing.T) {
	for _, c := range conformance {
		t.Run(c.name, func(t *testing.T) { eachProfile(t, c.test) })
	}
}

func TestDeviceConformance(t *testing.T) {
	for _, c := range conformance {
		t.Run(c.name, func(t *testing.T) { eachDevice(t, c.test) })
	}
}

func sendsArrive(r *rig) {
	client, server := r.connect()
	for class, size := range map[Class]int{Floor: FloorSize, Slot: SlotSize, Chunk: ChunkSize} {
		client.sendTo(server, class, pattern(size))
		server.sendTo(client, class, pattern(size))
	}
	if n := client.Caps().Inline; n > 0 {
		b := server.receive(Floor)
		require.NoError(r, client.Post(nil, []Send{{Op: OpSend, Flags: Inline, Len: uint32(n)}}, pattern(n)))
		assert.Equal(r, pattern(n), b.Bytes()[:server.succeed().Len])
	}
	n, err := server.Poll(make([]Completion, 1))
	require.NoError(r, err)
	assert.Zero(r, n)
	assert.Same(r, r.client, client.Host())
	assert.Equal(r, client.Port().Protocol, server.Port().Protocol)
}

func everyEndpointConnects(r *rig) {
	l, requests := r.listen()
	for _, to := range r.endpoints(l) {
		client, server, err := r.tryConnect(to, requests)
		require.NoError(r, err, "%v", to)
		assert.Equal(r, to.MTU, client.Port().MTU)
		if !server.dev.attr.IWARP && server.portAttr.Ethernet {
			assert.Equal(r, "RoCE v2", server.Port().Protocol)
			assert.Equal(r, to.Addr.Addr(), server.Port().GID.Unmap())
		}
	}
}

func queuesFill(r *rig) {
	client, server := r.connect()
	caps, target := client.Caps(), server.expose(client, ChunkSize)
	require.GreaterOrEqual(r, caps.RecvDepth, recvDepth)
	require.GreaterOrEqual(r, caps.SendDepth, leanSendDepth)
	require.LessOrEqual(r, caps.SendDepth+caps.RecvDepth, 63, "what a completion queue of 63 has room for")
	for range caps.RecvDepth {
		client.receive(Floor)
	}
	for range caps.SendDepth {
		client.post(Send{Op: OpWrite, RemoteAddr: target.Addr(), RKey: target.Key()}, Floor, pattern(10))
	}
	for range caps.RecvDepth {
		server.post(Send{Op: OpSend}, Floor, pattern(10))
		server.succeed()
	}
	// The client's completion queue now holds one for every request of both its queues.
	for range caps.SendDepth + caps.RecvDepth {
		client.succeed()
	}
}

func writeLands(r *rig) {
	client, server := r.connect()
	for _, ends := range [][2]*end{{client, server}, {server, client}} {
		from, to := ends[0], ends[1]
		target := to.expose(from, 2*ChunkSize)
		assert.Equal(r, to.dev.hasWindows(), target.NeedsBind())
		from.write(target.Addr()+ChunkSize, target.Key(), pattern(ChunkSize))
		from.succeed()
		from.sendTo(to, Floor, []byte("written"))
		assert.Equal(r, append(make([]byte, ChunkSize), pattern(ChunkSize)...), target.Bytes())
	}
}

// refused checks that a write ends the connection. On iWARP the write itself may
// complete, as it does so before the peer has seen it.
func refused(from *end, addr uint64, key uint32) {
	from.r.Helper()
	from.receive(Floor)
	from.write(addr, key, pattern(100))
	c := from.next()
	if !from.dev.attr.IWARP {
		var failed *CompletionError
		require.ErrorAs(from.r, from.Explain(c), &failed)
		assert.EqualValues(from.r, verbs.RemoteAccessError, failed.Status)
	} else if c.Status == 0 {
		assert.NotZero(from.r, from.next().Status)
	}
}

func closedKeyIsDead(r *rig) {
	client, server := r.connect()
	old := server.expose(client, ChunkSize)
	addr, key := old.Addr(), old.Key()
	server.revoke(old)
	successor := server.expose(client, ChunkSize) // probably at the same address
	refused(client, addr, key)
	assert.Equal(r, make([]byte, ChunkSize), successor.Bytes())
}

func writePastTargetIsRefused(r *rig) {
	client, server := r.connect()
	target := server.expose(client, ChunkSize)
	refused(client, target.Addr()+ChunkSize-99, target.Key())
	assert.Equal(r, make([]byte, ChunkSize), target.Bytes())
}

func poolKeyOpensNothing(r *rig) {
	client, server := r.connect()
	b := server.borrow(Slot)
	refused(client, b.Addr(), b.slab.raw.RKey())
	assert.Equal(r, make([]byte, SlotSize), b.Bytes())
}

func windowRefusesOthers(r *rig) {
	client, server := r.connect()
	target := server.expose(client, ChunkSize)
	other, otherServer := r.connect()
	if !target.NeedsBind() {
		// This is the limit that the documentation gives.
		other.write(target.Addr(), target.Key(), pattern(100))
		other.succeed()
		other.sendTo(otherServer, Floor, []byte("written"))
		assert.Equal(r, pattern(100), target.Bytes()[:100])
		return
	}
	refused(other, target.Addr(), target.Key())
	other, _ = r.connect()
	refused(other, target.Addr(), target.raw.RKey())
	assert.Equal(r, make([]byte, ChunkSize), target.Bytes())

	client.write(target.Addr(), target.Key(), pattern(100))
	client.succeed()
}

// The rig's count of pinned memory fails this if a bind outruns the teardown.
func targetClosesUnderBind(r *rig) {
	for range 10 {
		_, server := r.connect()
		target, err := server.Expose(ChunkSize, ChunkSize)
		require.NoError(r, err)
		server.targets = append(server.targets, target)
		if target.NeedsBind() {
			require.NoError(r, server.Bind(0, target))
		}
		server.close()
	}
}

func byHand(r *rig) {
	client, server, err := r.tryByHand()
	if ports, _ := r.client.Ports(r.opts.Selector); ports[0].IWARP {
		assert.Equal(r, errNoSite, err)
		return
	}
	require.NoError(r, err)
	client.sendTo(server, Chunk, pattern(ChunkSize))
	target := server.expose(client, ChunkSize)
	client.write(target.Addr(), target.Key(), pattern(ChunkSize))
	client.succeed()
	assert.Equal(r, pattern(ChunkSize), target.Bytes())

	if port := client.Port(); port.Protocol != "InfiniBand" {
		assert.Equal(r, "RoCE v2", port.Protocol)
		assert.True(r, port.GID.Is4In6(), "%v", port.GID)
	}
}

func trafficClassHolds(r *rig) {
	r.opts.TrafficClass = 0x68
	client, server := r.connect()
	ends := []*end{client, server}
	if client.dev.attr.IWARP && r.fabric == nil {
		return // It went to a socket in the kernel, where no query reaches.
	} else if !client.dev.attr.IWARP {
		client, server = r.connectByHand()
		ends = append(ends, client, server)
	}
	for i, e := range ends {
		attr, err := e.qp.Query()
		require.NoError(r, err)
		assert.Equal(r, r.opts.TrafficClass, attr.Path.TrafficClass, "end %d", i)
	}
}

func (r *rig) startDial(to Endpoint) <-chan error {
	client, err := r.own(r.client.Resolve(r.ctx, to.Addr, r.opts))
	require.NoError(r, err)
	result := make(chan error, 1)
	go func() { result <- client.Connect(r.ctx, nil, to.MTU) }()
	return result
}

func rejectedDial(r *rig) {
	l, requests := r.listen()
	result := r.startDial(r.endpoints(l)[0])
	req := await(r, requests)
	pinned, _ := r.server.Pinned()
	assert.Zero(r, pinned, "a request alone pins nothing")
	req.Reject()
	assert.ErrorIs(r, await(r, result), ErrRejected)
}

func dialToClosedListener(r *rig) {
	l, _ := r.listen()
	to := r.endpoints(l)[0]
	l.Close()
	assert.ErrorIs(r, await(r, r.startDial(to)), ErrRejected)
	_, err := l.Endpoints()
	assert.ErrorIs(r, err, verbs.ErrClosed)
}

func peerHearsOfStop(r *rig) {
	client, server := r.connect()
	failures := server.failures()
	client.receive(Floor)
	client.Stop()
	assert.Equal(r, verbs.Flushed, client.next().Status)
	assert.ErrorIs(r, await(r, failures), ErrDisconnected)
	assert.ErrorIs(r, await(r, server.failures()), ErrDisconnected, "a late listener hears too")
	assert.ErrorIs(r, server.Explain(Completion{Status: verbs.Flushed}), ErrDisconnected)
}

func proofIsCancelled(r *rig) {
	client, server := r.connect()
	require.NoError(r, server.ExpectProof())
	ctx, cancel := context.WithCancelCause(r.ctx)
	cause := errors.New("the peer said no")
	go cancel(cause)
	require.Equal(r, cause, server.Prove(ctx, false))

	// The interruption must not outlast the call.
	go client.post(Send{Op: OpSend}, Floor, pattern(10))
	server.succeed()
	client.succeed()
}

func manyConnect(r *rig) {
	const n = 40
	l, requests := r.listen()
	to := r.endpoints(l)[0]
	results := make(chan error, n)
	for range n {
		go func() {
			_, _, err := r.tryConnect(to, requests)
			results <- err
		}()
	}
	for range n {
		assert.NoError(r, <-results)
	}
}

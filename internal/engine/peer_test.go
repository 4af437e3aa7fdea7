package engine_test

import (
	"bytes"
	"context"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/engine"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/progress"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

const (
	slots    = 4
	slotSize = 512

	peerWindow = 256 << 10
)

// streamAt returns n bytes of what both ends send.
func streamAt(offset uint64, n int) []byte { return stream[offset%period:][:n] }

const period = 65521

var stream = bytes.Repeat(testbed.Bytes(1, period), 4)

// A peer is the far end of an engine, driven by hand in a synctest bubble. It
// knows the truth, so that a test can say that or something close to it.
type peer struct {
	*testing.T
	engine     *engine.Engine
	owner      owner
	fabric     *simdev.Fabric
	sim        *simdev.Host // the engine's
	host, own  *rdma.Host
	socket     *testbed.Socket
	fromSocket bytes.Buffer

	// With a pool the engine carries messages, and these stand in for the stream.
	pool          *buffer.Pool
	toSend, heard bytes.Buffer

	tailsAllowed bool

	// These are the positions of the next records, out and in.
	position, receipt uint64

	epoch          uint16
	sent, received uint64
	peerLink
}

// peerLink is what ends with a queue pair.
type peerLink struct {
	qp        *rdma.QueuePair
	in, out   *rdma.Buffer
	sink      *rdma.Target
	frames    uint64
	credits   eager.Credits
	target    rendezvous.Target
	placed    uint64 // in the target
	sunk      uint64 // in the sink
	announced bool
}

type owner struct{ failovers, ends atomic.Int32 }

func (o *owner) FailedOver(error)  { o.failovers.Add(1) }
func (o *owner) Line([]byte) error { return nil }
func (o *owner) Ended()            { o.ends.Add(1) }

// deadRails give the engine its journal, and never a tether.
type deadRails struct{}

func (deadRails) CanTether() bool { return true }

func (deadRails) Tether(context.Context, link.Port, bool) (link.Tether, path.Finding) {
	return nil, path.NoAnswer
}

// newPeer returns a peer of the first release, with no features.
func newPeer(t *testing.T, profile simdev.Profile, strict, messages bool) *peer {
	return newPeerWith(t, 0, profile, strict, messages, false)
}

func newPeerWith(t *testing.T, features wire.Features, profile simdev.Profile, strict, messages, late bool) *peer {
	p := &peer{T: t, fabric: simdev.NewFabric(), tailsAllowed: features.Has(wire.TailAtClose) && !strict}
	p.sim = p.fabric.NewHost(profile)
	p.host, p.own = rdma.NewHost(p.sim), rdma.NewHost(p.fabric.NewHost(profile))
	var socket *testbed.Socket
	p.socket, socket = testbed.Sockets(0)
	cfg := engine.Config{
		Socket: socket, Window: handshake.ByteWindow(messages), PeerWindow: peerWindow, Strict: strict,
		Features: features, Kernel: socket,
		EagerLimit: 4 << 10, Sweeper: new(progress.Sweeper), Ticker: new(progress.Ticker),
		Owner: &p.owner, Explain: handshake.Explain, PeerCause: handshake.PeerCause,
	}
	if features.Has(wire.Tethers) {
		cfg.Rails = deadRails{}
	}
	if first := p.newLink(); late {
		first.Discard() // Frames that a script sends before its move to RDMA go nowhere.
		p.epoch = 0
	} else {
		cfg.Link = first
	}
	if messages {
		p.pool = buffer.NewPool(rc.Mapper{Host: p.host})
		cfg.Messages = &message.Config{Pool: p.pool, MaxMessage: 1 << 20, EagerLimit: cfg.EagerLimit}
	}
	p.engine = engine.New(cfg)
	t.Cleanup(p.finish)
	return p
}

// finish checks that the engine lets go of everything, with no help from its peer.
func (p *peer) finish() {
	_ = p.engine.Close()
	time.Sleep(35 * time.Second)
	if p.pool != nil {
		p.pool.Close()
	}
	time.Sleep(5 * time.Second)
	assert.EqualValues(p, 1, p.owner.ends.Load())
	assert.Zero(p, p.sim.Live())
	p.engine.Abort()
	p.dropLink()
	p.own.Trim()
	for _, violation := range p.fabric.Violations() {
		if strings.HasPrefix(violation, p.sim.String()) { // The peer may misuse its own device.
			assert.Regexp(p, "found no receive|is too small", violation, "a peer that ignores credits explains only these")
		}
	}
}

func (p *peer) dropLink() {
	if p.qp != nil {
		p.qp.Stop()
		p.sink.Close()
		p.qp.Close()
		p.in.Release()
		p.out.Release()
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// newLink returns the engine's end of a proven link.
func (p *peer) newLink() *rc.Link {
	p.dropLink()
	theirs, ours := must(p.host.Sites(rdma.Selector{}, true))[0], must(p.own.Sites(rdma.Selector{}, true))[0]
	qp, identity, err := p.host.QueuePairAt(theirs, ours.Site, rdma.Options{})
	require.NoError(p, err)
	link := must(rc.New(qp))
	own, ownIdentity, err := p.own.QueuePairAt(ours, theirs.Site, rdma.Options{})
	require.NoError(p, err)
	require.NoError(p, own.ExpectProof())
	require.NoError(p, own.Join(identity))
	require.NoError(p, qp.Join(ownIdentity))
	proved := make(chan error)
	go func() { proved <- link.Prove(context.Background(), false) }()
	require.NoError(p, own.Prove(context.Background(), true))
	require.NoError(p, <-proved)

	p.epoch++
	p.peerLink = peerLink{
		qp: own, in: must(own.Borrow(rdma.Floor)), out: must(own.Borrow(rdma.Chunk)),
		sink: must(own.Expose(rdma.ChunkSize, rdma.ChunkSize)), credits: eager.NewCredits(slots, slotSize),
	}
	if p.sink.NeedsBind() {
		require.NoError(p, own.Bind(1, p.sink))
	}
	for slot := range uint64(slots) {
		p.expect(slot)
	}
	return link
}

// expect and post ignore errors, as the queue pair may have ended.
func (p *peer) expect(slot uint64) {
	_ = p.qp.Post([]rdma.Recv{{Addr: p.in.Addr() + slot*slotSize, Len: slotSize, LKey: p.in.LKey()}}, nil, nil)
}

func (p *peer) post(send rdma.Send, data []byte) {
	send.ID, send.Flags = 1, rdma.Signalled
	send.Addr, send.LKey, send.Len = p.out.Addr(), p.out.LKey(), uint32(copy(p.out.Bytes(), data))
	_ = p.qp.Post(nil, []rdma.Send{send}, nil)
	p.poll()
}

// settle lets the engine act, and checks the payload that it sends.
func (p *peer) settle(d time.Duration) {
	require.NoError(p, p.socket.SetReadDeadline(time.Now().Add(d)))
	_, _ = io.Copy(&p.fromSocket, p.socket) // until the deadline
	for p.fromSocket.Len() >= wire.RecordSize {
		var r wire.Record
		require.NoError(p, r.Parse((*[wire.RecordSize]byte)(p.fromSocket.Bytes())))
		if p.fromSocket.Len() < wire.RecordSize+int(r.Length) {
			break
		}
		if r.Type != wire.Mark {
			p.receipt += wire.RecordSize + uint64(r.Length)
		}
		switch body := p.fromSocket.Next(wire.RecordSize + int(r.Length))[wire.RecordSize:]; r.Type {
		case wire.Data:
			p.payload(r.Offset, body)
		case wire.Tail:
			require.True(p, p.tailsAllowed, "the engine sent a tail")
			if p.pool == nil {
				require.True(p, bytes.Equal(streamAt(r.Offset, len(body)), body), "the engine sent a wrong tail at offset %d", r.Offset)
			}
		case wire.Switch:
			p.sent = r.Offset
		}
	}
	p.poll()
}

func (p *peer) payload(offset uint64, body []byte) {
	if p.pool != nil {
		p.heard.Write(body)
	} else {
		require.True(p, bytes.Equal(streamAt(offset, len(body)), body), "the engine sent wrong data at offset %d", offset)
	}
	p.received = offset + uint64(len(body))
}

func (p *peer) poll() {
	for polled := make([]rdma.Completion, 1); must(p.qp.Poll(polled)) > 0; {
		if c := polled[0]; c.Status == 0 && c.ID == 0 {
			slot := p.frames % slots
			p.frames++
			p.arrived(p.in.Bytes()[slot*slotSize:][:c.Len])
			p.expect(slot)
			p.credits.Posted(slotSize)
		}
	}
}

func (p *peer) arrived(frame []byte) {
	var h wire.Header
	body, err := h.Parse(frame)
	require.NoError(p, err)
	// This fails if a lie has drawn more frames than the truth would have.
	_ = p.credits.Arrived(h.Op == wire.OpGrant, eager.Stamp{Credits: h.Credits, Grants: h.Flags.Has(wire.Grants), Size: h.SlotSize})
	switch h.Op {
	case wire.OpData:
		p.payload(uint64(h.Offset), body)
	case wire.OpTarget:
		p.target.Addr, p.target.Key, p.target.Size = wire.Target(body)
		p.placed = 0
		require.LessOrEqual(p, p.target.Size, uint32(1<<20))
	case wire.OpAnnounce:
		p.announced = true
	case wire.OpPlaced:
		p.received = uint64(h.Offset) + wire.Count(body)
		p.heard.Write(make([]byte, wire.Count(body)))
	case wire.OpWritten:
		p.received = uint64(h.Offset) + wire.Count(body)
		p.sunk += wire.Count(body)
	case wire.OpReturn:
		p.sunk = 0
	}
}

// frame returns a truthful frame. For OpWritten it makes the WRITE too.
func (p *peer) frame(op wire.Op, n int) []byte {
	room := max(p.credits.Room(), slotSize)
	stamp := p.credits.Spend(op == wire.OpGrant)
	frame := make([]byte, wire.HeaderSize)
	(&wire.Header{
		Op: op, Flags: wire.Grants.If(stamp.Grants), Credits: stamp.Credits, SlotSize: stamp.Size,
		Offset: uint32(p.sent), Ack: uint32(p.received), Limit: uint32(p.received + peerWindow),
	}).Put(frame)

	switch op {
	case wire.OpData:
		return append(frame, p.take(min(n, room-wire.HeaderSize))...)
	case wire.OpAnnounce, wire.OpPlaced:
		return wire.AppendCount(frame, uint64(n))
	case wire.OpNote:
		return (&wire.Note{Kind: wire.NoteKind(n)}).Append(frame)
	case wire.OpTarget:
		return wire.AppendTarget(frame, p.sink.Addr(), p.sink.Key(), rdma.ChunkSize)
	case wire.OpVacated:
		return wire.AppendCount(frame, p.sunk)
	case wire.OpWritten:
		if size := uint64(p.target.Size); size > 0 {
			at := p.placed % size
			n = min(n, int(size-at))
			p.placed += uint64(n)
			p.post(rdma.Send{Op: rdma.OpWrite, RemoteAddr: p.target.Addr + at, RKey: p.target.Key}, p.take(n))
		}
		return wire.AppendCount(frame, uint64(n))
	}
	return frame
}

func (p *peer) take(n int) []byte {
	if p.sent += uint64(n); p.pool != nil {
		return p.toSend.Next(n)
	}
	return streamAt(p.sent-uint64(n), n)
}

// lastFin returns the Fin of a Close, with n bytes of the stream still to come.
func (p *peer) lastFin(n int) []byte {
	p.position += wire.RecordSize
	return (&wire.Record{Type: wire.Fin, Flags: wire.Closed, Offset: p.sent + uint64(n), Ack: p.received}).Append(nil)
}

// record returns a truthful record.
func (p *peer) record(kind wire.Type, n int) []byte {
	r := wire.Record{Type: kind, Epoch: p.epoch, Offset: p.sent, Ack: p.received, Limit: p.received + peerWindow}
	var body []byte
	switch kind {
	case wire.Data:
		body = p.take(min(n, wire.MaxBody))
	case wire.Tail:
		// A stream's begins with some bytes that have been sent before.
		if p.pool == nil {
			r.Offset -= min(r.Offset, uint64(min(n, wire.MaxBody)/2))
		}
		again := int(p.sent - r.Offset)
		body = slices.Concat(streamAt(r.Offset, again), p.take(min(n, wire.MaxBody)-again))
	case wire.Switch:
		p.qp.Stop()
		r.Offset, body = p.received, streamAt(0, n%2000)
	case wire.Arrivals:
		r.Offset = p.frames
	case wire.Handshake:
		body = streamAt(0, n%100)
	case wire.Mark:
		return (&wire.Record{Type: kind, Offset: p.position, Ack: p.receipt}).Append(nil)
	}
	r.Length = uint32(len(body))
	p.position += wire.RecordSize + uint64(r.Length)
	return append(r.Append(nil), body...)
}

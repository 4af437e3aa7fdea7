package hostile

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

const (
	rogueSlots    = 4
	rogueSlotSize = 512
	rogueSeed     = 66 // of the stream that a rogue sends
)

// A rogue is a dialler that is driven by hand. Its methods keep the rules, and a
// test breaks one through its fields.
type rogue struct {
	testing.TB
	ctx     context.Context
	host    *rdma.Host
	options rdma.Options
	socket  net.Conn
	lines   *handshake.Socket
	offer   *wire.Offer

	qp       *rdma.QueuePair
	in, out  *rdma.Buffer
	received int // frames
	done     bool
	failure  atomic.Pointer[error]

	credits          eager.Credits
	withholdsCredits bool
	stream           *testbed.Stream
	acked            uint64
	limit            uint64
	target           *rendezvous.Target
	recalled         bool

	hangUp func()
}

// newRogue takes over socket, and gets as far as the listener's offer.
func newRogue(tb testing.TB, host *rdma.Host, device string, socket net.Conn) *rogue {
	return newRogueWith(tb, wire.Terms{Version: wire.Version, Window: MiB}, host, device, socket)
}

// newRogueWith is newRogue with the given terms.
func newRogueWith(tb testing.TB, terms wire.Terms, host *rdma.Host, device string, socket net.Conn) *rogue {
	return newRogueOfKind(tb, wire.KindStream, terms, host, device, socket)
}

func newRogueOfKind(tb testing.TB, kind string, terms wire.Terms, host *rdma.Host, device string, socket net.Conn) *rogue {
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	r := &rogue{
		TB: tb, ctx: ctx, host: host, options: rdma.Options{Selector: rdma.Selector{Device: device}},
		socket: socket, lines: &handshake.Socket{Conn: socket, Dialler: true},
		credits: eager.NewCredits(rogueSlots, rogueSlotSize), stream: testbed.NewStream(rogueSeed),
	}
	r.hangUp = sync.OnceFunc(func() {
		cancel()
		socket.Close()
		r.dropQueuePair()
		host.Trim()
	})
	tb.Cleanup(r.hangUp)
	require.NoError(tb, socket.SetDeadline(time.Now().Add(testbed.Patience)))

	r.sendLine(wire.Line{Hello: &wire.Hello{
		Terms: terms, Kind: kind, From: handshake.AddrPort(socket.LocalAddr()),
	}})
	r.offer = r.receiveLine().Offer
	require.NotEmpty(tb, r.offer.Endpoints, "%+v", r.offer.Refusal)
	r.limit = uint64(r.offer.Window)
	return r
}

func (r *rogue) sendLine(line wire.Line) { require.NoError(r, r.lines.Send(&line)) }

func (r *rogue) receiveLine() *wire.Line {
	line, err := r.lines.Receive()
	require.NoError(r, err)
	return line
}

func (r *rogue) dropQueuePair() {
	if r.qp != nil {
		r.qp.Stop()
		r.qp.Close()
	}
	for _, b := range []*rdma.Buffer{r.in, r.out} {
		if b != nil {
			b.Release()
		}
	}
	r.qp, r.in, r.out = nil, nil, nil
}

// requestQueuePair connects a new queue pair with the given token.
func (r *rogue) requestQueuePair(token []byte) error {
	r.dropQueuePair()
	to := r.offer.Endpoints[0]
	var err error
	r.qp, err = r.host.Resolve(r.ctx, to.Addr, r.options)
	require.NoError(r, err)
	require.NoError(r, r.qp.ExpectProof())
	return r.qp.Connect(r.ctx, wire.AppendRequest(nil, token, r.qp.Port().MTU), to.MTU)
}

// join finishes the handshake honestly.
func (r *rogue) join() *rogue {
	require.NoError(r, r.requestQueuePair(r.offer.Token))
	require.NotNil(r, r.receiveLine().Ready)
	require.NoError(r, r.qp.Prove(r.ctx, true))

	var err error
	r.in, err = r.qp.Borrow(rdma.Floor)
	require.NoError(r, err)
	r.out, err = r.qp.Borrow(rdma.Slot)
	require.NoError(r, err)
	for slot := range rogueSlots {
		require.NoError(r, r.expect(slot))
	}
	r.sendLine(wire.Line{Verdict: &wire.Verdict{}})
	require.Equal(r, &wire.Verdict{}, r.receiveLine().Verdict)

	r.qp.OnFailure(func(err error) { r.failure.Store(&err) })
	return r
}

func (r *rogue) expect(slot int) error {
	return r.qp.Post([]rdma.Recv{{Addr: r.in.Addr() + uint64(slot*rogueSlotSize), Len: rogueSlotSize, LKey: r.in.LKey()}}, nil, nil)
}

// until takes in completions until a condition holds. It polls, as that cannot
// hang on a device that flushes nothing.
func (r *rogue) until(holds func() bool) error {
	var polled [1]rdma.Completion
	for !holds() {
		n, err := r.qp.Poll(polled[:])
		switch c := polled[0]; {
		case err != nil:
		case n == 0 && r.failure.Load() != nil:
			err = *r.failure.Load()
		case n == 0:
			time.Sleep(200 * time.Microsecond)
			require.NoError(r, r.ctx.Err(), "the rogue waits in vain")
		case c.Status != 0:
			err = r.qp.Explain(c)
		case c.ID != 0:
			r.done = true
		default:
			err = r.arrived(c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *rogue) arrived(c rdma.Completion) error {
	slot := r.received % rogueSlots
	r.received++
	var h wire.Header
	body, err := h.Parse(r.in.Bytes()[slot*rogueSlotSize:][:c.Len])
	require.NoError(r, err)
	require.NoError(r, r.credits.Arrived(h.Op == wire.OpGrant, eager.Stamp{Credits: h.Credits, Grants: h.Flags.Has(wire.Grants), Size: h.SlotSize}))
	r.acked, r.limit = wire.Widen(h.Ack, r.acked), wire.Widen(h.Limit, r.limit)
	switch h.Op {
	case wire.OpTarget:
		addr, key, size := wire.Target(body)
		r.target = &rendezvous.Target{Addr: addr, Key: key, Size: size}
	case wire.OpRecall:
		r.recalled = true
	}
	if !r.withholdsCredits {
		r.credits.Posted(rogueSlotSize)
	}
	return r.expect(slot)
}

// post makes one request with the given bytes, and waits for its completion.
func (r *rogue) post(send rdma.Send, data []byte) error {
	send.ID, send.Flags, r.done = 1, rdma.Signalled, false
	send.Addr, send.LKey, send.Len = r.out.Addr(), r.out.LKey(), uint32(copy(r.out.Bytes(), data))
	if err := r.qp.Post(nil, []rdma.Send{send}, nil); err != nil {
		return err
	}
	return r.until(func() bool { return r.done })
}

// header waits for a credit, and spends it on a truthful header.
func (r *rogue) header(op wire.Op) (h wire.Header, err error) {
	if err = r.until(func() bool { return r.credits.Room() > 0 }); err == nil {
		stamp := r.credits.Spend(false)
		h = wire.Header{
			Op: op, Flags: wire.Grants.If(stamp.Grants), Credits: stamp.Credits, SlotSize: stamp.Size,
			Offset: uint32(r.stream.Offset), Limit: MiB,
		}
	}
	return h, err
}

func (r *rogue) sendRaw(h wire.Header, body []byte) error {
	frame := append(make([]byte, wire.HeaderSize), body...)
	h.Put(frame)
	return r.post(rdma.Send{Op: rdma.OpSend}, frame)
}

// send sends a frame, after lie has had its way with the header.
func (r *rogue) send(op wire.Op, body []byte, lie ...func(*wire.Header)) error {
	h, err := r.header(op)
	if err != nil {
		return err
	}
	for _, change := range lie {
		change(&h)
	}
	return r.sendRaw(h, body)
}

// next returns the stream's next bytes.
func (r *rogue) next(n int) []byte {
	p := make([]byte, n)
	_, _ = r.stream.Read(p)
	return p
}

// sendData sends up to n bytes of the stream, whatever the window says.
func (r *rogue) sendData(n int, flags wire.Flags) error {
	if err := r.until(func() bool { return r.credits.Room() > 0 }); err != nil {
		return err
	}
	n = min(n, r.credits.Room()-wire.HeaderSize)
	h, _ := r.header(wire.OpData)
	h.Flags |= flags
	return r.sendRaw(h, r.next(n))
}

// borrow announces n bytes, and returns the target.
func (r *rogue) borrow(n uint64) rendezvous.Target {
	r.target = nil
	require.NoError(r, r.send(wire.OpAnnounce, wire.AppendCount(nil, n)))
	require.NoError(r, r.until(func() bool { return r.target != nil }))
	require.NotZero(r, r.target.Size)
	return *r.target
}

func (r *rogue) write(to rendezvous.Target, data []byte) error {
	return r.post(rdma.Send{Op: rdma.OpWrite, RemoteAddr: to.Addr, RKey: to.Key}, data)
}

// sync returns once the listener has acted on every frame so far.
func (r *rogue) sync() {
	require.NoError(r, r.sendData(1, wire.AckNow))
	require.NoError(r, r.until(func() bool { return r.acked == uint64(r.stream.Offset) }))
}

// record sends a record over TCP. The listener may have hung up.
func (r *rogue) record(record wire.Record, body []byte) error {
	record.Length = max(record.Length, uint32(len(body)))
	_, err := r.socket.Write(append(record.Append(nil), body...))
	return err
}

// awaitRecord skips to the next record of a type, and returns it.
func (r *rogue) awaitRecord(want wire.Type) (record wire.Record) {
	for record.Type != want {
		var header [wire.RecordSize]byte
		_, err := io.ReadFull(r.socket, header[:])
		require.NoError(r, err)
		require.NoError(r, record.Parse(&header))
		_, err = io.CopyN(io.Discard, r.socket, int64(record.Length))
		require.NoError(r, err)
	}
	return record
}

// failOver moves to TCP honestly.
func (r *rogue) failOver() {
	require.NoError(r, r.record(wire.Record{Type: wire.Switch, Epoch: 1}, nil))
	r.awaitRecord(wire.Switch)
}

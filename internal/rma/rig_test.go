package rma

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

const (
	allRights = wire.MayRead | wire.MayWrite | wire.MayUpdate
	baseID    = 1000

	chainLength = 4
)

var errCause = errors.New("the cause")

// A caller counts how often it is woken.
type caller struct{ wakes int }

func (c *caller) Wake() { c.wakes++ }

// items holds what a Conn has sent, until the test delivers it.
type items struct {
	sent   []sentItem
	closed bool
}

type sentItem struct {
	wire.Item
	payload []byte
}

func (w *items) CanSend() bool { return !w.closed }
func (w *items) Closed() bool  { return w.closed }

func (w *items) Send(it wire.Item, payload []byte) {
	if !w.closed {
		w.sent = append(w.sent, sentItem{it, slices.Clone(payload)})
	}
}

func (w *items) tags() (all []wire.Tag) {
	for _, it := range w.sent {
		all = append(all, it.Tag)
	}
	return all
}

// A device holds its transfers until the test completes them.
type device struct {
	keys    buffer.Keys
	targets []*target // A key is an index into this.
	peer    *device
	pending []transfer

	piece   int // This is the most that one transfer takes.
	depth   int // If it is not 0, this is the most transfers under way.
	pins    bool
	full    bool
	refuses bool
	iwarp   bool

	leases, leased int // This many are held, and this many have been made.
}

type target struct {
	key         uint32
	bytes       []byte
	read, write bool
	closed      bool
}

func (*target) Addr() uint64  { return 0 }
func (t *target) Key() uint32 { return t.key }
func (t *target) Close()      { t.closed = true }

// A transfer is a copy of a chain.
type transfer struct {
	buffer.Chain
	remote [][]byte // There is one for each run.
}

// A lease counts itself among its device's.
type lease struct{ d *device }

func (l lease) Release() { l.d.leases-- }

func (d *device) Keys() *buffer.Keys { return &d.keys }
func (d *device) CanOpen() bool      { return !d.full }
func (d *device) NeedsFence() bool   { return d.iwarp }

func (*device) KeyBits(buffer.Part) int { return 0 }

func (d *device) OpenForWindow(part buffer.Part, g card.Grant) (*buffer.Key, error) {
	if d.refuses {
		return nil, card.ErrNoRoom
	}
	return d.keys.ForWindow(part, g)
}

func (d *device) open(part buffer.Part, g card.Grant) (buffer.Target, error) {
	t := &target{key: uint32(len(d.targets)), bytes: part.Bytes, read: g.Read, write: g.Write}
	d.targets = append(d.targets, t)
	return t, nil
}

func (d *device) Lease(buffer.Part, int, bool) (_ buffer.Lease, ready bool) {
	if !d.pins {
		return nil, true
	}
	d.leases++
	d.leased++
	return lease{d}, true
}

func (d *device) Room(bool) (runs, bytes int, ok bool) {
	if d.full || d.refuses || d.depth > 0 && len(d.pending) >= d.depth {
		return 0, 0, !d.refuses
	}
	return chainLength, d.piece, true
}

func (d *device) Start(c *buffer.Chain) (n int) {
	tr := transfer{Chain: *c}
	tr.Runs = slices.Clone(c.Runs)
	if c.Lease == nil {
		tr.Local = slices.Clone(c.Local)
	}
	for _, run := range c.Runs {
		tr.remote = append(tr.remote, slices.Clip(d.peer.targets[run.Remote.Key].bytes)[run.Remote.Addr:][:run.Size])
		n += run.Size
	}
	d.pending = append(d.pending, tr)
	return n
}

// move moves the transfer's bytes, and returns those that it has bounced.
func (tr *transfer) move() (fetched []byte) {
	for i, run := range tr.Runs {
		switch {
		case !tr.Read:
			copy(tr.remote[i], tr.Local[run.Local:])
		case tr.Lease != nil:
			copy(tr.Local[run.Local:], tr.remote[i])
		default:
			fetched = append(fetched, tr.remote[i]...)
		}
	}
	return fetched
}

// An end is one of two Conns that a test joins by hand.
type end struct {
	*Conn
	t      *testing.T
	peer   *end
	out    items
	device device
}

// newPair returns two ends that have no device yet.
func newPair(t *testing.T) (a, b *end) {
	newEnd := func() *end {
		e := &end{t: t, device: device{piece: 1 << 20}}
		e.Conn, e.device.keys.Open = New(&e.out, new(due.Set), baseID), e.device.open
		return e
	}
	a, b = newEnd(), newEnd()
	a.peer, b.peer, a.device.peer, b.device.peer = b, a, &b.device, &a.device
	return a, b
}

func newLinkedPair(t *testing.T) (a, b *end) {
	a, b = newPair(t)
	a.LinkAttached(&a.device, 1)
	b.LinkAttached(&b.device, 1)
	return a, b
}

// loseLink ends both devices, and drops the transfers that they had.
func (e *end) loseLink() {
	for _, side := range []*end{e, e.peer} {
		side.LinkStopped()
		side.device.pending = nil
		side.LinkEnded(errCause)
		side.Advance()
	}
}

// deliver gives the peer the oldest n items. Like the engine, it then advances.
func (e *end) deliver(n int) {
	e.t.Helper()
	for range n {
		it := e.out.sent[0]
		e.out.sent = e.out.sent[1:]
		require.NoError(e.t, e.peer.ItemArrived(&it.Item, it.payload))
		e.peer.Advance()
	}
}

// complete finishes the device's oldest n transfers.
func (e *end) complete(n int) {
	for range n {
		tr := e.device.pending[0]
		e.device.pending = e.device.pending[1:]
		e.Initiator.TransferDone(tr.move())
		e.Advance()
	}
}

// settle goes on until nothing is in flight. Items overtake transfers wherever they can.
func (e *end) settle() {
	e.t.Helper()
	e.Advance()
	for len(e.out.sent)+len(e.peer.out.sent)+len(e.device.pending) > 0 {
		e.deliver(len(e.out.sent))
		e.peer.deliver(len(e.peer.out.sent))
		e.complete(len(e.device.pending))
	}
}

// expose returns a window that the peer knows of, and its memory.
func (e *end) expose(size int, rights wire.Rights) (*Window, buffer.Part) {
	e.t.Helper()
	part := newPart(make([]byte, size))
	w, err := e.Target.Expose(part, rights)
	require.NoError(e.t, err)
	e.settle()
	return w, part
}

// A call is an operation, and the caller that submitted it.
type call struct {
	*Operation
	caller
}

func (e *end) submit(r Request) *call {
	c := new(call)
	c.Operation = e.Initiator.Submit(&r, &c.caller)
	e.advanceIfDue()
	return c
}

// advanceIfDue is what the engine does when a call unlocks.
func (e *end) advanceIfDue() {
	if e.due.Take(due.Transmit) != 0 {
		e.Advance()
	}
}

// result ends a call that must have been woken, and be free to return.
func (e *end) result(c *call) error {
	e.t.Helper()
	require.True(e.t, c.CallMayReturn())
	require.Positive(e.t, c.wakes, "the caller was never woken")
	return e.Initiator.Return(c.Operation)
}

// start submits an operation whose call returns at once.
func (e *end) start(r Request) {
	e.t.Helper()
	require.NoError(e.t, e.result(e.submit(r)))
}

// do carries an operation out in full.
func (e *end) do(r Request) (word uint64, err error) {
	e.t.Helper()
	c := e.submit(r)
	e.settle()
	word = c.Word()
	return word, e.result(c)
}

func (e *end) flushersWoken() bool { return e.due.Take(due.WakeFlushers) != 0 }

// wantIdle checks that nothing is left of any operation.
func (e *end) wantIdle() {
	e.t.Helper()
	in := &e.Initiator
	require.Nil(e.t, in.waiting.Front())
	require.Empty(e.t, in.running())
	require.Equal(e.t, schedule{givenUp: in.schedule.givenUp}, in.schedule)
	require.Equal(e.t, in.started, in.Finished())
	require.Zero(e.t, in.flushedCount)
	require.Zero(e.t, in.orderedReads)
	require.Zero(e.t, e.device.leases)
	require.Zero(e.t, in.pieces.Len())
	require.Zero(e.t, in.libraryCost)
}

func put(w *Window, offset int, data string) Request {
	return Request{Verb: wire.Put, Window: w.ID(), Offset: offset, Size: len(data), Operand: []byte(data)}
}

func get(w *Window, offset int, into []byte) Request {
	return Request{Verb: wire.Get, Window: w.ID(), Offset: offset, Size: len(into), Result: into}
}

func fetchAndOp(w *Window, reducer wire.Reducer, v uint64) Request {
	return Request{Verb: wire.GetAccumulate, Reducer: reducer, Window: w.ID(), Size: wordSize, Atomic: true, Words: [2]uint64{v}}
}

func add(w *Window, v uint64) Request { return fetchAndOp(w, wire.Sum|wire.Uint64, v) }

// inBuffer makes the operand or the result of r a buffer.
func inBuffer(r Request) Request {
	if r.Verb == wire.Get {
		r.Part = newPart(r.Result)
	} else {
		r.Part = newPart(r.Operand)
	}
	return r
}

// A mapping is memory on the heap. It is its own mapper, which only adopts.
type mapping []byte

func (mapping) Map(int) (buffer.Mapping, error)       { return nil, errors.ErrUnsupported }
func (mapping) Adopt(b []byte, _ bool) buffer.Mapping { return mapping(b) }
func (m mapping) Bytes() []byte                       { return m }
func (mapping) Close()                                {}

func newPart(b []byte) buffer.Part { return buffer.NewPool(mapping{}).Adopt(b, false) }

// retained reports whether anybody but the test holds part.
func retained(part buffer.Part) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return part.Wait(ctx) != nil
}

// pattern returns n bytes with a period that divides no piece.
func pattern(n int) string { return string(bytes.Repeat([]byte("0123456789abc"), n/13+1)[:n]) }

package message

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

const (
	eagerLimit = 100
	maxMessage = 8 << 20
	firstEpoch = 1
)

// A mapper maps memory on the heap, unless it has an error to give.
type mapper struct{ refusal error }

type mapping []byte

func (m *mapper) Map(n int) (buffer.Mapping, error)   { return make(mapping, n), m.refusal }
func (*mapper) Adopt(b []byte, _ bool) buffer.Mapping { return mapping(b) }
func (m mapping) Bytes() []byte                       { return m }
func (mapping) Close()                                {}

// A device makes keys that the rig honours when it carries placed bytes.
type device struct {
	keys       buffer.Keys
	opened     [][]byte // A key is an index into this.
	full       bool
	cannotPin  bool
	cannotOpen bool
	notYet     map[*byte]bool // If it is set, keys are still being made, and this has what they are for.
}

type target uint32

func (target) Addr() uint64  { return 0 }
func (t target) Key() uint32 { return uint32(t) }
func (target) Close()        {}

func (d *device) Keys() *buffer.Keys { return &d.keys }
func (d *device) CanOpen() bool      { return !d.full }

func (d *device) Register(buffer.Part) error {
	if d.cannotPin {
		return card.ErrNoRoom
	}
	return nil
}

func (d *device) OpenForMessage(part buffer.Part, _ int) (*buffer.Key, error) {
	if d.cannotOpen {
		return nil, card.ErrNoRoom
	}
	if d.notYet != nil {
		d.notYet[&part.Retain().Bytes[0]] = true
		return nil, card.ErrNotYet
	}
	key, _, err := d.keys.ForMessage(part)
	return key, err
}

func (d *device) open(part buffer.Part, _ card.Grant) (buffer.Target, error) {
	d.opened = append(d.opened, part.Bytes)
	return target(len(d.opened) - 1), nil
}

// An operation is an item that the parser passed on.
type operation struct {
	item    wire.Item
	payload string
}

// An end is one of two Conns that a test joins by hand.
type end struct {
	*Conn
	t          *testing.T
	peer       *end
	mapper     mapper
	device     device
	operations []operation
}

func newPair(t *testing.T) (a, b *end) {
	newEnd := func() *end {
		e, work := &end{t: t}, new(due.Set)
		pool := buffer.NewPool(&e.mapper)
		t.Cleanup(pool.Close)
		e.Conn = New(stream.New(ByteWindow, ByteWindow, work), work, Config{Pool: pool, MaxMessage: maxMessage, EagerLimit: eagerLimit})
		e.Parser.Operations, e.device.keys.Open = e, e.device.open
		e.SetDevice(&e.device, firstEpoch)
		return e
	}
	a, b = newEnd(), newEnd()
	a.peer, b.peer = b, a
	return a, b
}

func (e *end) ItemArrived(it *wire.Item, payload []byte) error {
	e.operations = append(e.operations, operation{*it, string(payload)})
	return nil
}

// carry takes the next n bytes to the peer, as a link would.
func (e *end) carry(n int) {
	e.t.Helper()
	out, to := &e.stream.Out, e.peer.stream
	for n > 0 {
		c, from := out.Next()
		k := min(n, len(c.Data)-from)
		piece := c.Data[from:][:k]
		out.SentFromChunk(k)
		e.frame(k)
		if _, place := c.Place(); c.Route() == stream.Direct {
			copy(e.peer.device.opened[place.Key][place.Plus(from).Addr:], piece)
			require.NoError(e.t, to.DeliverPlaced(k))
		} else {
			to.Deliver(piece, false)
		}
		require.NoError(e.t, to.End.Cause())
		n -= k
	}
}

// frame tells the peer of n more bytes, with a report.
func (e *end) frame(n int) {
	flags, ack, limit := e.stream.Report()
	require.NoError(e.t, e.peer.stream.Arrived(n, flags, ack, limit))
}

func (e *end) carryAll() {
	e.t.Helper()
	e.carry(e.stream.Sendable())
}

// settle carries everything both ways, and has it acknowledged.
func (e *end) settle() {
	e.t.Helper()
	e.carryAll()
	e.peer.carryAll()
	e.frame(0)
	e.peer.frame(0)
}

// send takes steps until the message is sent or must wait.
func (e *end) send(m *Outgoing, body ...[]byte) SendStatus {
	for {
		if status := e.Sender.Step(m, body); status != More {
			return status
		}
	}
}

func (e *end) sendBytes(header string, body []byte) SendStatus {
	return e.send(&Outgoing{Header: []byte(header), Size: len(body)}, body)
}

// offer offers body from a buffer, and carries the offer to the peer.
func (e *end) offer(body []byte) *Outgoing {
	e.t.Helper()
	m := &Outgoing{Header: []byte("offer"), Part: e.Pool.Adopt(body, false), Size: len(body)}
	require.Contains(e.t, []SendStatus{OfferedBriefly, Blocked}, e.send(m))
	e.carryAll()
	return m
}

// begin starts to receive the oldest message into dst, and takes the first step.
func (e *end) begin(dst *Destination) ReceiveStatus {
	e.t.Helper()
	_, _, ok := e.Receiver.Header()
	require.True(e.t, ok, "no message has begun")
	require.NoError(e.t, e.Receiver.Prepare(dst))
	return e.Receiver.Step(dst)
}

func intoSlice(n int) *Destination { return &Destination{Bytes: make([]byte, n)} }

func (e *end) intoBuffer(n int) *Destination {
	return &Destination{Part: e.Pool.Adopt(make([]byte, n), false)}
}

// wantMessage receives a message that has arrived in full.
func (e *end) wantMessage(header string, body []byte) {
	e.t.Helper()
	got, size, ok := e.Receiver.Header()
	require.True(e.t, ok, "no message has begun")
	require.Equal(e.t, header, string(got))
	dst := intoSlice(size)
	require.Equal(e.t, Received, e.begin(dst))
	require.True(e.t, bytes.Equal(body, dst.Bytes), "the body differs")
}

// wantEmpty checks that no message is left, and that each gave back all its quota.
func (e *end) wantEmpty() {
	e.t.Helper()
	_, _, ok := e.Receiver.Header()
	assert.False(e.t, ok, "a message is left")
	assert.Zero(e.t, e.Receiver.inbox.Take(make([]byte, 1)), "bytes are left")
	assert.Equal(e.t, e.peer.Sender.spent, e.Receiver.charged)
	assert.Equal(e.t, e.peer.Sender.spent, e.Receiver.freed)
}

// woken returns the callers that were woken since the last call.
func (e *end) woken() due.Work { return e.due.Take(due.WakeReader | due.WakeWriter | due.WakeAll) }

// retained reports whether anybody but the test holds part.
func retained(part buffer.Part) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return part.Wait(ctx) != nil
}

// pattern returns n bytes, none of them 0, with a period that divides no item.
func pattern(n int) []byte {
	period := make([]byte, 251)
	for i := range period {
		period[i] = byte(i + 1)
	}
	return slices.Clip(bytes.Repeat(period, n/len(period)+1)[:n])
}

package engine_test

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/rma"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// The actions of a script for a message connection. An item's second byte has its
// tag below and its mode above, and a lie flips bits of its head or arguments.
const (
	sendItem byte = iota
	claimPlaced
	switchLinks
	beginTail
	idle
	appReceive
	appSend
	appExpose
	appRevoke
	appOperate
	appEnd
	appDiscard
	appEndMessages
	itemActions
)

const windowSize = 8 << 10

// oneOffer is the bit of a script's set-up that makes the peer lack queued offers.
const oneOffer = 0x80

func itemStep(tag wire.Tag, mode, size byte) step { return step{sendItem, byte(tag) | mode<<4, size} }

// An itemPlayer is a peer of a message connection, and its application, whose
// calls run in the background so that the peer can answer them.
type itemPlayer struct {
	*peer
	onSocket bool
	inTail   bool // its items go as a tail, which never reaches its Fin
	calls    sync.WaitGroup
	busy     [itemActions]atomic.Bool
	done     [itemActions]atomic.Int32 // calls that succeeded

	memory buffer.Part // a window lies in each of its odd parts: one to read, one for anything
	ownID  uint64      // the peer's newest window

	ownBegins uint64
	offers    []uint64 // These Begins of the peer's made queued offers, which it has not settled.

	// From the engine's items.
	window, revoked, begins, spent uint64
	results                        []int
}

func playItems(t *testing.T, setup byte, steps []byte, check func(*itemPlayer)) {
	synctest.Test(t, func(t *testing.T) {
		profile := []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE()}[setup%2]
		features := wire.Supported &^ wire.Tethers
		if setup&oneOffer != 0 {
			features &^= wire.QueuedOffers
		}
		p := &itemPlayer{peer: newPeerWith(t, features, profile, false, true, false)}
		p.memory = must(p.pool.Get(5 * windowSize))
		defer p.memory.Release()
		copy(p.memory.Bytes, stream)

		for s := range slices.Chunk(steps[:min(len(steps)/stepSize, maxSteps)*stepSize], stepSize) {
			p.do(step(s))
			if s[0]&hasty == 0 {
				p.catchUp(3 * time.Millisecond)
			}
			require.LessOrEqual(t, p.sim.Live().Pinned, int64(32<<20))
		}
		p.catchUp(time.Second)
		p.engine.Abort()
		p.calls.Wait()
		for _, part := range []int{0, 1, 2, 4} {
			require.True(t, bytes.Equal(stream[part*windowSize:][:windowSize], p.memory.Bytes[part*windowSize:][:windowSize]), "part %d was written", part)
		}
		if check != nil {
			check(p)
		}
	})
}

func (p *itemPlayer) do(s step) {
	action := s[0] &^ hasty % itemActions
	switch action {
	case sendItem:
		it := p.item(wire.Tag(s[1]&15), s[1]>>4, s.size())
		head := it.Append(nil)
		head[int(s[3])%len(head)] ^= s[4]
		p.toSend.Write(append(head, streamAt(0, it.Payload)...))
		p.flush()
	case claimPlaced:
		// A head of a body, and then word that the bytes were written in place.
		p.toSend.Write((&wire.Item{Tag: wire.Body, Mode: s[1] % 2, Payload: s.size() + int(s[3])}).Append(nil))
		if p.flush(); !p.onSocket {
			p.post(rdma.Send{Op: rdma.OpSend}, p.frame(wire.OpPlaced, s.size()+int(s[4])))
			p.sent += uint64(s.size() + int(s[4]))
		}
	case switchLinks:
		if p.onSocket = !p.onSocket; p.onSocket {
			_, _ = p.socket.Write(p.record(wire.Switch, 0))
		} else if p.engine.SendLine([]byte("yes"), true) == nil {
			p.settle(time.Millisecond)
			p.engine.Rejoin(p.newLink())
		}
		p.settle(time.Millisecond)
	case beginTail:
		p.inTail = true
		_, _ = p.socket.Write(p.lastFin(1 << 40))
	case idle:
		p.catchUp(time.Duration(s[2]) * 10 * time.Millisecond)
	default:
		busy := &p.busy[action]
		if action == appDiscard {
			busy = &p.busy[appReceive] // The engine takes one of the two at a time.
		}
		if window := p.window; !busy.Swap(true) {
			p.calls.Go(func() {
				defer busy.Store(false)
				ctx, cancel := context.WithTimeout(context.Background(), time.Second>>(s[3]%16))
				defer cancel()
				if p.call(ctx, action, s, window) == nil {
					p.done[action].Add(1)
				}
			})
			synctest.Wait()
		}
	}
}

// item returns what an honest peer might send.
func (p *itemPlayer) item(tag wire.Tag, mode uint8, n int) wire.Item {
	it := wire.Item{Tag: tag, Mode: mode}
	switch tag {
	case wire.Whole:
		it.Payload, it.Aux = n, uint16(n%3)
	case wire.Begin:
		it.Args[0], it.Payload = uint64(n), n%3
		if p.ownBegins++; mode == wire.Queued {
			p.offers = append(p.offers, p.ownBegins)
		}
	case wire.Settle:
		if len(p.offers) > 0 {
			it.Args[0], p.offers = p.offers[0], p.offers[1:]
		}
	case wire.End:
	case wire.Body:
		it.Payload = n
	case wire.Room:
		it.Args[0] = p.spent
	case wire.Place:
		it.Aux, it.Args = p.epoch, [wire.MaxArgs]uint64{p.begins, p.sink.Addr(), uint64(p.sink.Key())}
	case wire.Open:
		p.ownID++
		it.Args[0], it.Args[1] = p.ownID, rdma.ChunkSize
	case wire.Key:
		it.Aux, it.Args = p.epoch, [wire.MaxArgs]uint64{p.ownID, p.sink.Addr(), uint64(p.sink.Key())}
	case wire.Revoke:
		it.Args[0] = p.ownID
	case wire.Revoked:
		it.Args[0] = p.revoked
	case wire.Do:
		n = (n + 7) &^ 7
		it.Args = [wire.MaxArgs]uint64{p.window, 64, uint64(n)}
		it.Payload = map[wire.Verb]int{wire.Put: n, wire.Accumulate: n, wire.GetAccumulate: n, wire.Swap: 16}[wire.Verb(mode)]
	case wire.Done:
		if len(p.results) > 0 {
			it.Payload, p.results = p.results[0], p.results[1:]
		}
	default:
		it.Tag = wire.Abort
	}
	return it
}

// flush sends the items, unless the engine gives no credit for them.
func (p *itemPlayer) flush() {
	for waits := 0; p.toSend.Len() > 0 && waits < 3; waits++ {
		switch {
		case p.inTail:
			_, _ = p.socket.Write(p.record(wire.Tail, p.toSend.Len()))
		case p.onSocket:
			_, _ = p.socket.Write(p.record(wire.Data, p.toSend.Len()))
		case p.credits.Room() > 0:
			frame := p.frame(wire.OpData, p.toSend.Len())
			frame[1] |= byte(wire.MoreWaiting)
			p.post(rdma.Send{Op: rdma.OpSend}, frame)
			waits = 0
		default:
			p.settle(3 * time.Millisecond)
		}
	}
}

// catchUp acknowledges and takes in what the engine sends, until it falls silent.
func (p *itemPlayer) catchUp(first time.Duration) {
	for wait := first; ; wait = 3 * time.Millisecond {
		frames, received := p.frames, p.received
		if p.settle(wait); frames == p.frames && received == p.received {
			break
		}
		_, _ = p.socket.Write(p.record(wire.Update, 0))
		switch {
		case p.onSocket:
		case p.announced && p.credits.Room() > 0:
			// With no target, every item comes as payload.
			p.announced = false
			frame := p.frame(wire.OpTarget, 0)
			p.post(rdma.Send{Op: rdma.OpSend}, wire.AppendTarget(frame[:wire.HeaderSize], 0, 0, 0))
		case eager.Next(&p.credits, new(eager.Window), false) == eager.Grant:
			p.post(rdma.Send{Op: rdma.OpSend}, p.frame(wire.OpGrant, 0))
		case p.credits.Room() > 0 && received != p.received:
			p.post(rdma.Send{Op: rdma.OpSend}, p.frame(wire.OpUpdate, 0))
		}
	}

	var it wire.Item
	for p.heard.Len() >= wire.ItemSize && it.Parse(p.heard.Bytes()) == nil && p.heard.Len() >= wire.ItemSize+it.ArgsSize()+it.Payload {
		it.ParseArgs(p.heard.Next(wire.ItemSize + it.ArgsSize() + it.Payload)[wire.ItemSize:])
		switch it.Tag {
		case wire.Whole:
			p.spent += uint64(it.Payload)
		case wire.Begin:
			p.begins++
		case wire.Open:
			p.window = it.Args[0]
		case wire.Revoke:
			p.revoked = it.Args[0]
		case wire.Do:
			n := int(it.Args[2])
			p.results = append(p.results, map[wire.Verb]int{wire.Get: n, wire.GetAccumulate: n, wire.Swap: 8}[wire.Verb(it.Mode)])
		}
	}
}

func (p *itemPlayer) call(ctx context.Context, action byte, s step, window uint64) error {
	part := must(p.pool.Get(s.size()))
	defer part.Release()
	switch action {
	case appReceive:
		size, got, err := p.engine.Messages.Receive(ctx, func(_ []byte, size int) (message.Destination, error) {
			assert.LessOrEqual(p, size, 1<<20)
			switch s[1] % 3 {
			case 0:
				return message.Destination{Own: true}, nil
			case 1:
				return message.Destination{Part: must(p.pool.Get(size + 1))}, nil
			}
			return message.Destination{Bytes: make([]byte, size)}, nil
		})
		if got.Valid() {
			assert.Len(p, got.Bytes, size)
		}
		got.Release()
		return err
	case appSend:
		if s[1]%2 == 0 {
			return p.engine.Messages.Send(ctx, &message.Outgoing{Size: s.size()}, [][]byte{part.Bytes}, false)
		}
		out := &message.Outgoing{Part: part, Size: s.size()}
		if err := p.engine.Messages.Send(ctx, out, nil, false); out.Offer == nil {
			return err
		}
		return p.engine.Messages.AwaitOffer(ctx, out.Offer)
	case appDiscard:
		return p.engine.Messages.Discard(ctx)
	case appEndMessages:
		return p.engine.Messages.CloseWrite()
	case appExpose:
		at, rights := 1, wire.MayRead
		if s[1]%2 == 1 {
			at, rights = 3, wire.MayRead|wire.MayWrite|wire.MayUpdate
		}
		_, err := p.engine.Messages.Expose(ctx, p.memory.Cut(at*windowSize, (at+1)*windowSize), rights)
		return err
	case appRevoke:
		return p.engine.Messages.Revoke(ctx, window)
	case appOperate:
		o := &rma.Request{Verb: wire.Put, Window: uint64(s[4]%3 + 1), Size: s.size(), Operand: part.Bytes}
		if s[1]&1 != 0 {
			o.Verb, o.Operand, o.Result = wire.Get, nil, part.Bytes
		}
		if s[1]&2 != 0 {
			o.Part = part
		}
		if s[1]&4 != 0 {
			return p.batch(ctx, o, part)
		}
		if _, err := p.engine.Messages.Do(ctx, o); err != nil {
			return err
		}
		return p.engine.Messages.Flush(ctx)
	}
	return p.engine.Close()
}

// batch moves the last and the first third of part. The peer must not reach the middle one.
func (p *itemPlayer) batch(ctx context.Context, r *rma.Request, part buffer.Part) error {
	third := len(part.Bytes) / 3
	middle := part.Bytes[third : 2*third]
	copy(middle, stream)
	r.Part = part
	r.Batch([]rma.Segment{{Local: 2 * third, Size: third}, {}, {Remote: third / 2, Size: third}})
	_, err := p.engine.Messages.Do(ctx, r)
	assert.True(p, bytes.Equal(stream[:third], middle), "a batch wrote outside its segments")
	return err
}

// itemScripts are honest, so each of the application's calls succeeds.
var itemScripts = [][]step{
	{itemStep(wire.Whole, 0, 9), {appReceive, 2}, {appReceive, 0}, itemStep(wire.Begin, 0, 30), itemStep(wire.Body, 0, 10),
		itemStep(wire.Abort, 0, 0), {switchLinks}, itemStep(wire.Begin, 0, 30), itemStep(wire.Body, 0, 30)},
	{{appReceive, 1}, itemStep(wire.Begin, 1, 99), {claimPlaced, 0, 99}, {appReceive, 0}, itemStep(wire.Begin, 1, 99),
		{switchLinks}, itemStep(wire.Body, 0, 99), {switchLinks}, {idle, 0, 200}},
	{{appSend, 0, 9}, itemStep(wire.Room, 0, 0), {appSend, 1, 99}, itemStep(wire.Place, 1, 0), {appSend, 1, 99}, itemStep(wire.Place, 0, 0)},
	{{appExpose, 0}, itemStep(wire.Do, 2, 9), {appExpose, 1}, itemStep(wire.Do, 1, 9), itemStep(wire.Do, 4, 9), {switchLinks},
		itemStep(wire.Do, 5, 1), itemStep(wire.Do, 6, 0), {appRevoke}, itemStep(wire.Revoked, 0, 0), itemStep(wire.Do, 3, 1)},
	{itemStep(wire.Open, 7, 0), {appOperate, 1, 9}, itemStep(wire.Done, 0, 0), itemStep(wire.Key, 0, 0), {appOperate, 2, 99},
		{appOperate, 0, 9}, itemStep(wire.Revoke, 0, 0), {appEnd}},
	{{appReceive, 1}, itemStep(wire.Begin, 1, 99), {beginTail}, itemStep(wire.Body, 0, 99), itemStep(wire.Whole, 0, 9), {appReceive, 2}},
	{itemStep(wire.Open, 7, 0), {appOperate, 5, 30}, itemStep(wire.Done, 0, 0), itemStep(wire.Done, 0, 0), itemStep(wire.Key, 0, 0),
		{appOperate, 4, 99}, {switchLinks}, {appOperate, 4, 30}, itemStep(wire.Done, 0, 0), itemStep(wire.Done, 0, 0)},
	{itemStep(wire.Begin, wire.Queued, 99), itemStep(wire.Begin, wire.Queued, 90), itemStep(wire.Whole, 0, 9), {appReceive, 1},
		itemStep(wire.Settle, wire.Asked, 0), {claimPlaced, wire.OfOffer, 99}, {appDiscard}, itemStep(wire.Settle, wire.Dropped, 0), {appDiscard}},
	{itemStep(wire.Begin, wire.Queued, 30), itemStep(wire.Begin, wire.Queued, 99), itemStep(wire.Begin, wire.Queued, 40), {appReceive, 2},
		itemStep(wire.Settle, wire.Pushed, 0), itemStep(wire.Body, wire.OfOffer, 30), {switchLinks}, itemStep(wire.Settle, wire.Withdrawn, 0),
		itemStep(wire.End, 0, 0), itemStep(wire.Settle, wire.Forced, 0), itemStep(wire.Body, wire.OfOffer, 40), {appReceive, 0}},
	{{appSend, 1, 99}, itemStep(wire.Place, wire.Declined, 0), {appSend, 1, 99}, {idle, 0, 20}, {appEndMessages}},
}

func TestItemScriptsAreHonest(t *testing.T) {
	for i, steps := range itemScripts {
		playItems(t, byte(i), script(steps...), func(p *itemPlayer) {
			var calls, done [itemActions]int32
			for _, s := range steps {
				if s[0] >= appReceive {
					calls[s[0]]++
					done[s[0]] = p.done[s[0]].Load()
				}
			}
			require.Equal(p, calls, done, "script %d", i)
			require.EqualValues(p, p.sent, p.engine.Stats().Received, "script %d", i)
		})
	}
}

// FuzzItems lies in the items of a message connection. Nothing may panic, hang or
// leak, and no byte may change outside the window that is open to writes.
func FuzzItems(f *testing.F) {
	for i, steps := range itemScripts {
		for at, s := range steps {
			f.Add(byte(i+at), script(slices.Replace(slices.Clone(steps), at, at+1, s.flip(byte(4*at), 0x41))...))
		}
		f.Add(byte(i)|oneOffer, script(steps...))
	}
	f.Fuzz(func(t *testing.T, setup byte, steps []byte) { playItems(t, setup, steps, nil) })
}

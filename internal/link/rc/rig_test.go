package rc

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/rdma"
)

const eagerLimit = 32 << 10

// An end is one of two links on a simulated device. Once they are connected, the test's
// goroutine does all that their engines would.
type end struct {
	*Link
	t      *testing.T
	peer   *end
	fabric *simdev.Fabric
	sim    *simdev.Host
	host   *rdma.Host
	pool   *buffer.Pool

	stream   *stream.Stream
	reader   *stream.Reader
	work     due.Set
	counters link.Counters
	events   chan func() // These are waiting for the engine's lock.
	fetched  []string    // There is one for each transfer that is done.

	holdsSends bool // Completions of the send queue go to held, as if they were late.
	held       []rdma.Completion
	released   bool
}

// simulate runs test on two attached links, in virtual time. The device must see no
// misuse, and have nothing left on it afterwards.
func simulate(t *testing.T, profile simdev.Profile, test func(t *testing.T, a, b *end)) {
	simulateUnattached(t, profile, func(t *testing.T, a, b *end) {
		a.attach()
		b.attach()
		test(t, a, b)
	})
}

func onMLX5(t *testing.T, test func(t *testing.T, a, b *end)) { simulate(t, simdev.MLX5(), test) }

func onEachDevice(t *testing.T, test func(t *testing.T, a, b *end)) {
	for _, profile := range simdev.Profiles() {
		if !profile.NoRC {
			t.Run(profile.Name, func(t *testing.T) { simulate(t, profile, test) })
		}
	}
}

func simulateUnattached(t *testing.T, profile simdev.Profile, test func(t *testing.T, a, b *end)) {
	synctest.Test(t, func(t *testing.T) {
		fabric := simdev.NewFabric()
		a, b := newEnd(t, fabric, profile), newEnd(t, fabric, profile)
		a.peer, b.peer = b, a
		connect(a, b)
		t.Cleanup(func() {
			a.tearDown()
			b.tearDown()
			time.Sleep(time.Minute) // Pools and hosts let go by themselves.
			assert.Empty(t, fabric.Violations())
			assert.Zero(t, a.sim.Live())
			assert.Zero(t, b.sim.Live())
		})
		test(t, a, b)
	})
}

func newEnd(t *testing.T, fabric *simdev.Fabric, profile simdev.Profile) *end {
	e := &end{t: t, fabric: fabric, sim: fabric.NewHost(profile), events: make(chan func(), 1)}
	e.host = rdma.NewHost(e.sim)
	e.pool = buffer.NewPool(Mapper{e.host})
	e.stream = stream.New(stream.MaxWindow, stream.MaxWindow, &e.work)
	e.reader = stream.NewReader(e.stream)
	return e
}

func connect(a, b *end) {
	t, ctx := a.t, a.t.Context()
	requests := make(chan *rdma.Request, 1)
	listener := b.host.Listen(0, rdma.Options{}, func(r *rdma.Request) { requests <- r })
	defer listener.Close()
	endpoints, err := listener.Endpoints()
	require.NoError(t, err)
	to := endpoints[0]

	a.adopt(a.host.Resolve(ctx, to.Addr, rdma.Options{}))
	dialled := make(chan error, 1)
	go func() { dialled <- a.qp.Connect(ctx, nil, to.MTU) }()
	b.adopt((<-requests).QueuePair())
	require.NoError(t, b.qp.Accept(ctx, to.MTU))
	require.NoError(t, <-dialled)
	go func() { dialled <- a.Prove(ctx, true) }()
	require.NoError(t, b.Prove(ctx, false))
	require.NoError(t, <-dialled)
}

func (e *end) adopt(qp *rdma.QueuePair, err error) {
	require.NoError(e.t, err)
	e.Link, err = New(qp)
	require.NoError(e.t, err)
}

func (e *end) attach() {
	e.Attach(link.Conn{
		Stream: e.stream, Due: &e.work, Counters: &e.counters, EagerLimit: eagerLimit,
		Locked:       func(f func()) { e.events <- f },
		TransferDone: func(fetched []byte) { e.fetched = append(e.fetched, string(fetched)) },
	})
}

func (e *end) tearDown() {
	if !e.released {
		e.released = true
		e.StopSending()
		e.Disconnect()
		e.Destroy()
		e.Release()
	}
	e.stream.Release()
}

// poll processes one batch of completions, and reports whether there was any.
func (e *end) poll() bool {
	found := e.Poll()
	if a := &e.arrivals; e.holdsSends {
		a.polled = len(slices.DeleteFunc(a.completions[:a.polled], func(c rdma.Completion) bool {
			if c.ID != 0 {
				e.held = append(e.held, c)
			}
			return c.ID != 0
		}))
	}
	e.Process(false)
	return found
}

// complete processes completions that were held, in the order given.
func (e *end) complete(held ...rdma.Completion) {
	for _, c := range held {
		e.arrivals.completions[0], e.arrivals.polled = c, 1
		e.Process(false)
	}
}

// settle lets both links work until neither has anything to do. Neither may fail.
func (e *end) settle() {
	e.t.Helper()
	for busy := true; busy; {
		e.Transmit()
		e.peer.Transmit()
		found, peerFound := e.poll(), e.peer.poll()
		busy = found || peerFound
	}
	for _, side := range []*end{e, e.peer} {
		require.NoError(e.t, side.failure)
		require.NoError(e.t, side.stream.End.Cause())
	}
}

// write appends p, as a Write of that size would.
func (e *end) write(p []byte) { e.stream.Out.Append(p, len(p) > eagerLimit) }

// deliverAll sends p, and has the peer read and acknowledge it.
func (e *end) deliverAll(p []byte) {
	e.t.Helper()
	e.write(p)
	e.stream.Out.AskAck()
	e.settle()
	e.peer.wantRead(p)
}

// wantRead checks all the bytes that are stored.
func (e *end) wantRead(want []byte) {
	e.t.Helper()
	p := make([]byte, len(want)+1)
	e.reader.Begin(p)
	defer e.reader.End()
	require.Equal(e.t, len(want), len(p)-e.reader.Room())
	require.True(e.t, bytes.Equal(want, p[:len(want)]), "the bytes differ")
}

// slowTicks passes n slow ticks, and lets the peer answer each.
func (e *end) slowTicks(n int) {
	e.t.Helper()
	for range n {
		e.SlowTick()
		e.settle()
	}
}

// press makes the host short of memory, until the virtual clock moves.
func (e *end) press() {
	_, err := e.qp.Expose(1<<30, 1<<30)
	require.Error(e.t, err)
	require.True(e.t, e.host.Pressed())
}

func (e *end) refuseRegistrations() { e.sim.Fail("Register", nil, -1) }

// pinned returns what the host keeps pinned when it has given back all that it can.
func (e *end) pinned() int64 {
	e.host.Trim()
	return e.sim.Live().Pinned
}

func (e *end) takeDue() due.Work { return e.work.Take(^due.Work(0)) }

// newPart returns a buffer with a copy of p. It is released when the test ends.
func (e *end) newPart(p []byte) buffer.Part {
	part, err := e.pool.Get(len(p))
	require.NoError(e.t, err)
	copy(part.Bytes, p)
	e.t.Cleanup(part.Release)
	return part
}

// announce sends a frame, as an item that names a key would, and returns the key's place.
func (e *end) announce(key *buffer.Key) buffer.Remote {
	e.t.Helper()
	require.NotNil(e.t, key)
	e.t.Cleanup(key.Done)
	e.deliverAll([]byte("key"))
	return key.Remote()
}

// expose opens a copy of p to the peer's device.
func (e *end) expose(p []byte) ([]byte, buffer.Remote) {
	part := e.newPart(p)
	return part.Bytes, e.announce(e.windowKey(part))
}

func (e *end) windowKey(part buffer.Part) *buffer.Key {
	key, err := e.OpenForWindow(part, card.Grant{Read: true, Write: true})
	require.NoError(e.t, err)
	return key
}

func (e *end) messageKey(part buffer.Part, size int) *buffer.Key {
	key, err := e.OpenForMessage(part, size)
	require.NoError(e.t, err)
	return key
}

// retained reports whether anybody but the test holds part.
func retained(part buffer.Part) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return part.Wait(ctx) != nil
}

// pattern returns n bytes, none of them 0, with a period that divides no frame.
func pattern(n int) []byte {
	period := make([]byte, 251)
	for i := range period {
		period[i] = byte(i + 1)
	}
	return bytes.Repeat(period, n/len(period)+1)[:n]
}

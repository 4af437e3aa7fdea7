package failover

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

var railFaults = flag.Int("rail-faults", 3, "how many faults two guests' rails go through; 16 tries each kind on each rail of each guest")

// railEnds are one guest's ends of a stream and a message connection, whose sockets run
// over the first of two rails.
type railEnds struct {
	*rig.GuestRails
	stream   net.Conn
	messages *conn.MessageConn
	flows    []*flow // These are of the stream, of messages, and of batches.
}

func startFlowsOn(g *rig.GuestRails) *railEnds {
	c := &railEnds{GuestRails: g, stream: g.Connect(), messages: g.ConnectMessages()}
	batches := c.startBatches() // Its handle must be the first message.
	c.flows = []*flow{startFlow(c.stream, g.Host), c.startMessages(), batches}
	return c
}

func (c *railEnds) alloc(n int) conn.Buffer {
	b, err := c.Party.Alloc(n)
	require.NoError(c, err)
	return b
}

func (f *flow) moved(n int, began time.Time) {
	f.longestPause.Store(max(f.longestPause.Load(), int64(time.Since(began))))
	f.received.Add(int64(n))
}

// repeat counts each step as n bytes, until a step fails or the flow is stopping.
func (f *flow) repeat(n int, step func(i int) error) error {
	for i := 0; !f.stopping.Load(); i++ {
		began := time.Now()
		if err := step(i); err != nil {
			return err
		}
		f.moved(n, began)
		time.Sleep(10 * time.Millisecond) // The commands need a processor too.
	}
	return nil
}

func startSteps(run func(*flow) error) *flow {
	f := &flow{ended: make(chan struct{})}
	go func() {
		defer close(f.ended)
		f.err = run(f)
	}()
	return f
}

// startBatches writes the peer's window and reads it back, with new bytes each time.
func (c *railEnds) startBatches() *flow {
	const pieces, size = 8, 16 * KiB
	ctx := c.Context()
	window, err := c.messages.Expose(ctx, c.alloc(pieces*size), conn.MayGet|conn.MayPut)
	require.NoError(c, err)
	encoded, err := window.Handle().MarshalBinary()
	require.NoError(c, errors.Join(err, c.messages.Send(ctx, encoded)))
	_, err = c.messages.ReceiveInto(ctx, encoded)
	var peer conn.Handle
	require.NoError(c, errors.Join(err, peer.UnmarshalBinary(encoded)))

	out, back, segments := c.alloc(pieces*size), c.alloc(pieces*size), rig.Scattered(pieces, size)
	return startSteps(func(f *flow) error {
		err := f.repeat(pieces*size, func(i int) error {
			_, _ = testbed.NewStream(i).Read(out.Bytes())
			err := errors.Join(c.messages.PutBatch(ctx, peer, out, segments), c.messages.GetBatch(ctx, peer, back, segments))
			return errors.Join(err, rig.CheckBytes(back.Bytes(), i, pieces*size))
		})
		return errors.Join(err, out.Release(), back.Release())
	})
}

// startMessages sends bodies that are by turns copied and placed. An empty one is the last.
func (c *railEnds) startMessages() *flow {
	ctx, sizeOf := c.Context(), func(i int) int { return []int{64, 100 * KiB}[i%2] }
	send := func(i int) error {
		body, err := c.Party.Alloc(sizeOf(i))
		if err != nil {
			return err
		}
		_, _ = testbed.NewStream(i).Read(body.Bytes())
		return c.messages.SendBuffer(ctx, nil, body)
	}
	return startSteps(func(f *flow) error {
		return rig.All(
			func() error { return errors.Join(f.repeat(0, send), c.messages.Send(ctx)) },
			func() error {
				for i := 0; ; i++ {
					began := time.Now()
					body, err := c.messages.Receive(ctx)
					if err != nil || len(body.Bytes()) == 0 {
						return errors.Join(err, body.Release())
					}
					if err := errors.Join(rig.CheckBytes(body.Bytes(), i, sizeOf(i)), body.Release()); err != nil {
						return err
					}
					f.moved(sizeOf(i), began)
				}
			})
	})
}

// expect waits until each flow has moved on, and returns their longest pauses since the last call.
func (c *railEnds) expect() (pauses []time.Duration) {
	for _, f := range c.flows {
		pauses = append(pauses, f.expect(c, 200*KiB))
	}
	return pauses
}

// await waits until both connections are on a rail, or on TCP if that is -1.
func (c *railEnds) await(what string, rail int) {
	c.flows[0].until(c, "the stream "+what, func() bool { return c.RailOf(rig.InfoOf(c, c.stream)) == rail })
	c.flows[1].until(c, "the message connection "+what, func() bool { return c.RailOf(c.messages.Info()) == rail })
}

func (c *railEnds) stop() {
	testbed.Meet(c, "stopping")
	for _, f := range c.flows {
		f.stopping.Store(true)
	}
	for _, f := range c.flows {
		require.NoError(c, f.wait())
	}
}

func TestTwoHostsHandOverBetweenRails(t *testing.T) {
	rig.OnGuestRails(t, conn.Config{}, func(g *rig.GuestRails) {
		front, back := g.Links[0], g.Links[1]
		faults := []testbed.Fault{back.Drop(0), front.Down(), back.Remove(), front.Isolate(), back.Down(), front.Remove(), back.Isolate(), front.Drop(0)}
		g.Afresh("each in turn", rig.Strict, func(g *rig.GuestRails) { harmRailsInTurn(g, 1, *railFaults, faults) })
		g.Afresh("both cut", conn.Config{}, cutBothRails)
	})
}

// The connections begin on soft-RoCE, which TCP has reached. Their tethers take soft-iWARP too.
func TestTwoHostsHandOverToIWARPAndBack(t *testing.T) {
	roce, _ := testbed.LinkOf("rxe0")
	iwarp, _ := testbed.LinkOf("siw0")
	g := &rig.GuestRails{T: t, Host: testbed.Host(t), Links: [2]testbed.GuestLink{roce, iwarp}}
	g.Afresh("each in turn", rig.Strict, func(g *rig.GuestRails) { harmRailsInTurn(g, 0, 2, []testbed.Fault{roce.Isolate(), iwarp.Remove()}) })
}

// harmRailsInTurn takes faults of the two rails by turns, from the rail first on. Each strikes
// the rail that the one before has driven the connections to, so each move is to a rail that
// has just been repaired.
func harmRailsInTurn(g *rig.GuestRails, first, steps int, faults []testbed.Fault) {
	c := startFlowsOn(g)
	for step := range steps {
		fault, sound, host := faults[step%len(faults)], (first+step+1)%2, 1+(step%len(faults)/2+step/len(faults))%2
		if step > 0 {
			time.Sleep(1500 * time.Millisecond) // A listener finds a repaired port within a second.
		}
		c.expect()
		testbed.Meet(g, fmt.Sprint("flowing", step))
		mend := g.Inflict(fault, host)
		c.await("is on the sound rail", sound)
		g.Logf("%s of %s on guest %d: the stream, messages and batches paused for %v", fault.Name, g.Links[1-sound].Device, host, c.expect())
		testbed.Meet(g, fmt.Sprint("moved", step))
		mend()
		testbed.Meet(g, fmt.Sprint("mended", step))
	}
	c.stop()

	assert.Zero(g, g.Party.Stats().Total.TCP)
	for _, stats := range []conn.ConnStats{rig.StatsOf(g, c.stream), c.messages.Stats()} {
		assert.GreaterOrEqual(g, stats.Failovers, int64(steps-1)) // It may have begun on the first fault's sound rail.
	}
	assert.Positive(g, c.messages.Stats().OneSided.Bytes)
	assert.Positive(g, c.messages.Stats().Direct.Bytes)
}

func cutBothRails(g *rig.GuestRails) {
	c := startFlowsOn(g)
	c.expect()
	testbed.Meet(g, "flowing")
	g.Inflict(g.Links[0].Drop(0), 1)
	mend := g.Inflict(g.Links[1].Drop(0), 1)
	c.await("is on TCP", -1)
	g.Logf("the stream, messages and batches paused for %v", c.expect())
	testbed.Meet(g, "on TCP")
	mend()
	c.await("is on the repaired rail", 1)
	c.expect()
	c.stop()
}

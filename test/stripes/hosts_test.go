package stripes

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
)

const guestSize = 2 * MiB

// A guestEnd is one guest's end of a connection over two rails. Guest 2 drives the traffic,
// and guest 1 does as its messages say.
type guestEnd struct {
	*rig.GuestRails
	ctx    context.Context
	c      *conn.MessageConn
	memory conn.Buffer // At guest 1 it is the window, and the place of bodies.
	window conn.Handle
	seed   byte
}

// Guest 2's messages have one of these as their header, and then a seed.
const (
	checkWindow byte = iota
	checkBody
	rest
)

func newGuestEnd(g *rig.GuestRails) *guestEnd {
	ctx, cancel := context.WithTimeout(g.Context(), 4*testbed.Patience)
	e := &guestEnd{GuestRails: g, ctx: ctx, c: g.ConnectMessages()}
	var err error
	e.memory, err = g.Party.Alloc(guestSize)
	require.NoError(g, err)
	g.Cleanup(func() {
		cancel()
		assert.NoError(g, e.memory.Release())
	})
	if g.Host == 1 {
		w, err := e.c.Expose(ctx, rig.Whole(e.memory), conn.MayGet|conn.MayPut)
		require.NoError(g, err)
		encoded, err := w.Handle().MarshalBinary()
		require.NoError(g, errors.Join(err, e.c.Send(ctx, encoded)))
		return e
	}
	encoded, err := e.c.Receive(ctx)
	require.NoError(g, err)
	require.NoError(g, errors.Join(e.window.UnmarshalBinary(encoded.Bytes()), encoded.Release()))
	return e
}

// drive runs f at guest 2, while guest 1 serves it.
func (e *guestEnd) drive(f func()) {
	e.Helper()
	if e.Host == 2 {
		f()
		require.NoError(e, e.tell(rest, 0))
		return
	}
	for {
		var header []byte
		body, err := e.c.ReceiveBuffer(e.ctx, func(h []byte, n int) conn.Buffer {
			header = slices.Clone(h)
			return e.memory.Slice(0, n)
		})
		require.NoError(e, errors.Join(err, body.Release()))
		if header[0] != rest {
			require.True(e, isFilled(e.memory.Bytes(), header[1]), "wrong data, of kind %d", header[0])
		}
		require.NoError(e, e.c.Send(e.ctx, nil))
		if header[0] == rest {
			return
		}
	}
}

// tell sends a message with a body of n bytes, and waits for the reply.
func (e *guestEnd) tell(what byte, n int) error {
	if err := e.c.SendBuffer(e.ctx, []byte{what, e.seed}, e.memory.Slice(0, n)); err != nil {
		return err
	}
	_, err := e.c.ReceiveInto(e.ctx, nil)
	return err
}

// A mark in each KiB shows a piece that is missing or astray, and costs an emulated processor little.
func mark(at int, seed byte) byte { return seed + byte(at/KiB) + byte(at/(64*KiB))*7 }

func isFilled(p []byte, seed byte) bool {
	for at := 0; at < len(p); at += KiB {
		if p[at] != mark(at, seed) || p[at+KiB-1] != seed {
			return false
		}
	}
	return true
}

func (e *guestEnd) refill() {
	e.seed++
	for at, p := 0, e.memory.Bytes(); at < len(p); at += KiB {
		p[at], p[at+KiB-1] = mark(at, e.seed), e.seed
	}
}

var guestSegments = func() (segments []conn.Segment) {
	for _, s := range rig.Scattered(guestSize/(64*KiB), 64*KiB) {
		segments = append(segments, conn.Segment{Local: s.Remote, Remote: s.Remote, Size: s.Size})
	}
	return segments
}()

func (e *guestEnd) put() error {
	e.refill()
	return errors.Join(e.c.PutBatch(e.ctx, e.window, e.memory, guestSegments), e.tell(checkWindow, 0))
}

// get reads back what was last put or sent.
func (e *guestEnd) get() error {
	clear(e.memory.Bytes())
	err := e.c.GetBatch(e.ctx, e.window, e.memory, guestSegments)
	if err == nil && !isFilled(e.memory.Bytes(), e.seed) {
		err = errors.New("wrong data from GetBatch")
	}
	return err
}

func (e *guestEnd) send() error {
	e.refill()
	return e.tell(checkBody, guestSize)
}

// share returns how much of move's bytes the further rail's device has carried.
func (e *guestEnd) share(move func() error) float64 {
	e.Helper()
	before := rig.SentByDevice(e.Party.Transport)
	require.NoError(e, move())
	var all, first int64
	for device, sent := range rig.SentByDevice(e.Party.Transport) {
		all += sent - before[device]
		if device == e.c.Info().Device {
			first = sent - before[device]
		}
	}
	return float64(all-first) / float64(all)
}

// widen moves bytes until a further rail carries some of each kind.
func (e *guestEnd) widen(moves ...func() error) {
	e.Helper()
	for _, move := range moves {
		for began := time.Now(); e.share(move) == 0; {
			require.Less(e, time.Since(began), testbed.Patience, "still %v", e.c.Info().Rails)
		}
	}
	require.Len(e, e.c.Info().Rails, 2)
}

func (e *guestEnd) sharesEvenly(moves map[string]func() error) {
	for name, move := range moves {
		share := e.share(func() error { return rig.InParallel(3, 1, func(int) error { return move() }) })
		e.Logf("%s: %.0f%% on the further rail", name, 100*share)
		assert.InDelta(e, 0.5, share, 0.1, name)
	}
}

// outlives keeps checked traffic going while guest 1 suffers a fault on the further rail.
func (e *guestEnd) outlives(fault testbed.Fault) {
	point := func(name string) { testbed.Meet(e, fault.Name+" "+name) }
	mend := func() {}
	var harmed atomic.Bool
	inflicted := rig.Start(func() error {
		point("due")
		mend = e.Inflict(fault, 1)
		point("caused")
		harmed.Store(true)
		return nil
	})
	e.drive(func() {
		var longest time.Duration
		for over := false; !over; {
			over = harmed.Load() && len(e.c.Info().Rails) == 1
			for _, move := range []func() error{e.put, e.send} {
				began := time.Now()
				require.NoError(e, move())
				longest = max(longest, time.Since(began))
			}
		}
		e.Logf("%s: the longest transfer took %v", fault.Name, longest.Round(time.Millisecond))
	})
	require.NoError(e, inflicted())
	mend()
	point("mended")
	e.drive(func() { e.widen(e.put) })
}

func (e *guestEnd) wantOnlyStripesLost(lost int) {
	stats := e.c.Stats()
	assert.Zero(e, stats.Failovers+stats.TCP.Bytes)
	further := e.Links[1-e.RailOf(e.c.Info())].Device
	assert.GreaterOrEqual(e, e.Party.Stats().Devices[further].Failovers, int64(lost))
}

func TestTwoHostsStripe(t *testing.T) {
	rig.OnGuestRails(t, rig.Strict, func(g *rig.GuestRails) {
		e := newGuestEnd(g)
		e.drive(func() {
			e.widen(e.put, e.get, e.send)
			e.sharesEvenly(map[string]func() error{"PutBatch": e.put, "GetBatch": e.get, "bodies": e.send})
		})
		further := g.Links[1-g.RailOf(e.c.Info())]
		faults := []testbed.Fault{further.Drop(0)}
		if *everyStep {
			// Soft-RoCE makes no connection on a link that has been down, until it is made anew.
			down, remove := further.Down(), further.Remove()
			down.Mend += "; " + remove.Cause + "; " + remove.Mend
			faults = append(faults, remove, down)
		}
		for _, fault := range faults {
			e.outlives(fault)
		}
		e.wantOnlyStripesLost(len(faults))
	})
}

func TestTwoHostsStripeOnIWARP(t *testing.T) {
	rig.OnGuestIWARPRails(t, rig.Strict, func(g *rig.GuestRails) {
		e := newGuestEnd(g)
		require.Equal(g, "iWARP", e.c.Info().Protocol)
		e.drive(func() {
			e.widen(e.put, e.send)
			require.NoError(g, e.get())
			g.Logf("PutBatch has %.0f%% on the further rail, and bodies %.0f%%", 100*e.share(e.put), 100*e.share(e.send))
		})
		if *everyStep {
			e.outlives(g.Links[1-g.RailOf(e.c.Info())].Remove())
			e.wantOnlyStripesLost(1)
		}
		assert.Zero(g, e.c.Stats().TCP)
	})
}

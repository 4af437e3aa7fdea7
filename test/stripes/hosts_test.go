package stripes

import (
	"context"
	"errors"
	"fmt"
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
	faults int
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

// widen moves bytes until a further rail carries some of each kind. On iWARP that rail is
// given up if the peer gets no processor for a second, and must then come back.
func (e *guestEnd) widen(moves ...func() error) {
	e.Helper()
	for _, move := range moves {
		for began := time.Now(); e.share(move) == 0 || len(e.c.Info().Rails) != 2; {
			require.Less(e, time.Since(began), testbed.Patience, "still %v", e.c.Info().Rails)
		}
	}
}

func (e *guestEnd) sharesEvenly(moves map[string]func() error) {
	for name, move := range moves {
		share := e.share(func() error { return rig.InParallel(3, 1, func(int) error { return move() }) })
		e.Logf("%s: %.0f%% on the further rail", name, 100*share)
		assert.InDelta(e, 0.5, share, 0.1, name)
	}
}

// A guestHarm returns a fault for a link.
type guestHarm func(testbed.GuestLink) testbed.Fault

func drop(l testbed.GuestLink) testbed.Fault { return l.Drop(0) }

// These are the parts that a link can have in a striped connection.
const (
	firstRail = iota
	furtherRail
)

// outlives keeps checked traffic going while one of guest 1's rails is harmed, and until
// it is striped over again.
func (e *guestEnd) outlives(harm guestHarm, rail int) {
	cable := (e.RailOf(e.c.Info()) + rail) % 2
	fault, victim, sound := harm(e.Links[cable]), e.Links[cable].Device, []string{e.Links[1-cable].Device + ":1"}
	failovers, lost := e.c.Stats().Failovers, e.Party.Stats().Devices[victim].Failovers
	e.faults++
	point := func(name string) { testbed.Meet(e, fmt.Sprint(name, e.faults)) }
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
			over = harmed.Load() && slices.Equal(e.c.Info().Rails, sound)
			for _, move := range []func() error{e.put, e.get, e.send} {
				began := time.Now()
				require.NoError(e, move())
				longest = max(longest, time.Since(began))
			}
		}
		e.Logf("%s of %s, the %s rail: the longest transfer took %v", fault.Name, victim, []string{"first", "further"}[rail], longest.Round(time.Millisecond))
	})
	require.NoError(e, inflicted())
	mend()
	point("mended")
	e.drive(func() { e.widen(e.put) })

	assert.Equal(e, rail == firstRail, e.c.Stats().Failovers > failovers, "whether the connection failed over")
	assert.Greater(e, e.Party.Stats().Devices[victim].Failovers, lost)
	assert.Zero(e, e.c.Stats().TCP)
}

func TestTwoHostsStripe(t *testing.T) {
	rig.OnGuestRails(t, rig.Strict, func(g *rig.GuestRails) {
		e := newGuestEnd(g)
		e.drive(func() {
			e.widen(e.put, e.get, e.send)
			e.sharesEvenly(map[string]func() error{"PutBatch": e.put, "GetBatch": e.get, "bodies": e.send})
		})
		e.outlives(drop, furtherRail)
		e.outlives(testbed.GuestLink.Isolate, firstRail)
		if !*everyStep {
			return
		}
		for _, harm := range []guestHarm{drop, testbed.GuestLink.Down, testbed.GuestLink.Remove, testbed.GuestLink.Isolate} {
			// The cables change parts when the first rail fails, so each has both, and one has the socket.
			for _, rail := range []int{furtherRail, firstRail, furtherRail, firstRail} {
				e.outlives(harm, rail)
			}
		}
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
			e.outlives(testbed.GuestLink.Remove, furtherRail)
			e.outlives(testbed.GuestLink.Remove, firstRail)
		}
		assert.Zero(g, e.c.Stats().TCP)
	})
}

package conn

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/stripe"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
)

// stripes is what lasts from one link to the next, of a connection that may have further rails.
type stripes struct {
	most  int
	names atomic.Pointer[[]string] // These are the local ports of the newest link's further rails.
}

// further returns nil for a connection that does not stripe.
func (st *stripes) further() []string {
	if st == nil {
		return nil
	}
	return *st.names.Load()
}

// useStripes lets a message connection between hosts with several ports have further rails.
func (s *engineConn) useStripes(features wire.Features, peer wire.Terms) {
	if most := s.t.side.MostRailsWith(peer); s.messages && most > 1 && features.Has(wire.Rails|wire.Tethers|wire.Stripes) {
		s.stripes = &stripes{most: most}
		s.stripes.names.Store(new([]string))
	}
}

// linkOf returns the link that the engine should have for an outcome, or nil.
func (s *engineConn) linkOf(outcome handshake.Outcome) link.Polled {
	first, ok := outcome.Link.(link.Rail)
	if !ok || s.stripes == nil {
		return outcome.Link
	}
	s.stripes.names.Store(new([]string))
	w := &widener{
		s: s, inbox: handshake.NewInbox(s.dialler), wanted: make(chan struct{}, 1),
		rails: map[ports.ID]handshake.RailID{outcome.Rail.Local: outcome.Rail.RailID},
	}
	w.link = stripe.New(first, stripe.Config{Owner: w, Most: s.stripes.most, Dialler: s.dialler})
	return w.link
}

// A widener gives one link its further rails, by repeating the handshake inside it. It is
// that link's [stripe.Owner]. Its goroutine begins when there is first traffic for them.
type widener struct {
	s     *engineConn
	link  *stripe.Link
	inbox handshake.Inbox
	stop  context.CancelFunc // It is set once the goroutine has begun. The engine's lock guards it.
	lost  atomic.Bool        // A rail has been lost since the goroutine last looked.

	// Only a dialler has these.
	wanted chan struct{}
	rails  map[ports.ID]handshake.RailID // This has the latest that each local port was on.

	mu                    sync.Mutex
	nearLocal, nearRemote []string
}

func (w *widener) Near(memory []byte) []string { return w.s.t.side.PortsNear(memory) }

func (w *widener) Wanted(near []string, byListener bool) {
	w.mu.Lock()
	if byListener {
		w.nearRemote = near
	} else {
		w.nearLocal = near
	}
	w.mu.Unlock()
	select {
	case w.wanted <- struct{}{}:
	default:
	}
	w.begin()
}

func (w *widener) Line(line []byte) error {
	w.begin()
	return w.inbox.Line(line)
}

func (w *widener) Changed(further []link.Port) {
	names := make([]string, len(further))
	for i, port := range further {
		names[i] = portID(port).String()
	}
	w.s.stripes.names.Store(&names)
}

func (w *widener) Lost(port link.Port, cause error) {
	w.lost.Store(true)
	why := fallback(fmt.Errorf("on %v: %w", portID(port), cause))
	w.s.t.busy.Go(func() { w.s.t.record(lostStripe, why, w.s.RemoteAddr()) })
}

func (w *widener) Stopped() {
	if w.stop != nil {
		w.stop()
	}
}

func portID(port link.Port) ports.ID { return ports.ID{Device: port.Device, Num: port.Num} }

func (w *widener) begin() {
	if w.stop != nil {
		return
	}
	s := w.s
	ctx, stop := context.WithCancel(s.ctx)
	w.stop = stop
	s.t.busy.Go(func() {
		<-s.started
		lines := w.inbox.Tunnel(ctx, func(line []byte, _ bool) error { return w.link.SendLine(line) })
		attempts := w.answer
		if s.dialler {
			attempts = w.dial
		}
		if err := attempts(ctx, lines, handshake.CallOn(s.socket, true)); err != nil && ctx.Err() == nil {
			s.engine.Abort() // The two ends may disagree on which rails there are.
		}
	})
}

// dial adds rails whenever there is traffic for them. It backs off after an attempt that
// has failed, and after a rail that has.
func (w *widener) dial(ctx context.Context, lines handshake.Lines, call handshake.Call) error {
	var backOff path.BackOff
	for failed := false; ; {
		select {
		case <-w.wanted:
		case <-ctx.Done():
			return ctx.Err()
		}
		if lost := w.lost.Swap(false); lost || failed {
			if err := sleep(ctx, backOff.Next(time.Now(), rand.Float64())); err != nil {
				return err
			}
		}
		var err error
		failed, err = w.fill(ctx, lines, call)
		if err != nil {
			return err
		}
	}
}

// fill adds rails until there is no room or no port for another, or none can be had.
func (w *widener) fill(ctx context.Context, lines handshake.Lines, call handshake.Call) (failed bool, err error) {
	side := w.s.t.side
	w.mu.Lock()
	wish := handshake.Widening{NearLocal: w.nearLocal, NearRemote: w.nearRemote}
	w.mu.Unlock()
	for !w.lost.Load() {
		wish.Taken = nil
		for _, port := range w.link.Taken() {
			wish.Taken = append(wish.Taken, w.rails[portID(port)])
		}
		if len(wish.Taken) >= w.s.stripes.most || !side.CanWiden(wish) {
			break
		}
		switch outcome, err := side.Widen(ctx, lines, call, wish); {
		case err != nil:
			return false, err
		case outcome.Link != nil:
			w.rails[outcome.Rail.Local] = outcome.Rail.RailID
			w.link.Add(outcome.Link.(link.Rail))
		case len(wish.NearLocal)+len(wish.NearRemote) > 0:
			wish.NearLocal, wish.NearRemote = nil, nil // A far port is better than none.
		default:
			return true, nil
		}
	}
	return false, nil
}

var errTooManyRails = errors.New("the peer asked for more rails than were agreed on")

// answer is the listener's part. It pauses as a dialler must, so that none keeps a device busy.
func (w *widener) answer(ctx context.Context, lines handshake.Lines, call handshake.Call) error {
	side := w.s.t.side
	call.Again = true
	for failed := false; ; {
		if lost := w.lost.Swap(false); lost || failed {
			if err := sleep(ctx, path.FirstRetry/4); err != nil {
				return err
			}
		}
		line, err := lines.Receive()
		if err != nil {
			return err
		}
		if len(w.link.Taken()) >= w.s.stripes.most {
			return errTooManyRails
		}
		stopRDMA := side.Listen() // The connection may have outlived its listener.
		outcome, err := side.Answer(ctx, lines, line.Hello, call)
		stopRDMA()
		if err != nil {
			return err
		}
		failed = outcome.Link == nil
		if !failed {
			w.link.Add(outcome.Link.(link.Rail))
		}
	}
}

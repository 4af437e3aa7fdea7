package bench

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/verbline/verbline/conn"
)

// A Visit is one run that a listener served, or one client that it refused.
type Visit struct {
	Client    net.Addr // Client is the address of the first client to join.
	Benchmark string   // Benchmark is the plan's, or empty if the client never named one.
	Err       error    // Err is why the run failed or the client was refused, or nil.
}

// Serve is rank 0 of one run after another, each with its clients' plan, until
// ctx ends or l fails. It closes l. No client's failure ends it: it calls log,
// never concurrently, with the outcome of each.
//
// l must be a listener of t. Runs that need message connections make them with t.
func Serve(ctx context.Context, t *conn.Transport, l net.Listener, log func(Visit)) error {
	switch {
	case ctx == nil:
		return errNilContext
	case l == nil:
		return errors.New("bench: nil net.Listener")
	case log == nil:
		return errors.New("bench: nil log function")
	}
	var logging sync.Mutex
	s := server{transport: t, log: func(v Visit) {
		logging.Lock()
		defer logging.Unlock()
		log(v)
	}}
	s.acceptor = startAcceptor(ctx, l, func(client net.Addr, err error) { s.log(Visit{Client: client, Err: err}) })
	defer s.close()
	for {
		select {
		case first := <-s.joins:
			plan, err := readPlan(first)
			if err != nil {
				s.refuse(first, plan, err)
				continue
			}
			s.log(Visit{first.conn.RemoteAddr(), plan.Benchmark, s.serve(first, plan)})
		case late := <-s.attaches: // It is for a run that has failed.
			_ = late.conn.Close()
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		}
	}
}

type server struct {
	*acceptor
	transport *conn.Transport
	log       func(Visit)
}

// readPlan is strict: to ignore a setting would be to measure the wrong thing.
func readPlan(a arrival) (plan Plan, err error) {
	decoder := json.NewDecoder(bytes.NewReader(a.Join.Plan))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&plan); err != nil {
		return plan, fmt.Errorf("the listener does not understand the settings, and may be an older release: %w", err)
	}
	return plan.WithDefaults()
}

func (s server) refuse(a arrival, plan Plan, err error) {
	sendAway(a.conn, err)
	s.log(Visit{a.conn.RemoteAddr(), plan.Benchmark, err})
}

func sendAway(c net.Conn, err error) {
	_ = c.SetWriteDeadline(time.Now().Add(time.Second))
	_ = writeMessage(c, message{Error: err.Error()})
	_ = c.Close()
}

func (s server) serve(first arrival, plan Plan) error {
	joined, err := s.gather(first, plan)
	var addresses []netip.AddrPort
	if err == nil {
		addresses, err = addressesOf(joined)
	}
	if err != nil {
		for _, a := range joined {
			sendAway(a.conn, err)
		}
		return err
	}

	r, run := newRank(s.ctx, plan, s.transport), rand.Text()
	defer r.close()
	for i, a := range joined {
		r.adopt(a.conn, i+1, 0)
	}
	go r.watch()
	for id := 1; id < plan.Ranks; id++ {
		if err := r.to(id).sendControl(message{Start: &start{run, id, addresses}}); err != nil {
			return err
		}
	}
	if err := r.acceptLinks(s.acceptor, run); err != nil {
		return err
	}
	if err := r.prepare(); err != nil {
		return err
	}
	return r.coordinate()
}

// gather waits until the plan has all its ranks, and returns those that came.
func (s server) gather(first arrival, plan Plan) ([]arrival, error) {
	ctx, abandon := context.WithCancelCause(s.ctx)
	defer abandon(nil)
	timer := time.NewTimer(plan.Timeout)
	defer timer.Stop()

	joined := []arrival{first}
	for len(joined) < plan.Ranks-1 {
		defer watchWaiting(joined[len(joined)-1].conn, abandon)()
		for next := len(joined); len(joined) == next; {
			select {
			case a := <-s.joins:
				theirs, err := readPlan(a)
				if err == nil && theirs != plan {
					err = fmt.Errorf("other ranks are waiting with different settings: theirs are %s, and these %s", first.Join.Plan, a.Join.Plan)
				}
				if err != nil {
					s.refuse(a, theirs, err)
					continue
				}
				joined = append(joined, a)
				timer.Reset(plan.Timeout)
			case <-timer.C:
				return joined, fmt.Errorf("only %d of %d ranks, the listener included, came within %v", len(joined)+1, plan.Ranks, plan.Timeout)
			case <-ctx.Done():
				return joined, context.Cause(ctx)
			}
		}
	}
	return joined, nil
}

// watchWaiting calls left if a client that should be silent speaks or goes away.
func watchWaiting(c net.Conn, left func(error)) (stop func()) {
	var watching sync.WaitGroup
	watching.Go(func() {
		if _, err := c.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			left(fmt.Errorf("the rank at %s left before the run began", c.RemoteAddr()))
		}
	})
	return func() {
		interrupt(c)
		watching.Wait()
		_ = c.SetDeadline(time.Time{})
	}
}

// addressesOf returns where each rank listens, as rank 0 sees it.
func addressesOf(joined []arrival) ([]netip.AddrPort, error) {
	addresses := make([]netip.AddrPort, 1, 1+len(joined))
	for _, a := range joined {
		addresses = append(addresses, netip.AddrPortFrom(addressOf(a.conn.RemoteAddr()).Addr(), a.Join.Port))
	}
	if slices.ContainsFunc(addresses[2:], func(a netip.AddrPort) bool { return a.Addr().IsLoopback() != addresses[1].Addr().IsLoopback() }) {
		return nil, errors.New("some ranks joined by a loopback address, at which the others cannot reach them: give all the same address")
	}
	return addresses, nil
}

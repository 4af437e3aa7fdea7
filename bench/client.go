package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/verbline/verbline/conn"
)

var errNilContext = errors.New("bench: nil context")

// Run joins the listener at address with one rank for each of the transports,
// and calls each with every row as it is measured. The run starts once callers
// with the same plan have brought plan.Ranks-1 ranks; all get the same figures.
//
// Run fails if data is wrong, a peer leaves or disagrees, nothing moves for the
// plan's timeout, or each returns an error.
func Run(ctx context.Context, address string, plan Plan, transports []*conn.Transport, each func(Row) error) error {
	switch {
	case ctx == nil:
		return errNilContext
	case each == nil:
		return errors.New("bench: nil each function")
	}
	plan, err := plan.WithDefaults()
	if err != nil {
		return err
	}
	if len(transports) < 1 || len(transports) >= plan.Ranks {
		return fmt.Errorf("a run of %d ranks, one of them the listener, cannot take %d more", plan.Ranks, len(transports))
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var ranks sync.WaitGroup
	for i, t := range transports {
		c := client{rank: newRank(ctx, plan, t), listener: address, each: each}
		if i > 0 {
			c.each = func(Row) error { return nil }
		}
		ranks.Go(func() {
			defer c.close()
			if err := c.run(); err != nil {
				fail(err)
			}
		})
	}
	ranks.Wait()
	return context.Cause(ctx)
}

// A client is a rank other than the listener.
type client struct {
	*rank
	listener string
	each     func(Row) error
}

func (c client) run() error {
	if err := c.connect(); err != nil {
		return err
	}
	if err := c.prepare(); err != nil {
		return err
	}
	root := c.to(0)
	for {
		m, err := root.receiveControl()
		switch {
		case err != nil || m.Done:
		case m.Round != nil && m.Round.Size > 0 && m.Round.Size <= c.plan.MaxSize && m.Round.Size%c.benchmark.unit == 0:
			var rep report
			rep, err = c.measureRound(*m.Round)
			if err == nil {
				err = root.sendControl(message{Report: &rep})
			}
		case m.Result != nil && m.Result.Total.Clocks > 0:
			err = c.each(newRow(c.benchmark, c.plan, root.info(), *m.Result))
		default:
			err = root.explain(errOutOfStep)
		}
		if err != nil || m.Done {
			return err
		}
	}
}

// connect joins the run, and makes all of the rank's links.
func (c client) connect() error {
	root, err := c.dial(c.listener, 0, 0)
	if err != nil {
		return err
	}
	var own *acceptor
	var port uint16
	if c.plan.Ranks > 2 {
		l, err := c.transport.Listen("tcp", onPort(root.conn.LocalAddr(), 0))
		if err != nil {
			return err
		}
		own, port = startAcceptor(c.ctx, l, func(net.Addr, error) {}), addressOf(l.Addr()).Port()
		c.onClose(own.close)
	}
	s, err := c.join(root, port)
	if err != nil {
		return err
	}
	c.id = s.Rank
	go c.watch()

	for low := range c.id {
		address := s.Addresses[low].String()
		if low == 0 {
			address = root.conn.RemoteAddr().String() // A name might lead to another host this time.
		}
		for lane := range c.plan.Connections {
			if !c.linked(c.id, low) || low == 0 && lane == 0 {
				continue
			}
			l, err := c.dial(address, low, lane)
			if err != nil {
				return err
			}
			if err := l.sendControl(message{Attach: &attach{s.Run, c.id, lane}}); err != nil {
				return err
			}
		}
	}
	return c.acceptLinks(own, s.Run)
}

func (c client) join(root *link, port uint16) (*start, error) {
	plan, err := json.Marshal(c.plan)
	if err != nil {
		return nil, err
	}
	if err := root.sendControl(message{Join: &join{plan, port}}); err != nil {
		return nil, err
	}
	// Waiting twice the timeout lets a listener that is short of ranks say so first.
	timer := time.AfterFunc(2*c.plan.Timeout, func() {
		c.fail(fmt.Errorf("%w for %v: it may be busy with another client", errStalled, 2*c.plan.Timeout))
	})
	defer timer.Stop()
	m, err := root.receiveControl()
	if strings.Contains(m.Error, notABenchmark) {
		return nil, root.explain(fmt.Errorf("it is an older release, which has no %s: run this release of verbline there", c.plan.Benchmark))
	}
	if err != nil {
		return nil, err
	}
	if s := m.Start; s == nil || s.Rank < 1 || s.Rank >= c.plan.Ranks || len(s.Addresses) != c.plan.Ranks {
		return nil, root.explain(errOutOfStep)
	}
	return m.Start, nil
}

// dial returns a link on which the greetings have been exchanged.
func (c client) dial(address string, peer, lane int) (*link, error) {
	ctx, cancel := context.WithTimeout(c.ctx, c.plan.Timeout)
	defer cancel()
	nc, err := c.transport.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	l := c.adopt(nc, peer, lane)
	defer context.AfterFunc(ctx, func() { interrupt(nc) })()

	var theirs string
	err = writeGreeting(nc, clientGreeting)
	if err == nil {
		theirs, err = readGreeting(nc, listenerGreeting)
	}
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = fmt.Errorf("no greeting in %v: it is stopped, or not a verbline benchmark", c.plan.Timeout)
	case err == nil && theirs != version:
		err = versionError(theirs)
	}
	return l, l.outcome(err)
}

func addressOf(a net.Addr) netip.AddrPort {
	address, _ := netip.ParseAddrPort(a.String())
	return address
}

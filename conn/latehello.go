package conn

import (
	"errors"
	"net"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
)

var errTooLate = errors.New("the hello came too late to be answered")

// newWatchingConn is newPlainConn for a client that has been silent. If a hello does come,
// a listener that can never have RDMA answers it in place, and the stream goes on. Any
// other hangs up, so that the dialler comes again.
func (t *Transport) newWatchingConn(socket net.Conn, seen []byte, answers bool) (net.Conn, error) {
	c := t.wrapSocket(socket, nil, seen, wire.DiallerWord)
	c.screen.answers = answers
	if !answers {
		c.decide(errPlainClient)
	}
	admitted, err := t.admit(c)
	if err == nil {
		t.busy.Go(c.watchForHello)
	}
	return admitted, err
}

// watchForHello judges the first bytes, since the application may never read them.
func (c *plainConn) watchForHello() {
	s := c.screen
	for !c.closed.Load() {
		s.lock()
		err := c.judge()
		c.liftScreen()
		s.unlock()
		if err == nil {
			return
		}
		<-s.retry // The application's read deadline has passed.
	}
}

// answerLateHello reads the hello and refuses it. After any error but a timeout of that
// read, the connection is of no use.
//
// A write that it misses, such as one under way, does no harm. If that comes first the
// dialler hangs up and dials again, and otherwise it follows the offer as payload.
func (c *plainConn) answerLateHello() error {
	t := c.t
	hello, err := c.screen.opening.Hello(time.Time{})
	if err != nil {
		return err
	}
	if c.writes.Load() > 0 || !t.neverRDMA() {
		return errTooLate
	}

	defer t.side.Listen()() // The connection may have outlived its listener.
	var held heldOffer
	outcome, err := t.side.Answer(t.ctx, &held, hello, handshake.CallOn(c.Conn, false))
	if err != nil || outcome.Refusal == nil || !outcome.Refusal.Lasting() {
		return errTooLate
	}
	// Everything is settled before the dialler can act on the offer.
	servable := !hello.Strict && !outcome.Mismatch
	if servable {
		c.decide(outcome.Refusal)
	} else {
		c.screen.hungUp.Store(true)
		c.deciding.Do(func() { c.why = fallback(outcome.Refusal) }) // This is no fallback, and is not counted as one.
	}
	if hello.Strict && !outcome.Mismatch {
		t.record(refused, fallback(outcome.Refusal), c.RemoteAddr())
	}
	err = (&handshake.Socket{Conn: c.Conn}).Send(held.line)
	if err != nil || !servable {
		return errTooLate
	}
	return nil
}

// A heldOffer is the lines of a handshake that can only be refused. It keeps the offer
// for its caller to send.
type heldOffer struct{ line *wire.Line }

func (h *heldOffer) Send(line *wire.Line) error {
	if line.Offer == nil || line.Offer.Refusal == nil {
		return errTooLate
	}
	h.line = line
	return nil
}

func (h *heldOffer) Receive() (*wire.Line, error) { return nil, errTooLate }

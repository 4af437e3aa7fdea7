package engine

import (
	"context"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/rma"
	"github.com/verbline/verbline/internal/wire"
)

// offerFor is how long a message that would fit in the quota waits to be given a place.
const offerFor = 100 * time.Millisecond

// Messages is the application's side of a connection that carries messages and
// one-sided operations. Its errors are bare causes.
type Messages struct {
	e       *Engine
	conn    *message.Conn
	rma     *rma.Conn
	offerBy deadline // This is for a peer that takes one offer at a time.
	offers  queuedOffers
	ending  ending

	// The last receive failed after the message that it saw had been withdrawn. Only the
	// goroutine that receives uses this, so it needs no lock.
	sawWithdrawn bool
}

func newMessages(e *Engine, cfg message.Config) *Messages {
	cfg.QueuesOffers = e.cfg.Features.Has(wire.QueuedOffers)
	m := &Messages{e: e, conn: message.New(e.stream, &e.due, cfg)}
	m.rma = rma.New(&m.conn.Writer, &e.due, rand.Uint64N(1<<63)+1)
	m.rma.Features = e.cfg.Features
	m.conn.Parser.Operations = m.rma
	m.offerBy.waiter = &e.callers.writer
	m.offers.init(e, &m.conn.Sender.Offers)
	return m
}

// advance lets both layers start what was waiting for the link or the peer.
func (m *Messages) advance() {
	if !m.offers.Idle() {
		m.offers.advance()
	}
	m.rma.Advance()
	m.conn.Receiver.Advance()
}

func (m *Messages) linkAttached(memory link.RemoteMemory, epoch uint16) {
	m.conn.SetDevice(memory, epoch)
	m.rma.LinkAttached(memory, epoch)
}

func (m *Messages) linkStopped() {
	m.conn.SetDevice(nil, 0)
	m.rma.LinkStopped()
}

// release gives the application's buffers back, once no device can reach them.
func (m *Messages) release() {
	m.rma.Target.CloseAll()
	m.rma.Initiator.FailAll(m.e.stream.End.Cause())
	m.conn.Receiver.Detach()
	m.offers.release()
}

// sendError returns why a call that sends must give up, or nil.
func (m *Messages) sendError(ctx context.Context) error {
	if !m.e.stream.End.Writable() {
		return m.e.stream.End.WriteError()
	}
	return ctx.Err()
}

// messageError is sendError for a call that sends a message.
func (m *Messages) messageError(ctx context.Context) error {
	if m.conn.Sender.Ended() && !m.e.stream.End.Closed() {
		return syscall.EPIPE
	}
	return m.sendError(ctx)
}

// Send sends all of out, or nothing that the peer will see. If more is true another
// Send must follow, and out may wait for it. One goroutine at a time may call Send.
//
// If it leaves out.Offer set, the send goes on in [Messages.AwaitOffer].
func (m *Messages) Send(ctx context.Context, out *message.Outgoing, body [][]byte, more bool) error {
	if !m.e.mu.TryLock() {
		m.e.mu.Contend()
	}
	if !more && m.sendAtOnce(ctx, out, body) {
		m.e.unlock()
		return nil
	}
	err := m.send(ctx, out, body)
	if err == nil && more {
		m.e.mu.Unlock() // What is due stays so, and the batch shares frames.
		return nil
	}
	if err == nil && m.e.durable {
		m.e.awaitDurable(ctx)
	}
	m.e.transmitAndPoll()
	m.e.unlock()
	return err
}

func (m *Messages) sendAtOnce(ctx context.Context, out *message.Outgoing, body [][]byte) bool {
	l, sender := m.e.running, &m.conn.Sender
	if l == nil || !m.e.stream.End.Writable() || sender.Ended() || ctx.Err() != nil {
		return false
	}
	if item := sender.Gather(out, body); item == nil || !l.SendAtOnce(item) {
		return false
	}
	sender.SentAtOnce(out)
	return true
}

func (m *Messages) send(ctx context.Context, out *message.Outgoing, body [][]byte) error {
	e, sender := m.e, &m.conn.Sender
	defer m.offerBy.clear()
	for {
		if err := m.messageError(ctx); err != nil {
			sender.Abandon()
			return err
		}
		if m.offerBy.passed {
			sender.WithdrawOffer()
		}
		switch sender.Step(out, body) {
		case message.Sent, message.Queued:
			return nil
		case message.More:
			e.transmitAndYield()
		case message.OfferedBriefly:
			m.offerBy.set(e, time.Now().Add(offerFor))
			fallthrough
		case message.Blocked:
			e.waitContext(ctx, &e.callers.writer)
		}
	}
}

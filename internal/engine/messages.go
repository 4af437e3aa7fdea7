package engine

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net"
	"time"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/rma"
)

// offerFor is how long a message that would fit in the quota waits to be given a place.
const offerFor = 100 * time.Millisecond

// Messages is the application's side of a connection that carries messages and
// one-sided operations. Its errors are bare causes.
type Messages struct {
	e       *Engine
	conn    *message.Conn
	rma     *rma.Conn
	offerBy deadline
}

func newMessages(e *Engine, cfg message.Config) *Messages {
	m := &Messages{e: e, conn: message.New(e.stream, &e.due, cfg)}
	m.rma = rma.New(&m.conn.Writer, &e.due, rand.Uint64N(1<<63)+1)
	m.rma.Features = e.cfg.Features
	m.conn.Parser.Operations = m.rma
	m.offerBy.waiter = &e.callers.writer
	return m
}

// advance lets both layers start what was waiting for the link or the peer.
func (m *Messages) advance() {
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
}

// sendError returns why a call that sends must give up, or nil.
func (m *Messages) sendError(ctx context.Context) error {
	if !m.e.stream.End.Writable() {
		return m.e.stream.End.WriteError()
	}
	return ctx.Err()
}

// Send sends all of out, or nothing that the peer will see. If more is true another
// Send must follow, and out may wait for it. One goroutine at a time may call Send.
func (m *Messages) Send(ctx context.Context, out *message.Outgoing, body [][]byte, more bool) error {
	m.e.mu.Lock()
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

func (m *Messages) send(ctx context.Context, out *message.Outgoing, body [][]byte) error {
	e, sender := m.e, &m.conn.Sender
	defer m.offerBy.clear()
	for {
		if err := m.sendError(ctx); err != nil {
			sender.Abandon()
			return err
		}
		if m.offerBy.passed {
			sender.WithdrawOffer()
		}
		switch sender.Step(out, body) {
		case message.Sent:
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

// A Chooser says where a message's body goes, and hands over a reference to any Part.
type Chooser func(header []byte, size int) (message.Destination, error)

// Receive waits for the next message. It calls choose without the lock, and again if
// the sender withdraws the message.
//
// On success the caller gets the reference back, cut to the size. After an error
// the message is still the next. One goroutine at a time may call Receive.
func (m *Messages) Receive(ctx context.Context, choose Chooser) (size int, _ buffer.Part, _ error) {
	for {
		header, size, err := m.awaitHeader(ctx)
		if err != nil {
			return 0, buffer.Part{}, err
		}
		dst, err := choose(header, size)
		if err != nil {
			return 0, buffer.Part{}, err
		}
		received, err := m.awaitBody(ctx, &dst)
		switch {
		case received && dst.Part.Valid():
			return size, dst.Part.Cut(0, size), nil
		case received:
			return size, buffer.Part{}, nil
		}
		dst.Part.Release()
		if err != nil {
			return 0, buffer.Part{}, err
		}
	}
}

// awaitHeader takes the lock, and returns the start of the oldest message.
func (m *Messages) awaitHeader(ctx context.Context) (header []byte, size int, err error) {
	e := m.e
	e.mu.Lock()
	defer e.unlock()
	for {
		if e.stream.End.Closed() {
			return nil, 0, net.ErrClosed
		}
		if err := ctx.Err(); err != nil {
			return nil, 0, err
		}
		if header, size, ok := m.conn.Receiver.Header(); ok {
			return header, size, nil
		}
		if err := e.stream.EndOfInput(); err != nil {
			return nil, 0, err
		}
		e.waitContext(ctx, &e.callers.reader)
	}
}

// awaitBody takes the lock. It reports false if the message was withdrawn, or on an error.
func (m *Messages) awaitBody(ctx context.Context, dst *message.Destination) (received bool, err error) {
	e, receiver := m.e, &m.conn.Receiver
	e.mu.Lock()
	defer e.unlock()
	if e.stream.End.Closed() {
		return false, net.ErrClosed
	}
	if err := receiver.Prepare(dst); err != nil {
		return false, err
	}
	for err == nil {
		if status := receiver.Step(dst); status != message.Incomplete {
			return status == message.Received, nil
		}
		// At the end of the stream, a message that is incomplete was never sent.
		err = cmp.Or(e.stream.EndOfInput(), ctx.Err())
		if err == nil {
			e.waitContext(ctx, &e.callers.reader)
		}
		if e.stream.End.Closed() {
			err = net.ErrClosed
		}
	}
	receiver.GiveUp(dst)
	return false, err
}

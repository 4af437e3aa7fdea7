package engine

import (
	"cmp"
	"context"
	"io"
	"net"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/message"
)

// A Chooser says where a message's body goes, and hands over a reference to any Part.
type Chooser func(header []byte, size int) (message.Destination, error)

// Receive waits for the next message. It calls choose without the lock, and again if
// the sender withdraws the message.
//
// On success the caller gets the reference back, cut to the size. After an error
// the message is still the next. One goroutine at a time may call Receive.
func (m *Messages) Receive(ctx context.Context, choose Chooser) (size int, _ buffer.Part, _ error) {
	for withdrawn := false; ; withdrawn = true {
		header, size, err := m.awaitHeader(ctx)
		m.sawWithdrawn = withdrawn && err != nil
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

// ReceiveInto is [Messages.Receive] into p, whatever the message. If size is above len(p), the
// message is still the next. The header is valid until the next call that receives.
func (m *Messages) ReceiveInto(ctx context.Context, p []byte) (header []byte, size int, err error) {
	e, receiver := m.e, &m.conn.Receiver
	if !e.mu.TryLock() {
		e.mu.Contend()
	}
	for withdrawn, received := false, false; !received && err == nil; withdrawn = true {
		receiver.Expect(p)
		header, size, err = m.nextHeader(ctx)
		m.sawWithdrawn = withdrawn && err != nil
		if ownHeader, ownSize, handed := receiver.StopExpecting(); handed {
			header, size = ownHeader, ownSize
			break
		}
		if err != nil || size > len(p) {
			break
		}
		received, err = m.nextBody(ctx, &message.Destination{Bytes: p})
	}
	e.unlock()
	return header, size, err
}

// awaitHeader takes the lock, and returns the start of the oldest message.
func (m *Messages) awaitHeader(ctx context.Context) (header []byte, size int, err error) {
	m.e.mu.Lock()
	defer m.e.unlock()
	return m.nextHeader(ctx)
}

// receiveError returns why a call that receives must give up, or nil.
func (m *Messages) receiveError(ctx context.Context) error {
	if m.e.stream.End.Closed() {
		return net.ErrClosed
	}
	return ctx.Err()
}

// nextHeader returns nothing if the message that was expected has been received.
func (m *Messages) nextHeader(ctx context.Context) (header []byte, size int, err error) {
	e := m.e
	for !m.conn.Receiver.Handed() {
		if err := m.receiveError(ctx); err != nil {
			return nil, 0, err
		}
		if header, size, ok := m.conn.Receiver.Header(); ok {
			return header, size, nil
		}
		if m.conn.Receiver.AtEnd() {
			return nil, 0, io.EOF
		}
		if err := e.stream.EndOfInput(); err != nil {
			return nil, 0, err
		}
		e.waitContext(ctx, &e.callers.reader)
	}
	return nil, 0, nil
}

// awaitBody is nextBody with the lock taken.
func (m *Messages) awaitBody(ctx context.Context, dst *message.Destination) (received bool, err error) {
	m.e.mu.Lock()
	defer m.e.unlock()
	return m.nextBody(ctx, dst)
}

// nextBody reports false if the message was withdrawn, or on an error.
func (m *Messages) nextBody(ctx context.Context, dst *message.Destination) (received bool, err error) {
	e, receiver := m.e, &m.conn.Receiver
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

// Discard drops the message that a failed Receive has seen, or else waits for the next and
// drops that. It must not run beside a Receive.
func (m *Messages) Discard(ctx context.Context) error {
	e, receiver := m.e, &m.conn.Receiver
	e.mu.Lock()
	defer e.unlock()
	if err := m.receiveError(ctx); err != nil {
		return err
	}
	if m.sawWithdrawn {
		m.sawWithdrawn = false
		return nil
	}
	// A message that is withdrawn does not count, unless it is the one that was shown.
	for shown := receiver.Shown(); ; {
		if !shown {
			if _, _, err := m.nextHeader(ctx); err != nil {
				return err
			}
		}
		receiver.Discard()
		status, sentAgain := receiver.DiscardStep()
		for ; status == message.Incomplete; status, sentAgain = receiver.DiscardStep() {
			if e.stream.End.Closed() {
				return net.ErrClosed
			}
			if err := e.stream.EndOfInput(); err != nil {
				return err
			}
			if ctx.Err() != nil {
				if !shown {
					receiver.DiscardOneInAnyCase()
				}
				return nil // The rest is dropped as it comes.
			}
			e.waitContext(ctx, &e.callers.reader)
		}
		if status == message.Received || shown && !sentAgain {
			return nil
		}
	}
}

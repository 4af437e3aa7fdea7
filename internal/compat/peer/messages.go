package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbline/verbline/conn"
)

var (
	// copiedSizes are the bodies that are sent from slices, as one batch.
	copiedSizes = []int{0, 1, 64, 20 * kib, 100*kib + 1}

	// bufferSizes are the bodies that are sent from Buffers. The last is too large for
	// the peer's queue, so on RDMA it goes in place however slow the receiver is.
	bufferSizes = []int{100, 60 * kib, 520*kib + 1}
)

// A messageEnd exchanges checked messages.
type messageEnd struct {
	transport *conn.Transport
	conn      *conn.MessageConn
	side      side
}

// exchange sends each kind of message while it receives the same from the peer.
func (e messageEnd) exchange(ctx context.Context, round int) error {
	return together(
		func() error { return during("sending messages", e.send(ctx, round)) },
		func() error { return during("receiving messages", e.receive(ctx, round)) })
}

// header returns a header that differs with the body's size. Some are of the greatest length.
func header(from side, round, size int) []byte {
	return from.payload(round, size+1, min(size, conn.MaxHeader))
}

func (e messageEnd) send(ctx context.Context, round int) error {
	var batch []conn.Message
	for _, size := range copiedSizes {
		body := e.side.payload(round, size, size)
		batch = append(batch, conn.Message{Header: header(e.side, round, size), Body: [][]byte{body[:size/2], body[size/2:]}})
	}
	if _, err := e.conn.SendBatch(ctx, batch...); err != nil {
		return err
	}
	for _, size := range bufferSizes {
		body, err := e.transport.Alloc(size)
		if err != nil {
			return err
		}
		copy(body.Bytes(), e.side.payload(round, size, size))
		if err := e.conn.SendBuffer(ctx, header(e.side, round, size), body); err != nil {
			return err
		}
	}
	return nil
}

func (e messageEnd) receive(ctx context.Context, round int) error {
	for _, size := range copiedSizes {
		if err := e.receiveIntoSlice(ctx, round, size); err != nil {
			return fmt.Errorf("%d bytes into a slice: %w", size, err)
		}
	}
	for _, size := range bufferSizes {
		if err := e.receiveIntoBuffer(ctx, round, size); err != nil {
			return fmt.Errorf("%d bytes into a Buffer: %w", size, err)
		}
	}
	return nil
}

func (e messageEnd) receiveIntoSlice(ctx context.Context, round, size int) error {
	var gotHeader []byte
	body := make([]byte, size)
	n, err := e.conn.ReceiveFunc(ctx, func(header []byte, _ int) []byte {
		gotHeader = append(gotHeader[:0], header...)
		return body
	})
	if err != nil {
		return err
	}
	return e.check(round, size, gotHeader, body[:n])
}

func (e messageEnd) receiveIntoBuffer(ctx context.Context, round, size int) error {
	memory, err := e.transport.Alloc(size)
	if err != nil {
		return err
	}
	var gotHeader []byte
	body, err := e.conn.ReceiveBuffer(ctx, func(header []byte, _ int) conn.Buffer {
		gotHeader = append(gotHeader[:0], header...)
		return memory.Slice(0, size)
	})
	if err != nil {
		return err
	}
	return errors.Join(e.check(round, size, gotHeader, body.Bytes()), body.Release(), memory.Release())
}

func (e messageEnd) check(round, size int, gotHeader, gotBody []byte) error {
	from := e.side.other()
	return errors.Join(
		during("header", expectBytes(gotHeader, header(from, round, size))),
		during("body", expectBytes(gotBody, from.payload(round, size, size))))
}

// close has the dialler send and close at once. The listener must get every message.
func (e messageEnd) close(ctx context.Context) error {
	var err error
	if e.side == dialler {
		err = e.send(ctx, closingRound)
	} else {
		err = errors.Join(e.receive(ctx, closingRound), expectEnd(ctx, e.conn))
	}
	return during("closing the messages", errors.Join(err, e.conn.Close()))
}

func expectMessage(ctx context.Context, c *conn.MessageConn, want []byte) error {
	got, err := c.Receive(ctx)
	if err != nil {
		return err
	}
	return errors.Join(expectBytes(got.Bytes(), want), got.Release())
}

func expectEnd(ctx context.Context, c *conn.MessageConn) error {
	_, err := c.Receive(ctx)
	return expectError("Receive after the last message", err, io.EOF)
}

package doctor

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/verbline/verbline/conn"
)

// A way is one of the routes by which bytes cross RDMA.
type way struct {
	name     string // It follows a size, as in "4 KiB eagerly".
	size     int
	messages bool   // It needs a message connection.
	instead  string // This is what the library does when it cannot go this way.

	// move sends size random bytes from one end to the other, and compares what arrives.
	// It returns how many of them the counters show to have gone this way.
	move func(ctx context.Context, p pair, size int) (int64, error)
}

const (
	// inlineSize fits, with its header, the least inline data that a device is asked for.
	inlineSize = 16

	// bufferSize is above the default EagerLimit, and two fit what 8 MiB leaves to loans.
	bufferSize = 128 << 10
)

// The inline way has no counter of its own: it is counted as eager, and the device's
// report says whether such a frame goes inline.
var (
	eagerly = way{name: "eagerly", size: 4 << 10, move: moveEagerly}
	inline  = way{name: "inline", size: inlineSize, move: moveEagerly}
	ways    = []way{
		eagerly, inline,
		{name: "by rendezvous", size: 256 << 10, move: moveByRendezvous, instead: "large writes go eagerly"},
		{name: "in place", size: bufferSize, messages: true, move: moveInPlace, instead: "bodies are copied at both ends"},
		{name: "by Put", size: bufferSize, messages: true, move: moveByPut, instead: "the target's library does the work of its device"},
		{name: "by Get", size: bufferSize, messages: true, move: moveByGet, instead: "the target's library does the work of its device"},
	}
)

var errChanged = errors.New("arrived changed")

func compare(sent, got []byte) error {
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("%d bytes %w", len(sent), errChanged)
	}
	return nil
}

func randomise(p []byte) []byte {
	_, _ = rand.Read(p) // It never fails.
	return p
}

// sendAndCompare sends n random bytes, and compares what arrives.
func sendAndCompare(from, to net.Conn, n int) error {
	sent, got := randomise(make([]byte, n)), make([]byte, n)
	written := make(chan error, 1)
	go func() {
		_, err := from.Write(sent)
		written <- err
	}()
	if _, err := io.ReadFull(to, got); err != nil {
		return err
	}
	return errors.Join(compare(sent, got), <-written)
}

// thereAndBack moves n bytes each way on a stream, and returns both ends' counters.
func thereAndBack(p pair, n int) (client, server conn.ConnStats, err error) {
	err = sendAndCompare(p.client.stream, p.server.stream, n)
	if err == nil {
		err = sendAndCompare(p.server.stream, p.client.stream, n)
	}
	client, _ = conn.StatsOf(p.client.stream)
	server, _ = conn.StatsOf(p.server.stream)
	return client, server, err
}

func moveEagerly(_ context.Context, p pair, n int) (int64, error) {
	client, server, err := thereAndBack(p, n)
	return min(client.Eager.Bytes, server.Eager.Bytes), err
}

// Both ends borrow from one budget here, which two hosts would not. So the first
// direction may leave nothing for the second, and the better one counts.
func moveByRendezvous(_ context.Context, p pair, n int) (int64, error) {
	client, server, err := thereAndBack(p, n)
	return max(client.Rendezvous.Bytes, server.Rendezvous.Bytes), err
}

func moveInPlace(ctx context.Context, p pair, n int) (int64, error) {
	source, err := p.transport.Alloc(n)
	if err != nil {
		return 0, err
	}
	sent := bytes.Clone(randomise(source.Bytes()))
	received := make(chan error, 1)
	go func() {
		body, err := p.server.messages.Receive(ctx)
		if err == nil {
			err = errors.Join(compare(sent, body.Bytes()), body.Release())
		}
		received <- err
	}()
	if err := p.client.messages.SendBuffer(ctx, nil, source); err != nil {
		return 0, errors.Join(err, source.Release())
	}
	err = <-received
	return p.client.messages.Stats().Direct.Bytes, err
}

func moveByPut(ctx context.Context, p pair, n int) (int64, error) {
	return onWindow(ctx, p, n, func(h conn.Handle, mine []byte) error {
		if err := p.client.messages.Put(ctx, h, 0, mine); err != nil {
			return err
		}
		return p.client.messages.Flush(ctx)
	})
}

func moveByGet(ctx context.Context, p pair, n int) (int64, error) {
	return onWindow(ctx, p, n, func(h conn.Handle, mine []byte) error { return p.client.messages.Get(ctx, h, 0, mine) })
}

// onWindow exposes n random bytes at the server, and gives the client n others. The
// operation must make the two the same.
func onWindow(ctx context.Context, p pair, n int, operate func(h conn.Handle, mine []byte) error) (int64, error) {
	memory, err := p.transport.Alloc(n)
	if err != nil {
		return 0, err
	}
	defer func() { _ = memory.Release() }() // This is its only release.
	exposed := memory.Slice(0, n)
	randomise(exposed.Bytes())
	w, err := p.server.messages.Expose(ctx, exposed, conn.MayGet|conn.MayPut)
	if err != nil {
		return 0, errors.Join(err, exposed.Release())
	}
	mine := randomise(make([]byte, n))
	if err := operate(w.Handle(), mine); err != nil {
		return 0, err
	}
	if err := w.Revoke(ctx); err != nil {
		return 0, err
	}
	return p.client.messages.Stats().OneSided.Bytes, compare(mine, memory.Bytes())
}

package conn

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"sync"

	"github.com/verbline/verbline/internal/buffer"
	"github.com/verbline/verbline/internal/engine"
	"github.com/verbline/verbline/internal/message"
)

// MaxHeader is the longest header of a message, in bytes.
const MaxHeader = 1024

// A MessageConn carries messages, whole and in order, and one-sided operations.
// It behaves the same on RDMA, shared memory and TCP, and is safe for concurrent use.
//
// A call whose context ends moves a whole message or none. Errors are of type
// [*net.OpError], except for [io.EOF].
//
// The garbage collector closes a MessageConn once the application holds neither it nor
// any of its windows, unless [MessageConn.Done] has been called.
type MessageConn struct {
	user               *userConn // It closes s when it is dropped.
	s                  *engineConn
	sending, receiving contextMutex
	watched            sync.Once
}

func newMessageConn(c net.Conn, err error) (*MessageConn, error) {
	if err != nil {
		return nil, err
	}
	user := c.(*userConn)
	return &MessageConn{user: user, s: user.connection.(*engineConn), sending: newContextMutex(), receiving: newContextMutex()}, nil
}

// opError wraps the error that a call ends with, and keeps c alive until then.
func (c *MessageConn) opError(op string, err error) error {
	runtime.KeepAlive(c)
	if err == nil {
		return nil
	}
	return c.describe(op, err)
}

func (c *MessageConn) describe(op string, err error) error {
	if c.isZero() {
		return &net.OpError{Op: op, Net: "tcp", Err: errZeroMessageConn}
	}
	return opError(c.s, op, err)
}

// A Message is one message for [MessageConn.SendBatch].
type Message struct {
	Header []byte   // Header is up to MaxHeader bytes, which the receiver sees first.
	Body   [][]byte // Body is the parts of the body, which arrive joined.
}

func (m Message) outgoing() message.Outgoing {
	return message.Outgoing{Header: m.Header, Size: sizeOf(m.Body)}
}

func sizeOf(parts [][]byte) (n int) {
	for _, part := range parts {
		n += len(part)
	}
	return n
}

// Send sends the parts, joined, as one message with no header. It waits while the
// message quota is used up: the peer holds 512 KiB of messages that its application
// has not received.
//
// Send copies the parts, so the caller may reuse them on return. A nil error means
// that the message was queued, not that the peer has received it.
func (c *MessageConn) Send(ctx context.Context, parts ...[]byte) error {
	return c.SendWithHeader(ctx, nil, parts...)
}

// SendWithHeader is [MessageConn.Send] with a header of up to [MaxHeader] bytes, which it
// copies too.
func (c *MessageConn) SendWithHeader(ctx context.Context, header []byte, parts ...[]byte) error {
	m := message.Outgoing{Header: header, Size: sizeOf(parts)}
	return c.opError("send", c.send(ctx, &m, parts))
}

// SendBuffer sends body as one message, and takes it over unless it fails. The
// memory must not change until the connection is done with it; see [Buffer.Wait]
// and [Buffer.Section].
//
// On RDMA a body above the eager limit waits for the peer to choose where it goes.
// If that is a Buffer too, no processor copies it. Other sends go on meanwhile. In a run
// of such bodies that the peer keeps receiving, the call returns without waiting, while
// no more than 8 MiB of them are behind.
func (c *MessageConn) SendBuffer(ctx context.Context, header []byte, body Buffer) error {
	return c.opError("send", body.passTo(false, func(part buffer.Part) error {
		return c.send(ctx, &message.Outgoing{Header: header, Part: part, Size: len(part.Bytes)}, nil)
	}))
}

func (c *MessageConn) send(ctx context.Context, m *message.Outgoing, parts [][]byte) error {
	if err := c.checkCall(ctx); err != nil {
		return err
	}
	if err := c.check(m); err != nil {
		return err
	}
	if err := c.sending.lock(ctx); err != nil {
		return err
	}
	err := c.s.engine.Messages.Send(ctx, m, parts, false)
	c.sending.unlock()
	if m.Offer != nil {
		return c.s.engine.Messages.AwaitOffer(ctx, m.Offer)
	}
	return err
}

// SendBatch is [MessageConn.Send] for several messages, with none of another
// caller's between them and in as few frames as they fit. It returns how many were
// sent, which is none if any is too large.
func (c *MessageConn) SendBatch(ctx context.Context, batch ...Message) (sent int, err error) {
	if err := c.checkCall(ctx); err != nil {
		return 0, c.opError("send", err)
	}
	for _, m := range batch {
		out := m.outgoing()
		if err := c.check(&out); err != nil {
			return 0, c.opError("send", err)
		}
	}
	if err := c.sending.lock(ctx); err != nil {
		return 0, c.opError("send", err)
	}
	defer c.sending.unlock()
	for ; sent < len(batch); sent++ {
		out := batch[sent].outgoing()
		if err := c.s.engine.Messages.Send(ctx, &out, batch[sent].Body, sent < len(batch)-1); err != nil {
			return sent, c.opError("send", err)
		}
	}
	runtime.KeepAlive(c)
	return sent, nil
}

func (c *MessageConn) check(m *message.Outgoing) error {
	switch {
	case len(m.Header) > MaxHeader:
		return fmt.Errorf("a header of %d bytes is %w of %d", len(m.Header), ErrTooLarge, MaxHeader)
	case m.Size > c.s.maxMessage:
		return fmt.Errorf("a message of %d bytes is %w of %d (raise Config.MaxMessage on both ends)", m.Size, ErrTooLarge, c.s.maxMessage)
	}
	return nil
}

// Receive returns the body of the next message in a Buffer of the library's, which
// the caller must release. After the peer's last message it returns [io.EOF].
//
// A peer that wrote the body straight into a Buffer keeps its key for a while, and
// a hostile one could change the bytes. [MessageConn.ReceiveInto] rules that out.
func (c *MessageConn) Receive(ctx context.Context) (Buffer, error) { return c.ReceiveBuffer(ctx, nil) }

// ReceiveInto copies the body of the next message to p, and returns its size. If p
// is too short the error is a [*ShortBufferError]. After any error the message is
// still the next, and p may have changed.
func (c *MessageConn) ReceiveInto(ctx context.Context, p []byte) (int, error) {
	return c.receiveInto(ctx, nil, p)
}

// ReceiveWithHeader is [MessageConn.ReceiveInto] that also returns the message's header. It
// copies that to the start of header, or to a new slice if header's capacity is too small.
//
// With a [*ShortBufferError] it returns the header too, so the caller can tell what to do
// with the message: receive it in another way, or call [MessageConn.Discard].
func (c *MessageConn) ReceiveWithHeader(ctx context.Context, header, p []byte) (_ []byte, size int, err error) {
	header = header[:0]
	size, err = c.receiveInto(ctx, &header, p)
	return header, size, err
}

// receiveInto appends the message's header to header, unless that is nil.
func (c *MessageConn) receiveInto(ctx context.Context, header *[]byte, p []byte) (int, error) {
	if err := c.checkCall(ctx); err != nil {
		return 0, c.opError("receive", err)
	}
	if err := c.receiving.lock(ctx); err != nil {
		return 0, readError(c.s, "receive", err)
	}
	arrived, size, err := c.s.engine.Messages.ReceiveInto(ctx, p)
	if header != nil {
		*header = append(*header, arrived...)
	}
	c.receiving.unlock()
	runtime.KeepAlive(c)
	if err == nil {
		err = fits(size, p)
	}
	if err != nil {
		return 0, readError(c.s, "receive", err)
	}
	return size, nil
}

// ReceiveFunc is [MessageConn.ReceiveInto] with a slice that is chosen once the
// message's header and size are known. choose must not keep the header, or receive
// on c. It is called again, for the next message, if the sender gives up on this one.
func (c *MessageConn) ReceiveFunc(ctx context.Context, choose func(header []byte, size int) []byte) (int, error) {
	if choose == nil {
		return 0, c.opError("receive", errNilChoose)
	}
	size, _, err := c.receive(ctx, func(header []byte, size int) (message.Destination, error) {
		p := choose(header, size)
		return message.Destination{Bytes: p}, fits(size, p)
	})
	return size, err
}

// ReceiveBuffer is [MessageConn.ReceiveFunc] into a Buffer. It takes over the one
// that choose returns, and on success returns the part of it that holds the body.
// If choose is nil or returns the zero Buffer, the library supplies one.
//
// If ctx ends while the body is arriving, the connection keeps that memory until a
// later call has received the message.
func (c *MessageConn) ReceiveBuffer(ctx context.Context, choose func(header []byte, size int) Buffer) (Buffer, error) {
	_, part, err := c.receive(ctx, func(header []byte, size int) (message.Destination, error) {
		var b Buffer
		if choose != nil {
			b = choose(header, size)
		}
		if b.counter == nil {
			return message.Destination{Own: true}, nil
		}
		if !b.takeOver() {
			return message.Destination{}, ErrReleased
		}
		err := fits(size, b.part.Bytes)
		if b.part.ReadOnly() {
			err = ErrReadOnly
		}
		if err != nil {
			b.part.Release()
		}
		return message.Destination{Part: b.part}, err
	})
	if err != nil {
		return Buffer{}, err
	}
	return c.s.t.newBuffer(part), nil
}

func fits(size int, p []byte) error {
	if size > len(p) {
		return &ShortBufferError{Size: size, Room: len(p)}
	}
	return nil
}

func (c *MessageConn) receive(ctx context.Context, choose engine.Chooser) (size int, part buffer.Part, err error) {
	if err := c.checkCall(ctx); err != nil {
		return 0, part, c.opError("receive", err)
	}
	err = c.receiving.lock(ctx)
	if err == nil {
		defer c.receiving.unlock()
		size, part, err = c.s.engine.Messages.Receive(ctx, choose)
	}
	runtime.KeepAlive(c)
	if err != nil {
		return 0, part, readError(c.s, "receive", err)
	}
	return size, part, nil
}

// Discard drops the next message, and waits for one as a receive does. The body takes no
// memory, and one that is still waiting for a place is not transferred. To the sender the
// message was received.
//
// If ctx ends once the message has begun to go, Discard returns nil, and the rest is dropped
// as it comes.
//
// After a receive that saw a message and failed, Discard drops that message and no other,
// even if the sender has given up on it since.
func (c *MessageConn) Discard(ctx context.Context) error {
	if err := c.checkCall(ctx); err != nil {
		return c.opError("discard", err)
	}
	err := c.receiving.lock(ctx)
	if err == nil {
		defer c.receiving.unlock()
		err = c.s.engine.Messages.Discard(ctx)
	}
	runtime.KeepAlive(c)
	return readError(c.s, "discard", err)
}

// CloseWrite says that this side has sent its last message: the peer's receives return
// [io.EOF] after that one. Later sends fail, and so does one that is still waiting.
// Receiving goes on, and so do windows and one-sided operations in both directions.
// CloseWrite does not wait, and Close must still be called.
//
// A peer of release 1 cannot be told this. The error then matches [errors.ErrUnsupported],
// and the connection stays as it was.
func (c *MessageConn) CloseWrite() error {
	if c.isZero() {
		return c.opError("close", errZeroMessageConn)
	}
	return c.opError("close", c.s.engine.Messages.CloseWrite())
}

// Done returns a channel that is closed when the connection ends: either side has called
// Close, or it has failed. CloseWrite and a failover do not end it. Messages that had
// arrived can still be received, and Close must still be called.
//
// From the first call until the connection ends, the garbage collector leaves it open, since
// a goroutine that waits on the channel may have no other use for c.
func (c *MessageConn) Done() <-chan struct{} {
	if c.isZero() {
		ended := make(chan struct{})
		close(ended)
		return ended
	}
	c.watched.Do(func() { context.AfterFunc(c.s.ctx, func() { runtime.KeepAlive(c) }) })
	return c.s.engine.Messages.Done()
}

// Err returns nil until [MessageConn.Done] is closed, and from then on why it was: [io.EOF]
// if the peer closed the connection, an error that matches [net.ErrClosed] if this side did,
// or else the failure.
func (c *MessageConn) Err() error {
	if c.isZero() {
		return c.opError("wait", errZeroMessageConn)
	}
	return readError(c.s, "wait", c.s.engine.Messages.Err())
}

// Close waits up to a second for one-sided operations, and then closes as a stream
// does: it wakes every caller, and returns once the peer's library or this host's
// kernel holds every message that was sent. It revokes the connection's windows.
func (c *MessageConn) Close() error {
	if c.isZero() {
		return c.opError("close", errZeroMessageConn)
	}
	return c.user.Close()
}

// Info says what carries the connection now.
func (c *MessageConn) Info() Info {
	if c.isZero() {
		return Info{}
	}
	return c.s.info()
}

// Stats returns the connection's counters.
func (c *MessageConn) Stats() ConnStats {
	if c.isZero() {
		return ConnStats{}
	}
	return c.s.stats()
}

// LocalAddr returns the address of this end's socket.
func (c *MessageConn) LocalAddr() net.Addr {
	if c.isZero() {
		return nil
	}
	return c.s.LocalAddr()
}

// RemoteAddr returns the address of the peer's socket.
func (c *MessageConn) RemoteAddr() net.Addr {
	if c.isZero() {
		return nil
	}
	return c.s.RemoteAddr()
}

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/verbline/verbline/conn"
)

// A client is one connection, which any number of goroutines may call on at once.
type client struct {
	conn   *conn.MessageConn
	memory conn.Buffer // The server reads and writes this.

	ended   chan struct{} // It is closed when no more replies can come.
	failure error         // It says why, from then on.

	mu      sync.Mutex
	lastID  uint64
	pending map[uint64]*call
}

// A call is a request that awaits its reply.
type call struct {
	into    *extent // If it is set, a successful reply's body goes there.
	replied chan struct{}
	status  kind
	result  []byte
}

// dial opens size bytes of memory to the server, for the bulk of every call.
func dial(ctx context.Context, t *conn.Transport, address string, size int) (*client, error) {
	memory, err := t.Alloc(size)
	if err != nil {
		return nil, err
	}
	mc, err := t.DialMessages(ctx, "tcp", address)
	if err != nil {
		return nil, errors.Join(err, memory.Release())
	}
	c := &client{conn: mc, memory: memory, ended: make(chan struct{}), pending: map[uint64]*call{}}
	go func() {
		defer close(c.ended)
		for c.failure == nil {
			c.failure = c.receiveReply()
		}
		_ = mc.Close() // That revokes the window, so a call that fails has its memory back.
	}()
	if err := c.shareMemory(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *client) shareMemory(ctx context.Context) error {
	view := c.memory.Slice(0, len(c.Memory())) // The window takes this over.
	w, err := c.conn.Expose(ctx, view, conn.MayGet|conn.MayPut)
	if err != nil {
		return errors.Join(err, view.Release())
	}
	handle, _ := w.Handle().MarshalBinary() // It never fails.
	return c.conn.Send(ctx, handle)
}

// Memory returns the bytes that extents refer to. Callers share them out among themselves.
func (c *client) Memory() []byte { return c.memory.Bytes() }

// Echo returns the server's copy of p.
func (c *client) Echo(ctx context.Context, p []byte) ([]byte, error) {
	return c.call(ctx, echo, p, nil)
}

// Sleep has the server wait.
func (c *client) Sleep(ctx context.Context, d time.Duration) error {
	_, err := c.call(ctx, sleep, binary.LittleEndian.AppendUint64(nil, uint64(d)), nil)
	return err
}

// Read copies extents from the volume. Other calls pass it meanwhile.
func (c *client) Read(ctx context.Context, extents ...extent) error {
	_, err := c.call(ctx, read, encodeExtents(extents...), nil)
	return err
}

// Write copies extents to the volume.
func (c *client) Write(ctx context.Context, extents ...extent) error {
	_, err := c.call(ctx, write, encodeExtents(extents...), nil)
	return err
}

// ReadInReply is Read with the bytes as the body of the reply, which every later reply
// must wait for. It is here to be compared with Read.
func (c *client) ReadInReply(ctx context.Context, e extent) error {
	if e.memory < 0 || e.size < 0 || e.size > len(c.Memory())-e.memory {
		return conn.ErrOutOfBounds
	}
	_, err := c.call(ctx, readInReply, encodeExtents(e), &e)
	return err
}

// call sends a request, and waits for its reply. If the server may be using the caller's
// memory, it waits even after ctx has ended. The server has the same deadline, and replies then.
func (c *client) call(ctx context.Context, method kind, arguments []byte, into *extent) ([]byte, error) {
	call := &call{into: into, replied: make(chan struct{})}
	request := header{id: c.add(call), kind: method}
	defer c.remove(request.id)
	if deadline, ok := ctx.Deadline(); ok {
		request.timeout = max(time.Until(deadline), 1)
	}
	if err := c.conn.SendWithHeader(ctx, request.encode(), arguments); err != nil {
		return nil, err
	}

	var givenUp <-chan struct{}
	if method == echo || method == sleep {
		givenUp = ctx.Done()
	}
	select {
	case <-call.replied:
	case <-givenUp:
		return nil, ctx.Err()
	case <-c.ended:
		if c.remove(request.id) != nil {
			return nil, fmt.Errorf("the connection ended: %w", c.failure)
		}
	}
	switch call.status {
	case succeeded:
		return call.result, nil
	case timedOut:
		return nil, context.DeadlineExceeded
	}
	return nil, fmt.Errorf("the server says: %s", call.result)
}

func (c *client) add(call *call) (id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lastID++
	c.pending[c.lastID] = call
	return c.lastID
}

// remove returns the call with the given id, or nil if that has been removed before.
func (c *client) remove(id uint64) *call {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.pending[id]
	delete(c.pending, id)
	return call
}

// receiveReply hands the next reply to its caller, unless that has given up.
func (c *client) receiveReply() error {
	var reply header
	var malformed error
	body, err := c.conn.ReceiveBuffer(context.Background(), func(encoded []byte, _ int) conn.Buffer {
		reply, malformed = decodeHeader(encoded)
		c.mu.Lock()
		defer c.mu.Unlock()
		if call := c.pending[reply.id]; call != nil && call.into != nil && reply.kind == succeeded {
			return c.memory.Slice(call.into.memory, call.into.memory+call.into.size)
		}
		return conn.Buffer{}
	})
	if err != nil {
		return err
	}
	if call := c.remove(reply.id); call != nil {
		call.status = reply.kind
		if call.into == nil || reply.kind != succeeded {
			call.result = bytes.Clone(body.Bytes())
		}
		close(call.replied)
	}
	return errors.Join(malformed, body.Release())
}

// Close lets the calls under way finish, for up to a second. The server closes after its last reply.
func (c *client) Close() error {
	if c.conn.CloseWrite() == nil {
		select {
		case <-c.ended:
		case <-time.After(time.Second):
		}
	}
	_ = c.conn.Close() // The goroutine that receives may have done so.
	<-c.ended
	return c.memory.Release()
}

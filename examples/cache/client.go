package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/verbline/verbline/conn"
)

// A client may be used by any number of goroutines, since each batch has a result of its own.
//
// A call that fails half way, as when its context ends, closes the connection. That is
// how the server learns that the call's lease is over.
type client struct {
	*conn.MessageConn
	store  conn.Handle
	asking sync.Mutex // It pairs each request with its reply. Batches run outside it.
}

func dial(ctx context.Context, t *conn.Transport, address string) (*client, error) {
	mc, err := t.DialMessages(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	c := &client{MessageConn: mc}
	handle, err := c.Receive(ctx)
	if err == nil {
		err = errors.Join(c.store.UnmarshalBinary(handle.Bytes()), handle.Release())
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Store replaces the value under key with all of from, which stays the caller's.
func (c *client) Store(ctx context.Context, key string, from conn.Buffer) error {
	lease, err := c.ask(ctx, request{Action: reserve, Key: []byte(key), Size: len(from.Bytes())})
	if err != nil {
		return err
	}
	if err := c.PutBatch(ctx, c.store, from, segmentsOf(lease)); err != nil {
		return errors.Join(err, c.Close())
	}
	// PutBatch has returned, so the bytes are there before any reader is told of them.
	return c.finish(ctx, lease)
}

// Load reads the value under key into the start of into, and returns its size. The
// error is errNotFound if there is none, and matches io.ErrShortBuffer if it does not fit.
func (c *client) Load(ctx context.Context, key string, into conn.Buffer) (int, error) {
	lease, err := c.ask(ctx, request{Action: open, Key: []byte(key)})
	if err != nil {
		return 0, err
	}
	if lease.Size > len(into.Bytes()) {
		return 0, errors.Join(fmt.Errorf("%w: the value has %d bytes", io.ErrShortBuffer, lease.Size), c.finish(ctx, lease))
	}
	if err := c.GetBatch(ctx, c.store, into, segmentsOf(lease)); err != nil {
		return 0, errors.Join(err, c.Close())
	}
	return lease.Size, c.finish(ctx, lease)
}

// segmentsOf maps a value, which is contiguous here, to its blocks in the store.
func segmentsOf(lease reply) []conn.Segment {
	segments := make([]conn.Segment, len(lease.Blocks))
	for i, block := range lease.Blocks {
		at := i * blockSize
		segments[i] = conn.Segment{Local: at, Remote: block * blockSize, Size: min(blockSize, lease.Size-at)}
	}
	return segments
}

func (c *client) finish(ctx context.Context, lease reply) error {
	_, err := c.ask(ctx, request{Action: finish, Lease: lease.Lease})
	return err
}

func (c *client) ask(ctx context.Context, req request) (rep reply, err error) {
	c.asking.Lock()
	defer c.asking.Unlock()
	err = send(ctx, c.MessageConn, req)
	if err == nil {
		rep, err = receive[reply](ctx, c.MessageConn)
	}
	switch {
	case err != nil:
		return rep, errors.Join(err, c.Close())
	case rep.Refusal != "":
		return rep, rep.Refusal
	}
	return rep, nil
}

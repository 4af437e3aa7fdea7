package main

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/verbline/verbline/conn"
)

// The server's first message is a handle to the whole store. After that it answers each
// request with a reply. Values never travel in messages: a client leases a value's
// blocks, moves them with one batch, and ends the lease.

const (
	blockSize = 16 << 10
	maxKey    = 256
)

// An action is what a request asks for.
type action string

const (
	reserve action = "reserve" // It leases blocks for a new value of Size bytes under Key.
	open    action = "open"    // It leases the blocks of the value under Key.
	finish  action = "finish"  // It ends Lease. A new value then becomes visible.
)

type request struct {
	Action action
	Key    []byte // JSON would change a string that is not UTF-8.
	Size   int
	Lease  int
}

type reply struct {
	Refusal refusal // If it is set, the other fields are not.
	Lease   int
	Size    int
	Blocks  []int // These are the numbers of the blocks that hold the value, in order.
}

// A refusal is an error that leaves the connection and the store as they were.
type refusal string

func (r refusal) Error() string { return string(r) }

const (
	errNotFound refusal = "the store has no such key"
	errFull     refusal = "the store has too few blocks that are not in use"
	errLongKey  refusal = "the key is too long"
	errBusy     refusal = "the client has too many calls under way"
)

func send[T request | reply](ctx context.Context, c *conn.MessageConn, message T) error {
	encoded, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return c.Send(ctx, encoded)
}

func receive[T request | reply](ctx context.Context, c *conn.MessageConn) (message T, err error) {
	body, err := c.Receive(ctx)
	if err != nil {
		return message, err
	}
	err = json.Unmarshal(body.Bytes(), &message)
	return message, errors.Join(err, body.Release())
}

package rig

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// A MessageRig is a rig whose listener takes messages.
type MessageRig struct {
	*Rig
	Ctx             context.Context
	MessageListener *conn.MessageListener
	Pins            bool // connections are on RDMA, with memory to spare
}

// NewMessageRig starts a listener for messages. When the test ends, every buffer
// must have been released.
func NewMessageRig(r *Rig, pins bool) *MessageRig {
	l, err := r.Server.ListenMessages("tcp", "127.0.0.1:0")
	require.NoError(r, err)
	ctx, cancel := context.WithTimeout(context.Background(), 2*testbed.Patience)
	r.Cleanup(func() {
		cancel()
		assert.Zero(r, r.Client.Stats().Buffers+r.Server.Stats().Buffers, "buffers that nobody released")
	})
	return &MessageRig{Rig: r, Ctx: ctx, MessageListener: l, Pins: pins}
}

// Unhurried leaves a rig's calls to the test's own time limit.
func Unhurried(r *MessageRig) *MessageRig {
	r.Ctx = r.Context()
	return r
}

// Pair returns the two ends of a new message connection, which must be on the
// carrier that the rig wants.
func (r *MessageRig) Pair() (client, server *conn.MessageConn) {
	r.Helper()
	connect := r.NewMessages
	if connect == nil {
		connect = r.dialAndAccept
	}
	client, server = connect()
	r.Want.require(r, client.Info(), server.Info())
	return client, server
}

func (r *MessageRig) dialAndAccept() (client, server *conn.MessageConn) {
	r.Helper()
	client, err := r.Client.DialMessages(r.Ctx, "tcp", r.MessageListener.Addr().String())
	require.NoError(r, err)
	server, err = r.MessageListener.Accept()
	require.NoError(r, err)
	return client, server
}

// PairOver runs the handshake over a connection that exists already. If that
// succeeds, both ends must be on the carrier that the rig wants.
func (r *MessageRig) PairOver(own, accepted net.Conn) (client, server *conn.MessageConn, err error) {
	r.Helper()
	served := Start(func() (err error) {
		server, err = r.Server.MessageServer(r.Ctx, accepted)
		return err
	})
	client, err = r.Client.MessageClient(r.Ctx, own)
	err = errors.Join(err, served())
	if err == nil {
		r.Want.require(r, client.Info(), server.Info())
	}
	return client, server, err
}

// Briefly returns a context for a call that is expected to time out.
func (r *MessageRig) Briefly() context.Context {
	ctx, cancel := context.WithTimeout(r.Ctx, 50*time.Millisecond)
	r.Cleanup(cancel)
	return ctx
}

// Expect receives a message, which must be the first n bytes of a stream.
func (r *MessageRig) Expect(c *conn.MessageConn, seed, n int) error {
	b, err := c.Receive(r.Ctx)
	if err != nil {
		return err
	}
	return errors.Join(CheckBytes(b.Bytes(), seed, n), b.Release())
}

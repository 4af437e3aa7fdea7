package rig

import (
	"errors"
	"net"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/testbed"
)

// Outcomes stands in for the handshake of one connection, which is for messages or
// for a stream. It returns what each end would have learned.
type Outcomes func(messages bool) (client, server handshake.Outcome)

// SkipHandshake makes the rig build its connections of both kinds from a loopback
// socket and the given outcomes. A test can so bring a link of its own.
func (r *Rig) SkipHandshake(outcomes Outcomes) *Rig {
	r.NewStreams = func() (client, server net.Conn) {
		dialled, accepted := testbed.TCPPair(r)
		clientOutcome, serverOutcome := outcomes(false)
		client, clientErr := hooks.EstablishStream(r.Client.Transport, dialled, clientOutcome, true)
		server, serverErr := hooks.EstablishStream(r.Server.Transport, accepted, serverOutcome, false)
		require.NoError(r, errors.Join(clientErr, serverErr))
		return client, server
	}
	r.NewMessages = func() (client, server *conn.MessageConn) {
		dialled, accepted := testbed.TCPPair(r)
		clientOutcome, serverOutcome := outcomes(true)
		client, clientErr := hooks.EstablishMessages(r.Client.Transport, dialled, clientOutcome, true)
		server, serverErr := hooks.EstablishMessages(r.Server.Transport, accepted, serverOutcome, false)
		require.NoError(r, errors.Join(clientErr, serverErr))
		return client, server
	}
	return r
}

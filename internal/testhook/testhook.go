// Package testhook lets tests outside package conn do the few things that its API
// does not offer. Package conn installs the hooks, and package rig calls them.
package testhook

import (
	"context"
	"net"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// Hooks reach into package conn. The type parameters stand for conn's types of the
// same names, which this package cannot import.
type Hooks[Config, Transport, MessageConn any] struct {
	// NewTransportOn is conn.NewTransport on a given Host, which may be simulated. The
	// collector leaves that Transport's connections and listeners open, since most
	// tests drop the end that they have no use for.
	NewTransportOn func(*rdma.Host, Config) (*Transport, error)

	// CloseDropped makes such a Transport close them, as any other does.
	CloseDropped func(*Transport)

	// ConnectByHand makes a Transport connect its queue pairs without rdma_cm.
	ConnectByHand func(*Transport)

	// DialOver dials a stream whose socket exists already, and may be in memory.
	DialOver func(ctx context.Context, t *Transport, socket net.Conn) (net.Conn, error)

	// SetSockets makes a Transport's dials get their sockets from connect.
	SetSockets func(t *Transport, connect func(ctx context.Context, address string) (net.Conn, error))

	// EstablishStream makes one end of a stream as if a handshake on socket had
	// had the given outcome. It takes over the socket and the outcome's link.
	EstablishStream func(t *Transport, socket net.Conn, outcome handshake.Outcome, dialler bool) (net.Conn, error)

	// EstablishMessages is EstablishStream for a message connection.
	EstablishMessages func(t *Transport, socket net.Conn, outcome handshake.Outcome, dialler bool) (*MessageConn, error)

	// WithoutFeatures makes a Transport lack features, as an earlier release does.
	WithoutFeatures func(*Transport, wire.Features)

	// HasEnded reports whether a stream that began on RDMA has let go of its links.
	HasEnded func(net.Conn) bool
}

// someHooks is met by Hooks alone, whatever its type arguments.
type someHooks interface{ isHooks() }

func (Hooks[_, _, _]) isHooks() {}

var installed someHooks

// Install records the hooks. Package conn calls it once, as it is initialised.
func Install[Config, Transport, MessageConn any](hooks Hooks[Config, Transport, MessageConn]) {
	installed = hooks
}

// Installed returns the hooks. It panics unless its type arguments are conn's.
func Installed[Config, Transport, MessageConn any]() Hooks[Config, Transport, MessageConn] {
	return installed.(Hooks[Config, Transport, MessageConn])
}

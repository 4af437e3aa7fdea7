package rig

import (
	"context"
	"net"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testhook"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

var hooks = testhook.Installed[conn.Config, conn.Transport, conn.MessageConn]()

// NewTransportOn is [conn.NewTransport] on a Host of the test's own, which may be
// simulated.
func NewTransportOn(host *rdma.Host, cfg conn.Config) (*conn.Transport, error) {
	return hooks.NewTransportOn(host, cfg)
}

// HasEnded reports whether c, which began on RDMA, has let go of both its links.
func HasEnded(c net.Conn) bool { return hooks.HasEnded(c) }

// ConnectByHand makes the party do without rdma_cm.
func (p *Party) ConnectByHand() { hooks.ConnectByHand(p.Transport) }

// CloseDropped lets the collector close the party's later connections and listeners.
func (p *Party) CloseDropped() { hooks.CloseDropped(p.Transport) }

// Lack makes the process's later connections do without features.
func (p *Process) Lack(features wire.Features) { hooks.WithoutFeatures(p.Transport, features) }

// Lack makes the party's later connections do without features.
func (p *Party) Lack(features wire.Features) { hooks.WithoutFeatures(p.Transport, features) }

// DialOver is a dial whose TCP connection exists already, and may be in memory.
func (p *Process) DialOver(ctx context.Context, socket net.Conn) (net.Conn, error) {
	return hooks.DialOver(ctx, p.Transport, socket)
}

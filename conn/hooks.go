package conn

import (
	"context"
	"net"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/testhook"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// The suites under test/ are other packages, so an export_test.go cannot serve
// them. Nothing but a test calls these hooks.
func init() {
	testhook.Install(testhook.Hooks[Config, Transport, MessageConn]{
		NewTransportOn: func(host *rdma.Host, cfg Config) (*Transport, error) {
			t := newTransport(cfg, host)
			t.keepsDropped = true
			return t, t.invalid
		},
		CloseDropped:  func(t *Transport) { t.keepsDropped = false },
		ConnectByHand: func(t *Transport) { t.side.ByHand = true },
		DialOver: func(ctx context.Context, t *Transport, socket net.Conn) (net.Conn, error) {
			return t.handOut(t.dialOver(ctx, socket, false))
		},
		SetSockets: func(t *Transport, connect func(context.Context, string) (net.Conn, error)) {
			t.dialSocket = func(_ *net.Dialer, ctx context.Context, _, address string) (net.Conn, error) {
				return connect(ctx, address)
			}
		},
		EstablishStream: func(t *Transport, socket net.Conn, outcome handshake.Outcome, dialler bool) (net.Conn, error) {
			return t.handOut(t.establish(socket, outcome, role{dialler: dialler}))
		},
		EstablishMessages: func(t *Transport, socket net.Conn, outcome handshake.Outcome, dialler bool) (*MessageConn, error) {
			return newMessageConn(t.handOut(t.establish(socket, outcome, role{dialler: dialler, messages: true})))
		},
		WithoutFeatures: func(t *Transport, f wire.Features) { t.side.Features &^= f },
		HasEnded:        func(c net.Conn) bool { return c.(*userConn).connection.(*engineConn).ctx.Err() != nil },
	})
}

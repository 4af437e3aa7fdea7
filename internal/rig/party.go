package rig

import (
	"context"
	"log/slog"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/rdma"
)

// A Party is one process's Transport, and what it logged.
type Party struct {
	*conn.Transport
	Sim *simdev.Host // nil on a real device
	Log LockedBuffer
}

// NewParty returns a party on sim, or on the machine's own devices if that is nil.
// When the test ends it is closed, and must have left nothing on the device.
func NewParty(tb testing.TB, sim *simdev.Host, cfg conn.Config) *Party {
	tb.Helper()
	p, host := &Party{Sim: sim}, rdma.System()
	if sim != nil {
		host = hostOn(sim)
	}
	cfg.Logger = slog.New(slog.NewTextHandler(&p.Log, nil))
	var err error
	p.Transport, err = NewTransportOn(host, cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() {
		_ = p.Close() // A test may leave bytes undelivered.
		if sim != nil {
			assert.Zero(tb, sim.Live(), "left on %v", sim)
		}
	})
	return p
}

// ListenOnLoopback listens on a free port.
func (p *Party) ListenOnLoopback(tb testing.TB) net.Listener {
	tb.Helper()
	l, err := p.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	return l
}

// Dial dials a stream, with the tests' usual patience.
func (p *Party) Dial(address string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	return p.DialContext(ctx, "tcp", address)
}

func hostOn(driver verbs.Driver) *rdma.Host {
	return rdma.NewHost(driver) //nolint:staticcheck // It is deprecated for all but tests, which this package serves.
}

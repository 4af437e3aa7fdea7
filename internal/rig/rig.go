package rig

import (
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A Rig is a client and a listening server.
type Rig struct {
	testing.TB
	Client, Server *Party
	Fabric         *simdev.Fabric // nil on a real device

	// Want is what both ends of each new connection must be on. The constructors
	// choose RDMA unless a Config says TCPOnly.
	Want Carrier

	// NewStreams and NewMessages, if not nil, make the rig's connections of each
	// kind in place of a dial to its listener.
	NewStreams  func() (client, server net.Conn)
	NewMessages func() (client, server *conn.MessageConn)

	Listener  net.Listener // nil until Address is called
	listening sync.Once
}

// NewFabric returns a fabric that must see no misuse.
func NewFabric(tb testing.TB) *simdev.Fabric {
	fabric := simdev.NewFabric()
	tb.Cleanup(func() { assert.Empty(tb, fabric.Violations()) })
	return fabric
}

// Simulate returns a rig whose two hosts have the same device and Config.
func Simulate(tb testing.TB, profile simdev.Profile, cfg conn.Config) *Rig {
	return SimulateHosts(tb, []simdev.Profile{profile}, []simdev.Profile{profile}, cfg, cfg)
}

// SimulateHosts returns a rig whose two hosts each have their own devices and Config.
func SimulateHosts(tb testing.TB, client, server []simdev.Profile, clientCfg, serverCfg conn.Config) *Rig {
	fabric := NewFabric(tb)
	return &Rig{TB: tb, Fabric: fabric, Want: carrierBetween(clientCfg.Mode, serverCfg.Mode),
		Server: NewParty(tb, fabric.NewHost(server...), serverCfg), Client: NewParty(tb, fabric.NewHost(client...), clientCfg)}
}

// OnDevice returns a rig with both ends in this process. Empty chooses by route.
func OnDevice(tb testing.TB, device string, cfg conn.Config) *Rig {
	cfg.Device = device
	return &Rig{TB: tb, Want: carrierBetween(cfg.Mode, cfg.Mode), Server: NewParty(tb, nil, cfg), Client: NewParty(tb, nil, cfg)}
}

// Expecting sets Want, for a test in which RDMA is tried and should not be had.
func (r *Rig) Expecting(want Carrier) *Rig {
	r.Want = want
	return r
}

// Address starts the listener on first use, so that a test can first set the stage.
func (r *Rig) Address() string {
	r.listening.Do(func() { r.Listener = r.Server.ListenOnLoopback(r) })
	return r.Listener.Addr().String()
}

// ListenAfresh gives the rig a new listener, for a test that closes them.
func (r *Rig) ListenAfresh() net.Listener {
	r.listening.Do(func() {})
	r.Listener = r.Server.ListenOnLoopback(r)
	return r.Listener
}

// Pair returns the two ends of a new stream, which must be on the carrier that the
// rig wants.
func (r *Rig) Pair() (client, server net.Conn) {
	r.Helper()
	connect := r.NewStreams
	if connect == nil {
		connect = r.dialAndAccept
	}
	client, server = connect()
	r.Want.require(r, InfoOf(r, client), InfoOf(r, server))
	by := time.Now().Add(2 * testbed.Patience)
	require.NoError(r, client.SetDeadline(by))
	require.NoError(r, server.SetDeadline(by))
	return client, server
}

func (r *Rig) dialAndAccept() (client, server net.Conn) {
	r.Helper()
	client, err := r.Client.Dial(r.Address())
	require.NoError(r, err)
	server, err = r.Listener.Accept()
	require.NoError(r, err)
	return client, server
}

// WorkingPair returns a new connection that has carried checked data, small and large.
func (r *Rig) WorkingPair() (client, server net.Conn) {
	r.Helper()
	client, server = r.Pair()
	require.NoError(r, Exchange(client, server, 300, 100))
	require.NoError(r, Exchange(client, server, 300*KiB, 100*KiB))
	return client, server
}

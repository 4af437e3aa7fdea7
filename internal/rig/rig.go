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
	Framed         bool           // its connections are made to fail over

	Listening sync.Once
	Listener  net.Listener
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
	return &Rig{TB: tb, Fabric: fabric,
		Server: NewParty(tb, fabric.NewHost(server...), serverCfg), Client: NewParty(tb, fabric.NewHost(client...), clientCfg)}
}

// OnDevice returns a rig with both ends in this process. Empty chooses by route.
func OnDevice(tb testing.TB, device string, cfg conn.Config) *Rig {
	cfg.Device = device
	return &Rig{TB: tb, Server: NewParty(tb, nil, cfg), Client: NewParty(tb, nil, cfg)}
}

// Address starts the listener on first use, so that a test can first set the stage.
func (r *Rig) Address() string {
	r.Listening.Do(func() { r.Listener = r.Server.ListenOnLoopback(r) })
	return r.Listener.Addr().String()
}

// Pair returns the two ends of a new connection.
func (r *Rig) Pair() (client, server net.Conn) {
	r.Helper()
	if r.Framed {
		return r.framedPair()
	}
	return r.Connect()
}

// Connect dials the rig's listener, and returns both ends.
func (r *Rig) Connect() (client, server net.Conn) {
	r.Helper()
	client, err := r.Client.Dial(r.Address())
	require.NoError(r, err)
	server, err = r.Listener.Accept()
	require.NoError(r, err)
	by := time.Now().Add(2 * testbed.Patience)
	require.NoError(r, client.SetDeadline(by))
	require.NoError(r, server.SetDeadline(by))
	return client, server
}

// framedPair returns a connection that has failed over, between hosts of its own
// whose devices do not come back.
func (r *Rig) framedPair() (client, server net.Conn) {
	own := Simulate(r.TB, simdev.MLX5(), conn.Config{})
	client, server = own.Connect()
	require.True(r, InfoOf(r, client).RDMA)
	own.Client.Sim.Remove(own.Client.Sim.DeviceNames()[0])
	AwaitTCP(r, client, server)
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

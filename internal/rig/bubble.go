package rig

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A Bubble is a server and its clients on simulated devices and sockets in memory.
// It usually runs in virtual time, where long waits cost nothing and can be
// asserted exactly.
type Bubble struct {
	*testing.T
	Clock          *Clock
	Fabric         *simdev.Fabric
	Profile        simdev.Profile   // A new process has this device,
	OtherPorts     []simdev.Profile // and then these.
	TCPLatency     time.Duration
	Client, Server *Process
	Sockets        *testbed.SocketListener
	Listener       net.Listener

	trigger atomic.Pointer[trigger]
}

// InBubble is [Clock.InBubble] in virtual time.
func InBubble(t *testing.T, profile simdev.Profile, cfg conn.Config, test func(*Bubble)) {
	VirtualTime.InBubble(t, profile, cfg, test)
}

// NewBubble is [Clock.NewBubble] in virtual time.
func NewBubble(t *testing.T, fabric *simdev.Fabric, profile simdev.Profile, client, server conn.Config) *Bubble {
	return VirtualTime.NewBubble(t, fabric, profile, client, server)
}

// NewBubble starts a server and one client. In virtual time, call it inside
// [Clock.Run] or [testing/synctest.Test].
func (c *Clock) NewBubble(t *testing.T, fabric *simdev.Fabric, profile simdev.Profile, client, server conn.Config) *Bubble {
	return c.NewBubbleOn(t, fabric, Devices(profile), Devices(profile), client, server)
}

// NewBubbleOn is [Clock.NewBubble] for hosts that each have their own devices.
func (c *Clock) NewBubbleOn(t *testing.T, fabric *simdev.Fabric, clientPorts, serverPorts []simdev.Profile, client, server conn.Config) *Bubble {
	b := &Bubble{T: t, Clock: c, Fabric: fabric, Profile: clientPorts[0], OtherPorts: clientPorts[1:], Sockets: testbed.NewSocketListener()}
	b.Server, b.Client = b.NewProcessOn(fabric.NewHost(serverPorts...), server), b.NewProcess(client)
	var err error
	b.Listener, err = b.Server.Upgrade(patientListener{b.Sockets, c})
	require.NoError(t, err)
	return b
}

// Connect returns the two ends of a new connection on RDMA.
func (b *Bubble) Connect(from *Process) (client, server net.Conn) {
	b.Helper()
	return b.ConnectOn(RDMA, from)
}

// ConnectOn returns the two ends of a new connection, which must be on want.
func (b *Bubble) ConnectOn(want Carrier, from *Process) (client, server net.Conn) {
	b.Helper()
	own, accepted := b.Sockets.Dial(b.TCPLatency)
	from.Sockets, b.Server.Sockets = append(from.Sockets, own), append(b.Server.Sockets, accepted)
	client, err := from.DialOver(b.Context(), b.Clock.patient(own))
	require.NoError(b, err)
	server, err = b.Listener.Accept()
	require.NoError(b, err)
	want.require(b, InfoOf(b, client), InfoOf(b, server))
	for _, c := range []net.Conn{client, server} {
		require.NoError(b, c.SetDeadline(time.Now().Add(b.Clock.Limit(time.Hour))))
	}
	return client, server
}

// Await waits until the connections are all on RDMA, or all on TCP.
func (b *Bubble) Await(onRDMA bool, within time.Duration, conns ...net.Conn) {
	b.Helper()
	began := time.Now()
	for _, c := range conns {
		for ; InfoOf(b, c).RDMA != onRDMA; time.Sleep(min(max(time.Since(began)/4, time.Millisecond), 250*time.Millisecond)) {
			require.Less(b, time.Since(began), b.Clock.Limit(within), "still %+v", InfoOf(b, c))
		}
	}
}

// Messages returns a rig for messages between the bubble's client and its server.
func (b *Bubble) Messages() *MessageRig { return b.MessagesFrom(b.Client) }

// MessagesFrom returns a rig for messages between a process and the bubble's server.
// It wants RDMA unless one of the two is TCPOnly.
func (b *Bubble) MessagesFrom(from *Process) *MessageRig {
	ctx, cancel := context.WithTimeout(context.Background(), b.Clock.Limit(time.Hour))
	b.Cleanup(func() {
		cancel()
		assert.Zero(b, from.Stats().Buffers+b.Server.Stats().Buffers, "buffers that nobody released")
	})
	as := func(p *Process) *Party { return &Party{Transport: p.Transport, Sim: p.Sim} }
	r := &MessageRig{Ctx: ctx, Pins: true, Rig: &Rig{
		TB: b, Client: as(from), Server: as(b.Server), Fabric: b.Fabric, Want: carrierBetween(from.mode, b.Server.mode),
	}}
	r.NewMessages = func() (client, server *conn.MessageConn) {
		client, server, err := r.PairOver(b.SocketsFrom(from))
		require.NoError(r, err)
		return client, server
	}
	return r
}

// SocketsFrom returns the ends of a new socket between a process and the server,
// which stop when their processes do. The listener does not see it.
func (b *Bubble) SocketsFrom(from *Process) (client, server net.Conn) {
	own, accepted := testbed.Sockets(b.TCPLatency)
	from.Sockets, b.Server.Sockets = append(from.Sockets, own), append(b.Server.Sockets, accepted)
	return b.Clock.patient(own), b.Clock.patient(accepted)
}

// AwaitMessages is [Bubble.Await] for message connections.
func (b *Bubble) AwaitMessages(onRDMA bool, conns ...*conn.MessageConn) {
	b.Helper()
	began := time.Now()
	for _, c := range conns {
		for ; c.Info().RDMA != onRDMA; time.Sleep(100 * time.Millisecond) {
			require.Less(b, time.Since(began), b.Clock.Limit(time.Minute), "still %+v", c.Info())
		}
	}
}

// RemoveClientDevice unplugs the client's device.
func RemoveClientDevice(b *Bubble) { b.Client.Sim.Remove(b.Client.Device) }

// RemoveServerDevice unplugs the server's device.
func RemoveServerDevice(b *Bubble) { b.Server.Sim.Remove(b.Server.Device) }

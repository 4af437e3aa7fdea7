package rig

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

// Gbps is the unit of a port's rate.
const Gbps = 1_000_000_000

// RoCE returns a port of the given rate in Gb/s, which it reports and sends at.
func RoCE(gbps int64) simdev.Profile {
	return Altered(simdev.MLX5(), func(p *simdev.Profile) { p.Rate = gbps * Gbps })
}

// InfiniBand is [RoCE] for a port on InfiniBand, with IPoIB.
func InfiniBand(gbps int64) simdev.Profile {
	return Altered(RoCE(gbps), func(p *simdev.Profile) { p.InfiniBand = true })
}

// IWARP is [RoCE] for a port that speaks iWARP.
func IWARP(gbps int64) simdev.Profile {
	return Altered(simdev.QedrIWARP(), func(p *simdev.Profile) { p.Rate = gbps * Gbps })
}

// Apart returns the devices of a host whose ports are each on a network of their own, so
// that each reaches only its like on another such host.
func Apart(ports ...simdev.Profile) []simdev.Profile {
	apart := make([]simdev.Profile, len(ports))
	for i, p := range ports {
		p.Network = i
		apart[i] = p
	}
	return apart
}

// OnRails runs test in virtual time, between two hosts that are joined by one rail for each
// of ports, and have the same Config.
func OnRails(t *testing.T, ports []simdev.Profile, cfg conn.Config, test func(*Bubble)) {
	VirtualTime.OnRails(t, ports, cfg, test)
}

// OnRails is the function of that name, under this clock.
func (c *Clock) OnRails(t *testing.T, ports []simdev.Profile, cfg conn.Config, test func(*Bubble)) {
	c.Run(t, func(t *testing.T) { test(c.NewBubbleOn(t, NewFabric(t), Apart(ports...), Apart(ports...), cfg, cfg)) })
}

// A Rail is the client's and the server's device of one number.
type Rail struct {
	Client, Server string // These are the devices' names.

	client, server *simdev.Host
}

// Rail returns a rail by its place among the ports, from 0.
func (b *Bubble) Rail(i int) Rail { return railBetween(b.Client.Sim, b.Server.Sim, i) }

// Rail is [Bubble.Rail] for a rig from [SimulateHosts], whose hosts' devices are [Apart].
func (r *Rig) Rail(i int) Rail { return railBetween(r.Client.Sim, r.Server.Sim, i) }

func railBetween(client, server *simdev.Host, i int) Rail {
	return Rail{Client: client.DeviceNames()[i], Server: server.DeviceNames()[i], client: client, server: server}
}

// RailOf returns the number of the rail that carries the frames of c, which must be on RDMA.
func (b *Bubble) RailOf(c net.Conn) int {
	b.Helper()
	RequireRDMA(b, c)
	device := InfoOf(b, c).Device
	for i, name := range b.Server.Sim.DeviceNames() {
		if name == device {
			return i
		}
	}
	require.FailNow(b, "the server has no device named "+device)
	return -1
}

// Cut drops all that the rail carries, though its ports stay active. Senders get errors
// after their retries.
func (r Rail) Cut() { r.server.Cut(r.Server) }

// Mute is Cut without the errors.
func (r Rail) Mute() { r.server.Mute(r.Server) }

// DropLarge drops the rail's large packets, as a hop with a small MTU does.
func (r Rail) DropLarge() { r.server.DropOver(r.Server, 1024) }

// LoseReplies lets rdma_cm's requests arrive at the server, and loses its answers.
func (r Rail) LoseReplies() { r.server.LoseConnectReplies(r.Server, -1) }

// Delay gives the rail a latency each way, at the given rate in Gb/s. A rate of 0 is unlimited.
func (r Rail) Delay(latency time.Duration, gbps int64) {
	link := simdev.Link{Latency: latency, BitsPerSecond: gbps * Gbps}
	r.client.SetLink(r.Client, link)
	r.server.SetLink(r.Server, link)
}

// Down takes both ports down, as when a cable is pulled.
func (r Rail) Down() { r.setState(verbs.PortDown) }

// Remove unplugs both devices.
func (r Rail) Remove() {
	r.client.Remove(r.Client)
	r.server.Remove(r.Server)
}

// Repair undoes all of the above but Delay.
func (r Rail) Repair() {
	r.client.Restore(r.Client)
	r.server.Restore(r.Server)
	r.server.Repair(r.Server)
	r.setState(verbs.PortActive)
}

// Sent counts the payload that both ends have posted to the rail.
func (r Rail) Sent() int64 { return r.client.Sent(r.Client) + r.server.Sent(r.Server) }

func (r Rail) setState(state verbs.PortState) {
	r.client.SetPortState(r.Client, state)
	r.server.SetPortState(r.Server, state)
}

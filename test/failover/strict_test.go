package failover

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// A reportedEnd is one end of a stream or of a message connection. It is the only
// connection of its Transport.
type reportedEnd struct {
	io.Closer
	transport     *conn.Transport
	info          func() conn.Info
	send, receive func() error
}

func streamEnd(tb testing.TB, t *conn.Transport, c net.Conn) reportedEnd {
	return reportedEnd{
		Closer: c, transport: t, info: func() conn.Info { return rig.InfoOf(tb, c) },
		send:    func() error { _, err := c.Write([]byte{1}); return err },
		receive: func() error { _, err := c.Read(make([]byte, 1)); return err },
	}
}

func messageEnd(ctx context.Context, t *conn.Transport, c *conn.MessageConn) reportedEnd {
	return reportedEnd{
		Closer: c, transport: t, info: c.Info,
		send:    func() error { return c.Send(ctx, []byte{1}) },
		receive: func() error { _, err := c.ReceiveInto(ctx, make([]byte, 1)); return err },
	}
}

// reportsRDMA checks every report on an end that is open and has not lost its link.
func (e reportedEnd) reportsRDMA(tb testing.TB) {
	tb.Helper()
	info := e.info()
	require.True(tb, info.RDMA, "not on RDMA: %v", info.Fallback)
	assert.NotEmpty(tb, info.Device)
	assert.NoError(tb, info.Fallback)
	e.isListed(tb, info, 1)
}

// reportsLoss waits for the end's calls to fail, and then checks every report.
func (e reportedEnd) reportsLoss(tb testing.TB) {
	tb.Helper()
	failure := e.receive()
	require.Error(tb, failure)
	info := e.info()
	require.False(tb, info.RDMA, "on RDMA after %v", failure)
	assert.Equal(tb, conn.Info{Fallback: info.Fallback, RailInfo: &conn.RailInfo{}}, info, "only a live link has a device")
	assert.NotEmpty(tb, rig.ReasonOf(tb, info.Fallback).Reason)
	e.isListed(tb, info, 0)
}

func (e reportedEnd) isListed(tb testing.TB, info conn.Info, rdmaConns int) {
	tb.Helper()
	conns, stats := e.transport.Conns(), e.transport.Stats()
	require.Len(tb, conns, 1)
	assert.Equal(tb, info, conns[0].Info)
	assert.Equal(tb, rdmaConns, stats.RDMAConns)
	assert.Zero(tb, stats.TCPConns)
	assert.Zero(tb, stats.Total.TCP)
	assert.Empty(tb, stats.Failovers)
}

// onEachStrictPair runs test on both kinds of connection, with RequireRDMA on either end.
func onEachStrictPair(t *testing.T, test func(b *rig.Bubble, client, server reportedEnd)) {
	for name, configs := range map[string][2]conn.Config{"strict client": {rig.Strict, {}}, "strict server": {{}, rig.Strict}} {
		for _, kind := range []string{"stream", "messages"} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), configs[0], configs[1])
					client, server := connectEnds(b, kind)
					require.NoError(b, rig.InTurn(client.send, server.receive))
					time.Sleep(time.Minute)
					client.reportsRDMA(b)
					server.reportsRDMA(b)
					test(b, client, server)
				})
			})
		}
	}
}

func connectEnds(b *rig.Bubble, kind string) (client, server reportedEnd) {
	if kind == "stream" {
		dialled, accepted := b.Connect(b.Client)
		return streamEnd(b, b.Client.Transport, dialled), streamEnd(b, b.Server.Transport, accepted)
	}
	r := b.Messages()
	dialled, accepted := r.Pair()
	return messageEnd(r.Ctx, b.Client.Transport, dialled), messageEnd(r.Ctx, b.Server.Transport, accepted)
}

func TestRequireRDMAReportsALostLink(t *testing.T) {
	for _, fault := range pathFaults {
		t.Run(fault.name, func(t *testing.T) {
			onEachStrictPair(t, func(b *rig.Bubble, client, server reportedEnd) {
				fault.cause(b)
				_ = client.send() // The break may come first or not.
				for _, end := range []reportedEnd{client, server} {
					end.reportsLoss(b)
					for _, why := range []error{end.info().Fallback, end.receive()} {
						assert.Equal(b, fault.reason, rig.ReasonOf(b, why).Reason)
						assert.ErrorContains(b, why, fault.text)
					}
				}

				fault.mend(b)
				time.Sleep(time.Minute)
				for _, end := range []reportedEnd{client, server} {
					end.reportsLoss(b)
					_ = end.Close() // It may report the byte that was lost.
					assert.False(b, end.info().RDMA, "neither the repair nor Close brings the link back")
					assert.Empty(b, end.transport.Conns())
				}
			})
		})
	}
}

func TestRequireRDMAReportsALostLinkWhileThePeerIsPaused(t *testing.T) {
	for name, fault := range map[string]func(*rig.Bubble){
		"cut":                   func(b *rig.Bubble) { b.Fabric.Cut() },
		"device removed":        rig.RemoveClientDevice,
		"peer's device removed": rig.RemoveServerDevice,
	} {
		t.Run(name, func(t *testing.T) {
			onEachStrictPair(t, func(b *rig.Bubble, client, server reportedEnd) {
				b.Server.Pause(true)
				time.Sleep(time.Minute)
				client.reportsRDMA(b) // A pause alone loses nothing.

				fault(b)
				_ = client.send() // The break may come first or not.
				client.reportsLoss(b)
				b.Server.Pause(false)
				server.reportsLoss(b)
			})
		})
	}
}

// The closer destroys its queue pair, which its peer may notice before the Fin.
func TestRequireRDMAStillReportsRDMAAfterAnOrdinaryClose(t *testing.T) {
	for _, closer := range []string{"client", "server"} {
		t.Run(closer+" closes", func(t *testing.T) {
			onEachStrictPair(t, func(b *rig.Bubble, first, second reportedEnd) {
				if closer == "server" {
					first, second = second, first
				}
				closeInTurn(b, first, second, func() { time.Sleep(time.Minute) })
			})
		})
	}
}

// closeInTurn closes both ends. In between, settle waits for the link to be gone.
func closeInTurn(tb testing.TB, first, second reportedEnd, settle func()) {
	require.NoError(tb, rig.InTurn(first.send, first.Close, second.receive))
	require.ErrorIs(tb, second.receive(), io.EOF)
	settle()
	second.reportsRDMA(tb)
	require.NoError(tb, second.Close())
	for _, end := range []reportedEnd{first, second} {
		assert.True(tb, end.info().RDMA, "after Close: %v", end.info().Fallback)
		assert.Empty(tb, end.transport.Conns())
		assert.Zero(tb, end.transport.Stats().RDMAConns+end.transport.Stats().TCPConns)
	}
}

func TestGuestRequireRDMAReportsADeletedDevice(t *testing.T) {
	testbed.Guest(t)
	testbed.EachDevice(t, func(t *testing.T, device string) {
		streams := rig.OnDevice(t, device, rig.Strict)
		a, b := streams.Pair()
		closeInTurn(t, streamEnd(t, streams.Client.Transport, a), streamEnd(t, streams.Server.Transport, b), func() {
			testbed.Eventually(t, "both ends have let go of the link", func() bool { return rig.HasEnded(a) && rig.HasEnded(b) })
		})

		a, b = streams.WorkingPair()
		messages := rig.NewMessageRig(rig.OnDevice(t, device, rig.Strict), true)
		c, d := messages.Pair()
		ends := []reportedEnd{
			streamEnd(t, streams.Client.Transport, a), streamEnd(t, streams.Server.Transport, b),
			messageEnd(messages.Ctx, messages.Client.Transport, c), messageEnd(messages.Ctx, messages.Server.Transport, d),
		}
		for _, end := range ends {
			end.reportsRDMA(t)
		}

		link, _ := testbed.LinkOf(device)
		testbed.Shell(t, link.Remove().Cause)
		defer testbed.Shell(t, link.Remove().Mend)
		for _, end := range ends {
			end.reportsLoss(t)
			t.Log(end.info().Fallback)
		}
	})
}

// The server reads the client's Switch, with its reason, and then the socket's end.
func TestRequireRDMAGivesTheCauseToAPeerThatWasPaused(t *testing.T) {
	onEachStrictPair(t, func(b *rig.Bubble, client, server reportedEnd) {
		b.Server.Pause(true)
		b.Fabric.Cut()
		_ = client.send()
		client.reportsLoss(b)
		time.Sleep(time.Second)
		b.Server.Pause(false)
		require.Equal(b, conn.ReasonPath, rig.ReasonOf(b, server.receive()).Reason)
	})
}

func TestRequireRDMADoesNotCountAConnectionWhosePeerWasKilled(t *testing.T) {
	onEachStrictPair(t, func(b *rig.Bubble, client, _ reportedEnd) {
		b.Server.Kill()
		require.Error(b, client.receive())
		time.Sleep(time.Minute)
		require.Zero(b, b.Client.Sim.Live().QPs)
		client.reportsLoss(b)
	})
}

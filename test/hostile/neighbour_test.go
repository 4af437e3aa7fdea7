package hostile

import (
	"errors"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A server says what it likes about addresses, so a failure that it causes must
// not be held against another server.
func TestRogueServerCannotKeepADiallerFromAnother(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		stolen := *simulatedServer(b).greet().offer
		stolen.Token = make([]byte, wire.TokenSize)
		for _, endpoint := range stolen.Endpoints {
			offer := stolen
			offer.Endpoints = []wire.Endpoint{endpoint}
			own, accepted := testbed.Sockets(0)
			lied := rig.Start(func() error {
				lines := &handshake.Socket{Conn: accepted}
				_, err := lines.Receive()
				return errors.Join(err, lines.Send(&wire.Line{Offer: &offer}), lines.Send(&wire.Line{Verdict: &wire.Verdict{}}))
			})
			c, err := b.Client.DialOver(b.Context(), anotherHost{own})
			require.NoError(b, errors.Join(err, lied()))
			require.Equal(b, conn.ReasonPath, rig.FallbackOf(b, c).Reason)
		}
		b.Connect(b.Client)
	})
}

// anotherHost is a socket to another host than the bubble's server.
type anotherHost struct{ net.Conn }

func (anotherHost) RemoteAddr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 66), Port: 1} }

// It answers, so it is not frozen, but it never gives its target back.
func TestChatteringPeerCannotKeepALoan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), conn.Config{}, rig.Tight)
		s := simulatedServer(b)
		var rogues []*rogue
		for range 4 {
			r, _ := s.admit()
			r.borrow(1)
			rogues = append(rogues, r)
		}
		client, server := b.Connect(b.Client)
		for began := time.Now(); rig.StatsOf(b, client).Rendezvous.Bytes == 0; time.Sleep(500 * time.Millisecond) {
			require.Less(b, time.Since(began), 20*time.Second, "the others are still without a target")
			for _, r := range rogues {
				_ = r.send(wire.OpUpdate, nil)
			}
			require.NoError(b, rig.OneWay(client, server, 2*MiB))
		}
	})
}

// Another process on the server's host stops between its offer and its accept.
func TestFrozenServerSpoilsNoNeighboursPath(t *testing.T) {
	t.Run("for good", func(t *testing.T) { frozenNeighbour(t, false) })
	t.Run("until the dialler has given up", func(t *testing.T) { frozenNeighbour(t, true) })
}

func frozenNeighbour(t *testing.T, thaws bool) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		b.Connect(b.Client)
		host := rdma.NewHost(b.Server.Sim)
		requests := make(chan *rdma.Request, 8)
		frozen := host.Listen(0, rdma.Options{}, func(r *rdma.Request) { requests <- r })
		endpoints, err := frozen.Endpoints()
		require.NoError(b, err)
		offer := &wire.Offer{Terms: wire.Terms{Version: wire.Version, Window: MiB}, Token: make([]byte, wire.TokenSize)}
		for _, e := range endpoints {
			offer.Endpoints = append(offer.Endpoints, wire.Endpoint(e))
		}
		own, theirs := testbed.Sockets(0)
		lines := &handshake.Socket{Conn: theirs}
		require.NoError(b, lines.Send(&wire.Line{Offer: offer}))
		if thaws {
			no := &wire.Line{Verdict: &wire.Verdict{Refusal: handshake.Explain(rdma.ErrUnreachable)}}
			time.AfterFunc(handshake.DialTimeout+2*time.Second, func() { _ = lines.Send(no) })
		}
		_, err = b.Client.DialOver(b.Context(), own)
		require.Equal(b, thaws, err == nil, err)
		for len(requests) > 0 {
			(<-requests).Reject()
		}
		frozen.Close()
		host.Trim()

		healthy, _ := b.Connect(b.Client)
		info := rig.InfoOf(b, healthy)
		require.True(b, info.RDMA, "%v", info.Fallback)
	})
}

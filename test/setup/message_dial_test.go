package setup

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// eachPairOfModes runs test for the modes in which two ends can connect.
func eachPairOfModes(t *testing.T, test func(r *rig.MessageRig, client conn.Mode)) {
	mlx5 := []simdev.Profile{simdev.MLX5()}
	for _, modes := range [][2]conn.Mode{
		{conn.Auto, conn.Auto}, {conn.RequireRDMA, conn.RequireRDMA}, {conn.Auto, conn.TCPOnly},
		{conn.TCPOnly, conn.Auto}, {conn.TCPOnly, conn.TCPOnly},
	} {
		t.Run(modes[0].String()+" to "+modes[1].String(), func(t *testing.T) {
			t.Parallel()
			test(rig.NewMessageRig(rig.SimulateHosts(t, mlx5, mlx5, conn.Config{Mode: modes[0]}, conn.Config{Mode: modes[1]}), false), modes[0])
		})
	}
}

func TestStreamThatMeetsMessagesIsToldSo(t *testing.T) {
	eachPairOfModes(t, func(r *rig.MessageRig, client conn.Mode) {
		c, err := r.Client.Dial(r.MessageListener.Addr().String())
		if client == conn.TCPOnly { // It sends no hello, and so finds out at its first Read.
			require.NoError(r, err)
			_, err = io.WriteString(c, "GET / HTTP/1.1\r\n\r\n")
			require.NoError(r, err)
			_, err = c.Read(make([]byte, 1))
		}
		require.ErrorIs(r, err, conn.ErrMismatch)

		a, b := r.Pair()
		require.NoError(r, errors.Join(a.Send(r.Ctx), r.Expect(b, 0, 0)), "Accept returned the next client")
	})
}

func TestMessagesThatMeetAStreamAreToldSo(t *testing.T) {
	eachPairOfModes(t, func(r *rig.MessageRig, _ conn.Mode) {
		_, err := r.Client.DialMessages(r.Ctx, "tcp", r.Address())
		require.ErrorIs(r, err, conn.ErrMismatch)
		a, b := r.Rig.Pair()
		require.NoError(r, rig.Exchange(a, b, 10, 10), "Accept returned the next client")
	})
}

func TestSilentClientOfMessagesIsToldWhatTheyAre(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		own, accepted := testbed.Sockets(0)
		_, err := b.Server.MessageServer(b.Context(), accepted)
		require.ErrorIs(b, err, conn.ErrMismatch)
		said, err := io.ReadAll(own)
		require.NoError(b, err)
		assert.Regexp(b, "messages.*\r\n$", string(said))
	})
}

func TestMessagesThatMeetAPlainServerFail(t *testing.T) {
	for _, answer := range []string{"HTTP/1.1 400 Bad Request\r\n\r\n", ""} {
		rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
			own, accepted := testbed.Sockets(0)
			_, _ = io.WriteString(accepted, answer)
			_, err := b.Client.MessageClient(b.Context(), own)
			require.ErrorContains(b, err, "did not answer as verbline does")
			_, err = own.Read(make([]byte, 1))
			require.ErrorIs(b, err, net.ErrClosed, "it takes the socket over even if it fails")
		})
	}
}

func TestLowerLimitOnMessagesBindsBothEnds(t *testing.T) {
	mlx5 := []simdev.Profile{simdev.MLX5()}
	r := rig.NewMessageRig(rig.SimulateHosts(t, mlx5, mlx5, conn.Config{}, conn.Config{MaxMessage: 100}), true)
	a, b := r.Pair()
	for from, to := range map[*conn.MessageConn]*conn.MessageConn{a: b, b: a} {
		require.ErrorIs(t, from.Send(r.Ctx, make([]byte, 101)), conn.ErrTooLarge)
		require.NoError(t, errors.Join(from.Send(r.Ctx, testbed.Bytes(1, 100)), r.Expect(to, 1, 100)))
	}
}

// selfSigned returns the two sides' settings for a server called "server".
func selfSigned(tb testing.TB) (client, server *tls.Config) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(tb, err)
	template := &x509.Certificate{DNSNames: []string{"server"}, NotAfter: time.Now().Add(24 * time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(tb, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(tb, err)
	client = &tls.Config{ServerName: "server", RootCAs: x509.NewCertPool()}
	client.RootCAs.AddCert(leaf)
	return client, &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
}

// A tapped connection records what is written to it.
type tapped struct {
	net.Conn
	to io.Writer
}

func (c tapped) Write(p []byte) (int, error) {
	_, _ = c.to.Write(p)
	return c.Conn.Write(p)
}

func messagesOverTLS(r *rig.MessageRig) {
	clientTLS, serverTLS := selfSigned(r)
	for _, secure := range []bool{false, true} {
		var seen rig.LockedBuffer
		own, accepted := testbed.TCPPair(r)
		if own, accepted = (tapped{own, &seen}), (tapped{accepted, &seen}); secure {
			own, accepted = tls.Client(own, clientTLS), tls.Server(accepted, serverTLS)
		}
		a, b, err := r.PairOver(own, accepted)
		require.NoError(r, err)
		require.True(r, a.Info().RDMA)
		require.NoError(r, errors.Join(a.Send(r.Ctx, testbed.Bytes(1, 100*KiB)), a.Close(), r.Expect(b, 1, 100*KiB)))
		_, err = b.Receive(r.Ctx)
		require.Equal(r, io.EOF, err)

		seen.Mu.Lock()
		assert.Equal(r, !secure, bytes.Contains(seen.Text.Bytes(), []byte("token")))
		seen.Mu.Unlock()
	}

	stranger, _ := selfSigned(r)
	own, accepted := testbed.TCPPair(r)
	_, _, err := r.PairOver(tls.Client(own, stranger), tls.Server(accepted, serverTLS))
	require.ErrorAs(r, err, new(*tls.CertificateVerificationError))
}

func TestHandshakeOverTLS(t *testing.T) {
	messagesOverTLS(rig.NewMessageRig(rig.Simulate(t, simdev.MLX5(), rig.Strict), true))
}

func TestDeviceHandshakeOverTLS(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		messagesOverTLS(rig.NewMessageRig(rig.OnDevice(t, device, rig.Strict), true))
	})
}

func TestFailoverAndReturnRunInsideTLS(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		clientTLS, serverTLS := selfSigned(b)
		own, accepted := b.SocketsFrom(b.Client)
		client, server, err := r.PairOver(tls.Client(own, clientTLS), tls.Server(accepted, serverTLS))
		require.NoError(b, err)
		for _, onRDMA := range []bool{false, true} {
			if onRDMA {
				b.Client.Sim.Restore(b.Client.Device)
			} else {
				rig.RemoveClientDevice(b)
			}
			b.AwaitMessages(onRDMA, client, server)
			require.NoError(b, errors.Join(client.Send(r.Ctx, testbed.Bytes(1, 300*KiB)), r.Expect(server, 1, 300*KiB)))
		}
	})
}

func TestHandshakeOverAPipe(t *testing.T) {
	r := rig.NewMessageRig(rig.Simulate(t, simdev.MLX5(), conn.Config{}), false)
	a, b, err := r.PairOver(net.Pipe())
	require.NoError(t, err)
	require.NoError(t, errors.Join(a.Send(r.Ctx, testbed.Bytes(1, 100*KiB)), r.Expect(b, 1, 100*KiB), a.Close()))
}

func TestHandshakeOverAConnectionEndsWithItsContext(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		r := b.Messages()
		for _, shake := range []func(context.Context, net.Conn) (*conn.MessageConn, error){b.Client.MessageClient, b.Server.MessageServer} {
			own, _ := testbed.Sockets(0)
			_, err := shake(r.Briefly(), own)
			require.ErrorIs(b, err, context.DeadlineExceeded)
		}
	})
}

package conn_test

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
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

// eachPairOfModes runs test for the modes in which two ends can connect.
func eachPairOfModes(t *testing.T, test func(r *messageRig, client conn.Mode)) {
	mlx5 := []simdev.Profile{simdev.MLX5()}
	for _, modes := range [][2]conn.Mode{
		{conn.Auto, conn.Auto}, {conn.RequireRDMA, conn.RequireRDMA}, {conn.Auto, conn.TCPOnly},
		{conn.TCPOnly, conn.Auto}, {conn.TCPOnly, conn.TCPOnly},
	} {
		t.Run(modes[0].String()+" to "+modes[1].String(), func(t *testing.T) {
			t.Parallel()
			test(newMessageRig(simulateHosts(t, mlx5, mlx5, conn.Config{Mode: modes[0]}, conn.Config{Mode: modes[1]}), false), modes[0])
		})
	}
}

func TestStreamThatMeetsMessagesIsToldSo(t *testing.T) {
	eachPairOfModes(t, func(r *messageRig, client conn.Mode) {
		c, err := r.client.dial(r.listener.Addr().String())
		if client == conn.TCPOnly { // It sends no hello, and so finds out at its first Read.
			require.NoError(r, err)
			_, err = io.WriteString(c, "GET / HTTP/1.1\r\n\r\n")
			require.NoError(r, err)
			_, err = c.Read(make([]byte, 1))
		}
		require.ErrorIs(r, err, conn.ErrMismatch)

		a, b := r.pair()
		require.NoError(r, errors.Join(a.Send(r.ctx), r.expect(b, 0, 0)), "Accept returned the next client")
	})
}

func TestMessagesThatMeetAStreamAreToldSo(t *testing.T) {
	eachPairOfModes(t, func(r *messageRig, _ conn.Mode) {
		_, err := r.client.DialMessages(r.ctx, "tcp", r.address())
		require.ErrorIs(r, err, conn.ErrMismatch)
		a, b := r.connect()
		require.NoError(r, exchange(a, b, 10, 10), "Accept returned the next client")
	})
}

func TestSilentClientOfMessagesIsToldWhatTheyAre(t *testing.T) {
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		own, accepted := testbed.Sockets(0)
		_, err := b.server.MessageServer(b.Context(), accepted)
		require.ErrorIs(b, err, conn.ErrMismatch)
		said, err := io.ReadAll(own)
		require.NoError(b, err)
		assert.Regexp(b, "messages.*\r\n$", string(said))
	})
}

func TestMessagesThatMeetAPlainServerFail(t *testing.T) {
	for _, answer := range []string{"HTTP/1.1 400 Bad Request\r\n\r\n", ""} {
		inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
			own, accepted := testbed.Sockets(0)
			_, _ = io.WriteString(accepted, answer)
			_, err := b.client.MessageClient(b.Context(), own)
			require.ErrorContains(b, err, "did not answer as verbline does")
			_, err = own.Read(make([]byte, 1))
			require.ErrorIs(b, err, net.ErrClosed, "it takes the socket over even if it fails")
		})
	}
}

func TestLowerLimitOnMessagesBindsBothEnds(t *testing.T) {
	mlx5 := []simdev.Profile{simdev.MLX5()}
	r := newMessageRig(simulateHosts(t, mlx5, mlx5, conn.Config{}, conn.Config{MaxMessage: 100}), true)
	a, b := r.pair()
	for from, to := range map[*conn.MessageConn]*conn.MessageConn{a: b, b: a} {
		require.ErrorIs(t, from.Send(r.ctx, make([]byte, 101)), conn.ErrTooLarge)
		require.NoError(t, errors.Join(from.Send(r.ctx, testbed.Bytes(1, 100)), r.expect(to, 1, 100)))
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

func messagesOverTLS(r *messageRig) {
	clientTLS, serverTLS := selfSigned(r)
	for _, secure := range []bool{false, true} {
		var seen lockedBuffer
		own, accepted := testbed.TCPPair(r)
		if own, accepted = (tapped{own, &seen}), (tapped{accepted, &seen}); secure {
			own, accepted = tls.Client(own, clientTLS), tls.Server(accepted, serverTLS)
		}
		a, b, err := r.pairOver(own, accepted)
		require.NoError(r, err)
		require.True(r, a.Info().RDMA)
		require.NoError(r, errors.Join(a.Send(r.ctx, testbed.Bytes(1, 100*KiB)), a.Close(), r.expect(b, 1, 100*KiB)))
		_, err = b.Receive(r.ctx)
		require.Equal(r, io.EOF, err)

		seen.mu.Lock()
		assert.Equal(r, !secure, bytes.Contains(seen.text.Bytes(), []byte("token")))
		seen.mu.Unlock()
	}

	stranger, _ := selfSigned(r)
	own, accepted := testbed.TCPPair(r)
	_, _, err := r.pairOver(tls.Client(own, stranger), tls.Server(accepted, serverTLS))
	require.ErrorAs(r, err, new(*tls.CertificateVerificationError))
}

func TestHandshakeOverTLS(t *testing.T) {
	messagesOverTLS(newMessageRig(simulate(t, simdev.MLX5(), strict), true))
}

func TestDeviceHandshakeOverTLS(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) { messagesOverTLS(newMessageRig(onDevice(t, device, strict), true)) })
}

func TestFailoverAndReturnRunInsideTLS(t *testing.T) {
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		r := b.messages()
		clientTLS, serverTLS := selfSigned(b)
		own, accepted := r.sockets()
		client, server, err := r.pairOver(tls.Client(own, clientTLS), tls.Server(accepted, serverTLS))
		require.NoError(b, err)
		for _, onRDMA := range []bool{false, true} {
			if onRDMA {
				b.client.sim.Restore(b.client.device)
			} else {
				removeClientDevice(b)
			}
			b.awaitMessages(onRDMA, client, server)
			require.NoError(b, errors.Join(client.Send(r.ctx, testbed.Bytes(1, 300*KiB)), r.expect(server, 1, 300*KiB)))
		}
	})
}

func TestHandshakeOverAPipe(t *testing.T) {
	r := newMessageRig(simulate(t, simdev.MLX5(), conn.Config{}), false)
	a, b, err := r.pairOver(net.Pipe())
	require.NoError(t, err)
	require.NoError(t, errors.Join(a.Send(r.ctx, testbed.Bytes(1, 100*KiB)), r.expect(b, 1, 100*KiB), a.Close()))
}

func TestHandshakeOverAConnectionEndsWithItsContext(t *testing.T) {
	inBubble(t, simdev.MLX5(), conn.Config{}, func(b *bubble) {
		r := b.messages()
		for _, shake := range []func(context.Context, net.Conn) (*conn.MessageConn, error){b.client.MessageClient, b.server.MessageServer} {
			own, _ := testbed.Sockets(0)
			_, err := shake(r.briefly(), own)
			require.ErrorIs(b, err, context.DeadlineExceeded)
		}
	})
}

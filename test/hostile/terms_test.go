package hostile

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// A term is a field of a hello or an offer, and its JSON. An empty value leaves it out.
type term struct{ field, value string }

// A badTerm is one that no version of verbline states, and the words of its refusal.
type badTerm struct {
	term
	text string
}

var badForAnyKind = []badTerm{
	{term{"version", "0"}, "version 0"},
	{term{"version", "-1"}, "version -1"},
	{term{"window", "0"}, "window of 0 bytes"},
	{term{"window", "-1"}, "window of -1 bytes"},
	{term{"window", "1073741825"}, "window of 1073741825 bytes"},
}

var badForMessages = []badTerm{
	{term{"max_message", ""}, "limit of 0 bytes on messages"},
	{term{"max_message", "0"}, "limit of 0 bytes on messages"},
	{term{"max_message", "-1"}, "limit of -1 bytes on messages"},
}

// A misquoter is a dialler's socket that changes one term of the hello, or of the
// offer. Both ends are honest otherwise, so all that they need for RDMA is there.
type misquoter struct {
	net.Conn
	line string // This is "hello" or "offer".
	term term

	helloSent bool
	offer     *wire.Offer // This is what the listener sent.
	unread    bytes.Buffer
}

func (m *misquoter) Write(p []byte) (int, error) {
	if m.helloSent {
		return m.Conn.Write(p)
	}
	m.helloSent = true
	line, err := wire.ReadLine(bytes.NewReader(p), wire.DiallerWord)
	if err != nil {
		return 0, err
	}
	if _, err := m.Conn.Write(m.misquote(line, wire.DiallerWord)); err != nil {
		return 0, err
	}
	return len(p), nil
}

func (m *misquoter) Read(p []byte) (int, error) {
	if m.offer == nil {
		line, err := wire.ReadLine(m.Conn, wire.ListenerWord)
		if err != nil {
			return 0, err
		}
		m.offer = line.Offer
		m.unread.Write(m.misquote(line, wire.ListenerWord))
	}
	if m.unread.Len() > 0 {
		return m.unread.Read(p)
	}
	return m.Conn.Read(p)
}

// misquote edits the JSON itself, since a [wire.Line] cannot tell a zero from no value.
func (m *misquoter) misquote(line *wire.Line, word string) []byte {
	var lines map[string]map[string]json.RawMessage
	body, _ := json.Marshal(line) // It has just been decoded.
	_ = json.Unmarshal(body, &lines)
	if fields := lines[m.line]; fields != nil && m.term.value == "" {
		delete(fields, m.term.field)
	} else if fields != nil {
		fields[m.term.field] = json.RawMessage(m.term.value)
	}
	body, _ = json.Marshal(lines)
	return fmt.Appendf(nil, "%s%04x %s\r\n", word, len(body), body)
}

// A misquoting is one handshake in which a line has a bad term.
type misquoting struct {
	*rig.Bubble
	badTerm
	line            string
	bothHaveDevices bool // If either end has none, the server's offer is a refusal.
}

// eachMisquoting runs test for each term in each line, with and without each end's device.
func eachMisquoting(t *testing.T, terms []badTerm, test func(misquoting)) {
	for _, bad := range terms {
		for _, line := range []string{"hello", "offer"} {
			for _, devices := range []string{"both", "client", "server", "neither"} {
				t.Run(fmt.Sprintf("%s=%s/%s/device on %s", bad.field, bad.value, line, devices), func(t *testing.T) {
					rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
						m := misquoting{b, bad, line, devices == "both"}
						if devices == "client" || devices == "neither" {
							rig.RemoveServerDevice(b)
						}
						if devices == "server" || devices == "neither" {
							rig.RemoveClientDevice(b)
						}
						time.Sleep(time.Minute)
						test(m)
					})
				})
			}
		}
	}
}

// checkOffer makes sure that the case is the one that its name says.
func (m misquoting) checkOffer(socket *misquoter) {
	require.NotNil(m, socket.offer)
	assert.Equal(m, m.line == "hello" || !m.bothHaveDevices, socket.offer.Refusal != nil, "whether the offer has a refusal")
}

func TestBadTermsBuildNoMessageConnection(t *testing.T) {
	eachMisquoting(t, slices.Concat(badForAnyKind, badForMessages), func(m misquoting) {
		own, accepted := m.SocketsFrom(m.Client)
		socket := &misquoter{Conn: own, line: m.line, term: m.term}
		type end struct {
			*rig.Process
			socket net.Conn
			conn   *conn.MessageConn
			err    error
		}
		client, server := &end{Process: m.Client, socket: own}, &end{Process: m.Server, socket: accepted}
		served := rig.Start(func() (err error) {
			server.conn, err = server.MessageServer(m.Context(), accepted)
			return err
		})
		client.conn, client.err = client.MessageClient(m.Context(), socket)
		server.err = served()
		m.checkOffer(socket)

		victim, peer := client, server
		if m.line == "hello" {
			victim, peer = server, client
		}
		require.Nil(m, victim.conn)
		assert.ErrorContains(m, victim.err, m.text)
		_, err := victim.socket.Write([]byte{0})
		assert.ErrorIs(m, err, net.ErrClosed)

		// The peer knows nothing of the bad term, so it may have carried on over TCP.
		if peer.err == nil {
			assert.False(m, peer.conn.Info().RDMA)
			_, err = peer.conn.Receive(m.Messages().Ctx)
			assert.ErrorIs(m, err, syscall.ECONNRESET)
			_ = peer.conn.Close() // It has failed.
		}

		time.Sleep(time.Minute)
		stats := victim.Stats()
		assert.Empty(m, victim.Conns())
		assert.Empty(m, stats.Fallbacks)
		assert.Zero(m, stats.RDMAOpened)
		assert.Zero(m, stats.Pinned)
		assert.Zero(m, victim.Sim.Live().QPs+peer.Sim.Live().QPs)
	})
}

func TestBadTermsLeaveAStreamItsBareSocket(t *testing.T) {
	eachMisquoting(t, badForAnyKind, func(m misquoting) {
		own, accepted := m.Sockets.Dial(0)
		socket := &misquoter{Conn: own, line: m.line, term: m.term}
		client, err := m.Client.DialOver(m.Context(), socket)
		require.NoError(m, err)
		server, err := m.Listener.Accept()
		require.NoError(m, err)
		m.checkOffer(socket)

		victim := client
		if m.line == "hello" {
			victim = server
		}
		why := rig.FallbackOf(m, victim)
		assert.Equal(m, conn.ReasonIncompatible, why.Reason)
		assert.ErrorContains(m, why, m.text)
		require.NoError(m, rig.Exchange(client, server, 300*KiB, 100*KiB))
		require.NoError(m, rig.OneWay(client, accepted, KiB), "the client adds no framing")
		require.NoError(m, rig.OneWay(server, own, KiB), "the server adds no framing")
	})
}

func TestTermsAtTheirLimitsAreAccepted(t *testing.T) {
	for _, extreme := range []term{{"version", "2"}, {"window", "1073741824"}, {"max_message", "1"}, {"max_message", "9223372036854775807"}} {
		for _, line := range []string{"hello", "offer"} {
			t.Run(fmt.Sprintf("%s=%s/%s", extreme.field, extreme.value, line), func(t *testing.T) {
				rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
					r := b.Messages()
					own, accepted := b.SocketsFrom(b.Client)
					client, server, err := r.PairOver(&misquoter{Conn: own, line: line, term: extreme}, accepted)
					require.NoError(b, err)
					for _, ends := range [][2]*conn.MessageConn{{client, server}, {server, client}} {
						require.NoError(b, ends[0].Send(r.Ctx, testbed.Bytes(1, 1)))
						require.NoError(b, r.Expect(ends[1], 1, 1))
					}
				})
			})
		}
	}
}

func TestMessageListenerAcceptsNoClientWithBadTerms(t *testing.T) {
	r := rig.NewMessageRig(rig.Simulate(t, simdev.MLX5(), conn.Config{}), true)
	for _, bad := range slices.Concat(badForAnyKind, badForMessages) {
		own, err := net.Dial("tcp", r.MessageListener.Addr().String())
		require.NoError(t, err)
		c, err := r.Client.MessageClient(r.Ctx, &misquoter{Conn: own, line: "hello", term: bad.term})
		require.NoError(t, err, "the client takes the refusal for a fallback")
		require.ErrorContains(t, c.Info().Fallback, bad.text)
		_, err = c.Receive(r.Ctx)
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.Empty(t, r.Server.Conns())
	}
	client, server := r.Pair()
	assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String(), "the honest client is the first to be accepted")
}

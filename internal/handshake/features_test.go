package handshake

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A featureEnd is one side of a handshake, and what became of it.
type featureEnd struct {
	Settings

	// first, if it is not empty, is sent in place of the side's own first line.
	first string

	sent    []byte // This is the first line that the side meant to send.
	outcome Outcome
}

// A firstLineSocket records the first line of its end, and may replace it.
type firstLineSocket struct {
	net.Conn
	end *featureEnd
}

func (s firstLineSocket) Write(p []byte) (int, error) {
	if s.end.sent != nil {
		return s.Conn.Write(p)
	}
	s.end.sent = bytes.Clone(p)
	if s.end.first == "" {
		return s.Conn.Write(p)
	}
	_, err := s.Conn.Write([]byte(withTokenOf(p, s.end.first)))
	return len(p), err
}

// withTokenOf puts the token of the offer in sent, which is random, in place of
// the word TOKEN.
func withTokenOf(sent []byte, line string) string {
	parsed, err := wire.ReadLine(bytes.NewReader(sent), wire.ListenerWord)
	if err != nil {
		return line // It is a hello.
	}
	return strings.Replace(line, "TOKEN", base64.StdEncoding.EncodeToString(parsed.Offer.Token), 1)
}

// negotiate runs a whole handshake between two simulated hosts. It must end in a link
// unless a side is disabled.
func negotiate(t *testing.T, messages bool, dialler, listener *featureEnd) {
	synctest.Test(t, func(t *testing.T) {
		fabric := simdev.NewFabric()
		newSide := func(end *featureEnd) *Side {
			end.Host, end.Port, end.MaxMessage = rdma.NewHost(fabric.NewHost(simdev.MLX5())), 7471, 1<<20
			return &Side{Settings: end.Settings}
		}
		dialling, listening := newSide(dialler), newSide(listener)
		defer time.Sleep(5 * time.Second) // The hosts let go of their devices in that time.
		defer listening.Listen()()
		dialled, accepted := testbed.Sockets(0)

		var answering sync.WaitGroup
		answering.Go(func() {
			defer accepted.Close()
			lines := &Socket{Conn: firstLineSocket{accepted, listener}}
			line, err := lines.Receive()
			if err == nil {
				listener.outcome, err = listening.Answer(t.Context(), lines, line.Hello, CallOn(accepted, messages))
			}
			assert.NoError(t, err)
		})
		lines, call := &Socket{Conn: firstLineSocket{dialled, dialler}, Dialler: true}, CallOn(dialled, messages)
		err := dialling.Hello(lines, call)
		if err == nil {
			dialler.outcome, err = dialling.receiveAndDial(t.Context(), lines, call)
		}
		assert.NoError(t, err)
		dialled.Close()
		answering.Wait()

		for _, o := range []Outcome{dialler.outcome, listener.outcome} {
			assert.Equal(t, !dialler.Disabled && !listener.Disabled, o.Link != nil, "whether there is a link; the refusal is %v", o.Refusal)
			if o.Link != nil {
				o.Link.Discard()
			}
		}
	})
}

func TestBothEndsAgreeOnTheFeaturesThatBothHave(t *testing.T) {
	const all, highest = ^wire.Tethers, wire.Features(1) << 63 // These hosts have one port, and so no tethers.
	for _, c := range []struct {
		name                      string
		dialler, listener, agreed wire.Features
	}{
		{"the same", 0b101, 0b101, 0b101},
		{"some in common", 0b0111, 0b1110, 0b0110},
		{"none in common", 0b01, 0b10, 0},
		{"unknown to the listener", all, 0b10, 0b10},
		{"unknown to the dialler", 0b10, all, 0b10},
		{"beyond a float's precision", highest | 1, all, highest | 1},
		{"none on the dialler", 0, all, 0},
		{"none on the listener", all, 0, 0},
	} {
		// Messages over TCP have frames too, so features count without a link.
		for _, disabled := range []string{"neither", "dialler", "listener"} {
			for _, messages := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s/%s disabled/%s", c.name, disabled, kind(messages)), func(t *testing.T) {
					dialler := &featureEnd{Settings: Settings{Features: c.dialler, Disabled: disabled == "dialler"}}
					listener := &featureEnd{Settings: Settings{Features: c.listener, Disabled: disabled == "listener"}}
					negotiate(t, messages, dialler, listener)
					assert.Equal(t, c.agreed, dialler.outcome.Features)
					assert.Equal(t, c.agreed, listener.outcome.Features)
					assert.Equal(t, c.listener, dialler.outcome.Peer.Features, "what the listener stated")
					assert.Equal(t, c.dialler, listener.outcome.Peer.Features, "what the dialler stated")
				})
			}
		}
	}
}

const release1Endpoints = `"endpoints":[{"addr":"198.51.100.2:7471","mtu":4096},{"addr":"[2001:db8::2]:7471","mtu":4096}]`

// release1Lines were recorded from release 1, between hosts like those of negotiate.
var release1Lines = []struct {
	name         string
	messages     bool
	settings     Settings
	hello, offer string
}{
	{
		name:  "stream",
		hello: `VERBLINE 004c {"hello":{"version":1,"window":262144,"kind":"stream","from":"127.0.0.1:2"}}` + "\r\n",
		offer: `verbline 00a9 {"offer":{"version":1,"window":262144,"token":"TOKEN",` + release1Endpoints + "}}\r\n",
	},
	{
		name: "strict messages", messages: true, settings: Settings{Strict: true},
		hello: `VERBLINE 0073 {"hello":{"version":1,"window":4194304,"strict":true,"max_message":1048576,"kind":"messages","from":"127.0.0.1:2"}}` + "\r\n",
		offer: `verbline 00e0 {"offer":{"version":1,"window":4194304,"strict":true,"max_message":1048576,"kind":"messages","token":"TOKEN",` +
			release1Endpoints + "}}\r\n",
	},
	{
		name: "messages over TCP", messages: true, settings: Settings{Disabled: true},
		hello: `VERBLINE 0065 {"hello":{"version":1,"window":4194304,"max_message":1048576,"kind":"messages","from":"127.0.0.1:2"}}` + "\r\n",
		offer: `verbline 00a1 {"offer":{"version":1,"window":4194304,"max_message":1048576,"kind":"messages",` +
			`"refusal":{"code":"disabled","text":"RDMA is switched off: the mode is TCPOnly"}}}` + "\r\n",
	},
}

func TestWithoutFeaturesTheLinesAreThoseOfRelease1(t *testing.T) {
	for _, c := range release1Lines {
		t.Run(c.name, func(t *testing.T) {
			dialler, listener := &featureEnd{Settings: c.settings}, &featureEnd{Settings: c.settings}
			negotiate(t, c.messages, dialler, listener)
			require.Equal(t, c.hello, string(dialler.sent))
			require.Equal(t, withTokenOf(listener.sent, c.offer), string(listener.sent))
		})
	}
}

func TestRelease1SharesNoFeatures(t *testing.T) {
	for _, c := range release1Lines {
		t.Run(c.name, func(t *testing.T) {
			newer := c.settings
			newer.Features = ^wire.Features(0)

			listener := &featureEnd{Settings: newer}
			negotiate(t, c.messages, &featureEnd{Settings: c.settings, first: c.hello}, listener)
			assert.Zero(t, listener.outcome.Features)

			dialler := &featureEnd{Settings: newer}
			negotiate(t, c.messages, dialler, &featureEnd{Settings: c.settings, first: c.offer})
			assert.Zero(t, dialler.outcome.Features)
		})
	}
}

func (s *Side) receiveAndDial(ctx context.Context, lines Lines, call Call) (Outcome, error) {
	offer, err := ReceiveOffer(lines)
	if err != nil {
		return Outcome{}, err
	}
	return s.Dial(ctx, lines, offer, call)
}

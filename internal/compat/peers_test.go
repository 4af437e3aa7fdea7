//go:build compat

package compat_test

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/compat/status"
	"github.com/verbline/verbline/internal/testbed"
)

// eachLink runs test as a subtest on rxe and on siw. Outside a guest it fails, and does not skip.
func eachLink(t *testing.T, test func(t *testing.T, link testbed.GuestLink)) {
	require.Equal(t, "1", os.Getenv("VERBLINE_TEST_GUEST"), `run this test with "scripts/test compat"`)
	for _, device := range []string{"rxe0", "siw0"} {
		link, known := testbed.LinkOf(device)
		require.True(t, known)
		t.Run(device, func(t *testing.T) { test(t, link) })
	}
}

// A peer is a running peer program, with its last two reports.
type peer struct {
	*process
	build            build
	previous, latest status.Peer
}

func (p *peer) readStatus(t *testing.T) {
	t.Helper()
	p.previous = p.latest
	require.NoError(t, json.Unmarshal([]byte(p.readLine(t)), &p.latest))
}

// peers are the dialler and the listener of a pairing.
type peers []*peer

// connect starts a listener and a dialler, each with its flags, and waits until they are connected.
func (p pairing) connect(t *testing.T, host, diallerFlags, listenerFlags string) peers {
	listener := &peer{build: p.listener, process: p.listener.start(t, "peer "+listenerFlags+" listen "+host)}
	dialler := &peer{build: p.dialler, process: p.dialler.start(t, "peer "+diallerFlags+" dial "+listener.readLine(t))}
	dialler.readStatus(t)
	listener.readStatus(t)
	return peers{dialler, listener}
}

// round has every peer exchange and check each kind of traffic once.
func (both peers) round(t *testing.T) {
	t.Helper()
	for _, p := range both {
		_, err := fmt.Fprintln(p.stdin)
		require.NoError(t, err, p.name)
	}
	for _, p := range both {
		p.readStatus(t)
		if p.build == today {
			require.Greater(t, p.latest.Batches.Bytes, p.previous.Batches.Bytes, p)
		}
	}
}

// roundsUntil keeps the traffic going until the condition holds for every connection.
func (both peers) roundsUntil(t *testing.T, what string, holds func(status.Conn) bool) {
	t.Helper()
	began := time.Now()
	for !both.everyConn(holds) {
		require.Less(t, time.Since(began), testbed.Patience, "waiting until %s: %v", what, both)
		both.round(t)
	}
}

func (both peers) everyConn(holds func(status.Conn) bool) bool {
	for _, p := range both {
		for _, c := range p.latest.Conns() {
			if !holds(c) {
				return false
			}
		}
	}
	return true
}

func (p *peer) String() string { return fmt.Sprintf("\n%s: %+v", p.name, p.latest) }

// roundOnRDMA requires that a round uses each protocol of the device, and no TCP.
func (both peers) roundOnRDMA(t *testing.T, device string) {
	t.Helper()
	both.round(t)
	for _, p := range both {
		before, after := p.previous, p.latest
		for i, c := range after.Conns() {
			require.True(t, c.RDMA, p)
			require.Equal(t, device, c.Device, p)
			require.Equal(t, before.Conns()[i].TCP, c.TCP, p)
			require.Greater(t, c.Eager, before.Conns()[i].Eager, p)
		}
		require.Greater(t, after.Stream.Rendezvous, before.Stream.Rendezvous, p)
		require.Greater(t, after.Messages.Direct, before.Messages.Direct, p)
		require.Greater(t, after.Windows.OneSided, before.Windows.OneSided, p)
		require.Equal(t, after.Batches.Bytes-before.Batches.Bytes, after.Batches.OnDevice-before.Batches.OnDevice, p)
		require.Equal(t, before.RepeatedPuts, after.RepeatedPuts, p)
	}
}

// roundOnTCP requires that a round uses nothing but TCP.
func (both peers) roundOnTCP(t *testing.T) {
	t.Helper()
	onRDMA := func(c status.Conn) int64 { return c.Eager + c.Rendezvous + c.Direct + c.OneSided }
	both.round(t)
	for _, p := range both {
		for i, c := range p.latest.Conns() {
			before := p.previous.Conns()[i]
			require.False(t, c.RDMA, p)
			require.NotEmpty(t, c.Fallback, p)
			require.Greater(t, c.TCP, before.TCP, p)
			require.Equal(t, onRDMA(before), onRDMA(c), p)
		}
		require.Equal(t, p.previous.RepeatedPuts, p.latest.RepeatedPuts, p)
	}
}

// close has the peers send their last data, close their connections and exit.
func (both peers) close(t *testing.T) {
	t.Helper()
	for _, p := range both {
		require.NoError(t, p.stdin.Close(), p.name)
	}
	for _, p := range both {
		require.NoError(t, p.cmd.Wait(), p.name)
	}
}

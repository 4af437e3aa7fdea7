package rig

import (
	"context"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// GuestRails is one guest's part in a test between two, which two rails of soft-RoCE join.
// Both guests make the same calls. Guest 1 listens, and guest 2 dials it over the first rail.
type GuestRails struct {
	*testing.T
	Host  int
	Links [2]testbed.GuestLink
	Party *Party

	port     uint16 // Streams use this one, and messages the next.
	streams  net.Listener
	messages *conn.MessageListener
}

// guestRailsPort gives each test ports of its own, the same on both guests.
var guestRailsPort uint16 = 7900

// OnGuestRails runs test on each guest of a pair, and skips it elsewhere.
func OnGuestRails(t *testing.T, cfg conn.Config, test func(*GuestRails)) {
	links := testbed.TwoRails(t)
	(&GuestRails{T: t, Host: testbed.Host(t), Links: links}).run(cfg, test)
}

// OnGuestIWARPRails is [OnGuestRails] with two rails of soft-iWARP.
func OnGuestIWARPRails(t *testing.T, cfg conn.Config, test func(*GuestRails)) {
	links := testbed.TwoIWARPRails(t)
	(&GuestRails{T: t, Host: testbed.Host(t), Links: links}).run(cfg, test)
}

// Afresh runs a subtest with new Transports, and saves the time of making the rails again.
func (g *GuestRails) Afresh(name string, cfg conn.Config, test func(*GuestRails)) {
	g.Run(name, func(t *testing.T) { (&GuestRails{T: t, Host: g.Host, Links: g.Links}).run(cfg, test) })
}

func (g *GuestRails) run(cfg conn.Config, test func(*GuestRails)) {
	guestRailsPort += 2
	g.Party, g.port = NewParty(g, nil, cfg), guestRailsPort
	if g.Host == 1 {
		var err error
		g.streams, err = g.Party.Listen("tcp", g.Address())
		require.NoError(g, err)
		g.messages, err = g.Party.ListenMessages("tcp", g.address(g.port+1))
		require.NoError(g, err)
	}
	testbed.Meet(g, "listening")
	test(g)
	testbed.Meet(g, "finished")
}

// Address returns where guest 1 listens for streams.
func (g *GuestRails) Address() string { return g.address(g.port) }

func (g *GuestRails) address(port uint16) string {
	return netip.AddrPortFrom(g.Links[0].Addr(1), port).String()
}

// Connect returns this guest's end of a new stream on RDMA.
func (g *GuestRails) Connect() (end net.Conn) {
	g.Helper()
	var err error
	if g.Host == 1 {
		end, err = acceptPatiently(g.streams.Accept, g.streams.Close)
	} else {
		end, err = g.Party.Dial(g.Address())
	}
	require.NoError(g, err)
	RequireRDMA(g, end)
	return end
}

// ConnectMessages returns this guest's end of a new message connection on RDMA.
func (g *GuestRails) ConnectMessages() (end *conn.MessageConn) {
	g.Helper()
	var err error
	if g.Host == 1 {
		end, err = acceptPatiently(g.messages.Accept, g.messages.Close)
	} else {
		ctx, cancel := context.WithTimeout(g.Context(), testbed.Patience)
		defer cancel()
		end, err = g.Party.DialMessages(ctx, "tcp", g.address(g.port+1))
	}
	require.NoError(g, err)
	require.True(g, end.Info().RDMA, "on TCP: %v", end.Info().Fallback)
	return end
}

// acceptPatiently gives up on a dialler that has failed, by closing the listener.
func acceptPatiently[C io.Closer](accept func() (C, error), stop func() error) (C, error) {
	defer time.AfterFunc(testbed.Patience, func() { _ = stop() }).Stop()
	return accept()
}

// RailOf returns the number, from 0, of the rail that carries a connection's frames, or -1
// if none does.
func (g *GuestRails) RailOf(info conn.Info) int {
	return slices.IndexFunc(g.Links[:], func(l testbed.GuestLink) bool { return l.Device == info.Device })
}

// Inflict causes a fault on the given guest, until mend is called or the test ends.
func (g *GuestRails) Inflict(fault testbed.Fault, host int) (mend func()) {
	if g.Host != host {
		return func() {}
	}
	testbed.Shell(g, fault.Cause)
	mend = sync.OnceFunc(func() { testbed.Shell(g, fault.Mend) })
	g.Cleanup(mend)
	return mend
}

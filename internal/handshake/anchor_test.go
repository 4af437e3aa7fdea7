package handshake

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// An anchorEnd is an open anchor on a host of its own.
type anchorEnd struct {
	*Anchor
	sim     *simdev.Host
	contact *wire.Contact
}

func newAnchorEnd(t *testing.T, fabric *simdev.Fabric, dialler bool) *anchorEnd {
	e := &anchorEnd{sim: fabric.NewHost(simdev.MLX5())}
	side := &Side{Settings: Settings{Host: rdma.NewHost(e.sim)}}
	e.Anchor = side.NewAnchor(Call{}, dialler, link.Tether.Destroy)
	e.contact = side.contact(e.open(newSecret()), dialler)
	t.Cleanup(func() {
		e.Close()
		side.Close()
		time.Sleep(5 * time.Second)
		assert.Zero(t, e.sim.Live())
	})
	return e
}

func TestTetherNeedsTheSecretOfAnOpenAnchor(t *testing.T) {
	for _, toDialler := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			fabric := simdev.NewFabric()
			from, to := newAnchorEnd(t, fabric, !toDialler), newAnchorEnd(t, fabric, toDialler)
			search := func(secret []byte) (made bool, found path.Finding) {
				from.notePeer(&wire.Contact{Secret: secret, Endpoints: to.contact.Endpoints})
				tether, found := from.Tether(t.Context(), link.Port{}, false)
				if tether != nil {
					tether.Destroy()
				}
				return tether != nil, found
			}
			stopListening := to.side.Listen()
			defer stopListening()

			before := to.sim.Count("NewQP")
			made, found := search(newSecret())
			assert.False(t, made)
			assert.Equal(t, path.Refused, found)
			assert.Equal(t, before, to.sim.Count("NewQP"), "a stranger was given a queue pair")

			for range 2 {
				made, _ = search(to.contact.Secret)
				assert.True(t, made)
			}
			to.Close()
			made, found = search(to.contact.Secret)
			assert.False(t, made)
			assert.Equal(t, path.Refused, found)
		})
	}
}

func TestAnchorKeepsOnlyEndpointsThatItMayUse(t *testing.T) {
	side := &Side{Settings: Settings{Networks: []netip.Prefix{netip.MustParsePrefix("198.51.100.0/24")}}}
	a := side.NewAnchor(Call{}, true, nil)
	at := func(text string) wire.Endpoint { return wire.Endpoint{Addr: netip.MustParseAddrPort(text)} }

	a.notePeer(&wire.Contact{Secret: []byte("short"), Endpoints: []wire.Endpoint{at("198.51.100.1:7")}})
	a.notePeer(&wire.Contact{Secret: newSecret(), Endpoints: []wire.Endpoint{{}, at("198.51.100.1:0"), at("192.0.2.1:7")}})
	require.False(t, a.CanTether())

	for i := range 3 * maxEndpoints {
		addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 51, 100, byte(i / 2)}), uint16(1+i))
		a.notePeer(&wire.Contact{Secret: newSecret(), Endpoints: []wire.Endpoint{{Addr: addr}}})
		require.Equal(t, addr, a.peerContact().Endpoints[0].Addr)
		require.Len(t, a.peerContact().Endpoints, min(1+i/2, maxEndpoints))
	}
}

//go:build linux && cgo

package verbs

import (
	"context"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDeviceDisconnectReachesThePeer(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, server := r.connect(testCaps)
		for _, e := range []*end{client, server} {
			name, port := e.id.Device()
			assert.Equal(t, r.name, name)
			assert.NotZero(t, port)
			assert.Equal(t, r.addr, e.id.LocalAddr().Addr())
		}
		require.NoError(t, client.id.Disconnect())
		server.expect(CMDisconnected, server.id)
	})
}

func TestDeviceRejectReachesTheDialler(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, server := r.newEnd(testCaps, clientTag), r.newEnd(testCaps, serverTag)
		listener := server.listen()
		client.dial(listener.LocalAddr())
		server.request(listener)
		require.NoError(t, server.id.Reject())
		assert.NotZero(t, client.expect(CMRejected, client.id).Status)
	})
}

func TestDeviceIDWithoutADeviceFailsCleanly(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		id := r.newID(r.newCM())
		name, _ := id.Device()
		assert.Empty(t, name)
		assert.False(t, id.LocalAddr().IsValid())
		assert.Equal(t, syscall.EINVAL, id.Bind(netip.AddrPort{}))
		assert.Equal(t, syscall.ENODEV, id.ResolveRoute(patience))
		assert.Equal(t, syscall.ENODEV, id.Connect(context.Background(), ConnParam{}))
		assert.Equal(t, syscall.ENODEV, id.Accept(ConnParam{}))
		assert.Equal(t, syscall.ENODEV, id.Disconnect())
	})
}

func TestDeviceResolvingBesideADeviceWithoutAGUID(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		client, server := r.newEnd(testCaps, clientTag), r.newEnd(testCaps, serverTag)
		client.cm.(*eventChannel).guidless.Store(true)

		// Binding to loopback leaves an id without a context, as such a device does.
		err := r.newID(client.cm).ResolveAddr(netip.Addr{}, netip.MustParseAddrPort("127.0.0.1:1"), patience)
		assert.Equal(t, syscall.ENODEV, err)

		listener := server.listen()
		client.dial(listener.LocalAddr())
		server.accept(listener)
		client.finishDial()
	})
}

func TestDeviceIDsCloseWhileTheirEventsAreFetched(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		cm, err := r.driver.OpenCM()
		require.NoError(t, err)
		seen, done := map[uint64]bool{}, make(chan error, 1)
		go func() {
			for {
				event, err := cm.NextEvent()
				if err != nil {
					done <- err
					return
				}
				seen[event.Tag] = true
			}
		}()

		made := map[uint64]bool{}
		for range 300 {
			id, err := cm.NewID()
			require.NoError(t, err)
			require.False(t, made[id.Tag()], "a tag was used twice")
			made[id.Tag()] = true
			require.NoError(t, id.ResolveAddr(r.addr, netip.AddrPortFrom(r.addr, 1), patience))
			require.NoError(t, id.Close())
		}
		cm.Rescan()
		require.NoError(t, cm.Close())
		require.Equal(t, ErrClosed, receive(t, done))
		for tag := range seen {
			assert.True(t, made[tag], "tag %d", tag)
		}
	})
}

//go:build linux && cgo

package verbs

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHeldPortAndTCPListenersExcludeEachOther(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	addr := netip.MustParseAddrPort(l.Addr().String())
	_, err = holdPort(addr)
	assert.Equal(t, syscall.EADDRINUSE, err)
	require.NoError(t, l.Close())

	held, err := holdPort(addr)
	require.NoError(t, err)
	defer held.close()
	l, err = net.Listen("tcp", addr.String())
	require.NoError(t, err, "a driver may bind a socket of its own")
	require.NoError(t, l.Close())

	require.NoError(t, held.exclude())
	_, err = net.Listen("tcp", addr.String())
	assert.ErrorIs(t, err, syscall.EADDRINUSE)
}

func TestDeviceListenerHoldsItsPortOnlyOnIWARP(t *testing.T) {
	eachDevice(t, func(t *testing.T, r *rig) {
		listener := r.newEnd(testCaps, serverTag).listen()
		assert.Equal(t, r.attr.IWARP, listener.(*cmID).port != nil)
	})
}

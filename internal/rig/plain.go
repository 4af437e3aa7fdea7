package rig

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

// ListenPlain returns a listener without verbline, which is closed when the test ends.
func ListenPlain(tb testing.TB) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = l.Close() }) // The test may have closed it.
	return l
}

package rig

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/testbed"
)

// InfoOf is [conn.InfoOf] for a connection that must be verbline's.
func InfoOf(tb testing.TB, c net.Conn) conn.Info {
	tb.Helper()
	info, ok := conn.InfoOf(c)
	require.True(tb, ok)
	return info
}

// StatsOf is [conn.StatsOf] for a connection that must be verbline's.
func StatsOf(tb testing.TB, c net.Conn) conn.ConnStats {
	tb.Helper()
	stats, ok := conn.StatsOf(c)
	require.True(tb, ok)
	return stats
}

// ReasonOf returns the FallbackError in err.
func ReasonOf(tb testing.TB, err error) *conn.FallbackError {
	tb.Helper()
	var why *conn.FallbackError
	require.ErrorAs(tb, err, &why)
	return why
}

// FallbackOf returns why c is on TCP.
func FallbackOf(tb testing.TB, c net.Conn) *conn.FallbackError {
	tb.Helper()
	info := InfoOf(tb, c)
	require.False(tb, info.RDMA)
	return ReasonOf(tb, info.Fallback)
}

// RequireRDMA fails the test unless the connections are all on RDMA.
func RequireRDMA(tb testing.TB, conns ...net.Conn) {
	tb.Helper()
	for _, c := range conns {
		info := InfoOf(tb, c)
		require.True(tb, info.RDMA, "on TCP: %v", info.Fallback)
	}
}

// AwaitTCP waits until the connections have all failed over.
func AwaitTCP(tb testing.TB, conns ...net.Conn) {
	tb.Helper()
	for _, c := range conns {
		testbed.Eventually(tb, "the connection is on TCP", func() bool { return !InfoOf(tb, c).RDMA })
	}
}

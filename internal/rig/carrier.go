package rig

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

// A Carrier is the transport that a rig expects its new connections to be on.
// Fallback is silent, so without that check a test of RDMA would pass over TCP.
type Carrier int

// The carriers. RDMA is the zero value, so that TCP is never accepted by omission.
const (
	RDMA Carrier = iota
	TCP
	SharedMemory
)

// carrierBetween returns what two ends should get from their modes alone.
func carrierBetween(client, server conn.Mode) Carrier {
	if client == conn.TCPOnly || server == conn.TCPOnly {
		return TCP
	}
	return RDMA
}

// require fails the test unless both ends of a connection are on the carrier.
func (c Carrier) require(tb testing.TB, client, server conn.Info) {
	tb.Helper()
	for i, info := range []conn.Info{client, server} {
		end := []string{"client", "server"}[i]
		require.Equal(tb, c == SharedMemory, info.SharedMemory, "is the %s on shared memory? %v", end, info.SharedMemoryFallback)
		if c == RDMA {
			require.True(tb, info.RDMA, "the %s is on TCP: %v", end, info.Fallback)
		} else {
			require.False(tb, info.RDMA, "the %s is on RDMA", end)
		}
	}
}

package setup

import (
	"errors"
	"fmt"
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestSmallerMTUWins(t *testing.T) {
	wide, narrow := simdev.MLX5(), rig.Altered(simdev.MLX5(), func(p *simdev.Profile) { p.MTU = 1024 })
	for _, hosts := range [][2]simdev.Profile{{wide, narrow}, {narrow, wide}} {
		a, b := rig.SimulateHosts(t, hosts[:1], hosts[1:], rig.Strict, rig.Strict).WorkingPair()
		assert.Equal(t, 1024, rig.InfoOf(t, a).MTU)
		assert.Equal(t, 1024, rig.InfoOf(t, b).MTU)
	}
}

func TestTwoHostsWithDifferentMTUs(t *testing.T) {
	host := testbed.Host(t)
	if host == 2 {
		testbed.Shell(t, "ip link set roce0 mtu 1500")
		defer testbed.Shell(t, "ip link set roce0 mtu 4200")
	}
	p := rig.NewParty(t, nil, conn.Config{Mode: conn.RequireRDMA, Device: "rxe0"})
	// TCP takes the other cable, which both hosts have at the same MTU.
	l, err := p.Listen("tcp", fmt.Sprintf("198.51.100.%d:7480", host))
	require.NoError(t, err)

	for dialler := 1; dialler <= 2; dialler++ {
		var c net.Conn
		if host == dialler {
			testbed.Eventually(t, "the peer listens", func() bool {
				c, err = p.Dial(fmt.Sprintf("198.51.100.%d:7480", 3-host))
				return !errors.Is(err, syscall.ECONNREFUSED)
			})
		} else {
			c, err = l.Accept()
		}
		require.NoError(t, err)
		rig.RequireRDMA(t, c)
		assert.Equal(t, 1024, rig.InfoOf(t, c).MTU)
		require.NoError(t, rig.All(
			func() error { return testbed.Send(c, host, MiB, MiB) },
			func() error { return testbed.Expect(c, 3-host, MiB) },
		))
		require.NoError(t, c.Close())
	}
}

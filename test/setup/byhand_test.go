package setup

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// onFabrics returns a port without IPoIB on each of the given fabrics.
func onFabrics(fabrics ...int) (ports []simdev.Profile) {
	for _, n := range fabrics {
		ports = append(ports, rig.Altered(simdev.QIB(), func(p *simdev.Profile) { p.NoIPoIB, p.Network = true, n }))
	}
	return ports
}

func TestByHandFindsThePortsThatShareAFabric(t *testing.T) {
	t.Parallel()
	r := rig.SimulateHosts(t, onFabrics(1, 2), onFabrics(3, 2), rig.Strict, rig.Strict)
	r.Fabric.SetRetryTime(time.Hour) // The handshake must move on by itself.
	for range 2 {
		before := r.Client.Sim.Count("Modify RTS")
		a, b := r.WorkingPair()
		assert.Equal(t, "qib_1", rig.InfoOf(t, a).Device)
		assert.Equal(t, "qib_1", rig.InfoOf(t, b).Device)
		if before > 0 {
			assert.Equal(t, before+1, r.Client.Sim.Count("Modify RTS"), "the pairs that failed go last")
		}
	}
	assert.Equal(t, 2, r.Server.Sim.Live().QPs, "those of the failed pairs are gone")
}

func TestByHandGoesOnInTheNextHandshakeWhereOneLeftOff(t *testing.T) {
	r := rig.SimulateHosts(t, onFabrics(1, 3, 2), onFabrics(4, 5, 3), rig.Strict, rig.Strict)
	r.Fabric.SetRetryTime(time.Millisecond)
	_, err := r.Client.Dial(r.Address())
	assert.Equal(t, conn.ReasonPath, rig.ReasonOf(t, err).Reason, "the ninth pair is the first that works")
	a, _ := r.WorkingPair()
	assert.Equal(t, "qib_1", rig.InfoOf(t, a).Device)
}

func TestByHandSendsAGlobalHeaderToAPeerThatNeedsOne(t *testing.T) {
	plain, virtual := onFabrics(0), onFabrics(0)
	virtual[0].GRHRequired = true
	rig.SimulateHosts(t, plain, virtual, rig.Strict, rig.Strict).WorkingPair()
	rig.SimulateHosts(t, virtual, plain, rig.Strict, rig.Strict).WorkingPair()
}

func TestByHandTakesEitherEndsServiceLevelAndPartition(t *testing.T) {
	ports := onFabrics(0)
	ports[0].PKeys = []uint16{0xffff, 0x8001, 0x8002}
	for _, onServer := range []bool{false, true} {
		t.Setenv("VERBLINE_SERVICE_LEVEL", "")
		t.Setenv("VERBLINE_PARTITION", "")
		r := rig.SimulateHosts(t, ports, ports, rig.Strict, rig.Strict)
		t.Setenv("VERBLINE_SERVICE_LEVEL", "5")
		t.Setenv("VERBLINE_PARTITION", "0x2")
		set := rig.NewParty(t, r.Fabric.NewHost(ports...), rig.Strict)
		if onServer {
			r.Server = set
		} else {
			r.Client = set
		}
		r.WorkingPair()
		for _, attr := range append(r.Client.Sim.QPs(), r.Server.Sim.QPs()...) {
			assert.EqualValues(t, 5, attr.Path.ServiceLevel)
			assert.EqualValues(t, 2, attr.PKeyIndex)
		}
	}

	t.Setenv("VERBLINE_PARTITION", "0x3")
	r := rig.SimulateHosts(t, ports, ports, conn.Config{}, conn.Config{}).Expecting(rig.TCP)
	a, _ := r.Pair()
	assert.Equal(t, conn.ReasonNoRoute, rig.FallbackOf(t, a).Reason)
}

func TestRoCEConnectsByHandWhereRDMACMIsUnusable(t *testing.T) {
	for name, lacks := range map[string][2]bool{"client": {true, false}, "server": {false, true}, "both": {true, true}} {
		t.Run(name, func(t *testing.T) {
			r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
			for i, p := range []*rig.Party{r.Client, r.Server} {
				if lacks[i] {
					p.Sim.Fail("OpenCM", syscall.ENODEV, -1)
				}
			}
			a, _ := r.WorkingPair()
			assert.Equal(t, "RoCE v2", rig.InfoOf(t, a).Protocol)
		})
	}
}

func TestRoCEConnectsByHandWhereRDMACMFindsNoDevice(t *testing.T) {
	r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
	r.Server.Sim.Fail("Bind Addr", syscall.ENODEV, -1)
	r.WorkingPair()
}

func TestIWARPWithoutRDMACMSaysSo(t *testing.T) {
	r := rig.Simulate(t, simdev.IRDMA(), rig.Strict)
	r.Client.Sim.Fail("OpenCM", syscall.ENODEV, -1)
	_, err := r.Client.Dial(r.Address())
	require.ErrorContains(t, err, "open rdma_cm")
}

func TestByHandSendsOnePairToAListenerOfRelease1(t *testing.T) {
	r := rig.SimulateHosts(t, onFabrics(1), onFabrics(2, 1), rig.Strict, rig.Strict)
	r.Fabric.SetRetryTime(time.Millisecond)
	r.Server.Lack(wire.Supported)
	_, err := r.Client.Dial(r.Address())
	assert.Equal(t, conn.ReasonPath, rig.ReasonOf(t, err).Reason)
	_, b := r.WorkingPair()
	assert.Equal(t, "qib_1", rig.InfoOf(t, b).Device)
}

// withoutCM dials the given address and then itself, and prints what came of each.
var withoutCM = testbed.NewRole("without rdma_cm", func(args []string) error {
	t, err := conn.NewTransport(conn.Config{Mode: conn.RequireRDMA, Device: "rxe0"})
	if err != nil {
		return err
	}
	defer t.Close()
	l, err := t.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer l.Close()
	for _, address := range []string{args[0], l.Addr().String()} {
		c, err := t.DialContext(context.Background(), "tcp", address)
		if err != nil {
			return err
		}
		info, _ := conn.InfoOf(c)
		fmt.Println(info.Protocol, testbed.Send(c, 1, 100*KiB, 50*KiB), c.Close())
	}
	return nil
})

func TestGuestRoCEWorksForAUserWhoCannotOpenRDMACM(t *testing.T) {
	testbed.Guest(t)
	testbed.Shell(t, "chmod 600 /dev/infiniband/rdma_cm")
	defer testbed.Shell(t, "chmod 666 /dev/infiniband/rdma_cm")
	r := rig.OnDevice(t, "rxe0", rig.Strict)
	child := withoutCM.Unprivileged("unlimited").Start(t, r.Address())
	for range 2 {
		require.Equal(t, "RoCE v2 <nil> <nil>", child.Line())
	}
	require.NoError(t, child.Wait())
	c, err := r.Listener.Accept()
	require.NoError(t, err)
	require.NoError(t, testbed.Expect(c, 1, 100*KiB))
}

package rdma

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

func eachGuestDevice(t *testing.T, test func(*rig)) {
	testbed.Guest(t)
	eachDevice(t, test)
}

func TestGuestDialIntoAFirewallEndsWithItsContext(t *testing.T) {
	eachGuestDevice(t, func(r *rig) {
		l, _ := r.listen()
		to := r.endpoints(l)[0]
		client, err := r.own(r.client.Resolve(r.ctx, to.Addr, r.opts))
		require.NoError(r, err)
		require.NoError(r, client.ExpectProof())
		if !client.dev.attr.IWARP {
			// Soft-RoCE hands packets for its own address straight back, past any rule.
			ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
			defer cancel()
			assert.ErrorIs(r, client.Connect(ctx, nil, to.MTU), ErrUnreachable)
			return
		}

		testbed.Shell(r, fmt.Sprintf(`nft add table inet rdmatest
			nft add chain inet rdmatest in '{ type filter hook input priority 0; }'
			nft add rule inet rdmatest in tcp dport %d drop`, to.Addr.Port()))
		func() {
			defer testbed.Shell(r, "nft delete table inet rdmatest")
			result := make(chan error, 1)
			go func() {
				ctx, cancel := context.WithTimeout(r.ctx, 200*time.Millisecond)
				defer cancel()
				err := client.Connect(ctx, nil, to.MTU)
				client.close()
				result <- err
			}()
			assert.ErrorIs(r, await(r, result), ErrUnreachable)

			other, server := r.connect()
			other.sendTo(server, Floor, []byte("others are not held up"))
			other.close()
			server.close()
			l.Close()

			// The call was interrupted, so what it held is let go while the port is still dead.
			require.Eventually(r, func() bool {
				r.client.Trim()
				r.client.mu.Lock()
				defer r.client.mu.Unlock()
				return len(r.client.devices) == 0
			}, patience, 20*time.Millisecond)
		}()
	})
}

// "rdma link delete" blocks until every process has let go of the device.
func TestGuestRemovedDeviceIsLetGoAndComesBack(t *testing.T) {
	eachGuestDevice(t, func(r *rig) {
		kind := r.opts.Selector.Device[:3]
		r.opts.Selector.Device = "spare0"
		testbed.Shell(r, "ip link add spare type dummy; ip link set spare up; ip addr add 203.0.113.1/24 dev spare")
		defer testbed.Shell(r, "ip link delete spare")
		l, requests := r.listen()

		for range 2 {
			testbed.Shell(r, "rdma link add spare0 type "+kind+" netdev spare; chmod 666 /dev/infiniband/*")
			var endpoints []Endpoint
			require.EventuallyWithT(r, func(c *assert.CollectT) {
				var err error
				endpoints, err = l.Endpoints()
				assert.NoError(c, err)
			}, patience, 20*time.Millisecond)
			client, server, err := r.tryConnect(endpoints[0], requests)
			require.NoError(r, err)
			server.expose(client, ChunkSize)
			failures := []<-chan error{client.failures(), server.failures()}

			deleted := make(chan error, 1)
			go func() { deleted <- exec.Command("rdma", "link", "delete", "spare0").Run() }()
			for _, failure := range failures {
				assert.Error(r, await(r, failure))
			}
			client.close()
			server.close()
			require.NoError(r, await(r, deleted))
			_, err = l.Endpoints()
			assert.ErrorIs(r, err, ErrNoDevice)
		}
	})
}

// Root is not held to the locked-memory limit, so the test runs again as nobody.
func TestGuestBudgetKeepsWithinTheKernelsLimit(t *testing.T) {
	eachGuestDevice(t, func(r *rig) {
		if os.Geteuid() == 0 {
			testbed.Shell(r, fmt.Sprintf(`install %q /tmp/unprivileged.test
				prlimit --memlock=131072 setpriv --reuid=65534 --regid=65534 --clear-groups \
					/tmp/unprivileged.test -test.run '^%s$'`, os.Args[0], r.Name()))
			return
		}
		r.server = r.client
		client, server := r.connect()
		client.sendTo(server, Floor, pattern(FloorSize))
		_, err := client.borrowAll(Floor)
		var refusal *MemoryError
		require.ErrorAs(r, err, &refusal)
		assert.NoError(r, refusal.Err, "the budget must refuse before the kernel does")
		assert.Equal(r, refusal.LockLimit/4*3, refusal.Pinned)
		assert.ErrorContains(r, err, "ulimit -l")
	})
}

// Each host dials the other. Left to rdma_cm, the larger MTU would win one way.
func TestTwoHostsWithUnequalMTUs(t *testing.T) {
	testbed.Guest(t)
	host := testbed.Host(t)
	testbed.Meet(t, "started") // The rig's clock must not run while the other is busy.
	r := newDeviceRig(t, "rxe0")
	peer := Endpoint{Addr: netip.MustParseAddrPort("192.0.2.2:7471"), MTU: 1024}
	if host == 2 {
		peer = Endpoint{Addr: netip.MustParseAddrPort("192.0.2.1:7471"), MTU: 4096}
		testbed.Shell(r, "ip link set roce0 mtu 1500")
		defer testbed.Shell(r, "ip link set roce0 mtu 4200")
	}
	requests := make(chan *Request, 1)
	l := r.server.Listen(peer.Addr.Port(), r.opts, func(req *Request) { requests <- req })
	defer l.Close()
	r.endpoints(l)
	testbed.Meet(t, "listening")

	for _, dialler := range []int{1, 2} {
		var e *end
		var err error
		if dialler == host {
			e, err = r.own(r.client.Resolve(r.ctx, peer.Addr, r.opts))
		} else {
			e, err = r.own(await(r, requests).QueuePair())
		}
		require.NoError(r, err)
		require.NoError(r, e.ExpectProof())
		if dialler == host {
			require.NoError(r, e.Connect(r.ctx, nil, peer.MTU))
		} else {
			require.NoError(r, e.Accept(r.ctx, peer.MTU))
		}
		require.NoError(r, e.Prove(r.ctx, dialler == host))
		assert.Equal(r, 1024, e.Port().MTU)
	}
	testbed.Meet(t, "proved")
}

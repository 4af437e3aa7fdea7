package rdma

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

func TestUnequalMTUsSettleOnTheLower(t *testing.T) {
	for _, p := range []simdev.Profile{simdev.MLX5(), simdev.QedrRoCE(), simdev.QIB()} {
		large, small := p, p
		large.MTU, small.MTU = 4096, 1024
		for _, hosts := range [][2]simdev.Profile{{large, small}, {small, large}} {
			simulate(t, hosts[0], hosts[1], func(r *rig) {
				for _, connect := range []func() (client, server *end){r.connect, r.connectByHand} {
					client, server := connect()
					assert.Equal(r, [2]int{1024, 1024}, [2]int{client.Port().MTU, server.Port().MTU})
					client.sendTo(server, Chunk, pattern(ChunkSize))
					server.sendTo(client, Chunk, pattern(ChunkSize))
				}
			})
		}
	}
}

func TestProofFailsOnAPathThatPassesOnlySmallPackets(t *testing.T) {
	small := simdev.QedrRoCE()
	small.MTU = 1024
	simulate(t, simdev.MLX5(), small, func(r *rig) {
		l, requests := r.listen()
		to := r.endpoints(l)[0]
		to.MTU = 4096
		_, _, err := r.tryConnect(to, requests)
		var failed *CompletionError
		require.ErrorAs(r, err, &failed)
		assert.EqualValues(r, verbs.RetryExceeded, failed.Status)
		assert.ErrorContains(r, err, "MTU")
	})
}

func TestAnyMTUThatAPeerClaimsGivesALegalOne(t *testing.T) {
	for claimed, want := range map[int]int{-1: 256, 0: 256, 1500: 1024, 2048: 2048, 1 << 30: 4096} {
		q := QueuePair{port: Port{MTU: 4096}}
		q.limitMTU(claimed)
		assert.Equal(t, want, q.Port().MTU)
	}
}

func TestQueuePairsFailFastAndNeverRetryAMissingReceive(t *testing.T) {
	few := simdev.MLX5()
	few.MaxReadsIn, few.MaxReadsOut = 2, 4
	simulate(t, simdev.QedrRoCE(), few, func(r *rig) {
		r.connect()
		r.connectByHand()
		clients, servers := r.clientSim.QPs(), r.serverSim.QPs()
		require.Len(r, clients, 2)
		for i, client := range clients {
			for _, attr := range []verbs.QPAttr{client, servers[i]} {
				assert.Equal(r, [3]uint8{ackTimeout, 6, 0}, [3]uint8{attr.Timeout, attr.RetryCount, attr.RNRRetry})
			}
			assert.LessOrEqual(r, client.MaxReadsOut, servers[i].MaxReadsIn)
			assert.LessOrEqual(r, servers[i].MaxReadsOut, client.MaxReadsIn)
		}
	})
}

func TestHostWithOnlyIPv6Connects(t *testing.T) {
	p := simdev.MLX5()
	p.IPv6Only = true
	simulate(t, p, p, func(r *rig) {
		for _, connect := range []func() (client, server *end){r.connect, r.connectByHand} {
			client, _ := connect()
			assert.Equal(r, r.clientSim.DeviceAddrs("mlx5_0")[0], client.Port().GID)
		}
	})
}

func TestAddressOffTheFabricHasNoRoute(t *testing.T) {
	elsewhere := simdev.MLX5()
	elsewhere.Network = 1
	simulate(t, simdev.MLX5(), elsewhere, func(r *rig) {
		for _, to := range []netip.AddrPort{r.serverAddr(), netip.MustParseAddrPort("127.0.0.1:1")} {
			_, err := r.client.Resolve(r.ctx, to, r.opts)
			assert.ErrorIs(r, err, ErrNoRoute)
			assert.ErrorContains(r, err, "resolve "+to.Addr().String())
		}
	})
}

func TestRoCECannotReachIWARP(t *testing.T) {
	simulate(t, simdev.QedrRoCE(), simdev.QedrIWARP(), func(r *rig) {
		l, _ := r.listen()
		assert.ErrorIs(r, await(r, r.startDial(r.endpoints(l)[0])), ErrUnreachable)
	})
}

func TestSilentPathEndsWithTheContext(t *testing.T) {
	eachProfile(t, func(r *rig) {
		client, server := r.connect()
		require.NoError(r, client.ExpectProof())
		require.NoError(r, server.ExpectProof())
		l, requests := r.listen()
		to := r.endpoints(l)[0]
		r.fabric.Mute()
		for _, step := range []func() error{
			func() error { _, _, err := r.tryConnect(to, requests); return err },
			func() error { return r.prove(client, server) },
		} {
			var cancel context.CancelFunc
			r.ctx, cancel = context.WithTimeout(r.Context(), time.Second)
			began := time.Now()
			err := step()
			cancel()
			assert.ErrorIs(r, err, ErrUnreachable)
			assert.ErrorContains(r, err, "perhaps a link is down")
			assert.Equal(r, time.Second, time.Since(began))
		}
	})
}

func TestFailedMoveToRTRIsNamedAndNothingIsSent(t *testing.T) {
	for side := range 2 {
		simulate(t, simdev.QedrRoCE(), simdev.QedrRoCE(), func(r *rig) {
			[]*simdev.Host{r.clientSim, r.serverSim}[side].Fail("Modify RTR", nil, -1)
			l, requests := r.listen()
			_, _, err := r.tryConnect(r.endpoints(l)[0], requests)
			assert.ErrorIs(r, err, syscall.EINVAL)
			assert.ErrorContains(r, err, "move the queue pair to RTR on qedr_roce_0")
			assert.Zero(r, r.fabric.Requests())
		})
	}
}

func TestDiallerThatLeavesEndsItsRequest(t *testing.T) {
	eachProfile(t, func(r *rig) {
		l, requests := r.listen()
		to := r.endpoints(l)[0]
		client, err := r.own(r.client.Resolve(r.ctx, to.Addr, r.opts))
		require.NoError(r, err)
		ctx, cancel := context.WithCancel(r.ctx)
		time.AfterFunc(time.Second, cancel)
		require.ErrorIs(r, client.Connect(ctx, nil, to.MTU), context.Canceled)
		client.close()
		synctest.Wait()
		_, err = r.own(await(r, requests).QueuePair())
		assert.ErrorIs(r, err, ErrRejected)
	})
}

func TestShortProofIsRefused(t *testing.T) {
	onMLX5(t, func(r *rig) {
		client, server := r.connect()
		require.NoError(r, server.ExpectProof())
		client.post(Send{Op: OpSend}, Floor, pattern(10))
		assert.ErrorContains(r, server.Prove(r.ctx, false), "10 bytes arrived of 8192")
	})
}

func TestErrorsFromRDMAConnectItselfHaveTheirCauses(t *testing.T) {
	for errno, cause := range map[error]error{syscall.ECONNREFUSED: ErrRejected, syscall.EHOSTUNREACH: ErrUnreachable} {
		simulate(t, simdev.IRDMA(), simdev.IRDMA(), func(r *rig) {
			r.clientSim.Fail("Connect", errno, 1)
			err := await(r, r.startDial(Endpoint{Addr: r.serverAddr()}))
			assert.ErrorIs(r, err, errno)
			assert.ErrorIs(r, err, cause)
		})
	}
}

// Whichever call fails, the attempt ends with an explanation or succeeds, nothing
// leaks, no rule is broken, and a later attempt works.
func TestAFaultAtEveryCall(t *testing.T) {
	attempt := func(r *rig, l *Listener, requests <-chan *Request) error {
		endpoints, err := l.Endpoints()
		if err != nil {
			return err
		}
		client, server, err := r.tryConnect(endpoints[0], requests)
		byHand := err == nil && !client.dev.attr.IWARP
		for _, e := range []*end{client, server} {
			if e != nil {
				e.close()
			}
		}
		if byHand {
			_, _, err = r.tryByHand()
		}
		return err
	}
	for _, p := range []simdev.Profile{simdev.MLX5(), simdev.QedrIWARP(), simdev.QIB(), simdev.CXGB4()} {
		for side := range 2 {
			for n, failed := 1, "nothing yet"; failed != ""; n++ {
				simulate(t, p, p, func(r *rig) {
					sim := []*simdev.Host{r.clientSim, r.serverSim}[side]
					sim.FailCall(n)
					l, requests := r.listen()
					err := attempt(r, l, requests)
					failed = sim.Failed()
					sim.FailCall(0)
					where := fmt.Sprintf("%s, side %d, call %d: %s", p.Name, side, n, failed)
					r.Cleanup(func() {
						if r.Failed() {
							r.Log(where)
						}
					})
					if failed == "" {
						require.NoError(r, err)
						require.Greater(r, n, 20)
					} else if err != nil {
						assert.Regexp(r, `^rdma: .+: .+(\(.+\)|status 5.+)$`, err.Error())
					}
					require.NoError(r, r.ctx.Err(), "the attempt hung")

					time.Sleep(reprobeAfter + 1)
					for len(requests) > 0 {
						(<-requests).Reject()
					}
					assert.NoError(r, attempt(r, l, requests))
				})
			}
		}
	}
}

package liveness

import (
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

// pathStates put a stream that began on RDMA into each state that its path can have.
var pathStates = map[string]func(b *rig.Bubble, client, server net.Conn){
	"on RDMA": func(*rig.Bubble, net.Conn, net.Conn) {},
	"after a failover": func(b *rig.Bubble, client, server net.Conn) {
		rig.RemoveClientDevice(b)
		b.Await(false, time.Second, client, server)
	},
	"after a return": func(b *rig.Bubble, client, server net.Conn) {
		rig.RemoveClientDevice(b)
		b.Await(false, time.Second, client, server)
		b.Client.Sim.Restore(b.Client.Device)
		b.Await(true, 40*time.Second, client, server)
	},
}

func inEachPathState(t *testing.T, test func(b *rig.Bubble, client, server net.Conn)) {
	inEachPathStateWithout(t, 0, test)
}

// inEachPathStateWithout has a server that lacks some features.
func inEachPathStateWithout(t *testing.T, features wire.Features, test func(b *rig.Bubble, client, server net.Conn)) {
	for name, move := range pathStates {
		t.Run(name, func(t *testing.T) {
			rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
				b.Server.Lack(features)
				client, server := b.Connect(b.Client)
				move(b, client, server)
				test(b, client, server)
			})
		})
	}
}

func TestKilledPeerIsNoticedAtOnceAndIsNoCleanEnd(t *testing.T) {
	inEachPathState(t, func(b *rig.Bubble, client, server net.Conn) {
		require.NoError(b, testbed.Send(client, 1, 100*KiB, 60*KiB))
		blocked := rig.Start(func() error { return testbed.Send(server, 2, MiB, MiB) })
		time.Sleep(time.Second)
		began := time.Now()
		b.Client.Kill()

		assert.ErrorIs(b, blocked(), syscall.ECONNRESET)
		require.NoError(b, testbed.Expect(server, 1, 100*KiB), "what had arrived stays readable")
		_, err := server.Read(make([]byte, 1))
		assert.ErrorIs(b, err, syscall.ECONNRESET)
		_, err = io.Copy(io.Discard, server)
		assert.ErrorIs(b, err, syscall.ECONNRESET)
		assert.Zero(b, time.Since(began))
		synctest.Wait()
		assert.Zero(b, b.Server.Sim.Live().QPs, "the device is let go without a Close")
	})
}

func TestFinThatOvertookLostBytesIsNoCleanEnd(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		b.Fabric.Mute()
		require.NoError(b, testbed.Send(client, 1, 100, 100))
		require.NoError(b, rig.CloseWrite(client))
		synctest.Wait()
		b.Client.Kill()
		_, err := server.Read(make([]byte, 1))
		assert.ErrorIs(b, err, syscall.ECONNRESET)
	})
}

func TestPausedPeerKeepsItsConnection(t *testing.T) {
	inEachPathState(t, func(b *rig.Bubble, client, server net.Conn) {
		require.NoError(b, rig.Exchange(client, server, 100*KiB, 100*KiB))
		was := rig.InfoOf(b, server).RDMA
		failovers := rig.StatsOf(b, server).Failovers
		b.Client.Pause(true)
		done := rig.Start(func() error { return rig.Exchange(client, server, 600*KiB, 100*KiB) })
		time.Sleep(20 * time.Minute)
		require.Less(b, rig.StatsOf(b, client).BytesReceived, int64(700*KiB), "the pause had no effect")

		b.Client.Pause(false)
		require.NoError(b, done())
		time.Sleep(10 * time.Second)
		assert.Equal(b, was, rig.InfoOf(b, server).RDMA)
		assert.Equal(b, failovers, rig.StatsOf(b, server).Failovers)
	})
}

func TestSlowReaderAndIdlenessAreNoSilentPath(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		sent := rig.Start(func() error { return testbed.Send(client, 1, MiB, 10*KiB) })
		time.Sleep(10 * time.Minute)
		require.NoError(b, testbed.Expect(server, 1, MiB))
		require.NoError(b, sent())

		time.Sleep(30 * time.Second) // The loans are recalled meanwhile.
		requests := b.Fabric.Requests()
		time.Sleep(10 * time.Minute)
		assert.Equal(b, requests, b.Fabric.Requests(), "there are no heartbeats")
		assert.Zero(b, rig.StatsOf(b, client).Failovers)
	})
}

func TestShortSilenceIsRiddenOut(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		for outage := time.Second; outage < 1500*time.Millisecond; outage += 50 * time.Millisecond {
			b.Fabric.Mute()
			time.AfterFunc(outage, b.Fabric.Repair)
			require.NoError(b, rig.Exchange(client, server, 100, 100))
			time.Sleep(5 * time.Second)
		}
		assert.Zero(b, rig.StatsOf(b, client).Failovers)
	})
}

func TestBusyConnectionNoticesASilentPath(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		client, server := b.Connect(b.Client)
		stop := rig.Trickle(client, server, 10*time.Millisecond)
		time.Sleep(time.Second)
		b.Fabric.Mute()
		b.Await(false, 3*time.Second, client, server)
		require.NoError(b, stop())
	})
}

func TestCloseWithoutATailGivesUpAfterASecondAndDeliveryGoesOn(t *testing.T) {
	inEachPathStateWithout(t, wire.TailAtClose, func(b *rig.Bubble, client, server net.Conn) {
		b.Server.Pause(true)
		require.NoError(b, testbed.Send(client, 1, 200*KiB, 100*KiB))
		began := time.Now()
		err := client.Close()
		assert.ErrorIs(b, err, os.ErrDeadlineExceeded)
		assert.ErrorContains(b, err, "bytes have not arrived")
		assert.Equal(b, time.Second, time.Since(began))

		time.Sleep(20 * time.Second)
		b.Server.Pause(false)
		require.NoError(b, testbed.Expect(server, 1, 200*KiB))
		_, err = server.Read(make([]byte, 1))
		assert.Equal(b, io.EOF, err)
	})
}

func TestDeliveryAfterCloseWithoutATailIsBounded(t *testing.T) {
	inEachPathStateWithout(t, wire.TailAtClose, func(b *rig.Bubble, client, server net.Conn) {
		b.Server.Pause(true)
		require.NoError(b, testbed.Send(client, 1, 200*KiB, 100*KiB))
		require.Error(b, client.Close())
		time.Sleep(40 * time.Second)
		assert.Zero(b, b.Client.Sim.Live())

		b.Server.Pause(false)
		_, err := io.Copy(testbed.NewStream(1), server)
		assert.ErrorIs(b, err, syscall.ECONNRESET)
	})
}

func TestCloseWithoutATailWaitsTenSecondsAtMostForASlowPath(t *testing.T) {
	rig.InBubble(t, simdev.MLX5(), conn.Config{}, func(b *rig.Bubble) {
		b.Server.Lack(wire.TailAtClose)
		client, server := b.Connect(b.Client)
		b.Server.Sim.Fail("Register", nil, -1) // With no loans, a round trip carries 1.5 KiB.
		b.Fabric.SetLink(simdev.Link{Latency: 100 * time.Millisecond})
		require.NoError(b, testbed.Send(client, 1, 100*KiB, KiB))
		began := time.Now()
		assert.ErrorIs(b, client.Close(), os.ErrDeadlineExceeded)
		assert.Equal(b, 10*time.Second, time.Since(began))
		require.NoError(b, testbed.Expect(server, 1, 100*KiB))
	})
}

// freezeWithLoans returns a connection whose client has stopped in mid-rendezvous.
func freezeWithLoans(b *rig.Bubble, frozen *rig.Process) (server net.Conn, finished func() error) {
	client, server := b.Connect(frozen)
	require.NoError(b, rig.OneWay(client, server, 300*KiB))
	require.Equal(b, 1, b.Server.Sim.Live().Windows, "it has a target")
	frozen.Pause(true)
	finished = rig.Start(func() error { return rig.Exchange(client, server, 600*KiB, 300*KiB) })
	synctest.Wait()
	return server, finished
}

func TestFrozenPeersKeepTheirLoansUntilOthersNeedThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), conn.Config{}, rig.Tight)
		frozen := b.NewProcess(conn.Config{})
		first, finishFirst := freezeWithLoans(b, frozen)
		time.Sleep(10 * time.Minute)
		require.Zero(b, b.Server.Stats().Total.Failovers, "nobody needs the memory")
		rig.RequireRDMA(b, first)

		client, server := b.Connect(b.Client)
		began := time.Now()
		for b.Server.Sim.Live().QPs > 1 {
			require.NoError(b, rig.Exchange(client, server, 600*KiB, 300*KiB))
			require.Less(b, time.Since(began), 10*time.Second)
			time.Sleep(200 * time.Millisecond)
		}
		before := rig.StatsOf(b, client)
		require.NoError(b, rig.OneWay(client, server, 2*MiB))
		assert.Greater(b, rig.StatsOf(b, client).Rendezvous.Bytes-before.Rendezvous.Bytes, int64(MiB))
		assert.Zero(b, rig.StatsOf(b, client).Failovers)

		frozen.Pause(false)
		require.NoError(b, finishFirst())
		assert.Equal(b, conn.ReasonMemory, rig.FallbackOf(b, first).Reason)
		b.Await(true, 40*time.Second, first)
	})
}

func TestFrozenPeerUnderRequireRDMAIsNeverCutOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), conn.Config{}, rig.Tight)
		frozen := b.NewProcess(rig.Strict)
		first, finish := freezeWithLoans(b, frozen)
		client, server := b.Connect(b.Client)
		for range 30 {
			require.NoError(b, rig.Exchange(client, server, 200*KiB, 200*KiB))
			time.Sleep(500 * time.Millisecond)
		}
		frozen.Pause(false)
		require.NoError(b, finish())
		rig.RequireRDMA(b, first, client)
		assert.Zero(b, b.Server.Stats().Total.TCP)
	})
}

func TestBusyPeersUnderPressureAreNotCutOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), conn.Config{}, rig.Tight)
		b.Connect(b.Client) // And one that stays idle.
		var talks []func() error
		for i := range 4 {
			client, server := b.Connect(b.Client)
			talks = append(talks, func() error {
				for began := time.Now(); time.Since(began) < 15*time.Second; time.Sleep(time.Duration(1+i) * 400 * time.Millisecond) {
					if err := rig.Exchange(client, server, 100*KiB, 100*KiB); err != nil {
						return err
					}
				}
				return nil
			})
		}
		require.NoError(b, rig.All(talks...))
		assert.Zero(b, b.Server.Stats().Total.Failovers)
	})
}

// What waits for a frozen peer's acknowledgement can move to the heap, even where
// the connection may not fail over.
func TestBytesForAFrozenPeerGiveUpTheirPinnedMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := rig.NewBubble(t, rig.NewFabric(t), simdev.MLX5(), conn.Config{}, rig.Tight)
		frozen := b.NewProcess(rig.Strict)
		stopped, itsServer := b.Connect(frozen)
		client, server := b.Connect(b.Client)
		frozen.Pause(true)
		require.NoError(b, testbed.Send(itsServer, 1, 256*KiB, 256*KiB))
		require.NoError(b, rig.OneWay(server, client, 100*KiB))
		require.Zero(b, rig.StatsOf(b, server).Rendezvous, "the frozen peer's bytes should have taken every loan")

		time.Sleep(time.Second)
		require.NoError(b, rig.OneWay(server, client, 100*KiB))
		assert.EqualValues(b, 100*KiB, rig.StatsOf(b, server).Rendezvous.Bytes)
		frozen.Pause(false)
		require.NoError(b, testbed.Expect(stopped, 1, 256*KiB))
	})
}

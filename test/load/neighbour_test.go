//go:build linux

package load

import (
	"context"
	"log/slog"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/wire"
)

func TestClientsThatFreezeAfterTheirHelloHoldNobodyUp(t *testing.T) {
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1024, Max: limit.Max}))
	defer func() { assert.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		frozen := &handshake.Side{Settings: handshake.Settings{Features: wire.Supported &^ wire.Tethers}} // It has no ports to count.
		for range 500 {
			own, accepted := testbed.Sockets(0)
			defer own.Close()
			require.NoError(s, frozen.Hello(&handshake.Socket{Conn: own, Dialler: true}, handshake.CallOn(own, false)))
			go s.Bubble.Sockets.Queue(accepted)
		}
		time.Sleep(time.Millisecond)
		began := time.Now()
		c := s.dialAll(1, 0, 0, s.Client)[0]
		require.NoError(s, echoed(c, 10))
		assert.Less(s, time.Since(began), 10*time.Millisecond)
		s.Await(true, 100*time.Millisecond, c)
	})
}

func TestDialsToADeadHostHoldUpNoOther(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		s.dialAll(1, 0, 0, s.Client) // The first dial also waits for both devices' probes and trials.
		for range 250 {
			go func() {
				_, err := s.Client.DialContext(s.Context(), "tcp", rig.DeadAddress)
				assert.Error(s, err)
			}()
		}
		time.Sleep(time.Millisecond)
		rig.RequireRDMA(s, s.dialAll(1, 0, 20*time.Millisecond, s.Client)...)
	})
}

func TestPausedProcessHoldsUpNoOtherAtItsAddress(t *testing.T) {
	makeBusy := func(s *service, conns ...net.Conn) {
		for range 200 {
			for _, c := range conns {
				require.NoError(s, testbed.Send(c, 1, 1, 1))
			}
			time.Sleep(time.Millisecond)
		}
	}
	inService(t, card, lazy, conn.Config{}, func(s *service) {
		paused := s.dialAll(40, 0, 0, s.Client)
		s.PauseServer(true)
		makeBusy(s, paused...)
		l, err := s.NewProcess(conn.Config{}).Upgrade(s.NewNetwork(s.Client).Replace())
		require.NoError(s, err)
		go s.serve(l)
		c := s.dialAll(1, 0, 0, s.Client)[0]
		makeBusy(s, c)
		s.Await(true, 3*time.Second, c)

		time.Sleep(time.Minute)
		s.PauseServer(false)
		s.Await(true, time.Second, paused...)
	})
}

func TestConnectionThatClosesInItsAttemptLeavesOthersTheirReason(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		s.Fabric.Mute()
		conns := s.dialAll(2, 0, 0, s.Client)
		time.Sleep(3 * time.Second)
		require.NoError(s, conns[0].Close())
		time.Sleep(100 * time.Millisecond)
		assert.Equal(s, conn.ReasonPath, rig.FallbackOf(s, conns[1]).Reason)
	})
}

// An onLog calls a function for each line.
type onLog struct {
	slog.Handler
	call func()
}

func (onLog) Enabled(context.Context, slog.Level) bool { return true }

func (h onLog) Handle(context.Context, slog.Record) error {
	h.call()
	return nil
}

// The Logger is called just as a pending stream settles.
func TestTransportMayBeUsedAndClosedAsAStreamSettles(t *testing.T) {
	for _, delay := range []time.Duration{0, time.Millisecond} {
		log := &onLog{call: func() {}}
		inService(t, card, conn.Config{Logger: slog.New(log)}, conn.Config{}, func(s *service) {
			s.dialAll(1, 0, 0, s.Client)
			s.PauseServer(true)
			require.NoError(s, testbed.Send(s.dialAll(1, 0, time.Second, s.Client)[0], 1, 1000, 1000))
			closed := make(chan error)
			log.call = func() {
				assert.Len(s, s.Client.Conns(), 2)
				go func() { closed <- s.Client.Close() }()
				time.Sleep(delay)
			}
			s.Server.Sim.Fail("Modify RTR", nil, -1)
			s.PauseServer(false)
			require.NoError(s, <-closed)
			time.Sleep(time.Second)
			assert.EqualValues(s, 1000, s.Server.Stats().Total.BytesReceived)
		})
	}
}

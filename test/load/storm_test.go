package load

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
)

const (
	card       = time.Millisecond // A card's firmware takes about this long for a queue pair.
	loadedHost = 40 * time.Millisecond
)

func TestStormOnACardIsSoonOnRDMA(t *testing.T) {
	inService(t, card, conn.Config{}, conn.Config{}, func(s *service) {
		few := s.dialAll(30, 0, 0, s.Client)
		rig.RequireRDMA(s, few...)
		began := time.Now()
		s.requireAllOnRDMA(2*time.Second, append(few, s.dialAll(970, 0, 0, s.Client)...))
		assert.Less(s, time.Since(began), 1500*card, "the cards were kept busy")
		assert.LessOrEqual(s, s.Client.Sim.Count("NewQP"), 1000+5, "one for each connection, and the device's probe and trials")
	})
}

func TestStormThatOutlastsItsDialsEndsOnRDMA(t *testing.T) {
	for _, clients := range []int{1, 100} {
		for _, deadline := range []time.Duration{0, 200 * time.Millisecond, 3 * time.Second} {
			t.Run(fmt.Sprintf("%d clients/deadline %v", clients, deadline), func(t *testing.T) {
				t.Parallel()
				inService(t, loadedHost, conn.Config{}, conn.Config{}, func(s *service) {
					from := s.moreClients(clients, conn.Config{})
					conns := s.dialAll(300, 0, deadline, from...)
					s.echoAll(conns)
					require.Positive(s, s.Server.Stats().WaitingConns)
					s.requireAllOnRDMA(30*time.Second, conns)

					reasons := s.Server.Stats().Fallbacks
					for _, p := range from {
						maps.Copy(reasons, p.Stats().Fallbacks)
					}
					assert.Equal(s, []conn.Reason{conn.ReasonOverload}, slices.Collect(maps.Keys(reasons)))
					stats := s.Server.Stats()
					assert.EqualValues(s, 300, stats.RDMAOpened+stats.Total.MovesToRDMA)
				})
			})
		}
	}
}

func TestStormThatRequiresRDMAWaitsItsTurn(t *testing.T) {
	for name, cfg := range map[string][2]conn.Config{"on the client": {0: rig.Strict}, "on the server": {1: rig.Strict}} {
		for _, clients := range []int{1, 150} {
			t.Run(fmt.Sprintf("%s/%d clients", name, clients), func(t *testing.T) {
				t.Parallel()
				inService(t, loadedHost, cfg[0], cfg[1], func(s *service) {
					// A client that has never had an answer would take a full listener for a plain one.
					from := s.moreClients(clients, cfg[0])
					conns := append(s.dialAll(clients, 2*loadedHost, 0, from...), s.dialAll(450, 0, 0, from...)...)
					rig.RequireRDMA(s, conns...)
					s.requireAllOnRDMA(0, conns)
				})
			})
		}
	}
}

func TestLostRequestIsSentAgain(t *testing.T) {
	for lost, within := range map[int]time.Duration{1: 600 * time.Millisecond, 2: 1600 * time.Millisecond} {
		inService(t, card, rig.Strict, conn.Config{}, func(s *service) {
			s.Client.Sim.LoseConnectRequests(lost)
			s.requireAllOnRDMA(0, s.dialAll(1, 0, within, s.Client))
			assert.Equal(s, 1, s.Client.Sim.Live().QPs)
		})
	}
}

func TestSlowListenerIsNotHarmedByARepeatedRequest(t *testing.T) {
	// Its first request waits for three queue pairs: two for the trials, and its own.
	inService(t, 200*time.Millisecond, rig.Strict, conn.Config{}, func(s *service) {
		s.requireAllOnRDMA(0, s.dialAll(1, 0, 0, s.Client))
		assert.Equal(s, 2, s.Client.Sim.Count("Connect"))
		assert.Equal(s, 1, s.Client.Sim.Live().QPs)
	})
}

// The client's host is so short of the processor that one hello takes a second.
func TestListenerWaitsForLateHellosOnlyInAStorm(t *testing.T) {
	inService(t, loadedHost, conn.Config{}, conn.Config{}, func(s *service) {
		crowd := rig.Start(func() error { s.dialAll(50, 0, 0, s.Client); return nil })
		time.Sleep(10 * time.Millisecond)
		s.DelayNext(time.Second)
		s.dialAll(1, 0, 0, s.Client)
		require.NoError(s, crowd())
		time.Sleep(10 * time.Second)
		assert.EqualValues(s, 51, s.accepted.Load())
		assert.Equal(s, 51, s.Server.Stats().RDMAConns)

		s.Bubble.Sockets.Dial(0)
		time.Sleep(251 * time.Millisecond)
		assert.EqualValues(s, 52, s.accepted.Load(), "a silent client after the storm")
	})
}

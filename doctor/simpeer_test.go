package doctor

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/wire"
)

// listen starts a peer whose application serves one connection, and returns its address.
func (s *simulation) listen(t *testing.T, profile simdev.Profile, cfg conn.Config, serve func(net.Conn)) string {
	l := rig.NewParty(t, s.fabric.NewHost(profile), cfg).ListenOnLoopback(t)
	done := make(chan struct{})
	go func() {
		defer close(done)
		if c, err := l.Accept(); err == nil {
			defer c.Close()
			serve(c)
		}
	}()
	t.Cleanup(func() {
		l.Close()
		<-done
	})
	return l.Addr().String()
}

func TestPeersApplicationGetsNoBytesAndLazinessMisleadsNobody(t *testing.T) {
	t.Setenv("VERBLINE_LAZY_RDMA", "1")
	s := simulate(t, simdev.MLX5())
	served := make(chan []byte, 1)
	report := s.run(t.Context(), s.listen(t, simdev.MLX5(), conn.Config{}, func(c net.Conn) {
		got, err := io.ReadAll(c)
		assert.NoError(t, err)
		served <- got
	}))
	require.True(t, report.OK, "%s", report)
	assert.Empty(t, complaints(report.Findings))
	assert.Contains(t, report.String(), "it offers ")
	assert.Empty(t, <-served)
}

func TestBusyOrLazyPeerIsNotCalledUnable(t *testing.T) {
	for _, reason := range []conn.Reason{conn.ReasonOverload, conn.ReasonLazy} {
		var e exam
		e.path(t.Context(), sending(t, wire.Line{Offer: &wire.Offer{Refusal: &wire.Reason{Code: string(reason), Passing: true}}}), nil)
		assert.Equal(t, "skipped route, skipped connect, skipped proof", complaints(e.findings))
	}
	for _, peers := range []bool{false, true} {
		_, d, _ := new(pathCheck).blame(&conn.FallbackError{Reason: conn.ReasonOverload, Peer: peers, Err: io.EOF})
		assert.Equal(t, "overload", d.cause)
	}
}

func TestEveryDialHasTheDoctorsOwnPathTimeout(t *testing.T) {
	t.Setenv("VERBLINE_PATH_TIMEOUT", "1h")
	s := simulate(t, simdev.MLX5())
	newTransport, timeouts := s.transport, map[time.Duration]int{}
	s.transport = func(cfg conn.Config) (*conn.Transport, error) {
		timeouts[cfg.PathTimeout]++
		return newTransport(cfg)
	}
	require.True(t, s.run(t.Context(), s.listen(t, simdev.MLX5(), conn.Config{}, func(net.Conn) {})).OK)
	assert.Equal(t, map[time.Duration]int{pathTimeout: len(ways) + 2}, timeouts)
}

func TestAdviceOnADeadPathFitsItsProtocol(t *testing.T) {
	for protocol, foreign := range map[string]string{
		hint.IWARP: "RoCE|UDP|VLAN|partition", hint.InfiniBand: "RoCE|UDP|VLAN|firewall", hint.RoCEv1: "UDP|partition",
	} {
		text := diagnoseOn(protocol, &conn.FallbackError{Reason: conn.ReasonPath}).remedies[0].Text
		assert.Contains(t, text, "perhaps")
		assert.NotRegexp(t, foreign, text)
	}
}

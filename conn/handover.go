package conn

import (
	"time"

	"github.com/verbline/verbline/internal/engine"
	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// firstHandoverWithin is short, because a second rail may have failed with the first.
	firstHandoverWithin = 2 * time.Second

	// handoverPause lies between a connection's attempts, whether or not they make a link.
	handoverPause = 500 * time.Millisecond
)

// useRails readies a connection between hosts with several ports, and its engine's Config,
// to move from one rail to another. It does nothing for any other connection.
func (s *engineConn) useRails(cfg *engine.Config) {
	if !cfg.Features.Has(wire.Tethers) {
		return
	}
	s.anchor = s.t.side.NewAnchor(handshake.CallOn(s.socket, s.messages), s.dialler, func(t link.Tether) {
		<-s.started
		s.engine.AcceptTether(t)
	})
	cfg.Rails, cfg.KeepAlive = s.anchor, s.t.silenceLimit()
	if cfg.Features.Has(wire.TailAtClose) { // Otherwise a proxy may be what takes the bytes.
		cfg.Reaches = reachOf(s.socket)
	}
}

// leaveRail follows a failover that another rail may make good.
func (s *engineConn) leaveRail(why *FallbackError) {
	isNew := s.t.count(failedOver, why)
	if isNew {
		s.t.log(leftRail, why, s.RemoteAddr())
	}
	s.t.side.RailFailed()
	s.rejoiner.start(toAnotherRail)
}

// handOver is the dialler's search for another rail, and reports whether it found one. A
// connection that can use TCP tries once. A strict one tries until its engine gives up.
func (r *rejoiner) handOver(retry *handshake.Retry) (moved bool, err error) {
	last := r.last.Load()
	for pause, within := last.pause(), firstHandoverWithin; ; pause, within = handoverPause, handshake.DialTimeout {
		if err := sleep(r.s.ctx, pause); err != nil {
			return false, err
		}
		outcome, err := retry.Now(r.s.ctx, last.rail, within)
		if err != nil {
			return false, err
		}
		r.follow(outcome)
		if outcome.Link != nil || !r.s.strict {
			return outcome.Link != nil, nil
		}
	}
}

// A lastLink describes the newest link of a connection that has several rails.
type lastLink struct {
	rail  handshake.RailID
	at    time.Time
	moved bool // It is not the one that the connection began on.
}

// pause returns how long to wait before the next, so that links which fail at once keep no device busy.
func (l *lastLink) pause() time.Duration {
	if !l.moved {
		return 0
	}
	return max(handoverPause-time.Since(l.at), 0)
}

func (r *rejoiner) noteLink(outcome handshake.Outcome, moved bool) {
	if r.s.anchor == nil {
		return
	}
	rail := outcome.Rail.RailID
	if outcome.Link != nil { // A handshake that had no choice names no rail.
		port := outcome.Link.Port()
		rail.Local = ports.ID{Device: port.Device, Num: port.Num}
	}
	r.last.Store(&lastLink{rail, time.Now(), moved})
}

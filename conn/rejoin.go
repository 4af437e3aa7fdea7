package conn

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/path"
)

// An engineOwner is an engineConn as its engine sees it.
type engineOwner engineConn

func (o *engineOwner) Line(line []byte) error { return o.inbox.Line(line) }

func (o *engineOwner) FailedOver(cause error) {
	s := (*engineConn)(o)
	<-s.started
	s.t.limitSilence(s.socket, false)
	s.t.record(failedOver, fallback(cause), s.RemoteAddr())
	s.t.busy.Go(s.rejoin)
}

func (o *engineOwner) Ended() {
	s := (*engineConn)(o)
	<-s.started
	s.ended()
	s.release()
	s.t.busy.Done()
}

// rejoin repeats the handshake inside the connection until it is back on RDMA or
// has ended. The dialler sets the pace.
func (s *engineConn) rejoin() {
	lines := s.inbox.Tunnel(s.ctx, s.engine.SendLine)
	attempt := s.answerAgain
	if s.dialler {
		attempt = s.dialAgain
	}
	for {
		outcome, err := attempt(lines)
		if err != nil {
			s.engine.Abort() // The two ends may disagree on where payload goes.
			return
		}
		if outcome.Link != nil {
			s.t.limitSilence(s.socket, true)
		}
		s.engine.Rejoin(outcome.Link)
		if outcome.Link != nil {
			return
		}
	}
}

func (s *engineConn) dialAgain(lines handshake.Lines) (handshake.Outcome, error) {
	if err := sleep(s.ctx, s.backOff.Next(time.Now(), rand.Float64())); err != nil {
		return handshake.Outcome{}, err
	}
	if refusal := s.t.side.Unable(); refusal != nil {
		return handshake.Outcome{Refusal: refusal}, nil
	}
	call := handshake.CallOn(s.socket, s.messages)
	call.Again, call.Insist = true, true
	if err := s.t.side.Hello(lines, call); err != nil {
		return handshake.Outcome{}, err
	}
	return s.t.side.Dial(s.ctx, lines, call)
}

func (s *engineConn) answerAgain(lines handshake.Lines) (handshake.Outcome, error) {
	// No dialler is due sooner, and none may keep the device busy.
	if err := sleep(s.ctx, path.FirstRetry/2); err != nil {
		return handshake.Outcome{}, err
	}
	line, err := lines.Receive()
	if err != nil {
		return handshake.Outcome{}, err
	}
	defer s.t.side.Listen()() // The connection may have outlived its listener.
	call := handshake.CallOn(s.socket, s.messages)
	call.Again = true
	return s.t.side.Answer(s.ctx, lines, line.Hello, call)
}

func sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

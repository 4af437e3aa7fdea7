package handshake

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/pace"
	"github.com/verbline/verbline/internal/path"
)

// serverPace bounds the set-ups with one server. Its lease outlasts a dead path's time-out,
// so such a path is tried by only a few connections at once.
var serverPace = pace.Rule{Turns: 4, Lease: 2 * DialTimeout}

// A server is what the connections that are setting up RDMA with one listener share.
type server struct {
	addr    netip.AddrPort
	holders int // The mutex of servers guards it.

	crowded atomic.Bool // It has had more holders than turns.

	setUps pace.Queue
	probes pace.Queue

	// These are their like for further rails.
	widenings, railProbes pace.Queue

	mu          sync.Mutex
	lastSuccess time.Time
	failure     *Refusal      // The last attempt inside a connection failed so. It is nil after a success.
	mended      chan struct{} // It is closed when failure becomes nil.
	retryAt     time.Time
	backOff     path.BackOff
}

// servers keeps each server for as long as a connection holds it.
type servers struct {
	mu   sync.Mutex
	held map[netip.AddrPort]*server
}

func (s *servers) hold(addr netip.AddrPort) *server {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held == nil {
		s.held = map[netip.AddrPort]*server{}
	}
	if s.held[addr] == nil {
		s.held[addr] = &server{addr: addr}
	}
	held := s.held[addr]
	held.holders++
	if held.holders > serverPace.Turns {
		held.crowded.Store(true)
	}
	return held
}

func (s *servers) release(held *server) {
	s.mu.Lock()
	defer s.mu.Unlock()
	held.holders--
	if held.holders == 0 {
		delete(s.held, held.addr)
	}
}

func (s *server) succeeded() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure != nil {
		close(s.mended)
	}
	s.lastSuccess, s.failure, s.backOff = time.Now(), nil, path.BackOff{}
}

func (s *server) succeededSince(t time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.lastSuccess.Before(t)
}

// failed records a failure, and puts off the next attempt.
func (s *server) failed(refusal *Refusal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil {
		s.mended = make(chan struct{})
	}
	s.failure = refusal
	now := time.Now()
	if refusal.Code == Overload {
		s.backOff = path.BackOff{} // The path works, and the queue will soon be shorter.
	}
	if !now.Before(s.retryAt) {
		s.retryAt = now.Add(s.backOff.Next(now, rand.Float64()))
	}
}

// lastFailure returns nil if the last attempt succeeded, or there has been none.
func (s *server) lastFailure() *Refusal {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

// awaitRetry waits until an attempt is due, and reports whether it follows a failure.
func (s *server) awaitRetry(ctx context.Context) (probing bool) {
	s.mu.Lock()
	failed, mended, wait := s.failure != nil, s.mended, time.Until(s.retryAt)
	s.mu.Unlock()
	if !failed {
		return false
	}
	select {
	case <-mended:
		return false
	case <-time.After(wait):
	case <-ctx.Done():
	}
	return true
}

// A dialTurn is a dialler's turn with a server, and on its own devices.
type dialTurn struct{ server, device pace.Turn }

// awaitTurn reports false if ctx ends first.
func (s *Side) awaitTurn(ctx context.Context, with *server) (dialTurn, bool) {
	return awaitTurnIn(ctx, &with.setUps, &s.dialling)
}

// awaitTurnToWiden is awaitTurn for a further rail. Those queue apart, because every striped
// connection keeps trying a rail that is dead, and none that needs a link must wait for that.
func (s *Side) awaitTurnToWiden(ctx context.Context, with *server) (dialTurn, bool) {
	return awaitTurnIn(ctx, &with.widenings, &s.widening)
}

func awaitTurnIn(ctx context.Context, server, device *pace.Queue) (turn dialTurn, ok bool) {
	turn.server, ok = server.Wait(ctx, serverPace)
	if ok {
		turn.device, ok = device.Wait(ctx, devicePace)
	}
	if !ok {
		turn.end()
	}
	return turn, ok
}

func (t dialTurn) queued() bool { return t.server.Queued || t.device.Queued }

func (t dialTurn) end() {
	t.device.End()
	t.server.End()
}

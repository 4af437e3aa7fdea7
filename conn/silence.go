package conn

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/verbline/verbline/internal/handshake"
)

const (
	// answerWithin is how long an unknown server may be silent after the hello. After
	// that, the dialler assumes that it has no verbline.
	answerWithin = time.Second

	// A server that has had verbline may be paused, or may have been replaced by a plain
	// one. It is waited for this long with no sign of life, and a minute with one.
	knownAnswerWithin = 5 * time.Second
	liveAnswerWithin  = time.Minute
)

// A silence is the error when a server has sent nothing after the hello.
type silence struct {
	lasted time.Duration

	// It is excusable if the dial was in a hurry, or the server has had verbline. Such a
	// server is not remembered as a plain one.
	excusable bool
}

func (s *silence) Error() string {
	return fmt.Sprintf("it was silent for %v", s.lasted.Round(time.Millisecond))
}

func (s *silence) Unwrap() error { return os.ErrDeadlineExceeded }

// awaitGreeting waits for the first word of the server's answer, for as long as one is likely.
func (n *negotiation) awaitGreeting() error {
	wait := min(answerWithin, n.rdmaTimeout)
	if n.t.side.Strict || n.messages {
		wait = handshakeWithin
	}
	excusable := wait < answerWithin
	for began := time.Now(); ; wait = answerWithin {
		seen, err := n.lines.GreetingWithin(wait)
		if len(seen) > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			return withoutAddresses(err)
		}
		last, known := n.t.servers.lastAnswer(n.address)
		lasted := time.Since(began)
		excusable = excusable || known
		if !known || lasted >= liveAnswerWithin || lasted >= knownAnswerWithin && !n.seemsAlive(last) {
			return &silence{lasted, excusable}
		}
	}
}

// seemsAlive reports whether the process that gave the last answer is likely to be there still.
func (n *negotiation) seemsAlive(last answer) bool {
	if time.Since(last.at) < knownAnswerWithin {
		return true
	}
	for _, c := range n.t.connections() {
		if s, ok := c.(*engineConn); ok && s.dialler && s.isLive() && handshake.AddrPort(s.RemoteAddr()) == n.call.Remote {
			return true
		}
	}
	return false
}

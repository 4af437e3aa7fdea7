package handshake

import (
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/message"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// An Outcome is what both sides agreed on: a link, or a refusal.
type Outcome struct {
	Link    link.Polled
	Refusal *Refusal
	Peer    wire.Terms

	// These are set at the dialler if either end has several ports. Rails has them all, best
	// first, whether or not they work, and Rail is the link's.
	Rails []Rail
	Rail  Rail

	// Features are those that both sides have set.
	Features wire.Features

	// Contacts is set for a connection's first handshake, if Features has [wire.Tethers].
	Contacts *Contacts

	// Late is set for a refusal after which the connection begins on the TCP link, and
	// tries RDMA again.
	Late bool

	// Mismatch means that one side wants a stream and the other messages, so TCP is no help.
	Mismatch bool

	// BadTerms means that Peer was refused. Only a bare socket can do without it.
	BadTerms bool
}

// ErrMismatch is the cause when the two sides want different kinds of connection.
var ErrMismatch = errors.New("one end takes messages and the other a stream")

func kind(messages bool) string {
	if messages {
		return wire.KindMessages
	}
	return wire.KindStream
}

func mismatch(dialler, listener string) Outcome {
	err := fmt.Errorf("%w: the dialler asked for %.40q, and the listener serves %.40q", ErrMismatch, dialler, listener)
	return Outcome{Mismatch: true, Refusal: &Refusal{Code: Incompatible, Err: err}}
}

// ByteWindow returns the byte window that a connection of the given kind starts with.
func ByteWindow(messages bool) int {
	if messages {
		return message.ByteWindow
	}
	return stream.InitialWindow
}

func (s *Side) terms(messages bool) wire.Terms {
	t := wire.Terms{Version: wire.Version, Features: s.Features, Window: ByteWindow(messages), Strict: s.Strict}
	t.PathTimeout = s.statedPathTimeout()
	if messages {
		t.MaxMessage, t.Rails = int64(s.MaxMessage), s.MostRails
	}
	return t
}

// mayBeLate reports whether a connection to a peer with these terms can begin on the TCP link.
func (s *Side) mayBeLate(peer wire.Terms) bool {
	return (s.Features & peer.Features).Has(wire.LateRDMA) && !s.Strict && !peer.Strict
}

// mustQueue reports whether such a connection cannot, so that its dialler waits for its
// turn however long the queue is, and its listener waits for the dialler.
func (s *Side) mustQueue(peer wire.Terms) bool {
	return (s.Features & peer.Features).Has(wire.LateRDMA) && (s.Strict || peer.Strict)
}

// checkTerms returns a refusal for terms that no version of verbline would state.
func checkTerms(t wire.Terms, messages bool) *Refusal {
	switch {
	case t.Version < 1 || t.Window < 1 || t.Window > 1<<30:
		return &Refusal{Code: Incompatible, Err: fmt.Errorf("the peer states version %d and a byte window of %d bytes", t.Version, t.Window)}
	case messages && t.MaxMessage < 1:
		return &Refusal{Code: Incompatible, Err: fmt.Errorf("the peer states a limit of %d bytes on messages", t.MaxMessage)}
	}
	return nil
}

// applyTerms adds to an outcome what follows from the two sides' terms. With bad ones
// the handshake has not made a link.
func (s *Side) applyTerms(o Outcome, messages bool) Outcome {
	refusal := checkTerms(o.Peer, messages)
	switch {
	case o.Mismatch:
	case refusal != nil:
		o.Refusal, o.BadTerms = refusal, true
	default:
		o.Features = s.Features & o.Peer.Features
	}
	o.Late = o.Late && o.Features.Has(wire.LateRDMA) && s.mayBeLate(o.Peer)
	return o
}

package handshake

import (
	"errors"
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/path"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// A Code is a kind of reason, as it goes on the wire. Package conn describes each.
type Code string

// The codes.
const (
	Disabled     Code = "disabled"
	NoLibrary    Code = "no_library"
	NoDevice     Code = "no_device"
	PortDown     Code = "port_down"
	NoRoute      Code = "no_route"
	Memory       Code = "memory"
	Device       Code = "device"
	Path         Code = "path"
	Proxy        Code = "proxy"
	PlainPeer    Code = "plain_peer"
	Incompatible Code = "incompatible"
	Overload     Code = "overload"
	Lazy         Code = "lazy"
)

var codes = []Code{Disabled, NoLibrary, NoDevice, PortDown, NoRoute, Memory, Device, Path, Proxy, PlainPeer, Incompatible, Overload, Lazy}

// A Refusal is why RDMA is not used.
type Refusal struct {
	Code Code
	Peer bool // Peer is set if the other side found the cause.
	Err  error

	byChoice bool // The Config rules RDMA out, though the code is a passing one.
}

func (r *Refusal) Error() string { return r.Err.Error() }
func (r *Refusal) Unwrap() error { return r.Err }

// Lasting reports whether the cause will hold for as long as a connection lives.
// Any other cause is passing, and RDMA is worth trying again.
func (r *Refusal) Lasting() bool {
	if fromPeer, ok := r.Err.(peerError); ok { //nolint:errorlint // A handshake's refusal holds it bare.
		return !fromPeer.Passing // The two sides must agree, even on a code that only one knows.
	}
	return r.byChoice || slices.Contains([]Code{Disabled, NoLibrary, NoDevice, Proxy, PlainPeer, Incompatible}, r.Code)
}

// passing reports whether none of the refusals, of which any may be nil, is lasting.
func passing(refusals ...*Refusal) bool {
	return !slices.ContainsFunc(refusals, func(r *Refusal) bool { return r != nil && r.Lasting() })
}

// errOverload is the cause when RDMA was given up for lack of time, with no sign of a fault.
var errOverload = errors.New("there was no time to set RDMA up")

// Overloaded returns the refusal for a set-up that was held up by what is described.
func Overloaded(heldUpBy string) *Refusal {
	return &Refusal{Code: Overload, Err: fmt.Errorf("%w: %s", errOverload, heldUpBy)}
}

var errLazy = &Refusal{Code: Lazy, Err: errors.New("LazyRDMA is set, and the connection is not busy yet")}

// Classify returns the refusal that err amounts to, or nil if err is nil.
func Classify(err error) *Refusal {
	if refusal, bare := err.(*Refusal); bare || err == nil { //nolint:errorlint // The usual case is spared the search.
		return refusal
	}
	var refusal *Refusal
	if errors.As(err, &refusal) {
		return refusal
	}
	is := func(causes ...error) bool {
		return slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
	}
	refusal = &Refusal{Code: Device, Err: err}
	var fromPeer peerError
	switch {
	case is(rdma.ErrNoLibrary):
		refusal.Code = NoLibrary
	case is(rdma.ErrPortDown):
		refusal.Code = PortDown
	case is(rdma.ErrNoDevice, rdma.ErrNoRC):
		refusal.Code = NoDevice
	case is(rdma.ErrNoAddress, rdma.ErrNoRoute):
		refusal.Code = NoRoute
	case is(rc.ErrLoanKept), errors.As(err, new(*rdma.MemoryError)):
		refusal.Code = Memory
	case is(rdma.ErrUnreachable, rdma.ErrRejected, rdma.ErrDisconnected, path.ErrSilent, path.ErrStalled, path.ErrAborted),
		errors.As(err, new(*rdma.CompletionError)):
		refusal.Code = Path
	case errors.As(err, &fromPeer):
		refusal.Code, refusal.Peer = fromPeer.code(), true
	}
	return refusal
}

// Explain returns err in the form that is sent to the peer, or nil if err is nil.
func Explain(err error) *wire.Reason {
	if err == nil {
		return nil
	}
	refusal := Classify(err)
	if refusal.Code == Lazy {
		return &wire.Reason{Code: string(Lazy), Passing: true} // A short connection would pay for the text.
	}
	text := err.Error()
	return &wire.Reason{Code: string(refusal.Code), Text: text[:min(len(text), wire.MaxReason)], Passing: !refusal.Lasting()}
}

// A peerError is the peer's own account of why it does without RDMA.
type peerError wire.Reason

func (e peerError) Error() string {
	if Code(e.Code) == Lazy {
		e.Text = errLazy.Error()
	}
	return "the peer reports: " + wire.Printable([]byte(e.Text))
}

func (e peerError) code() Code {
	if !slices.Contains(codes, Code(e.Code)) {
		return Incompatible
	}
	return Code(e.Code)
}

// PeerCause is the reverse of [Explain], for a peer that has left a link. r is nil if
// it did not say why.
func PeerCause(r *wire.Reason) error {
	if r == nil {
		return rdma.ErrDisconnected
	}
	return peerError(*r)
}

func peerRefusal(r *wire.Reason) *Refusal {
	if r == nil {
		return nil
	}
	return &Refusal{Code: peerError(*r).code(), Peer: true, Err: peerError(*r)}
}

// moreTelling picks the refusal that is nearer the cause; either may be nil. When
// one side's device fails, all that the other sees is a dead path.
func moreTelling(own, peer *Refusal) *Refusal {
	if own == nil || peer != nil && own.Code == Path && peer.Code != Path {
		return peer
	}
	return own
}

package handshake

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/shm"
	"github.com/verbline/verbline/internal/wire"
)

// A Sharing is what came of the lines about shared memory, which precede the offer.
// At most one field is set, and neither if there were no such lines.
type Sharing struct {
	Link    link.Polled
	Refusal *Refusal
}

// Discard frees the link, if there is one.
func (s Sharing) Discard() {
	if s.Link != nil {
		s.Link.Discard()
	}
}

var (
	errSharingOff     = &Refusal{Code: Disabled, Err: errors.New("shared memory is used only in the mode Auto")}
	errPeerNotSharing = &Refusal{Code: PlainPeer, Err: errors.New("the peer did not propose shared memory: " +
		"it has not set SharedMemory, has another mode than Auto, is in another network namespace, or has no verbline with shared memory")}
)

// MayShare reports whether the peer of call is worth asking for shared memory.
func (s *Side) MayShare(call Call) bool {
	return s.Features.Has(wire.SharedMemory) && !call.Again && shm.CheckLocal(call.Local.Addr(), call.Remote.Addr()) == nil
}

// WhyNotShared explains a connection whose handshake, if it had one, said nothing of shared memory.
func (s *Side) WhyNotShared(call Call) *Refusal {
	if !s.Features.Has(wire.SharedMemory) {
		return errSharingOff
	}
	return cmp.Or(sharingRefusal(shm.CheckLocal(call.Local.Addr(), call.Remote.Addr())), errPeerNotSharing)
}

// SeekSign returns nil if the listener that call has reached says that it would share
// memory, and otherwise why to send it no hello for that alone.
func (s *Side) SeekSign(call Call) *Refusal {
	if !s.MayShare(call) {
		return s.WhyNotShared(call)
	}
	found, err := shm.HasSign(call.Remote)
	if found {
		return nil
	}
	return cmp.Or(sharingRefusal(err), errPeerNotSharing)
}

// sharingRefusal is [Classify] for the errors of package shm.
func sharingRefusal(err error) *Refusal {
	code := Incompatible
	switch {
	case err == nil:
		return nil
	case errors.Is(err, shm.ErrElsewhere):
		code = NoRoute
	case errors.Is(err, shm.ErrShortage):
		code = Memory
	case errors.Is(err, shm.ErrUnavailable):
		code = NoDevice
	}
	return &Refusal{Code: code, Err: err}
}

// say sends a step's yes, or its refusal.
func say(lines Lines, refusal *Refusal) error {
	step := new(wire.Share)
	if refusal != nil {
		step.Refusal = Explain(refusal)
	}
	return lines.Send(&wire.Line{Share: step})
}

// exchange is say, and after a yes it waits for the peer's next step. It returns the refusal of either.
func exchange(lines Lines, own *Refusal) (*Refusal, error) {
	if err := say(lines, own); err != nil || own != nil {
		return own, err
	}
	return hear(lines)
}

func hear(lines Lines) (*Refusal, error) {
	line, err := lines.Receive()
	switch {
	case err != nil:
		return nil, err
	case line.Share == nil:
		return nil, errOutOfTurn
	}
	return peerRefusal(line.Share.Refusal), nil
}

// wantsSharing reports whether a hello is to be answered with lines about shared memory.
func (s *Side) wantsSharing(hello *wire.Hello, call Call) bool {
	return (s.Features & hello.Features).Has(wire.SharedMemory) && !call.Again && !hello.Strict &&
		hello.Kind == kind(call.Messages) && checkTerms(hello.Terms, call.Messages) == nil
}

// invite conducts the listener's side of those lines.
func invite(lines Lines, hello *wire.Hello, call Call) (Sharing, error) {
	if hello.From != call.Remote {
		refusal := &Refusal{Code: Proxy, Err: fmt.Errorf(
			"the dialler is %v but arrived as %v, so a proxy or NAT lies between, which shared memory would bypass", hello.From, call.Remote)}
		return Sharing{Refusal: refusal}, say(lines, refusal)
	}
	var meeting *shm.Meeting
	err := shm.CheckLocal(call.Local.Addr(), call.Remote.Addr())
	if err == nil {
		meeting, err = shm.Invite()
	}
	if refusal := sharingRefusal(err); refusal != nil {
		return Sharing{Refusal: refusal}, say(lines, refusal)
	}
	defer meeting.Close()

	if err := lines.Send(&wire.Line{Share: &wire.Share{Name: meeting.Name[:], Token: meeting.Token[:]}}); err != nil {
		return Sharing{}, err
	}
	refusal, err := hear(lines)
	if refusal != nil || err != nil {
		return Sharing{Refusal: refusal}, err
	}
	made, err := meeting.Admit()
	refusal, err = exchange(lines, sharingRefusal(err))
	if refusal != nil || err != nil {
		Sharing{Link: made}.Discard()
		return Sharing{Refusal: refusal}, err
	}
	return Sharing{Link: made}, nil
}

// visit conducts the dialler's side, from the listener's first line on.
func visit(lines Lines, invitation *wire.Share) (Sharing, error) {
	switch {
	case invitation.Refusal != nil:
		return Sharing{Refusal: peerRefusal(invitation.Refusal)}, nil
	case len(invitation.Name) != shm.SecretSize || len(invitation.Token) != shm.SecretSize:
		refusal := sharingRefusal(fmt.Errorf("the peer's invitation has a name of %d bytes and a token of %d", len(invitation.Name), len(invitation.Token)))
		return Sharing{Refusal: refusal}, say(lines, refusal)
	}
	meeting, err := shm.Visit([shm.SecretSize]byte(invitation.Name), [shm.SecretSize]byte(invitation.Token))
	if err == nil {
		defer meeting.Close()
	}
	refusal, err := exchange(lines, sharingRefusal(err))
	if refusal != nil || err != nil {
		return Sharing{Refusal: refusal}, err
	}
	made, err := meeting.Finish()
	sharing := Sharing{Link: made, Refusal: sharingRefusal(err)}
	if err := say(lines, sharing.Refusal); err != nil {
		sharing.Discard()
		return Sharing{}, err
	}
	return sharing, nil
}

// ShareAndReceiveOffer is [ReceiveOffer] for a connection's first hello, which may be answered
// with lines about shared memory. The caller must pass the result to [Side.Dial] in call.
func (s *Side) ShareAndReceiveOffer(lines Lines, call Call) (*wire.Offer, Sharing, error) {
	line, err := lines.Receive()
	switch {
	case err != nil:
		return nil, Sharing{}, err
	case line.Offer != nil:
		return line.Offer, Sharing{}, nil
	case line.Share == nil || !s.MayShare(call):
		return nil, Sharing{}, errOutOfTurn
	}
	sharing, err := visit(lines, line.Share)
	if err != nil {
		return nil, Sharing{}, err
	}
	offer, err := ReceiveOffer(lines)
	if err == nil && sharing.Link != nil && !confirms(offer, call) {
		err = errors.New("the peer agreed to shared memory, and then made an offer that rules it out")
	}
	if err != nil {
		sharing.Discard()
		return nil, Sharing{}, err
	}
	return offer, sharing, nil
}

// confirms reports whether offer has the form that follows an agreement on shared memory.
func confirms(offer *wire.Offer, call Call) bool {
	return offer.Refusal == nil && !offer.Strict && !offer.Features.Has(wire.Tethers) &&
		cmp.Or(offer.Kind, wire.KindStream) == kind(call.Messages) && checkTerms(offer.Terms, call.Messages) == nil
}

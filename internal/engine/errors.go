package engine

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// Why an engine gives up a link that has reported no error.
var (
	ErrSilentPath = errors.New("the RDMA path has gone silent: the peer answers over TCP, but frames do not reach it; check the link, and that firewalls pass UDP 4791")
	ErrLoanKept   = errors.New("the peer has stopped, and keeps pinned memory that other connections need")
)

// Why a call on a message connection is refused. Package conn describes each.
var (
	ErrOutOfBounds    = errors.New("out of the window's bounds")
	ErrMisaligned     = errors.New("not aligned to 8 bytes")
	ErrNoRights       = errors.New("the window's rights do not allow this")
	ErrRevoked        = errors.New("the window has been revoked")
	ErrForeignHandle  = errors.New("the handle is not from this connection's peer")
	ErrUnknownOutcome = errors.New("the outcome is unknown")
	ErrTooManyWindows = errors.New("a connection can expose at most 4,096 windows at once")
)

// A PeerError is the peer's own account of why it left the RDMA link.
type PeerError wire.Reason

func (e PeerError) Error() string { return "the peer reports: " + wire.Printable([]byte(e.Text)) }

// A LinkError ends a strict connection whose RDMA link has failed.
type LinkError struct{ Cause error }

func (e *LinkError) Error() string { return e.Cause.Error() }
func (e *LinkError) Unwrap() error { return e.Cause }

// violation is the error of a connection whose peer sent what err describes.
func violation(err error) error {
	return fmt.Errorf("%w: the peer sent %v", syscall.EPROTO, err) //nolint:errorlint // An io.EOF inside would pass for a clean end.
}

// secondHand reports whether err only shows that the link ended, and not why.
func secondHand(err error) bool {
	var failed *rdma.CompletionError
	var told PeerError
	return errors.Is(err, rdma.ErrDisconnected) || errors.As(err, &told) || errors.As(err, &failed) && failed.Flushed()
}

//go:build !linux

package shm

import (
	"fmt"
	"net/netip"

	"github.com/verbline/verbline/internal/link"
)

var errNotLinux = fmt.Errorf("%w: it needs Linux", ErrUnavailable)

// A Meeting is one side's part in making a link. Off Linux there is none.
type Meeting struct{ Name, Token [SecretSize]byte }

// Invite fails.
func Invite() (*Meeting, error) { return nil, errNotLinux }

// Visit fails.
func Visit(_, _ [SecretSize]byte) (*Meeting, error) { return nil, errNotLinux }

// Admit fails.
func (*Meeting) Admit() (link.Polled, error) { return nil, errNotLinux }

// Finish fails.
func (*Meeting) Finish() (link.Polled, error) { return nil, errNotLinux }

// Close does nothing.
func (*Meeting) Close() {}

// A Sign says that a listener would share memory. Off Linux nobody can see it.
type Sign struct{}

// NewSign returns a sign.
func NewSign(netip.AddrPort, bool) *Sign { return new(Sign) }

// Renew does nothing.
func (*Sign) Renew() {}

// Close does nothing.
func (*Sign) Close() {}

// HasSign fails.
func HasSign(netip.AddrPort) (bool, error) { return false, errNotLinux }

// CheckLocal fails.
func CheckLocal(_, _ netip.Addr) error { return errNotLinux }

package rig

import (
	"errors"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
)

// These are units of size.
const (
	KiB = 1 << 10
	MiB = 1 << 20
)

// Strict fails a connection rather than let it use TCP.
var Strict = conn.Config{Mode: conn.RequireRDMA}

// Tight has 256 KiB to lend.
var Tight = conn.Config{MaxPinned: MiB}

// Devices lists the devices of one host.
func Devices(profiles ...simdev.Profile) []simdev.Profile { return profiles }

// Altered returns a profile after a change.
func Altered(p simdev.Profile, change func(*simdev.Profile)) simdev.Profile {
	change(&p)
	return p
}

// BuiltWithCgo says whether Go's memory can be told from other memory. Where it
// cannot, there is no real device to keep it from.
func BuiltWithCgo() bool {
	_, err := verbs.System()
	return !errors.Is(err, errors.ErrUnsupported)
}

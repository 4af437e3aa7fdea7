package load

import (
	"testing"

	"github.com/verbline/verbline/internal/rig"
)

const KiB, MiB = rig.KiB, rig.MiB

func TestMain(m *testing.M) { rig.Main(m) }

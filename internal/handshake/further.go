package handshake

import (
	"cmp"
	"context"
	"slices"

	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/wire"
)

const (
	// MaxRails is the most that a connection can stripe over.
	MaxRails = maxPorts

	// defaultRails is about what one core can keep busy, and the ports of one socket of a large host.
	defaultRails = 4

	// A port is left alone if the first rail's is more than this many times as fast. It would
	// add little, and is likely to be for management.
	maxRateRatio = 10
)

// MostRailsWith returns how many rails a message connection to a peer with these terms may have.
func (s *Side) MostRailsWith(peer wire.Terms) int {
	own, other := s.MostRails, min(max(peer.Rails, 0), MaxRails)
	return min(cmp.Or(own, other, defaultRails), cmp.Or(other, own, defaultRails))
}

// PortsNear names this side's ports on the NUMA node of memory, if the kernel says which that is.
func (s *Side) PortsNear(memory []byte) (names []string) {
	node := pages.Node(memory)
	for _, port := range s.ActivePorts() {
		if node >= 0 && port.NUMANode == node {
			names = append(names, port.String())
		}
	}
	return names
}

// A Widening is a dialler's wish for one more rail.
type Widening struct {
	// Taken has the connection's rails. The first carries its frames.
	Taken []RailID

	// These name the ports of the two ends that are near the memory being moved.
	NearLocal, NearRemote []string
}

// sparePorts returns the local ports that could join w's. They are of the first's kind, so
// that a connection on InfiniBand does not spill onto a front end's RoCE.
func (s *Side) sparePorts(w Widening) []ports.ID {
	first, _ := ports.Find(s.ActivePorts(), w.Taken[0].Local)
	var spare []ports.ID
	for _, port := range s.ActivePorts() {
		taken := slices.ContainsFunc(w.Taken, func(r RailID) bool { return r.Local == port.ID })
		slow := port.Rate > 0 && port.Rate*maxRateRatio < first.Rate
		if !taken && !slow && port.InfiniBand == first.InfiniBand && port.IWARP == first.IWARP {
			spare = append(spare, port.ID)
		}
	}
	return spare
}

// CanWiden reports whether this side has a port for another rail.
func (s *Side) CanWiden(w Widening) bool { return len(s.sparePorts(w)) > 0 }

// candidates returns the rails that have no port in common with w's, and of those the
// nearest to the memory.
func (w Widening) candidates(rails []Rail, spare []ports.ID) (best []RailID) {
	nearest := 0
	for _, r := range rails {
		if !slices.Contains(spare, r.Local) || slices.ContainsFunc(w.Taken, func(taken RailID) bool { return taken.Remote == r.Remote }) {
			continue
		}
		nearness := count(slices.Contains(w.NearLocal, r.Local.String())) + count(slices.Contains(w.NearRemote, r.Remote))
		if nearness > nearest {
			best, nearest = nil, nearness
		}
		if nearness == nearest {
			best = append(best, r.RailID)
		}
	}
	return best
}

// noRail is a choice that no way meets. The listener awaits a verdict even then.
var noRail = RailID{Local: ports.ID{Num: -1}}

var errRailBeingTried = Overloaded("the rails that are left have failed, and another connection is trying them")

// Widen conducts the dialler's handshake for a further rail. After an error the caller
// must end lines.
func (s *Side) Widen(ctx context.Context, lines Lines, call Call, w Widening) (Outcome, error) {
	call.Again, call.further = true, true
	if err := s.Hello(lines, call); err != nil {
		return Outcome{}, err
	}
	offer, err := ReceiveOffer(lines)
	if err != nil {
		return Outcome{}, err
	}
	s.awaitFreshPorts(ctx)
	call.Choice.Only = append(w.candidates(s.Rails(ctx, offer, call), s.sparePorts(w)), noRail)
	return s.Dial(ctx, lines, offer, call)
}

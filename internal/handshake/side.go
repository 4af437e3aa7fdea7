package handshake

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/internal/pace"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/internal/workers"
	"github.com/verbline/verbline/rdma"
)

// These bound the steps on RDMA. The listener waits longer than the dialler, which
// knows better what went wrong.
const (
	DialTimeout   = 5 * time.Second
	answerTimeout = 8 * time.Second
)

// QueueTimeout is how long a dial that cannot do without RDMA waits for its turn.
const QueueTimeout = time.Minute

// devicePace bounds the set-ups that a side has under way in each role. The two roles
// queue apart, or two sides that dial each other could each wait for the other's turns.
var devicePace = pace.Rule{Turns: 8, Lease: 500 * time.Millisecond}

// minTimeToJudge is the least time that a path must be given before it is remembered
// as dead. A server whose verdict takes longer than this is assumed to have paused.
const minTimeToJudge = time.Second

// Settings are what a Transport's Config says about handshakes.
type Settings struct {
	Host       *rdma.Host
	Workers    *workers.Pool
	Options    rdma.Options
	Port       uint16
	Networks   []netip.Prefix
	MaxMessage int
	MostRails  int
	Features   wire.Features

	PathTimeout time.Duration // Zero leaves it to the peer, or to the default.

	// These apply to InfiniBand without rdma_cm. Zero takes the peer's service level, and
	// the first partition that is shared.
	ServiceLevel uint8
	Partition    uint16

	Disabled, Strict, BypassProxy, Lazy bool

	// ByHand connects queue pairs without rdma_cm. Tests set it to try on RoCE
	// what InfiniBand needs when it has no IPoIB.
	ByHand bool
}

// A Side conducts the handshakes of one Transport. It is safe for concurrent use.
type Side struct {
	Settings
	deadPaths Recent[route]
	chooser   chooser
	noAddress Recent[struct{}] // It is set while no RoCE port is known to have an address.
	servers   servers
	unable    atomic.Pointer[Refusal] // Unable last returned it.

	dialling, widening, answering pace.Queue

	anchors     anchors
	sought      soughtPeers
	diallerPort diallerPort
	listed      listedEndpoints

	mu       sync.Mutex
	listener *rdma.Listener
	users    int // It counts the calls of Listen that have not been stopped.
	expected map[[wire.TokenSize]byte]chan<- *rdma.Request
}

// Unable returns why this side can have no RDMA with any peer, or nil.
func (s *Side) Unable() *Refusal {
	if s.Disabled {
		return errDisabled
	}
	err := s.Host.Usable(s.Options.Selector)
	if err == nil {
		return nil
	}
	// On a host with no device, every dial and every accept meets the same error.
	last := s.unable.Load()
	if last == nil || last.Err != err { //nolint:errorlint // Only the very same one will do.
		last = Classify(err)
		s.unable.Store(last)
	}
	return last
}

var errDisabled = &Refusal{Code: Disabled, Err: errors.New("RDMA is switched off: the mode is TCPOnly")}

func (s *Side) allows(addr netip.Addr) bool {
	return len(s.Networks) == 0 || slices.ContainsFunc(s.Networks, func(p netip.Prefix) bool { return p.Contains(addr.Unmap()) })
}

func toWire(id rdma.Identity) wire.Identity {
	return wire.Identity{Site: wire.Site(id.Site), QP: id.QP, PSN: id.PSN, Reads: id.Reads}
}

func fromWire(id wire.Identity) rdma.Identity {
	return rdma.Identity{Site: rdma.Site(id.Site), QP: id.QP, PSN: id.PSN, Reads: id.Reads}
}

package stripe

import (
	"fmt"
	"slices"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// MinSize is the least of a batch or a body that is worth another rail.
const MinSize = 64 << 10

// windowPerRail is the byte window of a message connection with one rail.
const windowPerRail = 2 * stream.MaxWindow

// A Config is what a Link's connection has settled.
type Config struct {
	Owner   Owner
	Most    int // This is the most rails, counting the first.
	Dialler bool
}

// An Owner makes a Link's further rails. It is called under the engine's lock, and must not block.
type Owner interface {
	// Near names the local ports that are on the NUMA node of memory.
	Near(memory []byte) []string

	// Wanted tells a dialler that there is traffic for more rails, at most four times a second
	// for each end. near is from the Near of the end that has the traffic.
	Wanted(near []string, byListener bool)

	// Line passes on what the peer gave to [Link.SendLine]. It must not keep line. An error
	// ends the connection.
	Line(line []byte) error

	// Changed lists the further rails that are in use, and Lost tells of one that has failed.
	Changed(further []link.Port)
	Lost(port link.Port, cause error)

	// Stopped says that the Link takes no more rails.
	Stopped()
}

// A Link is a connection's first rail, and the further ones that it has been given.
type Link struct {
	link.Rail // This is the first.

	cfg     Config
	conn    link.Conn
	stopped bool

	first   member
	further []*rail // A rail stays until both its ends have stopped.
	added   uint32  // Further rails are numbered from 1, alike at both ends.

	nextIsDown bool // The peer has stopped a rail that this side has yet to be given.

	growth    growth
	transfers transfers
	bodies    bodies
	aliased   aliased
	keyUse    keyUse
}

// New returns a link that has only its first rail.
func New(first link.Rail, cfg Config) *Link { return &Link{Rail: first, cfg: cfg} }

// Attach implements [link.Polled].
func (l *Link) Attach(conn link.Conn) {
	l.conn, l.first.Rail = conn, l.Rail
	conn.Notes, conn.Placer = (*firstNotes)(l), (*placer)(l)
	conn.TransferDone = func(fetched []byte) { l.endOldest(&l.first, fetched) }
	l.Rail.Attach(conn)
}

// Add is called without the lock, and takes over a rail that both ends have proved.
func (l *Link) Add(proved link.Rail) {
	taken := false
	l.conn.Locked(func() {
		taken = !l.stopped
		if taken {
			l.added++
			r := newRail(l, proved, l.added)
			l.further = append(l.further, r)
			r.peerStopped, l.nextIsDown = l.nextIsDown, false
			r.begin()
		}
	})
	if !taken {
		proved.Discard()
	}
}

// Taken is called without the lock. It lists the ports of all the rails, with those that
// are being given up.
func (l *Link) Taken() (ports []link.Port) {
	l.conn.Locked(func() {
		ports = append(ports, l.Port())
		for _, r := range l.further {
			ports = append(ports, r.port)
		}
	})
	return ports
}

// Transmit implements [link.Link].
func (l *Link) Transmit() {
	if len(l.further) > 0 || l.transfers.orphans.Len() > 0 || l.bodies.waiting {
		l.repeatOrphans()
		for l.placeNext() {
		}
		for _, r := range l.further {
			r.transmit()
		}
	}
	l.Rail.Transmit()
}

// NeedsTicks implements [link.Link].
func (l *Link) NeedsTicks() bool {
	return l.Rail.NeedsTicks() || l.growth.asked || l.bodyAwaitsFirst() || slices.ContainsFunc(l.further, (*rail).needsTicks)
}

// SlowTick implements [link.Link].
func (l *Link) SlowTick() {
	l.Rail.SlowTick()
	l.growth.asked = false
	if l.bodyAwaitsFirst() && l.first.notes.Len() == 0 {
		l.tell(wire.Note{Kind: wire.NoteMarker})
	}
	for _, r := range l.further {
		r.slowTick()
	}
}

// Counts implements [link.Polled].
func (l *Link) Counts() link.Counts {
	counts := l.Rail.Counts()
	counts.StripedTransfers = l.transfers.reported
	if l.bodyAwaitsFirst() && !l.CanOpen() {
		counts.FramesSent++ // Pieces have filled the send queue, so the marker waits. It counts as missing.
	}
	return counts
}

// StopSending implements [link.Polled].
func (l *Link) StopSending() {
	l.Rail.StopSending()
	if l.stopped {
		return
	}
	l.stopped = true
	for _, r := range l.further {
		r.stop(nil)
	}
	l.cfg.Owner.Stopped()
}

// Disconnect implements [link.Polled]. A stopped link's list of rails no longer changes.
func (l *Link) Disconnect() bool {
	certain := l.Rail.Disconnect()
	for _, r := range l.further {
		<-r.quiet
	}
	return certain
}

// Release implements [link.Polled].
func (l *Link) Release() {
	l.Rail.Release()
	l.transfers.release()
	l.bodies.release()
}

// listRails tells the owner which further rails are in use.
func (l *Link) listRails() {
	var ports []link.Port
	for _, r := range l.further {
		if r.wasReady {
			ports = append(ports, r.port)
		}
	}
	l.conn.Stream.Widen((1 + len(ports)) * windowPerRail)
	l.cfg.Owner.Changed(ports)
}

func (l *Link) find(number uint32) *rail {
	i := slices.IndexFunc(l.further, func(r *rail) bool { return r.number == number })
	if i < 0 {
		return nil
	}
	return l.further[i]
}

func (l *Link) downArrived(number uint32) error {
	switch r := l.find(number); {
	case r != nil && !r.peerStopped:
		r.peerStopped = true
		r.stop(ErrPeerStopped)
		l.removeIfOver(r)
	case number == l.added+1 && !l.nextIsDown:
		l.nextIsDown = true
	default:
		return fmt.Errorf("word of the end of rail %d, which is not open", number)
	}
	return nil
}

// removeIfOver gives the first rail what r had under way, once neither end of r can touch memory.
func (l *Link) removeIfOver(r *rail) {
	if r.state != quiet || !r.peerStopped || l.stopped {
		return
	}
	l.further = slices.DeleteFunc(l.further, func(other *rail) bool { return other == r })
	for r.pending.Len() > 0 {
		l.transfers.orphans.Push(r.pending.Pop().transfer)
	}
	l.listRails()
	l.conn.CountDevice(r.port.Device, 0, 1)
	l.cfg.Owner.Lost(r.port, r.cause)
	l.conn.Due.Mark(due.Transmit)
}

// tell queues a note on the first rail.
func (l *Link) tell(note wire.Note) {
	l.first.send(note)
	l.conn.Due.Mark(due.Transmit)
}

// firstNotes is a Link as its first rail sees it.
type firstNotes Link

func (n *firstNotes) NextNote() *wire.Note { return n.first.nextNote() }

func (n *firstNotes) NoteSent() { n.first.notes.Pop() }

func (n *firstNotes) NoteArrived(note wire.Note) error {
	switch l := (*Link)(n); {
	case l.stopped, note.Kind == wire.NoteMarker:
	case note.Kind == wire.NoteWant:
		return l.wantArrived(note.Text)
	case note.Kind == wire.NoteLine:
		return l.lineArrived(note)
	case note.Kind == wire.NoteAsk:
		return l.askArrived(note)
	case note.Kind == wire.NoteForget:
		for _, r := range l.further {
			r.aliases.forget(note.Key)
		}
	case note.Kind == wire.NoteDown:
		return l.downArrived(note.Value)
	default:
		return fmt.Errorf("a note of type %d on the first rail", note.Kind)
	}
	return nil
}

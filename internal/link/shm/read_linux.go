package shm

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/wire"
)

// mostInRings is more than a peer can have left unread: two large rings, and the small one between them.
const mostInRings = 2 * (largeSize + firstSize)

// A reader is the receiving half of a link.
type reader struct {
	cursor

	left      []byte // A Read had no room for this much of the last frame.
	published uint64 // The status says that this much has been consumed.

	file    int   // It is the large ring that has left the socket and is not mapped yet, or -1.
	starved bool  // The next frame leads to a ring that the process has no room to map.
	offence error // The peer has misused the socket.
}

// Backlog implements [link.Polled].
func (l *Link) Backlog() bool { return len(l.in.left) > 0 }

// Process implements [link.Polled]. It stops after a ring's worth, since a fast writer could
// otherwise keep it, and the engine's lock, for ever.
func (l *Link) Process(readWaiting bool) {
	if l.roomHasCome() {
		l.own.awaits.Store(0)
		l.conn.Due.Mark(due.Transmit | due.WakeWriter)
	}
	l.takeFrames(largeSize, readWaiting)
}

// Drain implements [link.Polled].
func (l *Link) Drain() { l.takeFrames(mostInRings, false) }

// takeFrames delivers frames until they have taken most bytes of the rings. If mayLeave is
// set, it also stops at one that a waiting Read has no room for.
func (l *Link) takeFrames(most uint64, mayLeave bool) {
	r, s := &l.in, l.conn.Stream
	if r.offence != nil {
		s.ProtocolError(r.offence)
	}
	r.starved = false
	for until := r.passed + most; !s.End.Violated(); {
		if len(r.left) > 0 {
			r.left = s.Deliver(r.left, mayLeave)
			if len(r.left) > 0 {
				return
			}
		}
		if r.passed-r.published >= publishEvery {
			l.publishConsumed()
		}
		h := r.head()
		if h.number() != r.number || r.passed >= until {
			return
		}
		var err error
		if h.kind() == data {
			err = l.takeData(h)
		} else {
			err = l.follow(h.kind())
		}
		if err != nil {
			s.ProtocolError(err)
		} else if r.starved {
			return
		}
	}
	r.left = nil
}

func (l *Link) takeData(h head) error {
	r, s, n := &l.in, l.conn.Stream, h.length()
	if frameSize(n) > r.toEnd() {
		return fmt.Errorf("a frame of %d bytes with %d left in its ring", n, r.toEnd())
	}
	report, w := atomic.LoadUint64(&r.header().report), s.Window()
	if err := s.Arrived(n, h.flags(), wire.Widen(uint32(report), w.Acked()), wire.Widen(uint32(report>>32), w.Limit())); err != nil {
		return err
	}
	r.left = r.payload(n)
	r.advance(frameSize(n))
	return nil
}

// follow takes a frame that says where the next one is.
func (l *Link) follow(k kind) error {
	r := &l.in
	switch onLarge := r.large.bytes != nil; {
	case k == wrap:
		r.advance(r.toEnd())
	case k == grow && !onLarge:
		err := l.mapLarge()
		if errors.Is(err, errNoDescriptor) {
			err = spare.lendTo(l.mapLarge)
		}
		r.starved = errors.Is(err, ErrShortage)
		if !r.starved {
			return err
		}
	case k == shrink && onLarge:
		r.enter(r.small())
		r.large.free()
	default:
		return fmt.Errorf("a frame of type %d where there can be none", k)
	}
	return nil
}

// mapLarge enters the peer's large ring. After a shortage it can be called again.
func (l *Link) mapLarge() (err error) {
	r := &l.in
	err = l.emptySocket()
	switch {
	case r.offence != nil:
		return r.offence
	case r.file < 0 && err != nil:
		return err
	case r.file < 0:
		return errors.New("word of a ring, but not the ring")
	}
	r.large, err = mapSegment(r.file, largeSize)
	if !errors.Is(err, ErrShortage) {
		dropFile(r.file)
		r.file = -1
	}
	if err == nil {
		r.enter(r.large.bytes)
	}
	return err
}

// publishConsumed lets the peer use again what has been read, and wakes it if it waits for that.
func (l *Link) publishConsumed() {
	l.in.published = l.in.passed
	l.own.consumed.Store(l.in.passed)
	if awaits := l.peers.awaits.Load(); awaits != 0 && l.in.passed >= awaits {
		l.wakePeer()
	}
}

package conformance

import (
	"sync"

	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wire"
)

// maxPayload is small enough that a long write takes many frames.
const maxPayload = 8 * KiB

// A frame carries some of the stream's bytes, or none, and a report.
type frame struct {
	payload    []byte
	flags      wire.Flags
	ack, limit uint64
}

// A memoryLink is the least that a [link.Polled] can be: a queue of frames in each
// direction. It needs no credits, since the byte window bounds what is queued.
type memoryLink struct {
	peer    *memoryLink
	mailbox mailbox

	// The engine's lock guards these.
	conn      link.Conn
	counts    link.Counts
	delivered int64 // This counts the payload that the stream was given.
	stopped   bool
	failure   error

	// These belong to whoever has the role of poller.
	polled        []frame
	polledFailure error

	teardown []string // It names the calls from Stop on, which never overlap.
}

var _ link.Polled = (*memoryLink)(nil)

// A mailbox is the part of a link that other goroutines reach.
type mailbox struct {
	mu          sync.Mutex
	changed     sync.Cond
	frames      []frame
	deaf        bool // New frames are lost.
	failure     error
	interrupted bool
}

func (m *mailbox) change(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
	m.changed.Broadcast()
}

// newMemoryLinks returns the two ends of a link.
func newMemoryLinks() (a, b *memoryLink) {
	a, b = new(memoryLink), new(memoryLink)
	a.peer, a.mailbox.changed.L = b, &a.mailbox.mu
	b.peer, b.mailbox.changed.L = a, &b.mailbox.mu
	return a, b
}

// breakWith loses the frames that are on their way to l, and all later ones. Its next
// poll finds err, unless that is nil.
func (l *memoryLink) breakWith(err error) {
	m := &l.mailbox
	m.change(func() { m.frames, m.deaf, m.failure = nil, true, err })
}

func (l *memoryLink) Attach(c link.Conn) { l.conn = c }

func (l *memoryLink) Port() link.Port {
	return link.Port{Device: "memory", Num: 1, Protocol: "in memory", MTU: maxPayload}
}

func (l *memoryLink) Transmit() {
	for s := l.conn.Stream; !l.stopped && (s.Sendable() > 0 || s.ReportDue()); {
		f := frame{payload: make([]byte, min(s.Sendable(), maxPayload))}
		if len(f.payload) > 0 {
			s.Out.Send(f.payload)
			l.conn.Counters.Eager.Add(len(f.payload))
		}
		f.flags, f.ack, f.limit = s.Report()
		l.counts.FramesSent++
		to := &l.peer.mailbox
		to.change(func() {
			if !to.deaf {
				to.frames = append(to.frames, f)
			}
		})
	}
}

func (l *memoryLink) Poll() bool {
	l.mailbox.mu.Lock()
	defer l.mailbox.mu.Unlock()
	return l.take()
}

func (l *memoryLink) Wait() {
	m := &l.mailbox
	m.mu.Lock()
	defer m.mu.Unlock()
	for len(m.frames) == 0 && m.failure == nil && !m.interrupted {
		m.changed.Wait()
	}
	l.take()
}

// take empties the mailbox, which is locked, and reports whether there is work for Process.
func (l *memoryLink) take() bool {
	l.polled, l.polledFailure = append(l.polled, l.mailbox.frames...), l.mailbox.failure
	l.mailbox.frames = nil
	return len(l.polled) > 0 || l.polledFailure != nil
}

func (l *memoryLink) Interrupt() { l.mailbox.change(func() { l.mailbox.interrupted = true }) }
func (l *memoryLink) Resume()    { l.mailbox.change(func() { l.mailbox.interrupted = false }) }

func (l *memoryLink) Process(bool) {
	s := l.conn.Stream
	for _, f := range l.polled {
		if s.End.Violated() {
			break
		}
		l.counts.FramesArrived++
		if err := s.Arrived(len(f.payload), f.flags, f.ack, f.limit); err != nil {
			s.ProtocolError(err)
		} else if len(f.payload) > 0 {
			s.Deliver(f.payload, false)
			l.delivered += int64(len(f.payload))
		}
	}
	l.polled = nil
	if l.polledFailure != nil && l.failure == nil {
		l.failure = l.polledFailure
		l.conn.Due.Mark(due.LinkFailed)
	}
}

func (l *memoryLink) Counts() link.Counts                      { return l.counts }
func (l *memoryLink) Failure() (isSymptomOnly bool, err error) { return false, l.failure }

// The link has no shortcut, no backlog and nothing to time.
func (*memoryLink) SendAtOnce([]byte) bool { return false }
func (*memoryLink) Backlog() bool          { return false }
func (*memoryLink) NeedsTicks() bool       { return false }
func (*memoryLink) SlowTick()              {}

func (l *memoryLink) StopSending() {
	l.note("Stop")
	l.stopped = true
}

func (l *memoryLink) Disconnect() bool {
	l.note("Disconnect")
	l.mailbox.change(func() { l.mailbox.deaf = true })
	return true
}

func (l *memoryLink) Drain() {
	l.note("Drain")
	l.Poll()
	l.Process(false)
}

// Frames are copies, so the link has nothing to destroy or give back.
func (l *memoryLink) Destroy() { l.note("Close") }
func (l *memoryLink) Release() { l.note("Release") }
func (l *memoryLink) Discard() { l.note("Discard") }

func (l *memoryLink) note(call string) { l.teardown = append(l.teardown, call) }

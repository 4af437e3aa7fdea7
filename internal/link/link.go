package link

import (
	"net/netip"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/progress"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/wire"
)

// MaxAtOnce is the longest write that [Polled.SendAtOnce] is offered.
const MaxAtOnce = 16 << 10

// SlowTickEvery is the time between calls of [Link.SlowTick].
const SlowTickEvery = 250 * time.Millisecond

// A Link is what every link does while it carries the payload.
type Link interface {
	// Transmit sends what flow control allows of the stream's bytes and reports. It
	// is called after Attach, Process and SlowTick, and whenever [due.Transmit] is marked.
	Transmit()

	// NeedsTicks reports whether SlowTick has anything to look after.
	NeedsTicks() bool

	// SlowTick is called at least while NeedsTicks is true.
	SlowTick()
}

// A Polled link has no goroutine of its own. Whoever has the role of poller looks for
// its arrivals, and then processes them.
type Polled interface {
	Link
	progress.Source

	// Attach gives the link to a connection.
	Attach(Conn)

	// Port describes this end of the link.
	Port() Port

	// SendAtOnce may send a short write as one frame, if nothing stands before it. It
	// reports whether it did. A link with no such shortcut returns false.
	SendAtOnce(p []byte) bool

	// Process takes in the backlog, or if there is none, what the last Poll or Wait
	// found. If a Read is waiting, it may stop once that is full and leave a backlog,
	// but need not.
	Process(readWaiting bool)

	// Backlog reports whether Process has left anything. Nobody polls while it has.
	Backlog() bool

	// Counts returns how many frames have crossed the link.
	Counts() Counts

	// Failure says why the link has marked [due.LinkFailed]. A symptom shows only that
	// the link has ended, as happens when the peer lets go of its end.
	Failure() (isSymptomOnly bool, err error)

	// StopSending makes the link send nothing more.
	StopSending()

	// Disconnect is called without the lock. It makes the device leave the
	// connection's memory alone, and reports whether that is certain.
	Disconnect() bool

	// Drain processes all that had arrived by then.
	Drain()

	// Destroy is called without the lock. It destroys the link, and the peer's keys.
	Destroy()

	// Release gives back the memory that the link had borrowed or retained.
	Release()

	// Discard frees a link that was never attached. It is called without the lock.
	Discard()
}

// A Durable link keeps what it has sent for the peer even if this process dies, and never
// fails while the peer lives. So there is no failover from it, and Close waits for no
// acknowledgement. Attach makes it the outbox's Sink.
//
// What it delivers lies in memory that the peer can change at any time.
type Durable interface {
	Polled
	stream.Sink
	progress.Neighbour
}

// A Conn is a connection, as its links see it. A simple link needs only the first three fields.
type Conn struct {
	Stream   *stream.Stream
	Due      *due.Set
	Counters *Counters

	// Features are those that both ends have set. A link sends a newer frame only if
	// its feature is among them.
	Features wire.Features

	// EagerLimit is the longest write that should go as the payload of frames.
	EagerLimit int

	// Strict means that the connection ends with its polled link.
	Strict bool

	// ShareKeys lets a window have the key that other peers have to the same bytes, where
	// a key of its own would need another registration.
	ShareKeys bool

	// Background runs work on a goroutine of the connection's, and then done under the
	// engine's lock.
	Background func(work, done func())

	// Locked runs f under the engine's lock. It is for events on other goroutines.
	Locked func(f func())

	// TransferDone reports the end of the oldest transfer of [RemoteMemory]. If the
	// bytes of a read are not in their destination yet, they are in fetched, run after run.
	TransferDone func(fetched []byte)

	// These two are set only for a [Rail] that has been joined to others, or may be.
	Notes  Notes
	Placer Placer

	// Further is set for a rail that is not the connection's first.
	Further bool

	// CountDevice counts payload that a further rail has sent, which Counters has already,
	// and the rails that have been lost.
	CountDevice func(device string, sent, failovers int64)

	// Degraded, if set, hears that the link carries on without a feature, and why. It is
	// called under the engine's lock.
	Degraded func(card.Feature, error)
}

// A Port is one end of a polled link, as conn.Info describes it to the application.
type Port struct {
	Device   string
	Num      int
	Protocol string
	GID      netip.Addr
	MTU      int
}

// Counts tell a silent path from a paused peer. They include frames without payload.
type Counts struct {
	FramesSent, FramesArrived uint64

	// Transfers counts finished one-sided transfers, which also show that the path works.
	Transfers uint64

	// StripedTransfers counts those that any rail may have carried. They show that the peer
	// is there, but nothing of the path that frames take.
	StripedTransfers uint64
}

// Heard rises with each sign that the path which frames take works.
func (c Counts) Heard() uint64 { return c.FramesArrived + c.Transfers }

// Traffic counts payload that was sent one way.
type Traffic struct{ Transfers, Bytes int64 }

// Add counts one transfer.
func (t *Traffic) Add(bytes int) {
	t.Transfers++
	t.Bytes += int64(bytes)
}

// Counters add up what all the links of a connection have sent. Package conn
// describes each. Payload that is copied into frames on RDMA counts as Eager.
type Counters struct {
	Eager, Rendezvous, Direct, OneSided, TCP, SharedMemory Traffic

	Copied, CreditStalls int64
}

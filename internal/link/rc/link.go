package rc

import (
	"context"
	"errors"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

// A link's floor is one buffer, half of it receive slots and half send frames.
// With that it can make progress whatever the pools refuse.
const (
	floorSlots = 4
	frameSize  = rdma.FloorSize / (2 * floorSlots)
)

type state uint8

const (
	running state = iota
	stopped       // Nothing more is posted.
	drained       // Nothing more is processed either.
)

// A Link is a queue pair, and all the state that ends with it.
type Link struct {
	conn      link.Conn
	qp        *rdma.QueuePair
	floor     *rdma.Buffer
	port      rdma.Port
	state     state
	failure   error
	discarded bool // It failed, and was freed, before an engine could take it over.
	counts    link.Counts

	credits  eager.Credits
	sender   rendezvous.Sender
	receives receives
	sends    sendQueue
	loans    loans
	arrivals arrivals

	registrar registrar
	transfers transfers

	controlPending bool // A control frame may be due.
	stalled        bool // Payload is waiting for credit.
}

var (
	_ link.Polled       = (*Link)(nil)
	_ link.RemoteMemory = (*Link)(nil)
)

// New takes over qp, which is not connected yet, and readies it for the proof. If
// that fails, qp is closed.
func New(qp *rdma.QueuePair) (*Link, error) {
	floor, err := qp.Borrow(rdma.Floor)
	if err != nil {
		qp.Close()
		return nil, err
	}
	l := &Link{qp: qp, floor: floor, port: qp.Port(), credits: eager.NewCredits(floorSlots, frameSize)}
	l.receives.init(qp, floor, &l.credits)
	l.sends.init(qp, floor)
	l.registrar.init(qp, &l.conn)
	if err := qp.ExpectProof(); err != nil {
		l.Discard()
		return nil, err
	}
	return l, nil
}

// Prove proves the path, and posts the receives that the peer will count on.
func (l *Link) Prove(ctx context.Context, first bool) error {
	if err := l.qp.Prove(ctx, first); err != nil {
		return err
	}
	l.receives.postFloor()
	l.port = l.qp.Port()
	return l.qp.Post(l.receives.takeBatch(), nil, nil)
}

// Await returns when done is closed. If the link fails first it lets go of the
// device at once, and an engine that takes it over fails over.
func (l *Link) Await(done <-chan struct{}) {
	failed := make(chan error, 1)
	if !l.discarded {
		l.qp.OnFailure(func(err error) { failed <- err })
	}
	select {
	case <-done:
	case l.failure = <-failed:
		l.Discard()
		<-done
	}
}

// Attach implements [link.Polled].
func (l *Link) Attach(conn link.Conn) {
	l.conn, l.sends.frames.window = conn, conn.Stream.Window()
	if l.discarded {
		conn.Due.Mark(due.LinkFailed)
		return
	}
	l.reportFaults()
	conn.Stream.Out.PinnedSource = (*chunkSource)(l)
	l.qp.OnFailure(func(err error) { conn.Locked(func() { l.recordFailure(err) }) })
}

// Port implements [link.Polled].
func (l *Link) Port() link.Port {
	return link.Port{Device: l.port.Device, Num: l.port.Num, Protocol: l.port.Protocol, GID: l.port.GID, MTU: l.port.MTU}
}

// Counts implements [link.Polled].
func (l *Link) Counts() link.Counts { return l.counts }

// Failure implements [link.Polled].
func (l *Link) Failure() (isSymptomOnly bool, err error) {
	return IsSymptom(l.failure), l.failure
}

// IsSymptom reports whether err says only that a link has ended, and not why.
func IsSymptom(err error) bool {
	var request *rdma.CompletionError
	return errors.Is(err, rdma.ErrDisconnected) || errors.As(err, &request) && request.Flushed()
}

// fail gives the link up. Once it has stopped, failed requests are only to be expected.
func (l *Link) fail(err error) {
	if l.state == running {
		l.recordFailure(err)
	}
}

// recordFailure also takes the event that explains a link that has stopped already.
func (l *Link) recordFailure(err error) {
	if l.state != drained {
		l.state, l.failure = stopped, err
		l.conn.Due.Mark(due.LinkFailed)
	}
}

// post gives the device the receives and the sends that have been queued.
func (l *Link) post() {
	sends, inline := l.sends.takeBatch()
	if err := l.qp.Post(l.receives.takeBatch(), sends, inline); err != nil {
		l.fail(err)
	}
	l.conn.Due.Mark(due.Tick)
}

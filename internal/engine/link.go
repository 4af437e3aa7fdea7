package engine

import (
	"context"
	"sync/atomic"

	"github.com/verbline/verbline/eager"
	"github.com/verbline/verbline/rdma"
	"github.com/verbline/verbline/rendezvous"
)

// A link's floor is one buffer, half of it receive slots and half send frames.
// With that it can make progress whatever the pools refuse.
const (
	floorSlots = 4
	frameSize  = rdma.FloorSize / (2 * floorSlots)
)

// A Link is a queue pair, and all the state that ends with it.
type Link struct {
	qp    *rdma.QueuePair
	floor *rdma.Buffer
	port  rdma.Port
	dead  error // why it was closed before an engine took it over

	credits  eager.Credits
	sender   rendezvous.Sender
	receiver rendezvous.Receiver

	slots slots
	sends sendQueue
	loans
	probe
	landing landing

	express int  // the longest write that goes inline
	chores  bool // a control frame may be due
	stalled bool // for want of credits

	// Completions that were polled and not yet absorbed, and before them the
	// payload that a Read had no room for. It is likely to come back for more.
	polled      [16]rdma.Completion
	next, count int
	rest        []byte
	restIn      *slot
	staged      bool // the payload in hand lies in the target
	interrupted atomic.Bool
}

// NewLink takes over qp, which is not connected yet, and readies it for the
// proof. If that fails, qp is closed.
func NewLink(qp *rdma.QueuePair) (*Link, error) {
	floor, err := qp.Borrow(rdma.Floor)
	if err != nil {
		qp.Close()
		return nil, err
	}
	l := &Link{qp: qp, floor: floor, credits: eager.NewCredits(floorSlots, frameSize)}
	l.slots.init(floor, qp.Caps())
	l.sends.init(floor, qp)
	l.keys.Open = l.openTarget
	if err := qp.ExpectProof(); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Prove proves the path, and posts the receives that the peer will count on.
func (l *Link) Prove(ctx context.Context, first bool) error {
	if err := l.qp.Prove(ctx, first); err != nil {
		return err
	}
	for range floorSlots {
		l.slots.post(l.slots.takeFloor())
	}
	l.port = l.qp.Port()
	return l.post()
}

// Await returns when done is closed. If the link fails first it lets go of the
// device at once, and an engine that takes it over fails over.
func (l *Link) Await(done <-chan struct{}) {
	failed := make(chan error, 1)
	if l.dead == nil {
		l.qp.OnFailure(func(err error) { failed <- err })
	}
	select {
	case <-done:
	case err := <-failed:
		l.Close()
		l.dead = err
		<-done
	}
}

// Close frees a link that no engine has taken over.
func (l *Link) Close() {
	if l.dead != nil {
		return
	}
	l.qp.Stop()
	l.destroy()
	l.release()
}

// destroy makes the device let go of the link's memory.
func (l *Link) destroy() {
	l.closeTarget()
	l.keys.RevokeAll()
	l.qp.Close()
}

// release gives back what a destroyed link had borrowed.
func (l *Link) release() {
	l.sends.retire(l.sends.posted)
	l.slots.release()
	l.landing.close()
	l.floor.Release()
}

// post gives the device the receives and the sends that have been queued.
func (l *Link) post() error {
	sends, inline := l.sends.takeBatch()
	return l.qp.Post(l.slots.takeBatch(), sends, inline)
}

func (l *Link) backlog() bool { return l.next < l.count || len(l.rest) > 0 }

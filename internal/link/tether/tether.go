// Package tether makes a [link.Tether] from a queue pair. It carries a few short records
// when a rail fails, so it is built to be small: it pins one floor, and never borrows.
//
// A frame is one SEND. Its first byte is 0 before bytes of the stream, and otherwise a
// grant of that many credits. The side that accepted grants first, and the dialler's first
// grant says that it has chosen this tether among those that it was trying.
package tether

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/rdma"
)

// The floor holds the slots, then the frames to send, and then one byte for each size of grant.
const (
	credits = 2

	// Each credit can have a frame on its way here, and a grant for one that has gone out.
	slots = 2 * credits

	frameSize = (rdma.FloorSize - credits) / (slots + credits)
	grantsAt  = (slots + credits) * frameSize
)

// The proof has the numbers below these.
const (
	sendID = 2 + iota
	firstSlotID
)

// A Tether is a queue pair that carries a stream of bytes.
type Tether struct {
	qp      *rdma.QueuePair
	floor   *rdma.Buffer
	dialled bool
	port    link.Port
	heard   atomic.Uint64

	// Only the reader uses these.
	arrived [frameSize]byte
	unread  []byte

	mu      sync.Mutex
	changed sync.Cond
	err     error
	credits int // This many frames may be sent.
	owed    int // This many credits are due to the peer.
	posted  int // This many sends have not completed.
	next    int // This is the frame to fill next.
}

var _ link.Tether = (*Tether)(nil)

// New takes over qp, which is not connected yet, and readies it for the proof. If that
// fails, qp is closed.
func New(qp *rdma.QueuePair, dialled bool) (*Tether, error) {
	floor, err := qp.Borrow(rdma.Floor)
	if err != nil {
		qp.Close()
		return nil, err
	}
	t := &Tether{qp: qp, floor: floor, dialled: dialled, owed: credits}
	t.changed.L = &t.mu
	for i := range credits {
		floor.Bytes()[grantsAt+i] = byte(i + 1)
	}
	err = qp.ExpectProof()
	if err == nil && dialled {
		err = t.postSlot(0) // The peer's first grant follows its proof at once.
	}
	if err != nil {
		t.Destroy()
		return nil, err
	}
	return t, nil
}

// Open proves the connected queue pair. The side that accepted then waits until the
// dialler has begun to read. After an error the tether must be destroyed.
func (t *Tether) Open(ctx context.Context) error {
	if err := t.qp.Prove(ctx, t.dialled); err != nil {
		return err
	}
	port := t.qp.Port()
	t.port = link.Port{Device: port.Device, Num: port.Num, Protocol: port.Protocol, GID: port.GID, MTU: port.MTU}
	t.qp.OnFailure(t.fail)
	for i := range slots {
		if i == 0 && t.dialled {
			continue
		}
		if err := t.postSlot(i); err != nil {
			return err
		}
	}
	if t.dialled {
		return nil
	}

	defer context.AfterFunc(ctx, t.Stop)()
	t.mu.Lock()
	t.grant()
	t.mu.Unlock()
	for t.Heard() == 0 {
		if err := t.step(); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tether) postSlot(i int) error {
	slot := rdma.Recv{ID: uint64(firstSlotID + i), Addr: t.floor.Addr() + uint64(i*frameSize), Len: frameSize, LKey: t.floor.LKey()}
	return t.qp.Post([]rdma.Recv{slot}, nil, nil)
}

// Port implements [link.Tether].
func (t *Tether) Port() link.Port { return t.port }

// Heard implements [link.Tether].
func (t *Tether) Heard() uint64 { return t.heard.Load() }

func (t *Tether) Read(p []byte) (int, error) {
	for len(t.unread) == 0 {
		if err := t.step(); err != nil {
			return 0, err
		}
	}
	n := copy(p, t.unread)
	t.unread = t.unread[n:]
	return n, nil
}

// step waits for one completion, and takes it in.
func (t *Tether) step() error {
	var done [1]rdma.Completion
	n, err := t.qp.Wait(done[:])

	t.mu.Lock()
	defer t.mu.Unlock()
	switch c := done[0]; {
	case t.err != nil || err != nil || n == 0:
	case c.Status != 0:
		err = t.qp.Explain(c)
	case c.ID == sendID:
		t.posted--
	default:
		err = t.frameArrived(int(c.ID-firstSlotID), int(c.Len))
	}
	t.record(err)
	t.grant()
	t.changed.Broadcast()
	return t.err
}

func (t *Tether) frameArrived(slot, size int) error {
	frame := t.arrived[:copy(t.arrived[:], t.floor.Bytes()[slot*frameSize:][:size])]
	switch {
	case size == 1 && frame[0] > 0 && t.credits+int(frame[0]) <= credits:
		t.credits += int(frame[0])
	case size > 1 && frame[0] == 0 && t.owed < credits && t.Heard() > 0:
		t.unread = frame[1:]
		t.owed++
	default:
		return fmt.Errorf("the peer sent a frame of %d bytes that a tether's credits do not allow", size)
	}
	t.heard.Add(1)
	return t.postSlot(slot)
}

// grant sends the credits that are due. The peer has posted its slots once it has been heard.
func (t *Tether) grant() {
	if t.owed > 0 && t.canPost() && (!t.dialled || t.Heard() > 0) {
		t.send(grantsAt+t.owed-1, 1)
		t.owed = 0
	}
}

func (t *Tether) canPost() bool { return t.err == nil && t.posted < t.qp.Caps().SendDepth }

func (t *Tether) send(at, size int) {
	t.posted++
	request := rdma.Send{ID: sendID, Op: rdma.OpSend, Flags: rdma.Signalled, Addr: t.floor.Addr() + uint64(at), Len: uint32(size), LKey: t.floor.LKey()}
	t.record(t.qp.Post(nil, []rdma.Send{request}, nil))
}

func (t *Tether) Write(p []byte) (written int, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for written < len(p) && t.err == nil {
		if t.credits == 0 || !t.canPost() {
			t.changed.Wait()
			continue
		}
		at := (slots + t.next) * frameSize
		frame := t.floor.Bytes()[at:][:frameSize]
		frame[0] = 0
		n := copy(frame[1:], p[written:])
		t.credits, t.next = t.credits-1, (t.next+1)%credits
		t.send(at, 1+n)
		written += n
	}
	return written, t.err
}

// Flush implements [link.Tether].
func (t *Tether) Flush() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.err == nil && t.credits < credits {
		t.changed.Wait()
	}
	return t.err
}

// Stop implements [link.Tether].
func (t *Tether) Stop() { t.fail(net.ErrClosed) }

func (t *Tether) fail(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.record(err)
}

// record keeps the first error, after which nothing but Wait touches the queue pair.
func (t *Tether) record(err error) {
	if t.err == nil && err != nil {
		t.err = err
		t.qp.Interrupt()
		t.changed.Broadcast()
	}
}

// Destroy implements [link.Tether].
func (t *Tether) Destroy() {
	t.Stop()
	t.qp.Stop()
	t.qp.Close()
	t.floor.Release()
}

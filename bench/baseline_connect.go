package bench

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math/bits"
	"net/netip"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/rdma"
)

// A verbsOffer is what one end of the baseline tells the other at each step:
// where the listener takes requests, that the client is ready, that each end is
// connected, then each target.
type verbsOffer struct {
	Listen []netip.AddrPort `json:"listen,omitempty"`
	Token  string           `json:"token,omitempty"`
	Addr   uint64           `json:"addr,omitempty"`
	Key    uint32           `json:"key,omitempty"`
	Size   int              `json:"size,omitempty"`
}

// connectRawVerbs connects a queue pair beside the rank's stream. An end that
// fails tells the other why.
func connectRawVerbs(r *rank) (*rawVerbs, error) {
	b := &rawVerbs{link: r.to(1 - r.id), spin: r.plan.VerbsSpin}
	if b.spin == 0 && runtime.GOMAXPROCS(0) > 1 {
		b.spin = time.Millisecond
	}
	if err := b.connect(); err != nil {
		return nil, b.link.giveUp(fmt.Errorf("raw verbs: %w", err))
	}
	return b, nil
}

func (b *rawVerbs) connect() error {
	r := b.link.rank
	path, _ := conn.InfoOf(b.link.conn)
	if !path.RDMA {
		return errors.Join(errors.New("the connection is not on RDMA"), path.Fallback)
	}
	options := rdma.Options{Selector: rdma.Selector{Device: path.Device, Port: path.Port}, TrafficClass: r.plan.VerbsTrafficClass}
	establish := b.dial
	if r.id == 0 {
		establish = b.accept
	}
	if err := establish(r.ctx, options, path.MTU); err != nil {
		return fmt.Errorf("connecting: %w", err)
	}
	// On siw, a first SEND that comes before the listener has accepted can stay unread.
	if _, err := b.swap(verbsOffer{}); err != nil {
		return err
	}
	if err := b.qp.Prove(r.ctx, r.id != 0); err != nil {
		return fmt.Errorf("proving the path: %w", err)
	}
	b.qp.OnFailure(b.interrupt)
	context.AfterFunc(r.ctx, func() { b.interrupt(context.Cause(r.ctx)) })
	return b.swapTargets()
}

func (b *rawVerbs) accept(ctx context.Context, options rdma.Options, mtu int) error {
	offer, requests := verbsOffer{Token: rand.Text()}, make(chan *rdma.Request, 1)
	var taken atomic.Bool
	l := rdma.System().Listen(0, options, func(request *rdma.Request) {
		if !bytes.HasPrefix(request.Data(), []byte(offer.Token)) {
			request.Reject()
			return
		}
		first := !taken.Swap(true)
		if first {
			requests <- request
		} else {
			request.Reject()
		}
	})
	defer l.Close()
	accepted := false
	defer func() {
		requested := taken.Swap(true)
		if requested && !accepted {
			(<-requests).Reject()
		}
	}()
	endpoints, err := l.Endpoints()
	if err != nil {
		return err
	}
	for _, e := range endpoints {
		offer.Listen = append(offer.Listen, e.Addr)
	}
	if _, err := b.swap(offer); err != nil {
		return err
	}
	select {
	case request := <-requests:
		accepted = true
		if err := b.setUp(request.QueuePair()); err != nil {
			return err
		}
		return b.qp.Accept(ctx, mtu)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (b *rawVerbs) dial(ctx context.Context, options rdma.Options, mtu int) error {
	offer, err := b.receiveOffer()
	if err != nil {
		return err
	}
	qp, err := (*rdma.QueuePair)(nil), errOutOfStep
	for i := 0; i < len(offer.Listen) && err != nil; i++ {
		qp, err = rdma.System().Resolve(ctx, offer.Listen[i], options)
	}
	if err := b.setUp(qp, err); err != nil {
		return err
	}
	if err := b.link.sendControl(message{Verbs: &verbsOffer{}}); err != nil {
		return err
	}
	return b.qp.Connect(ctx, []byte(offer.Token), mtu)
}

// setUp takes a new queue pair, finds it memory, and posts its first receives.
func (b *rawVerbs) setUp(qp *rdma.QueuePair, err error) error {
	if err != nil {
		return err
	}
	b.qp, b.caps = qp, qp.Caps()
	b.batch = make([]rdma.Send, 0, b.caps.SendDepth)
	b.link.rank.onClose(b.close)
	b.out, err = qp.Borrow(rdma.Chunk)
	if err != nil {
		return err
	}
	b.in, err = qp.Borrow(rdma.Chunk)
	if err != nil {
		return err
	}
	// Messages wrap around in a target that is smaller than they are.
	whole := 1 << bits.Len(uint(max(b.link.rank.plan.MaxSize, rdma.ChunkSize)-1))
	b.target, err = qp.Expose(rdma.ChunkSize, whole)
	if err != nil {
		return err
	}
	if err := qp.ExpectProof(); err != nil {
		return err
	}
	b.recv[0] = rdma.Recv{Addr: b.in.Addr(), Len: rdma.ChunkSize, LKey: b.in.LKey()}
	return qp.Post(b.recv[:], nil, nil)
}

func (b *rawVerbs) swapTargets() (err error) {
	if b.target.NeedsBind() {
		b.queued++
		if err := b.qp.Bind(b.queued, b.target); err != nil {
			return err
		}
	}
	b.remote, err = b.swap(verbsOffer{Addr: b.target.Addr(), Key: b.target.Key(), Size: len(b.target.Bytes())})
	if err != nil {
		return err
	}
	if b.remote.Size < rdma.ChunkSize {
		return errOutOfStep
	}
	// A memory window's key works only once a later send has reached the peer.
	turns := []step{b.send, b.receive}
	if b.link.rank.id == 0 {
		turns = []step{b.receive, b.send}
	}
	if err := turns[0](0); err != nil {
		return err
	}
	return turns[1](0)
}

func (b *rawVerbs) swap(own verbsOffer) (verbsOffer, error) {
	if err := b.link.sendControl(message{Verbs: &own}); err != nil {
		return verbsOffer{}, err
	}
	return b.receiveOffer()
}

func (b *rawVerbs) receiveOffer() (verbsOffer, error) {
	m, err := b.link.receiveControl()
	if err != nil {
		return verbsOffer{}, err
	}
	if m.Verbs == nil {
		return verbsOffer{}, errOutOfStep
	}
	return *m.Verbs, nil
}

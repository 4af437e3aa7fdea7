package handshake

import (
	"context"
	"crypto/subtle"
	"time"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

const (
	// maxPairs is how many pairs of sites one handshake tries. Separate fabrics usually
	// have the same subnet prefix, so only a proof tells which ports are joined.
	maxPairs = 8

	// proofWithin is how long a proof may take while there are other pairs to try.
	proofWithin = 500 * time.Millisecond

	// notOffered is the index of a site that stands for one of the offer's endpoints.
	notOffered = -1
)

// A sitePair is a local site, and one of the listener's that it may reach.
type sitePair struct {
	local rdma.LocalSite
	peer  rdma.Site
	index int // This is peer's place in the offer.
}

// tryPair connects a new queue pair to one that the listener makes for it, and proves it.
func (d *dialAttempt) tryPair(p sitePair, made func()) (stage, error) {
	qp, self, err := d.Host.QueuePairAt(p.local, p.peer, d.options)
	made()
	if err != nil {
		return unsent, err
	}
	if err := d.adopt(qp); err != nil {
		return unsent, err
	}
	d.pairs++
	ask := &wire.Pair{Token: d.token, Site: p.index, Identity: toWire(self)}
	if p.index == notOffered {
		ask.GID = p.peer.GID
	}
	if err := d.lines.Send(&wire.Line{Pair: ask}); err != nil {
		return requested, err
	}
	ready, err := d.awaitReady(d.ctx)
	if err != nil {
		return requested, err
	}
	if ready.Identity == nil {
		return requested, &Refusal{Code: Incompatible, Err: errOutOfTurn}
	}
	if err := qp.Join(fromWire(*ready.Identity)); err != nil {
		return connected, err
	}
	othersFollow := len(d.ways) > 0 && (d.plan.has(wire.MorePairs) && d.pairs < maxPairs || d.ranked && d.mayRenewToken())
	return connected, d.within(othersFollow, proofWithin, d.prove)
}

// answerPairs is the listener's part. It connects and proves a queue pair for line, and
// begins again whenever the dialler moves on to another pair.
func (s *Side) answerPairs(a *attempt, line *wire.Line, token []byte, sites []rdma.LocalSite) error {
	for {
		if err := s.join(a, line.Pair, token, sites); err != nil {
			return err
		}
		// The dialler's next Pair line ends the proof, and takes the place of this one.
		ctx, cancel := context.WithCancel(a.ctx)
		next := make(chan *wire.Line)
		go func() {
			defer close(next)
			select {
			case another := <-a.step:
				cancel()
				next <- another
			case <-ctx.Done():
			}
		}()
		err := a.link.Prove(ctx, false)
		if err == nil {
			// The dialler may have stopped waiting just as the proof came.
			select {
			case <-a.heard:
			case <-ctx.Done():
			}
		}
		cancel()
		line = <-next
		if line == nil {
			return err
		}
	}
}

// join connects a queue pair without rdma_cm, to the one that pair describes.
func (s *Side) join(a *attempt, pair *wire.Pair, token []byte, sites []rdma.LocalSite) error {
	if pair == nil || subtle.ConstantTimeCompare(pair.Token, token) != 1 {
		return &Refusal{Code: Incompatible, Err: errOutOfTurn}
	}
	site, err := s.askedSite(pair, sites)
	if err != nil {
		return err
	}
	peer := fromWire(pair.Identity)
	qp, self, err := s.Host.QueuePairAt(site, s.inPartition(peer.Site), s.Options)
	if err != nil {
		return err
	}
	if err := a.adopt(qp); err != nil {
		return err
	}
	if err := qp.Join(peer); err != nil {
		return err
	}
	identity := toWire(self)
	return a.lines.Send(&wire.Line{Ready: &wire.Ready{Identity: &identity}})
}

// askedSite returns the local site that pair names.
func (s *Side) askedSite(pair *wire.Pair, offered []rdma.LocalSite) (rdma.LocalSite, error) {
	if pair.Site >= 0 && pair.Site < len(offered) {
		return offered[pair.Site], nil
	}
	if pair.Site != notOffered || !pair.GID.IsValid() {
		return rdma.LocalSite{}, &Refusal{Code: Incompatible, Err: errOutOfTurn}
	}
	for _, site := range s.roceSites() {
		if site.GID == pair.GID {
			return site, nil
		}
	}
	return rdma.LocalSite{}, &rdma.OpError{Op: "find the port of " + pair.GID.Unmap().String(), Err: rdma.ErrNoRoute,
		Hint: "the dialler cannot use rdma_cm, and without it only a RoCE port's first address is reached; run the doctor there"}
}

package handshake

import (
	"context"
	"crypto/subtle"
	"errors"
	"net/netip"
	"slices"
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

// A pairKey names a sitePair among those of all hosts.
type pairKey struct{ host, local, peer netip.Addr }

func (d *dialAttempt) keyOf(p sitePair) pairKey {
	return pairKey{d.Remote.Addr(), p.local.GID, p.peer.GID}
}

func (d *dialAttempt) hasMorePairs() bool { return (d.Features & d.offer.Features).Has(wire.MorePairs) }

// setUpByHand connects without rdma_cm, and proves the path. If no local site reaches one
// of the peer's, it returns cmErr, which says why rdma_cm was of no use.
func (d *dialAttempt) setUpByHand(cmErr error) error {
	pairs, failure := d.sitePairs(cmErr), cmErr
	pairs = slices.DeleteFunc(pairs, func(p sitePair) bool {
		refusal := d.skip(p.peer.GID)
		if refusal != nil {
			failure = refusal
		}
		return refusal != nil
	})
	most := 1
	if d.hasMorePairs() {
		most = maxPairs
	}
	pairs = pairs[:min(len(pairs), most)]
	for i, p := range pairs {
		failure = d.pair(p)
		if failure != nil {
			d.deadPairs.Put(d.keyOf(p), Classify(failure))
			break
		}
		failure = d.provePair(i == len(pairs)-1)
		d.deadPairs.Put(d.keyOf(p), Classify(failure))
		if failure == nil || d.ctx.Err() != nil || Classify(failure).Code != Path {
			break
		}
		d.tried[p.peer.GID] = Classify(failure)
	}
	return failure
}

// sitePairs lists the pairs that are worth a try. Those that failed recently come last, so
// that a later handshake gets to the ones that this one has no time for.
func (d *dialAttempt) sitePairs(cmErr error) (pairs []sitePair) {
	var peers []sitePair
	for i, site := range d.offer.Sites {
		peers = append(peers, sitePair{peer: d.inPartition(rdma.Site(site)), index: i})
	}
	if lacksCM(cmErr) && d.hasMorePairs() {
		for _, e := range d.candidates() {
			if !e.IWARP {
				peers = append(peers, sitePair{peer: siteAt(e), index: notOffered})
			}
		}
	}
	locals := d.localSites()
	if !d.ByHand && slices.ContainsFunc(peers, func(p sitePair) bool { return p.peer.Ethernet }) {
		locals = append(locals, d.roceSites()...)
	}
	for _, p := range peers {
		for _, local := range locals {
			if local.Reaches(p.peer) && d.allows(p.peer.GID) {
				pairs = append(pairs, sitePair{local, p.peer, p.index})
			}
		}
	}
	var fresh, failed []sitePair
	for _, p := range pairs {
		if d.deadPairs.Get(d.keyOf(p)) == nil {
			fresh = append(fresh, p)
		} else {
			failed = append(failed, p)
		}
	}
	return append(fresh, failed...)
}

// pair connects a new queue pair to one that the listener makes for it.
func (d *dialAttempt) pair(p sitePair) error {
	qp, self, err := d.Host.QueuePairAt(p.local, p.peer, d.options)
	if err != nil {
		return err
	}
	if err := d.adopt(qp); err != nil {
		return err
	}
	d.via = p.peer.GID
	ask := &wire.Pair{Token: d.offer.Token, Site: p.index, Identity: toWire(self)}
	if p.index == notOffered {
		ask.GID = p.peer.GID
	}
	if err := d.lines.Send(&wire.Line{Pair: ask}); err != nil {
		return err
	}
	ready, err := d.awaitReady()
	if err != nil {
		return err
	}
	if ready.Identity == nil {
		return &Refusal{Code: Incompatible, Err: errOutOfTurn}
	}
	return qp.Join(fromWire(*ready.Identity))
}

// provePair leaves time for the next pair, unless this is the last.
func (d *dialAttempt) provePair(last bool) error {
	if last {
		return d.link.Prove(d.ctx, true)
	}
	deadline, _ := d.ctx.Deadline()
	ctx, cancel := context.WithTimeout(d.ctx, min(proofWithin, time.Until(deadline)/2))
	defer cancel()
	err := d.link.Prove(ctx, true)
	d.timedOut = d.timedOut || errors.Is(ctx.Err(), context.DeadlineExceeded)
	return err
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

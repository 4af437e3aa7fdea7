package handshake

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

// maxRounds is how many tokens one handshake may use.
const maxRounds = 8

// A stage is how far a try has come.
type stage uint8

const (
	unsent    stage = iota // The listener cannot have noticed it.
	requested              // The token may have been spent.
	connected              // The listener has a queue pair for it.
)

// setUp tries one way after another, until a queue pair is connected and its path is
// proved. If none is, it returns the most telling error.
func (d *dialAttempt) setUp() error {
	d.awaitFreshPorts(d.ctx)
	d.listWays()
	if d.further && d.onlySuspectsLeft() {
		probe, ok := d.server.railProbes.WaitUpTo(d.ctx, probePace, 0)
		if !ok {
			return errRailBeingTried
		}
		defer probe.End()
	}
	var failure error
	weight := -1
	for len(d.ways) > 0 || d.fallBackOnSites(failure) {
		w, release := d.takeNext()
		reached, err := d.try(&w, release)
		release()
		if err == nil {
			d.rail = w.Rail
			return nil
		}
		if now := weigh(&w, reached, err); now > weight {
			failure, weight = err, now
		}
		goOn, err := d.readyForNext(&w, reached, err)
		if err != nil {
			return err
		}
		if !goOn {
			break
		}
	}
	if failure == nil {
		return d.noCandidates()
	}
	return failure
}

// weigh says how much a try's error tells.
func weigh(w *way, reached stage, err error) int {
	if reached == connected || w.pair != nil {
		return 2
	}
	return count(!errors.Is(err, rdma.ErrNoRoute))
}

// listWays spares two hosts with one port each all the work of choosing.
func (d *dialAttempt) listWays() {
	restricted := d.plan.has(wire.Rails) && len(d.Choice.Only) > 0
	if !restricted && !d.plan.hasChoice() {
		d.ways = d.plan.endpointWays()
		return
	}
	d.ways = d.plan.rankedWays(d.ctx)
	d.rails, d.ranked = railsOf(d.ways), true
	if restricted {
		d.ways = slices.DeleteFunc(d.ways, func(w way) bool { return !slices.Contains(d.Choice.Only, w.RailID) })
		d.hasSites = true
	}
}

// fallBackOnSites adds the ways without rdma_cm if that was of no use, as cmErr says, and
// reports whether there are any.
func (d *dialAttempt) fallBackOnSites(cmErr error) bool {
	if d.hasSites || d.via != (route{}) || d.ranked && !lacksCM(cmErr) {
		return false
	}
	d.ways, d.hasSites = d.plan.siteWays(lacksCM(cmErr)), true
	for i := range d.ways {
		d.ways[i].class = i
	}
	return len(d.ways) > 0
}

func (d *dialAttempt) noCandidates() error {
	err := &rdma.OpError{Op: "choose an address", Err: rdma.ErrNoRoute,
		Hint: "the peer has no IP address on an RDMA device, and no port on this host's fabric"}
	switch {
	case len(d.Choice.Only) > 0:
		err.Hint = "the rails that were asked for no longer lead to the peer"
	case len(d.offer.Endpoints) > 0:
		err.Hint = fmt.Sprintf("it offers %v, but Config.Networks allows only %v", d.offer.Endpoints[0].Addr.Addr(), d.Networks)
		return &Refusal{Code: NoRoute, Err: err, byChoice: true}
	}
	return err
}

// try connects a queue pair along w and proves it. It calls made once there is a queue pair.
func (d *dialAttempt) try(w *way, made func()) (reached stage, err error) {
	r := w.routeTo(d.Remote.Addr())
	if refusal := d.skip(r); refusal != nil {
		return unsent, refusal
	}
	if w.pair != nil {
		reached, err = d.tryPair(*w.pair, made)
	} else {
		reached, err = d.tryEndpoint(w, made)
	}
	if reached != unsent {
		d.via = r
	}
	if err == nil {
		return reached, nil
	}
	refusal := Classify(err)
	dead := errors.Is(err, rdma.ErrNoRoute) || errors.Is(err, rdma.ErrUnreachable) || reached == connected && refusal.Code == Path
	if dead {
		d.tried[r] = refusal
	}
	if dead || (d.ranked || w.pair != nil) && blamesPort(refusal) {
		d.chooser.suspect(r)
		d.suspected = append(d.suspected, r)
	}
	return reached, err
}

// blamesPort reports whether another port might do better.
func blamesPort(r *Refusal) bool {
	return !r.Lasting() && r.Code != Overload && r.Code != Memory
}

func (d *dialAttempt) tryEndpoint(w *way, made func()) (stage, error) {
	r := request{
		host: d.Host, workers: d.Workers, options: d.options, source: w.source, endpoint: w.endpoint,
		token: d.token, pathTimeout: d.pathTimeout, made: made,
	}
	send := r.repeat
	if w.endpoint.IWARP || d.deadPaths.Get(w.routeTo(d.Remote.Addr())) != nil {
		send = r.once // On iWARP, TCP does the repeating, and a dead path is probed again anyway.
	}
	var got reply
	d.closeLink()
	err := d.within(len(d.ways) > 0, DialTimeout, func(ctx context.Context) error {
		got = send(ctx)
		return got.err
	})
	if got.sent {
		// The port has had its turn, and its site would only take the same cable.
		d.ways = slices.DeleteFunc(d.ways, func(other way) bool { return other.pair != nil && other.port == w.port })
	}
	switch {
	case err != nil && got.sent:
		return requested, err
	case err != nil:
		return unsent, err
	}
	d.link = got.link
	return connected, d.within(len(d.ways) > 0 && d.mayRenewToken(), DialTimeout, func(ctx context.Context) error {
		// On soft-iWARP a proof that is sent before the peer is ready can stay unread.
		if _, err := d.awaitReady(ctx); err != nil {
			return err
		}
		return d.prove(ctx)
	})
}

// within runs a step. If others may follow, it gets half the time that is left, and no more
// than most, so that a dead way does not hide the next.
func (d *dialAttempt) within(othersFollow bool, most time.Duration, step func(context.Context) error) error {
	ctx := d.ctx
	if othersFollow {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, min(most, d.timeLeft()/2))
		defer cancel()
	}
	err := step(ctx)
	d.timedOut = d.timedOut || errors.Is(ctx.Err(), context.DeadlineExceeded)
	return err
}

// timeLeft heeds the caller's deadline only where there is another rail to save time for.
func (d *dialAttempt) timeLeft() time.Duration {
	if len(d.rails) > 1 && !d.Deadline.IsZero() {
		return min(time.Until(d.deadline), time.Until(d.Deadline))
	}
	return time.Until(d.deadline)
}

// readyForNext brings the listener to where it can take another try, after w has failed.
// It reports false if that cannot be done, and an error if the handshake is then over.
func (d *dialAttempt) readyForNext(w *way, reached stage, failure error) (bool, error) {
	if d.pairs >= maxPairs {
		d.ways = slices.DeleteFunc(d.ways, func(w way) bool { return w.pair != nil })
	}
	listening, refusal := d.ctx.Err() == nil, Classify(failure)
	if reached == unsent && listening {
		return true, nil
	}
	onlyPairs := !slices.ContainsFunc(d.ways, func(w way) bool { return w.pair == nil })
	switch {
	case len(d.ways) == 0 || !time.Now().Before(d.deadline):
		return false, nil
	case w.pair != nil && listening && onlyPairs && refusal.Code == Path && d.plan.has(wire.MorePairs):
		return true, nil // The next Pair line takes the place of this one.
	case d.mayRenewToken() && (refusal.Code == Path || d.ranked && blamesPort(refusal)):
		return true, d.nextRound(failure)
	}
	return reached == requested && listening && w.pair == nil, nil
}

func (d *dialAttempt) mayRenewToken() bool { return d.plan.has(wire.Rails) && d.rounds < maxRounds }

// nextRound gives the verdict no, and takes a new token if the listener goes on. If it does
// not, the handshake is over, and d.result is set.
func (d *dialAttempt) nextRound(failure error) error {
	d.more = true
	result := d.finish(failure)
	if result.err == nil && (d.verdict == nil || d.peerWantsMore) {
		var offer *wire.Offer
		offer, result.err = ReceiveOffer(d.lines)
		if result.err == nil {
			d.beginRound(d.lines, offer.Token)
			d.limit(time.Until(d.deadline)) // The round's end lifts it.
			if result.outcome.Refusal == ErrSlowServer {
				return ErrSlowServer
			}
			return d.checkToken()
		}
	}
	d.result = &result
	return failure
}

// skip returns why not to try r, or nil. Only a dial that can go on over TCP is spared
// the wait for a known failure; the others find out when the path has mended.
func (d *dialAttempt) skip(r route) *Refusal {
	if d.Again || d.Strict || d.offer.Strict {
		return nil
	}
	return d.deadPaths.Get(r)
}

// rememberPaths notes which paths worked and which failed, given the handshake's refusal,
// if any. A dial that was hurried or overloaded is no judge of a failure.
func (d *dialAttempt) rememberPaths(refusal *Refusal) {
	if d.via != (route{}) && (refusal == nil || refusal.Code == Path) {
		d.tried[d.via] = refusal
	}
	overloaded := refusal != nil && refusal.Code == Overload
	if overloaded {
		for _, r := range d.suspected {
			d.chooser.acquit(r)
		}
	}
	for r, failure := range d.tried {
		switch {
		case failure == nil:
			d.chooser.acquit(r)
			d.deadPaths.Put(r, nil)
		case d.allowed >= minTimeToJudge && !overloaded:
			d.chooser.suspect(r)
			d.deadPaths.Put(r, failure)
		}
	}
}

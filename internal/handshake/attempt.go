package handshake

import (
	"context"
	"errors"
	"time"

	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/wire"
	"github.com/verbline/verbline/rdma"
)

var errOutOfTurn = errors.New("the peer's handshake has a line out of turn")

// An attempt is one round of a handshake, from an offer to the verdicts. It
// reads the peer's lines throughout, so that a refusal ends any wait on RDMA.
type attempt struct {
	ctx    context.Context // It bounds the steps on RDMA.
	lines  Lines
	step   chan *wire.Line // It carries the lines that come before the verdict.
	link   *rc.Link
	cancel context.CancelCauseFunc

	pathTimeout time.Duration
	adopted     func() // If it is set, it is told of each new queue pair.
	more        bool   // If this side says no, it asks for another round, or agrees to one.

	// heard is closed once the fields below it are set.
	heard   chan struct{}
	verdict *Refusal // It is nil if the peer said yes.
	err     error

	peerWantsMore bool
}

func (s *Side) beginAttempt(ctx context.Context, lines Lines, pathTimeout time.Duration) *attempt {
	ctx, cancel := context.WithCancelCause(ctx)
	a := &attempt{ctx: ctx, lines: lines, step: make(chan *wire.Line, maxPairs), cancel: cancel, heard: make(chan struct{}), pathTimeout: pathTimeout}
	s.Workers.Go(func() {
		defer close(a.heard)
		a.verdict, a.err = a.awaitVerdict()
		if a.err != nil {
			cancel(a.err)
		} else if a.verdict != nil {
			cancel(a.verdict)
		}
	})
	return a
}

// limit gives the steps that follow at most d, until lift is called.
func (a *attempt) limit(d time.Duration) (lift func()) {
	unlimited := a.ctx
	ctx, cancel := context.WithTimeout(unlimited, d)
	a.ctx = ctx
	return func() {
		cancel()
		a.ctx = unlimited
	}
}

func (a *attempt) awaitVerdict() (*Refusal, error) {
	line, err := a.lines.Receive()
	for steps, most := 0, 1; err == nil && line.Verdict == nil && steps < most; steps++ {
		if line.Pair != nil || line.Ready != nil && line.Ready.Identity != nil {
			most = maxPairs // Only a set-up by hand has more than one step.
		}
		a.step <- line
		line, err = a.lines.Receive()
	}
	switch {
	case err != nil:
		return nil, err
	case line.Verdict == nil:
		return nil, errOutOfTurn
	}
	a.peerWantsMore = line.Verdict.More && line.Verdict.Refusal != nil
	return peerRefusal(line.Verdict.Refusal), nil
}

// adopt makes qp the attempt's link, in place of any earlier one.
func (a *attempt) adopt(qp *rdma.QueuePair) (err error) {
	a.closeLink()
	if a.adopted != nil {
		a.adopted()
	}
	qp.SetPathTimeout(a.pathTimeout)
	a.link, err = rc.New(qp)
	return err
}

func (a *attempt) closeLink() {
	if a.link != nil {
		a.link.Discard()
		a.link = nil
	}
}

// waitError says why ctx ended during a wait.
func (a *attempt) waitError(ctx context.Context, waitingFor string) error {
	if err := context.Cause(ctx); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return a.unreachable(waitingFor)
}

func (a *attempt) unreachable(waitingFor string) error {
	var port link.Port
	if a.link != nil {
		port = a.link.Port()
	}
	return &rdma.OpError{Op: "wait for " + waitingFor, Err: rdma.ErrUnreachable,
		Hint: hint.DeadPath(port.Protocol) + "; " + hint.AskDoctor}
}

// awaitPeer waits for the peer's verdict. A link that fails meanwhile is closed at once.
func (a *attempt) awaitPeer() {
	if a.link != nil {
		a.link.Await(a.heard)
	}
	<-a.heard
}

// conclude sends this side's verdict, which is a yes if failure is nil, and waits
// for the peer's. Without that verdict the two sides might disagree, so after an
// error the socket must be closed.
func (a *attempt) conclude(failure error, peer wire.Terms) (Outcome, error) {
	defer a.cancel(nil)
	own := Classify(failure)
	err := a.lines.Send(&wire.Line{Verdict: &wire.Verdict{Refusal: Explain(failure), More: a.more && own != nil}})
	if own != nil {
		a.closeLink()
	}
	if err == nil {
		a.awaitPeer()
		err = a.err
	}
	if err != nil {
		a.closeLink()
		return Outcome{}, err
	}
	if refusal := moreTelling(own, a.verdict); refusal != nil {
		a.closeLink()
		return Outcome{Refusal: refusal, Peer: peer, Late: passing(own, a.verdict)}, nil
	}
	return Outcome{Link: a.link, Peer: peer}, nil
}

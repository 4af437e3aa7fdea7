package bench

import (
	"errors"
	"time"
)

// coordinate takes all ranks through the plan's sizes. Rank 0, the coordinator,
// calls it.
func (r *rank) coordinate() error {
	var failovers int64
	for size := r.plan.MinSize; size <= r.plan.MaxSize; size *= 2 {
		ro, err := r.fitToTimeLimit(r.plan.roundFor(r.benchmark, size))
		if err != nil {
			return err
		}
		total, err := r.runRound(ro)
		if err != nil {
			return err
		}
		if err := r.broadcast(message{Result: &result{ro, total, total.Failovers > failovers}}); err != nil {
			return err
		}
		failovers = total.Failovers
		if size > r.plan.MaxSize/2 {
			break // Doubling could overflow.
		}
	}
	return r.broadcast(message{Done: true})
}

// fitToTimeLimit shortens a round to the time limit, judging by ever longer trials.
// The ranks must agree on the count beforehand, since a stream of measured data has
// no place for a signal to stop.
func (r *rank) fitToTimeLimit(ro round) (round, error) {
	limit := r.plan.TimeLimit
	if limit <= 0 {
		return ro, nil
	}
	for count := 1; ; count *= 4 {
		trial, err := r.runRound(round{Size: ro.Size, Iterations: count})
		if err != nil {
			return ro, err
		}
		room := int64(limit / max(trial.Elapsed/time.Duration(count), 1))
		if room-int64(ro.Warmup) >= int64(ro.Iterations) {
			return ro, nil
		}
		if trial.Elapsed >= limit/20 || count >= ro.Iterations {
			ro.Warmup = int(min(int64(ro.Warmup), room/10))
			ro.Iterations = int(max(min(int64(ro.Iterations), room-int64(ro.Warmup)), 1))
			return ro, nil
		}
	}
}

// runRound runs one round on all ranks, and returns the sum of their reports.
func (r *rank) runRound(ro round) (report, error) {
	if err := r.broadcast(message{Round: &ro}); err != nil {
		return report{}, err
	}
	total, err := r.measureRound(ro)
	if err != nil {
		return total, err
	}
	for id := 1; id < r.plan.Ranks; id++ {
		m, err := r.to(id).receiveControl()
		if err != nil {
			return total, err
		}
		if m.Report == nil {
			return total, r.to(id).explain(errOutOfStep)
		}
		total.add(*m.Report)
	}
	if total.Corrupt != "" {
		err = errors.New("the data check failed: " + total.Corrupt)
		_ = r.broadcast(message{Error: err.Error()})
	}
	return total, err
}

func (r *rank) broadcast(m message) error {
	for id := 1; id < r.plan.Ranks; id++ {
		if err := r.to(id).sendControl(m); err != nil {
			return err
		}
	}
	return nil
}

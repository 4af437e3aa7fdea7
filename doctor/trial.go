package doctor

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/link/rc"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/rdma"
)

const (
	// trialWithin is longer than a handshake's own limit, whose error says more.
	trialWithin = 30 * time.Second

	// maxAttempts bounds the connections of one trial.
	maxAttempts = 3

	// logWithin bounds the wait for a line that the library logs in the background.
	logWithin = 100 * time.Millisecond
)

// A trial is what came of moving bytes one way through a port.
type trial struct {
	protocol string
	moved    int64 // This many bytes went that way.
	budget   int64

	// without holds the features that the links did without, and why. The text is empty
	// for a loan that the budget itself refused.
	without map[card.Feature]string
}

// try gives w a Transport of its own, so that no other way's loans take its memory and
// every refusal that is counted is its own.
func (e *exam) try(ctx context.Context, cfg conn.Config, w way) (result trial, err error) {
	ctx, cancel := context.WithTimeout(ctx, trialWithin)
	defer cancel()
	log := make(featureLog, len(card.Features()))
	cfg.Logger = slog.New(log)
	t, err := e.transport(cfg)
	if err != nil {
		return result, err
	}
	defer t.Close()
	defer context.AfterFunc(ctx, func() { _ = t.Close() })() // It ends every call below.

	var symptom error
	for range maxAttempts {
		result, err = attempt(ctx, t, w)
		if symptom == nil && rc.IsSymptom(err) {
			symptom = err // It may hide a failed inline send, which the next link reports.
			continue
		}
		// A body is also copied if its receiver is slow, as on a busy host. A device
		// whose inline sends could not be tried loses one link in finding them out.
		if err == nil && (result.moved > 0 || refusedMemory(t.Stats())) || err != nil && !suggestsNoInline(err) {
			break
		}
	}
	stats := t.Stats()
	result.budget, result.without = stats.Budget, log.explain(stats.Degraded)
	if _, explained := result.without[card.Inline]; !explained {
		err = cmp.Or(err, symptom)
	}
	if err != nil {
		err = cmp.Or(ctx.Err(), err)
	}
	return result, err
}

func attempt(ctx context.Context, t *conn.Transport, w way) (result trial, err error) {
	p, err := connectToSelf(ctx, t, w.messages)
	if err != nil {
		return result, err
	}
	defer p.client.close()
	defer p.server.close()
	result.protocol = p.client.info().Protocol
	result.moved, err = w.move(ctx, p, w.size)
	if errors.Is(err, errChanged) {
		return result, err
	}
	// The end that found a fault says more than the one that only lost its peer.
	client, server := p.client.info().Fallback, p.server.info().Fallback
	if errors.As(server, new(*rdma.CompletionError)) && !suggestsNoInline(client) {
		return result, server
	}
	return result, cmp.Or(client, server, err)
}

func refusedMemory(s conn.Stats) bool {
	return s.Degraded[string(card.Staging)]+s.Degraded[string(card.Keys)]+s.Degraded[string(card.WindowKeys)] > 0
}

func suggestsNoInline(err error) bool {
	var failed *rdma.CompletionError
	return errors.As(err, &failed) && failed.Status == int(verbs.LocalProtectionError)
}

// A featureLog is a log handler that keeps why a Transport did without features, which
// its counters do not say.
type featureLog chan loggedFeature

type loggedFeature struct {
	feature card.Feature
	why     string
}

func (featureLog) Enabled(context.Context, slog.Level) bool { return true }
func (l featureLog) WithAttrs([]slog.Attr) slog.Handler     { return l }
func (l featureLog) WithGroup(string) slog.Handler          { return l }

func (l featureLog) Handle(_ context.Context, r slog.Record) error {
	var line loggedFeature
	for attr := range r.Attrs {
		switch attr.Key {
		case "feature":
			line.feature = card.Feature(attr.Value.String())
		case "error":
			line.why = attr.Value.String()
		}
	}
	if line.feature != "" {
		select {
		case l <- line:
		default: // There is room for each feature's first line.
		}
	}
	return nil
}

// explain returns the logged cause of each feature that has been counted.
func (l featureLog) explain(counts map[string]int64) map[card.Feature]string {
	causes := map[card.Feature]string{}
	for feature := range counts {
		causes[card.Feature(feature)] = ""
	}
	late := time.After(logWithin)
	for range counts {
		select {
		case line := <-l:
			causes[line.feature] = line.why
		case <-late:
			return causes
		}
	}
	return causes
}

package conn

import (
	"context"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/rdma"
)

const (
	degradedText  = "verbline: RDMA is working without a feature"
	smallRingText = "verbline: shared memory is working on a small ring"
)

// degradations count the times that links did without a feature. Links report under
// their connection's lock, so these have a lock of their own, which is taken last.
type degradations struct {
	mu       sync.Mutex
	counts   map[string]int64
	lastSeen map[card.Feature]time.Time
}

// count reports whether the feature's lack is news. A device's lack is news only once,
// and a loan that the budget itself refuses never is: that is how it shares memory out. A
// window is the exception, since it may stay without for long.
func (d *degradations) count(feature card.Feature, err error) bool {
	now := time.Now()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.counts == nil {
		d.counts, d.lastSeen = map[string]int64{}, map[card.Feature]time.Time{}
	}
	d.counts[string(feature)]++
	byBudget := err == rdma.ErrNoLoan || card.IsRefusal(err) //nolint:errorlint // If it is wrapped, the device or the kernel refused.
	if byBudget && feature != card.WindowKeys {
		return false
	}
	last, seen := d.lastSeen[feature]
	d.lastSeen[feature] = now
	passing := feature == card.Staging || feature == card.Keys || feature == card.WindowKeys || feature == card.LargeRings
	return !seen || passing && now.Sub(last) >= logAgainAfter
}

func (d *degradations) snapshot() map[string]int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	return maps.Clone(d.counts)
}

// recordDegraded counts a feature that a link did without, and logs it if that is news.
// The application's handler must not run under a connection's lock.
func (t *Transport) recordDegraded(feature card.Feature, err error) {
	isNew := t.degraded.count(feature, err)
	if isNew && t.cfg.Logger != nil {
		text := degradedText
		if feature == card.LargeRings {
			text = smallRingText
		}
		go t.cfg.Logger.LogAttrs(context.Background(), slog.LevelWarn, text,
			slog.String("feature", string(feature)), slog.String("error", err.Error()))
	}
}
